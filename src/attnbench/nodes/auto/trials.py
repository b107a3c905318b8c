"""The benchmark's trial of each kernel, on the real tensors of one call."""

from __future__ import annotations

from typing import Literal, NamedTuple, get_args

from ...advice.contest import CALL_TIES, ROUTING_MS
from ...advice.winner import Candidate
from ...base.text import one_line
from ...base.units import MIB
from ...catalogue.kernels.record import Precision, UnsupportedError
from ...measure.inputs import BorrowedTensors
from ...measure.judge import Judge
from ...measure.method import Standing, standings_of
from ...measure.timing import Timer
from ...measure.trial import Trial, failure_cell
from ...results.cells import TimedCell
from ..describe import AttentionCall
from ..host import raise_if_cancelled
from .call_site import Site
from .machine import Machine
from .screening import QUICK_METHOD
from .tuning import COMFY_EXACT, COMFY_FLAG, CallKind

_REFERENCE_ROOM = 192 * MIB
_FAR_BEHIND = 1.5  # a kernel is skipped if one as exact, which works here, was this much quicker when screened


class LeftAlone(NamedTuple):
    """Why Attention Auto has no part in a call."""

    kind: Literal["not_understood", "unusual", "other_node", "own_kernel", "no_room", "unchecked", "error"]
    detail: str = ""


class KindTrials:
    def __init__(self, machine: Machine, site: Site, call: AttentionCall, free_bytes: int) -> None:
        self._machine, self._site, self._free_bytes = machine, site, free_bytes - _REFERENCE_ROOM
        self._call = call.unpacked(empties_containers=False)
        self._cells: dict[str, TimedCell] = {}
        self._kind = CallKind()

    def run(self) -> CallKind | LeftAlone:
        site, kind = self._site, self._kind
        if any(site.bytes_for(key) > self._free_bytes for key in site.functions):
            return LeftAlone("no_room")
        self._judge = Judge(BorrowedTensors(site.case, self._call.operands(), protect=False))
        self._try(COMFY_EXACT)
        if COMFY_EXACT not in self._cells:
            return LeftAlone("unchecked", kind.left_out[COMFY_EXACT])
        is_tiny = self._cells[COMFY_EXACT].card_ms < ROUTING_MS and self._machine.device.is_gpu
        for key in site.backends:
            if key == COMFY_FLAG or not (key == COMFY_EXACT or is_tiny or self._is_far_behind(key)):
                self._try(key)
        # A launch may hide behind the card's other work, so being quick to launch is not enough.
        default_ms = self._cells[COMFY_EXACT].card_ms
        worthy = [key for key, cell in self._cells.items() if key in site.functions or cell.card_ms < default_ms]
        dense = [key for key in worthy if not site.backends[key].density]
        exact = self._choose([key for key in dense if site.backends[key].precision == "exact"])
        best = self._choose(dense)
        kind.before = [COMFY_FLAG] if COMFY_FLAG in self._cells else []
        kind.exact = [] if exact == COMFY_EXACT else [exact]
        kind.dense = [] if site.backends[best].precision == "exact" else [best]
        sparse = [key for key in worthy if key not in dense and self._choose([key, best]) == key]
        kind.sparse = sorted(sparse, key=self._cost_ms)
        kind.call_ms = {key: cell.card_ms for key, cell in self._cells.items()}
        return kind

    def _coarseness(self, key: str) -> tuple[int, ...]:
        backend = self._site.backends[key]
        return bool(backend.density), get_args(Precision).index(backend.precision), key not in self._site.functions

    def _is_far_behind(self, key: str) -> bool:
        rivals = [rival for rival in self._cells if self._coarseness(rival) <= self._coarseness(key)]
        return any(0 < _FAR_BEHIND * self._site.screening_ms(rival) < self._site.screening_ms(key) for rival in rivals)

    def _cost_ms(self, key: str) -> float:
        cell = self._cells[key]
        return max(cell.card_ms, cell.host_ms + (0.0 if key == COMFY_EXACT else ROUTING_MS))

    def _choose(self, keys: list[str]) -> str:
        return CALL_TIES.winner(Candidate(key, self._cost_ms(key), effort=self._coarseness(key)) for key in keys)

    def _try(self, key: str) -> None:
        raise_if_cancelled()
        machine = self._machine
        try:
            machine.note_running(key)
            self._cells[key] = self._measure(key)
        except Exception as error:
            machine.raise_if_fatal(error, [key])
            self._kind.left_out[key] = one_line(failure_cell(error).error, 200)
        finally:
            machine.note_running()

    def _measure(self, key: str) -> TimedCell:
        site, kernel = self._site, self._site.kernel(key, self._call)
        if (needed := max(site.bytes_for(key), kernel.bind(site.case).least_bytes)) > self._free_bytes:
            raise UnsupportedError(f"it needs about {needed // MIB} MiB, and {self._free_bytes // MIB} MiB was free")
        tensors = BorrowedTensors(site.case, self._call.operands(), protect=site.changes_inputs(key))
        trial = Trial(kernel, tensors, self._judge, Timer(self._machine.device, site.case.flops, QUICK_METHOD))
        trial.check(follows_inputs=True)
        rivals = {rival: cell.ranking for rival, cell in self._cells.items()}
        while True:
            so_far = trial.timer.so_far()
            standings = standings_of({**rivals, key: so_far} if so_far else {}, (), QUICK_METHOD.budget)
            if (phase := trial.next_phase(standings.get(key, Standing()))) is None:
                return trial.timer.cell()
            trial.take_turn(phase)
