"""Measuring one row: check every backend first, then time them in turns."""

from __future__ import annotations

import contextlib
import functools
import gc
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from ..backends.record import Backend, UnsupportedError, refusal
from ..backends.sdpa import sdpa_choice
from ..text import JsonDict
from ..units import GIB, MIB
from ..workloads.case import Case
from ..workloads.layout import input_bytes, output_bytes
from .accuracy import Judge, Verdict
from .calls import KernelCall, poison
from .captured import captured_inputs
from .channel import Channel
from .device import Device, GpuDevice
from .environment import error_text
from .inputs import Inputs
from .limits import LOW_ACCURACY_REL_L2
from .memory import MemoryPredictor
from .stopping import Method
from .timing import CellTimer, Sample, timed_call

_CHECK_ROOM = 192 * MIB  # the reference and the check, which never run during a call
COMFY_SDPA_MIN_ELEMENTS = 131072


class WorkerPoisonedError(Exception):
    """A device fault: nothing that this process measures from now on can be trusted."""


class _CellFailedError(Exception):
    def __init__(self, status: str, error: str, **more: Any) -> None:
        self.cell = {"status": status, "error": error, **more}


@dataclass
class Bench:
    """What all the rows of a worker share."""

    device: Device
    channel: Channel
    backends: dict[str, Backend]
    sdpa_order: tuple[str, ...]
    predictor: MemoryPredictor
    loaded: dict[str, Any] = field(default_factory=dict)


@dataclass
class _Entrant:
    """A backend that passed its first check and is being timed."""

    call: KernelCall
    accuracy: Verdict
    extra_bytes: int | None
    first: Sample
    mutates: bool = False
    accuracy_on: str = "random"
    twins: list[str] = field(default_factory=list)
    windows: list[tuple[float, float]] = field(default_factory=list)
    timer: CellTimer | None = None


def failure_cell(error: BaseException) -> JsonDict:
    """The supervisor's table of rules may refine `crashed`."""
    if isinstance(error, _CellFailedError):
        return error.cell
    if isinstance(error, UnsupportedError):
        return {"status": "unsupported", "error": str(error)}
    return {"status": "crashed", "error": error_text(error)}


def raise_if_poisoned(device: Device, text: str) -> None:
    try:
        device.synchronize()
    except RuntimeError:
        raise WorkerPoisonedError from None
    if any(mark in text for mark in ("CUDA error", "HIP error", "[CUDA]")):
        raise WorkerPoisonedError


def _accuracy_fields(verdict: Verdict) -> JsonDict:
    if verdict.cosine is None or verdict.rel_l2 is None:
        return {}
    return {"cosine": round(verdict.cosine, 6), "rel_l2": float(f"{verdict.rel_l2:.4g}")}


class RowRun:
    def __init__(self, bench: Bench, index: int, case: Case, keys: list[str], method: Method) -> None:
        self._bench, self._index, self._case, self._method = bench, index, case, method
        self._device, self._channel = bench.device, bench.channel
        self._open = list(keys)
        self._budget = 0
        self._entrants: dict[str, _Entrant] = {}
        self._finished: dict[str, tuple[str, JsonDict]] = {}  # by the name of the code that ran

    def run(self) -> None:
        self._channel.doing(self._index, None)
        budget = self._budget = self._device.claim_memory()
        for key in list(self._open):
            with self._cell_of(key):
                self._admit(key, budget)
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
            cell = {"status": "crashed", "error": f"while preparing the inputs: {error_text(error)}"}
            for key in list(self._open):
                self._close(key, cell)
            raise_if_poisoned(self._device, cell["error"])
            return
        for key in list(self._open):
            with self._cell_of(key):
                self._first_call(key)
            if not isinstance(self._device, GpuDevice):
                self._time_entrants()  # a CPU has no cool card to share out, and its cells are saved sooner
        self._time_entrants()

    def _close(self, key: str, cell: JsonDict) -> None:
        entrant = self._entrants.pop(key, None)
        if entrant and entrant.call.ran:
            cell = {**cell, "ran": entrant.call.ran}
            self._finished[entrant.call.ran] = (key, cell)
        self._open.remove(key)
        self._channel.send("cell", row=self._index, key=key, cell=cell)
        for twin in entrant.twins if entrant else ():
            self._close(twin, {**cell, "same_as": key})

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
        if "No available kernel" in cell["error"] or "No viable backend" in cell["error"]:
            reasons = [str(warning.message).split(" (Triggered")[0] for warning in caught]
            cell["error"] += " " + " ".join(r for r in reasons if "runtime disabled" not in r and "because:" not in r)
        self._close(key, cell)
        raise_if_poisoned(self._device, cell["error"])
        self._channel.doing(self._index, None)
        if hasattr(self, "_inputs") and self._inputs.changed():
            self._inputs.restore()

    def _admit(self, key: str, budget: int) -> None:
        backend, case, predictor = self._bench.backends[key], self._case, self._bench.predictor
        if reason := refusal(backend, case):
            raise UnsupportedError(reason)
        inputs = input_bytes(case)
        check_room = min(_CHECK_ROOM, 8 * inputs)
        needed = inputs + output_bytes(case) + check_room
        if needed <= budget and not self._method.nvtx and not predictor.surely_fits(backend, case, budget - inputs):
            needed = max(needed, inputs + predictor.predict(backend, self._bench.loaded[key], case, budget))
        if needed > budget:
            message = f"out of memory: needs about {needed / GIB:.2f} GiB, and {budget / GIB:.2f} GiB is free"
            raise _CellFailedError("oom", message, needs_mib=needed // MIB)

    def _report_comfy_sdpa(self) -> None:
        """Say so where ComfyUI's own order of SDPA kernels picks another than the bare call does."""
        case, order, operands = self._case, self._bench.sdpa_order, self._inputs.operands()
        if order and isinstance(self._device, GpuDevice) and operands.q.numel() >= COMFY_SDPA_MIN_ELEMENTS:
            bare, ordered = sdpa_choice(case, operands), sdpa_choice(case, operands, order)
            if ordered not in (bare, "", "math"):
                self._channel.send("comfy_sdpa", row=self._index, key=f"sdpa_{ordered}")

    def _joins_twin(self, key: str, ran: str) -> bool:
        if ran in self._finished:
            twin, cell = self._finished[ran]
            self._close(key, {**cell, "same_as": twin})
            return True
        entrant = next((e for e in self._entrants.values() if ran and e.call.ran == ran), None)
        if entrant:
            entrant.twins.append(key)
        return entrant is not None

    def _first_call(self, key: str) -> None:
        backend = self._bench.backends[key]
        call = KernelCall(backend, self._bench.loaded[key], self._inputs)
        if self._joins_twin(key, call.ran):
            return
        self._make_room()
        self._device.poison_free_memory(output_bytes(self._case))
        self._channel.doing(self._index, key)
        with call.watched(), self._nvtx_range(key):
            timed = functools.partial(timed_call, self._device, call.run, True)
            (returned, first), extra_bytes = self._device.peak_of(timed, needed=False)
        self._channel.doing(self._index, None)
        verdict = self._judge.verdict(call.results(returned), backend.precision)
        entrant = self._entrants[key] = _Entrant(call, verdict, extra_bytes, first)
        self._discard(entrant, returned)
        del returned
        if verdict.fault:
            raise _CellFailedError("wrong", verdict.fault, **_accuracy_fields(verdict))
        if extra_bytes is not None:
            self._bench.predictor.remember(backend, self._case, extra_bytes)
        self._check_on_captured(key, entrant)

    def _make_room(self) -> None:
        """On a nearly full card, measure what is free again: the driver's share grows as kernels load."""
        if 4 * input_bytes(self._case) > self._budget:
            self._device.claim_memory()

    def _nvtx_range(self, key: str) -> Any:
        import torch

        if not (self._method.nvtx and isinstance(self._device, GpuDevice)):
            return contextlib.nullcontext()
        ranges, push = contextlib.ExitStack(), torch.cuda.nvtx.range
        for name in ("attnbench", key, self._case.label.encode("ascii", "replace").decode()):
            ranges.enter_context(push("{}", name))
        return ranges

    def _discard(self, entrant: _Entrant, returned: Any) -> None:
        """Spoil a checked result, and put back the inputs, which it may share memory with."""
        poison(entrant.call.results(returned))
        if entrant.call.restore_views() | self._inputs.changed():
            entrant.mutates = True
            self._inputs.restore()

    def _check_on_captured(self, key: str, entrant: _Entrant) -> None:
        verdicts = []
        for sample in self._case.samples:
            inputs = captured_inputs(self._case, sample, self._method.tensor_files, self._device.name)
            if inputs is None:
                continue
            judge, call = (
                Judge(inputs, captured=True),
                KernelCall(entrant.call.backend, self._bench.loaded[key], inputs),
            )
            self._device.poison_free_memory(output_bytes(inputs.case))
            self._channel.doing(self._index, key)
            results = call.results(timed_call(self._device, call.run, False)[0])
            self._channel.doing(self._index, None)
            verdict = judge.verdict(results, call.backend.precision)
            poison(results)
            if verdict.fault:
                error = f"on the captured tensors, {verdict.fault}"
                raise _CellFailedError("wrong", error, accuracy_on="captured", **_accuracy_fields(verdict))
            verdicts.append(verdict)
        if verdicts:
            entrant.accuracy, entrant.accuracy_on = max(verdicts, key=lambda v: v.rel_l2 or 0.0), "captured"

    def _time_entrants(self) -> None:
        if self._method.check_only:
            for key, entrant in list(self._entrants.items()):
                self._close(key, self._ok_cell(entrant, {}, []))
        for key, entrant in list(self._entrants.items()):
            entrant.timer = self._new_timer(key, entrant)
            self._turn(key, functools.partial(entrant.timer.start, entrant.first))
        for wants, take in (
            (CellTimer.wants_rested_turn, CellTimer.rested_turn),
            (CellTimer.wants_loaded_turn, CellTimer.loaded_turn),
        ):
            while waiting := [(key, e.timer) for key, e in self._entrants.items() if e.timer and wants(e.timer)]:
                for key, timer in waiting:
                    self._turn(key, functools.partial(take, timer))

    def _new_timer(self, key: str, entrant: _Entrant) -> CellTimer:
        def between_calls(returned: Any) -> None:
            if returned is not None and not isinstance(self._device, GpuDevice):
                poison(entrant.call.results(returned))
            if entrant.mutates:
                entrant.call.restore_views()
                self._inputs.restore()

        run = entrant.call.run_afresh if entrant.mutates else entrant.call.run
        announce = functools.partial(self._channel.doing, self._index, key)
        return CellTimer(self._device, run, self._case.flops, self._method, announce, between_calls)

    def _turn(self, key: str, take: Callable[[], Any]) -> None:
        entrant = self._entrants[key]
        with self._cell_of(key):
            began = time.time()
            returned = take()
            entrant.windows.append((began, time.time()))
            self._channel.doing(self._index, None)
            if returned is not None:
                # A race or a stale cache can spare the first call.
                verdict = self._judge.verdict(entrant.call.results(returned), entrant.call.backend.precision)
                self._discard(entrant, returned)
                del returned
                if verdict.fault:
                    raise _CellFailedError("wrong", f"on a repeated call, {verdict.fault}", **_accuracy_fields(verdict))
            elif entrant.mutates:
                self._inputs.restore()
            timer = entrant.timer
            if timer and not timer.wants_rested_turn() and not timer.wants_loaded_turn():
                times, flagged = timer.figures(self._case.flops)
                self._close(key, self._ok_cell(entrant, {**times, **self._kernel_only(key, entrant)}, flagged))

    def _kernel_only(self, key: str, entrant: _Entrant) -> JsonDict:
        prepare = entrant.call.bound.prepare_kernel_only
        if prepare is None:
            return {}
        try:
            self._channel.doing(self._index, key)
            kernel, samples = prepare(self._inputs.operands()), list[float]()
            while len(samples) < 3 or (len(samples) < 20 and sum(samples) < 50):
                self._channel.doing(self._index, key)
                samples.append(timed_call(self._device, kernel, False)[1].wall_ms)
        except (AttributeError, ImportError, TypeError):  # a fork whose inner functions differ
            return {"kernel_only_ms": None}
        finally:
            self._inputs.restore()
        return {"kernel_only_ms": round(statistics.median(samples[1:]), 5)}

    def _ok_cell(self, entrant: _Entrant, times: JsonDict, flagged: list[str]) -> JsonDict:
        coarse = (entrant.accuracy.rel_l2 or 0.0) > LOW_ACCURACY_REL_L2
        return {
            "status": "ok",
            **times,
            "peak_vram_mib": self._device.used_mib(),
            "extra_vram_mib": None if entrant.extra_bytes is None else round(entrant.extra_bytes / MIB, 1),
            **_accuracy_fields(entrant.accuracy),
            **({"accuracy_on": "captured"} if entrant.accuracy_on == "captured" else {}),
            "warnings": flagged + ["mutates_input"] * entrant.mutates + ["low_accuracy"] * coarse,
            "windows": entrant.windows,
        }
