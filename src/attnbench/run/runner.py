"""From a plan and a supervisor to a result document."""

import dataclasses
import datetime
import time
from collections.abc import Callable, Iterator, Sequence

from ..errors import CannotMeasureError
from ..identity import tool_record
from ..measure.limits import ACCURACY_LIMITS, LIMIT_SLACK
from ..measure.stopping import Method, StoppingRule
from ..measure.timing import RESTED_BELOW_FLOPS
from ..results.document import RESULT_FORMAT, pending_keys
from ..text import JsonDict
from ..workloads.case import Case, case_to_row
from .plan import CPU_SKIP_REASON, Plan, rows_too_slow_for_cpu
from .supervisor import Event, Supervisor


def require_a_backend(supervisor: Supervisor) -> None:
    if not supervisor.working:
        lines = [f"\n  {key}: {s['state']}: {s['reason']}. {s['remedy']}" for key, s in supervisor.states.items()]
        raise CannotMeasureError("none of the chosen backends works here." + "".join(lines))


def _method_record(method: Method, supervisor: Supervisor) -> JsonDict:
    rule = StoppingRule()
    return {
        "warmup": method.warmup,
        "iters": method.iters,
        "stopping_rule": {"noise_target": rule.noise_target, "wall_limit_ms": rule.wall_limit_ms},
        "rested_below_flops": RESTED_BELOW_FLOPS,
        "seed": method.seed,
        "thresholds": {name: dataclasses.asdict(limits) for name, limits in ACCURACY_LIMITS.items()},
        "threshold_slack": LIMIT_SLACK,
        "comfyui": supervisor.setup.comfyui.rule,
        "max_vram_gib": supervisor.setup.max_vram,
        "idle_load_percent": supervisor.monitor.idle_load,
        "date": datetime.datetime.now(datetime.timezone.utc).date().isoformat(),
        "elapsed_s": 0.0,
    }


def new_document(plan: Plan, method: Method, supervisor: Supervisor) -> JsonDict:
    baseline = "xformers" if supervisor.xformers_is_default else "sdpa"
    rows = [{**case_to_row(case), "baseline": baseline} for case in plan.cases]
    built_in = plan.cases[: plan.built_in_rows]
    if supervisor.env["device"] == "cpu" and built_in:
        speeds = supervisor.speeds(built_in)
        for index in rows_too_slow_for_cpu(built_in, speeds, method):
            rows[index]["skip"] = CPU_SKIP_REASON
    return {
        "format": RESULT_FORMAT,
        "complete": False,
        "tool": tool_record(),
        "method": _method_record(method, supervisor),
        "env": supervisor.env,
        "backends": supervisor.states,
        "configs": rows,
    }


def pending_cells(document: JsonDict) -> dict[int, list[str]]:
    return {index: keys for index, row in enumerate(document["configs"]) if (keys := pending_keys(document, row))}


def record_event(document: JsonDict, event: Event) -> None:
    row = document["configs"][event.row]
    if event.kind == "cell":
        row[event.key] = event.cell
    elif event.kind == "comfy_sdpa":
        row["comfy_sdpa"] = event.key
        if row["baseline"] != "xformers":
            row["baseline"] = event.key


def measure_document(
    document: JsonDict, cases: Sequence[Case], method: Method, supervisor: Supervisor, show: Callable[[Event], None]
) -> None:
    """Fill in a document that no file backs."""
    began = time.monotonic()
    for event in supervisor.measure(cases, pending_cells(document), method):
        record_event(document, event)
        show(event)
    document["complete"] = True
    document["method"]["elapsed_s"] = round(time.monotonic() - began, 1)


def careful_events(
    document: JsonDict, cases: Sequence[Case], method: Method, supervisor: Supervisor, save: Callable[[], None]
) -> Iterator[Event]:
    """Resume one cell at a time, naming each in the file first.

    A kernel that takes the whole machine down leaves no record; this way the next resume gets past it.
    """
    row, keys = next(iter(pending_cells(document).items()), (0, []))
    for key in keys:
        if document.get("in_flight") == [row, key]:
            error = "the machine or the run died in this cell, on a resume as before"
            yield Event("cell", row, key, {"status": "crashed", "error": error})
            continue
        document["in_flight"] = [row, key]
        save()
        yield from supervisor.measure(cases, {row: [key]}, method)
    document.pop("in_flight", None)
