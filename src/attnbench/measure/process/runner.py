"""From a plan and a supervisor to a result, with a second look at the cells that leave an answer in doubt."""

import dataclasses
import datetime
import math
from collections.abc import Callable, Container, Iterable, Iterator

from ...base.errors import CannotMeasureError
from ...base.identity import tool_record
from ...catalogue.comfyui.routing import starting_defaults
from ...catalogue.comfyui.settings import half_dtypes
from ...catalogue.comfyui.version import version_text
from ...catalogue.limits import ACCURACY_LIMITS, LIMIT_SLACK
from ...catalogue.models.registry import MODELS
from ...results.cells import FAILED_STATUSES, Cell, FailedCell, TimedCell
from ...results.result import MethodRecord, Result, Row
from ..method import Method
from .messages import Disturbed, Event, Finished, SdpaChosen
from .plan import CPU_SKIP_REASON, Plan, rows_too_slow_for_cpu
from .race import far_behind, is_minor_row
from .supervisor import Supervisor

_PATIENCE = 4  # times a cell's usual limit of time


def require_a_backend(supervisor: Supervisor) -> None:
    if not supervisor.working:
        lines = [f"\n  {key}: {s.state}: {s.reason}. {s.remedy}" for key, s in supervisor.states.items()]
        raise CannotMeasureError("none of the chosen backends works here." + "".join(lines))


def _method_record(plan: Plan, method: Method, supervisor: Supervisor) -> MethodRecord:
    budget, comfyui = method.budget, supervisor.setup.comfyui
    return MethodRecord(
        warmup=method.warmup,
        iters=method.iters,
        stopping_rule={"noise_target": budget.error_target / 2, "wall_limit_ms": budget.wall_limit_ms},
        budget=dataclasses.asdict(budget),
        raced=method.races,
        seed=method.seed,
        thresholds={name: limits._asdict() for name, limits in ACCURACY_LIMITS.items()},
        threshold_slack=LIMIT_SLACK,
        kernels=supervisor.own_kernels,
        precision=supervisor.setup.precision if supervisor.own_kernels else None,
        comfyui=comfyui.rule,
        comfyui_version=version_text(comfyui.version) or None,
        comfyui_origin=comfyui.origin,
        dtype=plan.dtype,
        max_vram_gib=supervisor.setup.max_vram,
        idle_load_percent=supervisor.monitor.idle_load,
        date=datetime.datetime.now(datetime.timezone.utc).date().isoformat(),
        elapsed_s=0.0,
    )


def new_result(plan: Plan, method: Method, supervisor: Supervisor) -> Result:
    defaults = starting_defaults(supervisor.env.card, supervisor.xformers_works)
    rows = [Row(case, defaults, for_answers=number in plan.answer_rows) for number, case in enumerate(plan.cases)]
    built_in = plan.cases[: plan.built_in_rows]
    if supervisor.env.is_cpu and built_in:
        for index in rows_too_slow_for_cpu(built_in, supervisor.speeds(built_in), method):
            rows[index].skip = CPU_SKIP_REASON
    return Result(supervisor.env, supervisor.states, rows, _method_record(plan, method, supervisor), tool_record())


def record_event(result: Result, event: Event) -> None:
    if isinstance(event, SdpaChosen):
        row = result.rows[event.row]
        row.defaults = row.defaults.with_sdpa(event.key)
    elif isinstance(event, Disturbed):
        cells = result.rows[event.row].cells
        for key, cell in result.rows[event.row].timed().items():
            if event.key in (key, cell.same_as) and "gpu_busy" not in cell.warnings:
                cells[key] = dataclasses.replace(cell, warnings=(*cell.warnings, "gpu_busy"))
    elif isinstance(event, Finished) and isinstance(event.outcome, TimedCell | FailedCell):
        # In the backends' order, whichever finished first, so that a tie falls the same way in the saved file.
        cells = {**result.rows[event.row].cells, event.key: event.outcome}
        result.rows[event.row].cells = {key: cells[key] for key in (*result.backends, *cells) if key in cells}


def _raced_events(
    result: Result, number: int, keys: list[str], method: Method, supervisor: Supervisor
) -> Iterator[Event]:
    row = result.rows[number]
    skipped = far_behind(result.rows, row, keys, half_dtypes(result.env.card, result.env.is_windows))
    method = dataclasses.replace(method, is_brief=is_minor_row(row))
    yield from supervisor.measure(result.rows, {number: [key for key in keys if key not in skipped]}, method)
    defaults = (row.defaults.kernel, row.defaults.sdpa)
    needed = [key for key, cell in skipped.items() if cell.behind not in row.timed() or key in defaults]
    yield from supervisor.measure(result.rows, {number: needed}, method)
    yield from (Finished(number, key, cell) for key, cell in skipped.items() if key not in needed)


def pending_events(
    result: Result, method: Method, supervisor: Supervisor, pending: dict[int, list[str]]
) -> Iterator[Event]:
    """The caller records each event in `result` before it takes the next."""
    for number, keys in supervisor.by_worker(pending):
        if own := [key for key in keys if key not in result.rows[number].cells]:
            if method.races:
                yield from _raced_events(result, number, own, method, supervisor)
            else:
                yield from supervisor.measure(result.rows, {number: own}, method)
    if not (result.pace or method.check_only):  # now, while the driver catches up with the last cells
        dtypes = {result.method.dtype or supervisor.dtype_of(model) for model in MODELS.values()}
        result.pace = supervisor.pace(sorted(dtypes), method.budget)
    yield from supervisor.monitor.late_warnings(waits=True)


def careful_events(
    result: Result, method: Method, supervisor: Supervisor, pending: dict[int, list[str]], save: Callable[[], None]
) -> Iterator[Event]:
    """Resume one cell at a time, naming each in the file first.

    A kernel that takes the whole machine down leaves no record; this way the next resume gets past it.
    """
    row, keys = next(iter(pending.items()), (0, []))
    for key in keys:
        if result.in_flight == (row, key):
            error = "the machine or the run died in this cell, on a resume as before"
            yield Finished(row, key, FailedCell("crashed", error))
            continue
        result.in_flight = (row, key)
        save()
        yield from supervisor.measure(result.rows, {row: [key]}, method)
    result.in_flight = None


def unsteady_rivals(row: Row) -> list[tuple[Row, str]]:
    """Where a row's own fastest kernel is the answer, find the unsteady cells that could change it."""
    dense = {key: cell for key, cell in row.timed().items() if not (cell.density or cell.same_as)}
    to_beat_ms = min((cell.card_ms * (1 + cell.doubt) for cell in dense.values()), default=0.0)
    close = [key for key, cell in dense.items() if cell.card_ms * (1 - cell.doubt) <= to_beat_ms]
    return [(row, key) for key in close if len(close) > 1 and not dense[key].is_steady]


def twins_of(row: Row, key: str) -> list[str]:
    """Name the backends that share its measurement, itself among them."""
    original = row.cells[key].same_as or key
    return [other for other, cell in row.cells.items() if (cell.same_as or other) == original]


def cells_to_repeat(
    result: Result,
    doubtful: Iterable[tuple[Row, str]],
    repeated: Container[tuple[int, str]],
    method: Method,
    card_stays_busy: bool,
) -> dict[int, list[str]]:
    """Pick the cells that were skipped, or that another measurement can narrow. Fixed counts ask for no error bar."""

    def can_narrow(cell: TimedCell) -> bool:
        is_wide = not (method.budget.is_narrow(cell.ranking) or method.has_counts)
        return (is_wide or not cell.is_steady) and not (card_stays_busy and "gpu_busy" in cell.warnings)

    numbers = {id(row.cells): number for number, row in enumerate(result.rows)}
    wanted: dict[int, set[str]] = {}
    for row, key in doubtful:
        cell, number = row.cells[key], numbers[id(row.cells)]
        if (number, key) not in repeated and (not isinstance(cell, TimedCell) or can_narrow(cell)):
            wanted.setdefault(number, set()).update(twins_of(row, key))
    return {number: [key for key in result.rows[number].cells if key in wanted[number]] for number in sorted(wanted)}


def _tells_more(new: Cell, old: Cell) -> bool:
    """The narrower interval wins, and never the shorter time. A fault always counts."""
    if not isinstance(old, TimedCell):
        return True
    return new.doubt < old.doubt if isinstance(new, TimedCell) else new.status in FAILED_STATUSES


def second_look_events(
    result: Result, wanted: dict[int, list[str]], method: Method, supervisor: Supervisor
) -> Iterator[Event]:
    """`result` changes only when they are over, so a run that is stopped here loses no cell."""
    rows = [
        dataclasses.replace(row, cells={key: cell for key, cell in row.cells.items() if key not in wanted.get(n, ())})
        for n, row in enumerate(result.rows)
    ]
    again = dataclasses.replace(result, rows=rows)
    limit_ms = _PATIENCE * method.budget.wall_limit_ms
    budget = dataclasses.replace(method.budget, leaders_within=math.inf, wall_limit_ms=limit_ms)
    for event in pending_events(again, dataclasses.replace(method, budget=budget, races=False), supervisor, wanted):
        record_event(again, event)
        yield event
    for number, keys in wanted.items():
        row, new = result.rows[number], rows[number].cells
        better = [key for key in keys if _tells_more(new[key], row.cells[key])]
        row.cells = row.cells | {twin: new[twin] for key in better for twin in twins_of(row, key)}
