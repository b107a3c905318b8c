"""Which rows a run measures, and how long they will take."""

import dataclasses
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ...base.errors import InputError, unknown_name
from ...catalogue.case import Case, parse_shape
from ...catalogue.kernels.registry import BACKENDS
from ...catalogue.models.generation import retyped
from ...catalogue.models.record import Model
from ...catalogue.models.registry import MODELS, model_named
from ...catalogue.notes import Note
from ...catalogue.suites import SUITES, model_id_of
from ...results.cells import TimedCell
from ...results.result import Row
from ...workflows.captures import read_replay
from ...workflows.case_files import read_case_file
from ..method import Budget, Method
from .messages import Finished
from .supervisor import Supervisor

CPU_BUDGET_S = 45.0
_FP64_FLOPS_PER_S = 1e10  # the reference for gradients visits every pair at this rate
CPU_SKIP_REASON = "skipped on the CPU, to keep the run to about a minute; use a GPU, or name a row with --shape"
_PROBE = Case(1, 8, 16384, 128)  # shortened where every row is smaller
_FEW_CALLS = Method(warmup=1, iters=2, budget=Budget(shared_above_ms=0.0))  # it times no blocks
_CELL_OVERHEAD_S = 0.1
_CALL_OVERHEAD_S = 0.001  # each call is checked


@dataclass(frozen=True)
class Selection:
    suite: str | None = None
    models: Sequence[str] | None = None
    shapes: Sequence[str] = ()
    case_file: str | None = None
    replays: Sequence[str] = ()
    backward: bool = False
    dtype: str | None = None

    @property
    def is_given(self) -> bool:
        return bool(self.suite or self.models or self.shapes or self.case_file or self.replays)


@dataclass(frozen=True)
class Plan:
    cases: list[Case]
    built_in_rows: int = 0  # the first rows, which a CPU may skip; a user's own rows always run
    tensor_files: tuple[str, ...] = ()
    notes: list[Note] = field(default_factory=list)
    dtype: str | None = None  # the user's choice for the models' own calls

    def in_dtypes(self, dtype_of: Callable[[Model], str]) -> "Plan":
        """Put the catalogue's calls in the user's dtype, or else in the one that `dtype_of` gives."""
        built_in = [
            retyped(case, self.dtype or dtype_of(MODELS[case.model])) if case.model else case
            for case in self.cases[: self.built_in_rows]
        ]
        return dataclasses.replace(self, cases=built_in + self.cases[self.built_in_rows :])


def _only_models(cases: list[Case], names: Sequence[str]) -> list[Case]:
    present = dict.fromkeys(map(model_id_of, cases))
    wanted = [model.id if (model := model_named(name)) else name.lower() for name in names]
    for name in wanted:
        if name in MODELS and name not in present:
            raise InputError(
                f"--models {name}: these rows have none of that model. Use --suite comfyui --models {name}"
            )
        if name not in present:
            raise unknown_name("model", name, {**MODELS, **present})
    return [case for case in cases if model_id_of(case) in wanted]


def make_plan(selection: Selection) -> Plan:
    own = [parse_shape(text) for text in selection.shapes]
    if selection.case_file is not None:
        own += read_case_file(Path(selection.case_file))
    tensor_files: tuple[str, ...] = ()
    notes: list[Note] = []
    if selection.replays:
        generation, tensor_files = read_replay([Path(path) for path in selection.replays])
        own, notes = own + generation.cases, generation.notes
    suite = (selection.suite or "standard").lower()
    if suite not in SUITES:
        raise unknown_name("suite", suite, SUITES)
    if selection.dtype and suite != "comfyui":
        raise InputError("--dtype is for --suite comfyui. Other rows name their own, as in --shape 1x24x4352x128:bf16")
    built_in = SUITES[suite]() if selection.suite or not own else []
    if selection.models and built_in:
        built_in = _only_models(built_in, selection.models)
    elif selection.models:
        own = _only_models(own, selection.models)
    cases = [dataclasses.replace(case, backward=selection.backward) for case in built_in + own]
    return Plan(cases, len(built_in), tensor_files, notes, selection.dtype).in_dtypes(lambda model: model.dtypes[0])


def cpu_seconds(case: Case, flops_per_s: dict[str, float], method: Method) -> float:
    call_s = case.flops / flops_per_s[case.dtype]
    reference_s = case.flops / _FP64_FLOPS_PER_S if case.backward else 0.2
    return method.usual_calls(call_s) * call_s + reference_s


def rows_too_slow_for_cpu(cases: Sequence[Case], flops_per_s: dict[str, float], method: Method) -> set[int]:
    """The cheapest rows that fit the budget together are kept."""
    seconds = [cpu_seconds(case, flops_per_s, method) for case in cases]
    spent, skipped = 0.0, set()
    for row in sorted(range(len(cases)), key=lambda row: seconds[row]):
        spent += seconds[row]
        if spent > CPU_BUDGET_S:
            skipped.add(row)
    return skipped


class Forecast:
    """Predicts the time left from each kernel's rate on its largest row so far."""

    def __init__(self, rows: list[Row], method: Method) -> None:
        self.cases, self._method = [row.case for row in rows], method
        self._known: dict[tuple[str, str], tuple[float, float]] = {}  # FLOPs and seconds, by kernel and dtype
        self._is_behind: dict[str, bool] = {}  # each kernel's latest row decides

    def learn(self, case: Case, key: str, cell: TimedCell) -> None:
        seen = (case.flops, 0.0 if cell.same_as else cell.card_ms / 1000)
        self._known[key, case.dtype] = max(seen, self._known.get((key, case.dtype), seen))
        self._is_behind[key] = cell.stopped == "far_behind"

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
