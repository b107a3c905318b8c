"""One self-contained HTML page."""

import base64
import hashlib
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import get_args

from ...advice.answers import by_standing
from ...advice.chooser import Chooser
from ...base.identity import read_asset
from ...base.privacy import shareable
from ...base.text import JsonDict
from ...catalogue.case import OPTIONAL_CALL_DEFAULTS, case_to_row
from ...catalogue.configs import CONFIGS
from ...catalogue.kernels.registry import BACKENDS
from ...catalogue.models.registry import MODELS
from ...catalogue.notes import WarningNote
from ...catalogue.suites import ROW_REMARKS
from ...results.cells import CELL_WARNINGS, FAILED_STATUSES, UNSTEADY_WARNINGS, Cell, FailedCell
from ...results.reader import MAX_ROWS, RESULT_LIMIT_MIB
from ...results.result import RESULT_FORMAT
from .answer_lines import page_answers

PAGE_TEMPLATE = read_asset("cli/page/page.html")
PAGE_STYLE = read_asset("cli/page/page.css")
PAGE_SCRIPTS = (
    read_asset("cli/page/reader.js"),
    read_asset("cli/page/analysis.js"),
    read_asset("cli/page/charts.js"),
    read_asset("cli/page/runs.js"),
    read_asset("cli/page/board.js"),
    read_asset("cli/page/details.js"),
    read_asset("cli/page/app.js"),
)

PAGE_MARK = "<!-- Written by attnbench report. -->"  # the template holds it
_METHOD_SHOWN = ("iters", "raced", "comfyui", "comfyui_version", "max_vram_gib", "date", "elapsed_s")
_SCRIPT_NAMES = ("bench_windows.py", "bench_linux.py")


def _shared_rules() -> JsonDict:
    """The facts that the page's scripts take from ours."""
    return {
        "kernels": {key: backend.title for key, backend in BACKENDS.items()},
        "flagKernels": [key for key, backend in BACKENDS.items() if backend.switch and backend.switch.flag],
        "models": [model.name for model in MODELS.values()],
        "standardRows": len(CONFIGS),
        "rowRemarks": ROW_REMARKS,
        "format": RESULT_FORMAT,
        "limitMib": RESULT_LIMIT_MIB,
        "maxRows": MAX_ROWS,
        "failed": FAILED_STATUSES,
        "unsteady": list(UNSTEADY_WARNINGS),
        "warnings": CELL_WARNINGS,
        "warningNotes": get_args(WarningNote),
        "callDefaults": OPTIONAL_CALL_DEFAULTS,
    }


def _packed_cell(key: str, cell: Cell) -> list[object]:
    """The order that unpackCell in reader.js reads."""
    if isinstance(cell, FailedCell) and cell.status == "skipped":
        return [key, cell.status, ""]  # the page has one sentence for them all
    if isinstance(cell, FailedCell):
        return [key, cell.status, shareable(cell.error)]
    figures = (
        cell.median_ms,
        cell.gpu_ms,
        cell.rank_ms,
        cell.rank_error,
        cell.tflops,
        cell.extra_vram_mib,
        cell.rel_l2,
    )
    return [key, "ok", *figures, cell.warnings, int(cell.kernel_only), *filter(None, [cell.density])]


def _packed_run(chooser: Chooser, standing: int) -> JsonDict:
    run = chooser.result
    rows = [
        {**case_to_row(row.case), "baseline": row.defaults.kernel, "skip": row.skip}
        | ({"for_answers": True} if row.for_answers else {})
        | {"cells": [_packed_cell(key, cell) for key, cell in row.cells.items()]}
        for row in chooser.rows
    ]
    backends = [[key, s.state, s.version, s.reason and shareable(s.reason)] for key, s in run.backends.items()]
    return {
        "name": run.name,
        "env": run.env.as_json(),
        "method": {name: getattr(run.method, name) for name in _METHOD_SHOWN},
        "standing": standing,
        "backends": backends,
        "old": run.is_old,
        "complete": run.complete,
        "answers": page_answers(chooser),
        "rows": rows,
    }


def _script_safe_json(value: object) -> str:
    return json.dumps(value, separators=(",", ":")).replace("<", "\\u003c")


def script_links_for(page: Path) -> dict[str, str]:
    """To the scripts beside the page or one folder up. A path from further away would show the user's folders."""
    return {name: up + name for name in _SCRIPT_NAMES for up in ("../", "") if (page.parent / up / name).is_file()}


def report_page(choosers: Sequence[Chooser], script_links: dict[str, str]) -> str:
    standings = {id(chooser): place for place, chooser in enumerate(by_standing(choosers))}
    runs = (_script_safe_json(_packed_run(chooser, standings[id(chooser)])) for chooser in choosers)
    script = '"use strict";\n' + "\n".join(PAGE_SCRIPTS)
    parts = {
        "STYLE": PAGE_STYLE,
        "SCRIPT": script,
        "SCRIPT_HASH": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        "RULES": _script_safe_json(_shared_rules() | {"scripts": script_links}),
        "RUNS": "[\n" + ",\n".join(runs) + "\n]",
    }
    # One pass, so that a label which looks like a slot is never filled.
    return re.sub(r"\{\{(\w+)\}\}", lambda slot: parts[slot[1]], PAGE_TEMPLATE)
