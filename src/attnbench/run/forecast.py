"""How long cells will take."""

import dataclasses
import statistics

from ..backends.registry import BACKENDS
from ..measure.messages import Finished
from ..measure.method import Budget, Method
from ..results.cells import TimedCell
from ..results.result import Row
from ..workloads.case import Case
from .supervisor import Supervisor

_PROBE = Case(1, 8, 16384, 128)  # shortened where every row is smaller
_FEW_CALLS = Method(warmup=1, iters=2, budget=Budget(shared_above_ms=0.0))  # and no blocks
_CELL_OVERHEAD_S = 0.1
_CALL_OVERHEAD_S = 0.001  # its check


class Forecast:
    """From each kernel's rate on its largest row so far."""

    def __init__(self, rows: list[Row], method: Method) -> None:
        self.cases, self._method = [row.case for row in rows], method
        self._known: dict[tuple[str, str], tuple[float, float]] = {}  # FLOPs and seconds, by kernel and dtype
        self._is_behind: dict[str, bool] = {}  # on its latest row

    def learn(self, case: Case, key: str, cell: TimedCell) -> None:
        seen = (case.flops, 0.0 if cell.same_as else cell.card_ms / 1000)
        self._known[key, case.dtype] = max(seen, self._known.get((key, case.dtype), seen))
        self._is_behind[key] = cell.stopped == "far_behind"

    def probe(self, supervisor: Supervisor) -> None:
        """Before any row. A user's kernel gets no call beyond its counts, and is taken to be as quick as the others."""
        if supervisor.env["device"] == "cpu":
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

    def seconds_for(self, cells: dict[int, list[str]]) -> float:
        rates = {name: seconds / flops for name, (flops, seconds) in self._known.items()}
        total = 0.0
        for number, keys in cells.items():
            case = self.cases[number]
            others = [rate for (_, dtype), rate in rates.items() if rate and dtype == case.dtype]
            usual = statistics.median(others or [*rates.values()] or [0.0])
            for key in keys:
                call_s = case.flops * rates.get((key, case.dtype), usual)
                if call_s or (key, case.dtype) not in rates:  # a twin costs nothing
                    calls = self._method.usual_calls(call_s, self._is_behind.get(key, False))
                    total += _CELL_OVERHEAD_S + calls * (call_s + _CALL_OVERHEAD_S)
        return total
