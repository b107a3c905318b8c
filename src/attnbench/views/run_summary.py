"""What a run prints before and after it measures."""

import collections
from collections.abc import Sequence
from typing import Any

from ..analysis.runs import Run, SlimRow, fastest_key
from ..measure.messages import Prediction
from ..results.cells import CELL_WARNINGS, FailedCell
from ..results.result import BackendState, Result
from ..text import JsonDict, one_line
from ..units import MIB
from ..workloads.case import Case
from ..workloads.layout import input_bytes
from .console import figure, text_table, wrapped


def environment_lines(env: JsonDict) -> list[str]:
    def known(name: str) -> object:
        return env.get(name) or "n/a"

    return text_table(
        [
            ("Device", f"{env['gpu']}, {env['total_mib']} MiB, {env['compute_cap']}, driver {known('driver')}"),
            ("Python", f"{env['python']} on {env['platform']}"),
            ("torch", f"{env['torch']}, CUDA {env['cuda_rt']}, cuDNN {known('cudnn')}, Triton {env['triton']}"),
        ]
    )


def backend_lines(states: dict[str, BackendState], sources: dict[str, str]) -> list[str]:
    """Backends in the same state for the same reason share a line."""
    groups: dict[tuple[str, str], list[str]] = {}
    for key, state in states.items():
        detail = f"{state.version or ''} from {sources.get(key)}" if state.state == "ok" else str(state.reason)
        if state.state == "broken":
            detail += f" {state.remedy}"
        groups.setdefault((state.state, detail.strip()), []).append(key)
    ordered = sorted(groups.items(), key=lambda group: group[0][0] != "ok")
    return [
        line for (state, detail), keys in ordered for line in wrapped(f"{', '.join(keys)}: {state}, {detail}", "  ")
    ]


def _row_summary(row: SlimRow) -> list[str]:
    name = row.case.label.removeprefix(f"[{row.model}]").strip() or row.case.shape_text
    fastest, default = fastest_key(row), row.cells.get(row.baseline)
    default_ms = default.paid_ms if default and default.is_ranked else None
    failures = [f"{key} {cell.status}" for key, cell in row.cells.items() if cell.status not in ("ok", "unsupported")]
    if fastest is None:
        return [f"  {name}", "-", "none", "-", "-", ", ".join(failures)]
    best = row.cells[fastest]
    gain = f"{default_ms / best.paid_ms:.2f}x" if default_ms else "-"
    return [
        f"  {name}",
        figure(default_ms),
        fastest,
        figure(best.paid_ms),
        gain,
        ", ".join([*best.warnings, *failures]),
    ]


def failure_lines(result: Result) -> list[str]:
    groups: dict[tuple[str, str, str], list[tuple[str, FailedCell]]] = {}
    for row in result.rows:
        for key, cell in row.cells.items():
            if isinstance(cell, FailedCell):
                groups.setdefault((key, cell.status, cell.cause or cell.error), []).append((row.case.label, cell))
    lines = []
    for (key, status, _), cells in groups.items():
        label, first = cells[0]
        where = label if len(cells) == 1 else f"{len(cells)} rows, such as {label}"
        remedy = "" if status == "unsupported" else first.remedy
        lines += wrapped(f"{key}: {status} on {where}: {first.error.rstrip('.')}. {remedy}", "  ")
    return ["", "Cells without a time", *lines] if lines else []


def _warning_lines(run: Run) -> list[str]:
    counts: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for row in run.rows:
        for key, cell in row.cells.items():
            for warning in cell.warnings:
                counts[warning][key] += 1
    lines = []
    for warning, keys in counts.items():
        where = ", ".join(f"{key} in {count} of {len(run.rows)} rows" for key, count in keys.items())
        lines += wrapped(f"{warning}: {dict[Any, str](CELL_WARNINGS).get(warning)} ({where}).", "  ")
    return ["", "Warnings", *lines] if lines else []


def _stress_lines(run: Run) -> list[str]:
    rows = [row for row in run.rows if row.model == "stress" and row.cells]
    lines = []
    for key in run.backend_keys if rows else ():
        statuses = [
            (row.cells[key].status, row.case.label.removeprefix("[stress] ")) for row in rows if key in row.cells
        ]
        failed = [f"{status} on {label}" for status, label in statuses if status != "ok"]
        lines += wrapped(
            "; ".join([f"{key}: survives {len(statuses) - len(failed)} of {len(statuses)}", *failed]), "  "
        )
    return ["", "Stress inputs, by kernel", *lines] if lines else []


def _weighted_lines(run: Run) -> list[str]:
    """For a replay: each kernel's time over all the calls, by their counts."""
    if any(not row.case.calls or row.case.model for row in run.rows):
        return []
    totals = []
    for key in run.backend_keys:
        if all(key in row.cells and row.cells[key].is_ranked for row in run.rows):
            totals.append((sum(row.case.calls * row.cells[key].paid_ms for row in run.rows) / 1000, key))
    table = text_table([(key, figure(seconds, " s")) for seconds, key in sorted(totals)], right=[1])
    return ["", "All calls, weighted by their counts (advise --replay names the setting)", *table] if totals else []


def summary_lines(run: Run, result: Result) -> list[str]:
    table = [["", "default ms", "fastest correct", "ms", "speed-up", ""]]
    for model, rows in run.by_model().items():
        if measured := [_row_summary(row) for row in rows if not row.skip]:
            table += [[model, "", "", "", "", ""], *measured]
    lines = text_table(table, right=(1, 3, 4), indent="")
    baselines = ", ".join(dict.fromkeys(row.baseline for row in run.rows))
    footer = (
        f"Times are for one call, queued as a model makes it. Speed-ups are over ComfyUI's default here: {baselines}."
    )
    if any(row.cells and row.baseline not in row.cells for row in run.rows):
        footer += " Add it to --backends to see them."
    if skipped := [row.skip for row in run.rows if row.skip]:
        footer += f" {len(skipped)} of {len(run.rows)} rows were {one_line(skipped[0])}."
    extras = _weighted_lines(run) + _stress_lines(run) + failure_lines(result) + _warning_lines(run)
    return ["", *lines, "", *wrapped(footer, "", ""), *extras]


def plan_lines(cases: Sequence[Case], keys: Sequence[str]) -> list[str]:
    rows = [(c.label, c.shape_text, c.dtype, figure(c.flops / 1e9), figure(input_bytes(c) / MIB)) for c in cases]
    table = text_table([("row", "shape", "dtype", "GFLOP", "inputs MiB"), *rows], right=(3, 4))
    return [f"Plan: {len(cases)} rows", *table, "", *wrapped(f"Backends, where they work: {', '.join(keys)}")]


def prediction_lines(cases: Sequence[Case], predictions: Sequence[dict[str, Prediction | FailedCell]]) -> list[str]:
    def describe(case: Case, cell: Prediction | FailedCell) -> str:
        if isinstance(cell, FailedCell):
            return cell.status
        fits = input_bytes(case) + cell.extra_bytes <= cell.free_bytes
        return figure(cell.extra_bytes / MIB, " MiB") + ("" if fits else " (does not fit)")

    lines = ["", "Predicted attention memory above the inputs, from small probes"]
    for case, cells in zip(cases, predictions, strict=True):
        lines += wrapped(
            f"{case.label}: " + ", ".join(f"{key} {describe(case, c)}" for key, c in cells.items()), "  ", "    "
        )
    return lines
