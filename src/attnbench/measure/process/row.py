"""A worker's row: admit the kernels that fit, check each one, then time them in turns."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import gc
import time
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field

from ...base.units import GIB, MIB
from ...catalogue.case import Case
from ...catalogue.comfyui.routing import Defaults, sdpa_order_for
from ...catalogue.comfyui.version import ComfyUI
from ...catalogue.kernels.record import LoadedKernel, UnsupportedError, refusal
from ...catalogue.kernels.registry import is_selectable
from ...catalogue.kernels.sdpa import sdpa_choice
from ...catalogue.layout import input_bytes, output_bytes
from ...results.cells import CheckedCell, FailedCell, TimedCell
from ..device import Device
from ..environment import error_text
from ..inputs import Inputs, captured_tensors
from ..judge import Judge
from ..memory import MemoryPredictor, features_of
from ..method import Method, Standing, standings_of
from ..needles import SMALLEST_TILE
from ..stopwatch import Announcer
from ..timing import Phase, Timer
from ..trial import CellFailedError, Trial, TrialCell, failure_cell, run_trial
from .channel import Channel
from .messages import Finished, Job, SdpaChosen

_CHECK_ROOM = 192 * MIB  # the reference and the check, which never run during a call
_LIKE_LOAD_WITHIN = 1.5


class WorkerPoisonedError(Exception):
    """A device fault: nothing that this process measures from now on can be trusted."""


@dataclass
class Bench:
    """What all the rows of a worker share."""

    device: Device
    channel: Channel
    comfyui: ComfyUI
    predictor: MemoryPredictor
    kernels: dict[str, LoadedKernel] = field(default_factory=dict)
    following_inputs: set[str] = field(default_factory=set)  # kernels that were right on an earlier row's second inputs
    # By kernel: calls that were timed both rested and under lasting load, and whether the card kept its clock.
    clocks: dict[str, list[tuple[Case, bool]]] = field(default_factory=dict)

    def keeps_clock(self, key: str, case: Case) -> bool:
        """A kernel that stays below the power cap has no clock to settle. The nearest call of its kind tells."""
        seen = [one for one in self.clocks.get(key, ()) if features_of(one[0]) == features_of(case)]
        sizes = [(max(other.flops / case.flops, case.flops / other.flops), kept) for other, kept in seen]
        factor, kept = min(sizes, default=(0.0, False))
        return kept and factor <= _LIKE_LOAD_WITHIN


@dataclass
class _Entrant:
    trial: Trial
    twins: list[str] = field(default_factory=list)  # backends that run the same code
    windows: list[tuple[float, float]] = field(default_factory=list)


def raise_if_poisoned(device: Device, text: str) -> None:
    try:
        device.synchronize()
    except RuntimeError:
        raise WorkerPoisonedError from None
    if any(mark in text for mark in ("CUDA error", "HIP error", "[CUDA]")):
        raise WorkerPoisonedError


class RowMeasurement:
    def __init__(self, bench: Bench, job: Job, method: Method) -> None:
        self._bench, self._index, self._case, self._method = bench, job.row, job.case, method
        self._device, self._channel = bench.device, bench.channel
        self._open, self._default = list(job.keys), job.default
        self._free_bytes = 0
        self._entrants: dict[str, _Entrant] = {}
        self._finished = {one.key: one for one in job.earlier}
        self._selectable = set(filter(is_selectable, bench.kernels))

    def run(self) -> None:
        self._channel.doing(self._index, None)
        self._free_bytes = self._device.claim_memory()
        for key in list(self._open):
            with self._cell_of(key):
                self._admit(self._bench.kernels[key])
        if not self._open:
            return
        try:
            self._channel.doing(self._index, None)
            gc.collect()
            self._device.claim_memory()  # inputs carved from a probe's cached blocks would pin all of them
            self._inputs = Inputs(self._case, self._device.name, self._method.seed)
            self._judge = Judge(self._inputs)
            self._report_comfy_sdpa()
        except Exception as error:
            cell = FailedCell("crashed", f"while preparing the inputs: {error_text(error)}")
            for key in list(self._open):
                self._close(key, cell)
            raise_if_poisoned(self._device, cell.error)
            return
        for key in list(self._open):
            with self._cell_of(key):
                self._enter(key)
        self._time_entrants()

    def _close(self, key: str, cell: TrialCell) -> None:
        entrant = self._entrants.pop(key, None)
        if entrant and entrant.trial.call.ran:
            cell = dataclasses.replace(cell, ran=entrant.trial.call.ran)
        self._finished[key] = Finished(self._index, key, cell, tuple(entrant.windows) if entrant else ())
        self._send(self._finished[key])
        for twin in entrant.twins if entrant else ():
            self._send_as_twin(twin, self._finished[key])

    def _send(self, finished: Finished) -> None:
        self._open.remove(finished.key)
        self._channel.send(finished)

    def _send_as_twin(self, key: str, original: Finished) -> None:
        assert isinstance(original.outcome, TrialCell)
        cell = dataclasses.replace(original.outcome, same_as=original.key)
        self._send(dataclasses.replace(original, key=key, outcome=cell))

    @contextlib.contextmanager
    def _cell_of(self, key: str) -> Iterator[None]:
        """Whatever goes wrong inside becomes this cell's status."""
        cell = None
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)  # SDPA gives its reasons for refusing as warnings
            try:
                yield
            except BaseException as error:  # a kernel may call sys.exit
                cell = failure_cell(error)
        if cell is None:
            return
        if "No available kernel" in cell.error or "No viable backend" in cell.error:
            reasons = [str(warning.message).split(" (Triggered")[0] for warning in caught]
            reasons = [reason for reason in reasons if "runtime disabled" not in reason and "because:" not in reason]
            cell = dataclasses.replace(cell, error=" ".join([cell.error, *reasons]))
        self._bench.following_inputs.discard(key)
        self._close(key, cell)
        raise_if_poisoned(self._device, cell.error)
        self._channel.doing(self._index, None)
        if hasattr(self, "_inputs") and self._inputs.changed():
            self._inputs.restore()

    def _admit(self, kernel: LoadedKernel) -> None:
        case, predictor, free = self._case, self._bench.predictor, self._free_bytes
        if reason := refusal(kernel.backend, case, self._device.card):
            raise UnsupportedError(reason)
        inputs = input_bytes(case)
        needle_bytes = output_bytes(case) // SMALLEST_TILE  # their answers stay on the card during a call
        needed = inputs + output_bytes(case) + max(min(_CHECK_ROOM, 8 * inputs), 3 * needle_bytes)
        if needed <= free and not self._method.nvtx and not predictor.surely_fits(kernel.backend, case, free - inputs):
            needed = max(needed, inputs + needle_bytes + predictor.predict(kernel, case, free))
        if needed > free:
            message = f"out of memory: needs about {needed / GIB:.2f} GiB, and {free / GIB:.2f} GiB is free"
            raise CellFailedError(FailedCell("oom", message, "out_of_memory", needs_mib=needed // MIB))

    def _report_comfy_sdpa(self) -> None:
        case, operands = self._case, self._inputs.operands()
        order = sdpa_order_for(self._bench.comfyui, self._device.card, case)
        if order and self._device.is_gpu:
            bare, ordered = sdpa_choice(case, operands), sdpa_choice(case, operands, order)
            if ordered not in (bare, "", "math"):
                self._channel.send(SdpaChosen(self._index, f"sdpa_{ordered}"))
                self._selectable = self._selectable - {"sdpa"} | {f"sdpa_{ordered}"}
                self._default = Defaults(self._default).with_sdpa(f"sdpa_{ordered}").kernel

    def _new_timer(self, key: str, method: Method) -> Timer:
        doing = functools.partial(self._channel.doing, self._index)
        announce = Announcer(functools.partial(doing, key), functools.partial(doing, None))
        return Timer(self._device, self._case.flops, method, announce, self._bench.keeps_clock(key, self._case))

    def _joins_twin(self, key: str, ran: str) -> bool:
        for finished in self._finished.values():
            if ran and isinstance(finished.outcome, TrialCell) and finished.outcome.ran == ran:
                self._send_as_twin(key, finished)
                return True
        entrant = next((one for one in self._entrants.values() if ran and one.trial.call.ran == ran), None)
        if entrant:
            entrant.twins.append(key)
        return entrant is not None

    def _enter(self, key: str) -> None:
        kernel = self._bench.kernels[key]
        trial = Trial(kernel, self._inputs, self._judge, self._new_timer(key, self._method))
        if self._joins_twin(key, trial.call.ran):
            return
        if 4 * input_bytes(self._case) > self._free_bytes:
            self._device.claim_memory()  # the card is nearly full, and the driver's share grows as kernels load
        began, self._entrants[key] = time.time(), _Entrant(trial)
        trial.check(key in self._bench.following_inputs)
        if trial.timer.may_keep_first_call:
            self._entrants[key].windows.append((began, time.time()))
        if trial.extra_bytes is not None:
            self._bench.predictor.remember(kernel.backend, self._case, trial.extra_bytes)
        self._check_on_captured(key, trial)

    def _check_on_captured(self, key: str, trial: Trial) -> None:
        for sample in self._case.samples:
            tensors = captured_tensors(self._case, sample, self._method.tensor_files, self._device.name)
            if tensors is None:
                continue
            cell = run_trial(self._bench.kernels[key], tensors, self._new_timer(key, Method(check_only=True)))
            if isinstance(cell, FailedCell):
                error = f"on the captured tensors, {cell.error}"
                raise CellFailedError(dataclasses.replace(cell, error=error, accuracy_on="captured"))
            if not trial.accuracy.accuracy_on or (cell.rel_l2 or 0.0) > (trial.accuracy.rel_l2 or 0.0):
                trial.accuracy = CheckedCell(cell.cosine, cell.rel_l2, "captured")

    def _standings(self) -> dict[str, Standing]:
        outcomes = {key: finished.outcome for key, finished in self._finished.items()}
        times = {key: cell.ranking for key, cell in outcomes.items() if isinstance(cell, TimedCell)}
        times |= {key: time for key, entrant in self._entrants.items() if (time := entrant.trial.timer.so_far())}
        if self._method.is_brief:
            return dict.fromkeys(times, Standing(is_leader=False))
        return standings_of(times, self._selectable, self._method.budget, self._default)

    def _time_entrants(self) -> None:
        """Time them in rounds. The inputs are drawn again, so that nothing which a kernel kept can pass."""
        is_redrawn = False
        while self._entrants:
            standings = self._standings()
            phases = {key: one.trial.next_phase(standings.get(key, Standing())) for key, one in self._entrants.items()}
            earliest = min((phase for phase in phases.values() if phase is not None), default=None)
            # Who is far behind is known only when every kernel has shown its length.
            for key in [key for key, phase in phases.items() if phase is None and earliest != Phase.START]:
                with self._cell_of(key):
                    self._finish(key)
            if earliest is None:
                continue
            for key in self._in_order([key for key, phase in phases.items() if phase == earliest], standings):
                with self._cell_of(key):
                    if not is_redrawn:
                        self._inputs.redraw()
                        self._judge.renew()
                        is_redrawn = True
                    self._turn(self._entrants[key], earliest)

    def _in_order(self, keys: list[str], standings: dict[str, Standing]) -> list[str]:
        """Those that settle the clock follow each other, so that it does not start from rest for each.

        The slowest begins: a clock drops sooner than it recovers, and a quicker kernel tends to draw more power.
        """

        def place(key: str) -> tuple[bool, float]:
            so_far = self._entrants[key].trial.timer.so_far()
            return standings.get(key, Standing()).settles_clock, -so_far.ms if so_far else 0.0

        return sorted(keys, key=place)

    def _turn(self, entrant: _Entrant, phase: Phase) -> None:
        began = time.time()
        entrant.trial.take_turn(phase)
        entrant.windows.append((began, time.time()))

    def _finish(self, key: str) -> None:
        trial = self._entrants[key].trial
        cell = trial.cell()
        if (kept := trial.timer.kept_clock) is not None:
            self._bench.clocks.setdefault(key, []).append((self._case, kept))
        if isinstance(cell, TimedCell):
            self._bench.following_inputs.add(key)
        self._close(key, cell)
