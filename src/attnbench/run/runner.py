"""From a plan and a supervisor to a result."""

import dataclasses
import datetime
from collections.abc import Callable, Collection, Iterator

from ..errors import CannotMeasureError
from ..identity import tool_record
from ..measure.limits import ACCURACY_LIMITS, LIMIT_SLACK
from ..measure.messages import Disturbed, Event, Finished, SdpaChosen
from ..measure.method import Method
from ..policy.attention import starting_defaults
from ..policy.version import version_text
from ..results.cells import FailedCell, TimedCell
from ..results.result import MethodRecord, Result, Row
from ..workloads.models import MODELS
from .plan import CPU_SKIP_REASON, Plan, rows_too_slow_for_cpu
from .supervisor import Supervisor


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
        rested_below_flops=budget.rested_below_flops,
        budget=dataclasses.asdict(budget),
        seed=method.seed,
        thresholds={name: dataclasses.asdict(limits) for name, limits in ACCURACY_LIMITS.items()},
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
    defaults = starting_defaults(supervisor.card, supervisor.xformers_works)
    rows = [Row(case, defaults) for case in plan.cases]
    built_in = plan.cases[: plan.built_in_rows]
    if supervisor.env["device"] == "cpu" and built_in:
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


def pending_events(
    result: Result, method: Method, supervisor: Supervisor, among: Collection[str] | None = None
) -> Iterator[Event]:
    yield from supervisor.measure(result.rows, result.pending_cells(among), method)
    if not (result.pace or method.check_only):  # now, while the driver catches up with the last cells
        dtypes = {result.method.dtype or supervisor.dtype_of(model) for model in MODELS.values()}
        result.pace = supervisor.pace(sorted(dtypes), method.budget)
    yield from supervisor.monitor.late_warnings(waits=True)


def careful_events(
    result: Result, method: Method, supervisor: Supervisor, among: Collection[str], save: Callable[[], None]
) -> Iterator[Event]:
    """Resume one cell at a time, naming each in the file first.

    A kernel that takes the whole machine down leaves no record; this way the next resume gets past it.
    """
    row, keys = next(iter(result.pending_cells(among).items()), (0, []))
    for key in keys:
        if result.in_flight == (row, key):
            error = "the machine or the run died in this cell, on a resume as before"
            yield Finished(row, key, FailedCell("crashed", error))
            continue
        result.in_flight = (row, key)
        save()
        yield from supervisor.measure(result.rows, {row: [key]}, method)
    result.in_flight = None
