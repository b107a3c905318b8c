"""How long a run will take."""

import dataclasses
import statistics

from ...base.units import MIB
from ...catalogue.case import Case
from ...catalogue.kernels.registry import BACKENDS
from ...catalogue.layout import input_bytes, output_bytes
from ...results.cells import Cell, TimedCell
from ...results.result import Result, Row
from ..method import Budget, Method
from .messages import Finished
from .supervisor import Supervisor

_PROBE = Case(1, 8, 16384, 128)  # shortened where every row is smaller
_FEW_CALLS = Method(warmup=1, iters=2, budget=Budget(shared_above_ms=0.0))  # it times no blocks
_TELLING_SHARE = 0.2
_ROW_OVERHEAD_S = 0.25  # as measured beside an H100
_CELL_OVERHEAD_S = 0.02
_CALL_OVERHEAD_S = 0.001  # each call is checked


class Forecast:
    """Predicts the time left from each kernel's rate on its largest row so far."""

    def __init__(self, result: Result, method: Method) -> None:
        self.cases, self._method, self._card_mib = [row.case for row in result.rows], method, result.card_mib
        self.is_for_cpu = result.env.is_cpu
        self._known: dict[tuple[str, str], tuple[float, float]] = {}  # FLOPs and seconds, by kernel and dtype
        self._behind: set[str] = set()
        self._skipped: set[str] = set()
        for row in result.rows:
            for key, cell in row.cells.items():
                self.learn(row.case, key, cell)

    @property
    def has_rates(self) -> bool:
        return bool(self._known)

    def learn(self, case: Case, key: str, cell: Cell) -> None:
        """A row that is far smaller than one before says nothing of a kernel's rate, or of its place."""
        if any(case.flops < _TELLING_SHARE * flops for flops, _ in self._known.values()):
            return
        if cell.status == "skipped":
            self._skipped.add(key)
        elif isinstance(cell, TimedCell):
            seen = (case.flops, 0.0 if cell.same_as else cell.card_ms / 1000)
            self._known[key, case.dtype] = max(seen, self._known.get((key, case.dtype), seen))
            self._skipped.discard(key)
            if cell.stopped == "far_behind":
                self._behind.add(key)
            else:
                self._behind.discard(key)

    def probe(self, supervisor: Supervisor) -> None:
        """Learn rates before any row. A user's kernel gets no extra call, and is taken to be as quick as the others."""
        if supervisor.env.is_cpu:
            self._known = {("sdpa", dtype): (1.0, 1 / rate) for dtype, rate in supervisor.speeds(self.cases).items()}
            return
        tokens = _PROBE.seq * min(1.0, max(case.flops for case in self.cases) / _PROBE.flops) ** 0.5
        probe = dataclasses.replace(_PROBE, seq=max(128, int(tokens)))
        probes = [Row(dataclasses.replace(probe, dtype=dtype)) for dtype in sorted({case.dtype for case in self.cases})]
        keys = [key for key in supervisor.working if key in BACKENDS]
        for event in supervisor.measure(probes, dict.fromkeys(range(len(probes)), keys), _FEW_CALLS):
            if isinstance(event, Finished) and isinstance(event.outcome, TimedCell):
                self.learn(probes[event.row].case, event.key, event.outcome)
        supervisor.monitor.forget_cells()

    def _cell_seconds(self, key: str, call_s: float, flops: float) -> float:
        budget, is_behind = self._method.budget, key in self._behind
        seconds = _CELL_OVERHEAD_S + self._method.usual_calls(call_s, is_behind) * (call_s + _CALL_OVERHEAD_S)
        if is_behind or 1000 * call_s >= budget.long_call_ms:
            return seconds
        lead_in_ms = budget.settle_ms if flops < budget.rested_below_flops else budget.settle_from_rest_ms
        turn_ms = (lead_in_ms + budget.timed_ms) / budget.busy_share
        return seconds + budget.leader_blocks / budget.blocks_per_turn * turn_ms / 1000

    def seconds_for(self, cells: dict[int, list[str]]) -> float:
        budget = self._method.budget
        if self._method.whole_second:
            turn_ms = budget.rest_for_second_ms + budget.settle_ms + budget.whole_second_ms
            return sum(_ROW_OVERHEAD_S + len(keys) * turn_ms / 1000 for keys in cells.values())
        rates = {name: seconds / flops for name, (flops, seconds) in self._known.items()}
        # A kernel's largest row serves for every dtype in which it has none.
        by_kernel = {key: rates[key, dtype] for key, dtype in sorted(self._known, key=self._known.__getitem__)}
        usual = statistics.median([rate for rate in by_kernel.values() if rate] or [0.0])
        total = 0.0
        for number, keys in cells.items():
            case = self.cases[number]
            if self._card_mib and input_bytes(case) + output_bytes(case) > self._card_mib * MIB:
                continue
            timed = (key for key in keys if key not in self._skipped)
            call_s = {key: case.flops * rates.get((key, case.dtype), by_kernel.get(key, usual)) for key in timed}
            cells_s = (self._cell_seconds(key, one, case.flops) for key, one in call_s.items() if one)
            total += _ROW_OVERHEAD_S + sum(cells_s)
        return total
