"""One self-contained HTML page."""

import base64
import hashlib
import json
import re
from collections.abc import Sequence

from ..analysis.advice import NO_SWITCH
from ..analysis.compare import OLD_FILE_NOTE
from ..analysis.runs import CLEAR_LEAD, Run, SlimCell
from ..backends.registry import BACKENDS
from ..results.cells import CELL_STATUSES, CELL_WARNINGS, FAILED_STATUSES, UNSTEADY_WARNINGS, TimedCell
from ..results.legacy import OLD_CARD_SIZES, OLD_ERROR_STATUSES
from ..results.naming import MARKETED_SIZES
from ..results.reader import MAX_ROWS, RESULT_LIMIT_MIB
from ..results.result import RESULT_FORMAT
from ..results.serial import RECORD_FIELDS, TIME_RANGE_MS
from ..text import MAX_NESTING, JsonDict
from ..workloads.case import DTYPE_BYTES, DTYPE_NAMES, OPTIONAL_CALL_DEFAULTS, case_to_row
from .assets import PAGE_SCRIPTS, PAGE_STYLE, PAGE_TEMPLATE


def _shared_rules() -> JsonDict:
    """The page's reader works from the same tables as ours."""
    return {
        "format": RESULT_FORMAT,
        "limitMib": RESULT_LIMIT_MIB,
        "maxNesting": MAX_NESTING,
        "maxRows": MAX_ROWS,
        "timeRange": TIME_RANGE_MS,
        "times": [name for name, kind, _ in RECORD_FIELDS[TimedCell] if kind == "Time"],
        "figures": [name for name, kind, _ in RECORD_FIELDS[TimedCell] if kind == "Amount"],
        "statuses": CELL_STATUSES,
        "failed": FAILED_STATUSES,
        "unsteady": sorted(UNSTEADY_WARNINGS, reverse=True),
        "clearLead": CLEAR_LEAD,
        "warnings": CELL_WARNINGS,
        "callDefaults": OPTIONAL_CALL_DEFAULTS,
        "dtypes": list(DTYPE_BYTES),
        "dtypeNames": DTYPE_NAMES,
        "marketedSizes": MARKETED_SIZES,
        "oldCardSizes": OLD_CARD_SIZES,
        "oldErrorStatuses": OLD_ERROR_STATUSES,
        "oldNote": OLD_FILE_NOTE,
        "noSwitch": NO_SWITCH,
        "switches": [[key, backend.switch and backend.switch.how] for key, backend in BACKENDS.items()],
    }


def _packed_cell(key: str, cell: SlimCell) -> list[object]:
    """The order that unpackCell in reader.js reads."""
    if cell.status != "ok":
        return [key, cell.status, cell.error]
    figures = (cell.median_ms, cell.gpu_ms, cell.queued_ms, cell.tflops, cell.extra_vram_mib, cell.rel_l2)
    return [key, "ok", *figures, cell.warnings, int(cell.kernel_only)]


def _packed_run(run: Run) -> JsonDict:
    rows = [
        {**case_to_row(row.case), "baseline": row.baseline, "skip": row.skip}
        | {"cells": [_packed_cell(key, cell) for key, cell in row.cells.items()]}
        for row in run.rows
    ]
    backends = [[key, s.get("state"), s.get("version"), s.get("reason")] for key, s in run.backends.items()]
    return {
        "name": run.name,
        "env": run.env,
        "backends": backends,
        "old": run.is_old,
        "complete": run.complete,
        "rows": rows,
    }


def _script_safe_json(value: object) -> str:
    return json.dumps(value, separators=(",", ":")).replace("<", "\\u003c")


def report_page(runs: Sequence[Run]) -> str:
    script = '"use strict";\n' + "\n".join(PAGE_SCRIPTS)
    parts = {
        "STYLE": PAGE_STYLE,
        "SCRIPT": script,
        "SCRIPT_HASH": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        "RULES": _script_safe_json(_shared_rules()),
        "RUNS": "[\n" + ",\n".join(_script_safe_json(_packed_run(run)) for run in runs) + "\n]",
    }
    # One pass, so that a label which looks like a slot is never filled.
    return re.sub(r"\{\{(\w+)\}\}", lambda slot: parts[slot[1]], PAGE_TEMPLATE)
