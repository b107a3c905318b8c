"""Which rows a run measures."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ...base.errors import InputError, unknown_name
from ...catalogue.case import Case, parse_shape
from ...catalogue.models.generation import retyped
from ...catalogue.models.record import Model
from ...catalogue.models.registry import MODELS, model_named, popular_models
from ...catalogue.notes import Note
from ...catalogue.suites import SUITES, model_id_of, true_calls
from ...workflows.captures import read_replay
from ...workflows.case_files import read_case_file
from ..method import Method

CPU_BUDGET_S = 45.0
_FP64_FLOPS_PER_S = 1e10  # the reference for gradients visits every pair at this rate
CPU_SKIP_REASON = "skipped on the CPU, to keep the run to about a minute; use a GPU, or name a row with --shape"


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
    answer_rows: range = range(0)  # the popular models' calls
    is_standard: bool = False  # it has the usual rows only, so no user asked about one shape or kernel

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


def _calls_without_rows(cases: Sequence[Case], names: Sequence[str]) -> list[Case]:
    """A model that is newer than CONFIGS gets its true calls."""
    present = set(map(model_id_of, cases))
    absent = {model.id: model for model in map(model_named, names) if model and model.id not in present}
    return [case for model in absent.values() for case in true_calls([model])]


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
    for_answers = [] if selection.is_given or selection.backward else true_calls(popular_models())
    if selection.models and built_in:
        if suite == "standard":
            built_in += _calls_without_rows(built_in, selection.models)
        built_in = _only_models(built_in, selection.models)
    elif selection.models:
        own = _only_models(own, selection.models)
    # The rows of CONFIGS keep their places in the file, though they are measured last.
    answer_rows = range(len(built_in), len(built_in) + len(for_answers))
    cases = [dataclasses.replace(case, backward=selection.backward) for case in built_in + for_answers + own]
    is_standard = suite == "standard" and not own
    plan = Plan(cases, answer_rows.stop, tensor_files, notes, selection.dtype, answer_rows, is_standard)
    return plan.in_dtypes(lambda model: model.dtypes[0])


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
