"""What a run prints before and after it measures."""

import collections
from collections.abc import Container, Sequence
from pathlib import Path

from ...advice.answers import Answer, answers_of, popular_answers
from ...advice.chooser import Chooser
from ...advice.estimate import measured_defaults
from ...advice.winner import Ties, candidates_in
from ...base.text import one_line
from ...base.units import MIB, count_text, duration, figure
from ...catalogue.case import Case
from ...catalogue.comfyui.routing import default_is_sub_quadratic
from ...catalogue.comfyui.settings import half_dtypes
from ...catalogue.comfyui.version import Edition
from ...catalogue.kernels.record import DEFAULT_PRECISION
from ...catalogue.kernels.registry import BACKENDS
from ...catalogue.layout import input_bytes
from ...catalogue.limits import ACCURACY_LIMITS
from ...catalogue.machine import Environment
from ...catalogue.suites import shown_label
from ...measure.process.messages import Prediction
from ...results.cells import CELL_WARNINGS, FAILED_STATUSES, CellWarning, FailedCell, Failure
from ...results.result import BackendState, Result, Row
from .answer_lines import answer_rows, run_answer_lines
from .console import text_table, wrapped
from .notes import NOTE_TEXTS

_WHY_LEFT_OUT: dict[Failure, str] = {
    "skipped": "those kernels were far behind on like rows. --backends all times them too.",
    "oom": "those calls do not fit this card's free memory. --verbose names them.",
}


def environment_lines(env: Environment) -> list[str]:
    device, torch = f"{env.gpu}, {env.total_mib} MiB", env.torch
    if not env.is_cpu:
        runtime = f"ROCm {env.hip}" if env.hip else f"CUDA {env.cuda_rt}, cuDNN {env.cudnn or 'n/a'}"
        device += f", {env.compute_cap}, driver {env.driver or 'n/a'}"
        torch += f", {runtime}, Triton {env.triton}"
    return text_table([("Device", device), ("Python", f"{env.python} on {env.platform}"), ("torch", torch)])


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


def fixed_count_lines(passes: Sequence[tuple[Sequence[str], float]]) -> list[str]:
    """`passes` holds the kernels and the seconds of each."""
    text = f"With fixed counts this will take about {duration(sum(seconds for _, seconds in passes))}."
    if len(passes) > 1:
        text += f" The old tool's kernels ({', '.join(passes[0][0])}) go first, in about {duration(passes[0][1])}."
    text += " --backends classic times only those. Without --warmup and --iters, the answers come far sooner."
    return wrapped(text, "", "")


def between_passes_lines(path: Path, keys: Sequence[str], seconds: float) -> list[str]:
    text = (
        f"The old tool's kernels are done, and saved in {path}. Next: {', '.join(keys)}, in about "
        f"{duration(seconds)}. Ctrl-C stops and keeps what is saved; --resume goes on later."
    )
    return ["", *wrapped(text, "", ""), ""]


def after_answers_lines(path: Path, seconds: float) -> list[str]:
    return wrapped(
        f"Saved in {path}; Ctrl-C stops here. The rows for this card's score take about {duration(seconds)}.", "", ""
    )


def _row_summary(row: Row) -> list[str]:
    name = shown_label(row.case).removeprefix(f"[{row.group}]").strip() or row.case.shape_text
    timed, fastest = row.timed(), Ties().winner(candidates_in(row))
    failures = [f"{key} {cell.status}" for key, cell in row.cells.items() if cell.status in (*FAILED_STATUSES, "oom")]
    if not fastest:
        return [f"  {name}", "-", "none", "-", "-", "-", ", ".join(failures)]
    best, default = timed[fastest], timed.get(measured_defaults(row).kernel)
    gain = f"{default.card_ms / best.card_ms:.2f}x" if default else "-"
    leaders = [one.name for one in Ties().leaders(candidates_in(row))]
    ties = [key for key in leaders if (timed[key].same_as or key) != (best.same_as or fastest)]
    marks = ", ".join([*(f"ties with {key}" for key in ties if not timed[key].same_as), *best.warnings, *failures])
    figures = [figure(best.card_ms), f"{best.error_share:.1%}", gain]
    return [f"  {name}", figure(default.card_ms if default else None), fastest, *figures, marks]


def _row_table(groups: dict[str, list[Row]], result: Result) -> list[str]:
    """A user who gives shapes is asking about the kernels' own speed."""
    table = [["", "baseline ms", "fastest correct", "ms", "+/-", "speed-up", ""]]
    for group, rows in groups.items():
        table += [[group, "", "", "", "", "", ""], *map(_row_summary, rows)]
    every_row = [row for rows in groups.values() for row in rows]
    left_out = ", ".join(
        dict.fromkeys(row.defaults.kernel for row in every_row if row.defaults.kernel not in row.cells)
    )
    over = ", ".join(dict.fromkeys(key for row in every_row if (key := measured_defaults(row).kernel) in row.cells))
    footer = f"Speed-ups are of attention alone, over ComfyUI's default here: {over}."
    if result.env.is_cpu and not left_out:
        footer = f"Speed-ups are of attention alone, over {over}, on this CPU."
    elif left_out:
        gains = f"Speed-ups are over {over} instead" if over else "There are no speed-ups without it"
        footer = f"--backends left out ComfyUI's default here, {left_out}. {gains}."
    elif default_is_sub_quadratic(result.env, every_row[0].defaults):
        footer = f"Speed-ups are of attention alone, over {over}. {NOTE_TEXTS['sub_quadratic']}"
    return ["", *text_table(table, right=(1, 3, 4, 5), indent=""), *wrapped(footer, "", "")]


def _passes_as_4_bit(cell: FailedCell, result: Result) -> bool:
    is_within = cell.rel_l2 is not None and cell.rel_l2 <= ACCURACY_LIMITS["4-bit"].rel_l2
    return cell.status == "wrong" and is_within and result.method.precision == DEFAULT_PRECISION


def failure_lines(result: Result, statuses: Container[str] = (*FAILED_STATUSES, "oom", "unsupported")) -> list[str]:
    groups: dict[tuple[str, str, str], list[tuple[str, FailedCell]]] = {}
    for row in result.rows:
        for key, cell in row.cells.items():
            if isinstance(cell, FailedCell) and cell.status in statuses:
                kind = key, cell.status, cell.cause or cell.error
                groups.setdefault(kind, []).append((shown_label(row.case), cell))
    lines = []
    for (key, status, _), cells in groups.items():
        label, first = cells[0]
        where = label if len(cells) == 1 else f"{len(cells)} rows, such as {label}"
        remedy = "" if status == "unsupported" else first.remedy
        if key not in BACKENDS and _passes_as_4_bit(first, result):
            remedy += " If it is a 4-bit kernel, give --precision 4bit."
        lines += wrapped(f"{key}: {status} on {where}: {first.error.rstrip('.')}. {remedy}", "  ")
    return ["", "Cells without a time", *lines] if lines else []


def _untimed_lines(result: Result, statuses: Sequence[Failure]) -> list[str]:
    """One line for each status, since these say nothing against a kernel's output."""
    lines = []
    for status in statuses:
        if count := sum(cell.status == status for row in result.rows for cell in row.cells.values()):
            lines += wrapped(f"{count_text(count, 'result')} left out: {_WHY_LEFT_OUT[status]}", "", "")
    return ["", *lines] if lines else []


def _warning_lines(result: Result, shown: Container[str] = CELL_WARNINGS) -> list[str]:
    counts: dict[CellWarning, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for row in result.rows:
        for key, cell in row.timed().items():
            for warning in filter(shown.__contains__, cell.warnings):
                counts[warning][key] += 1
    lines = []
    for warning, keys in counts.items():
        where = ", ".join(f"{key} in {count}" for key, count in keys.items())
        lines += wrapped(f"{warning}: {CELL_WARNINGS.get(warning)} ({where} of {len(result.rows)} rows).", "  ")
    return ["", "Warnings", *lines] if lines else []


def _sparse_lines(result: Result) -> list[str]:
    table = [
        [shown_label(row.case), key, figure(cell.card_ms), f"{cell.density:.0%}"]
        for row in result.rows
        for key, cell in row.timed().items()
        if cell.density
    ]
    if not table:
        return []
    lines = text_table([["row", "kernel", "ms", "blocks kept"], *table], right=(2, 3))
    return ["", "Sparse kernels", *lines, *wrapped(NOTE_TEXTS["sparse"], "  ")]


def _stress_lines(result: Result) -> list[str]:
    rows = [row for row in result.rows if row.group == "stress" and row.cells]
    lines = []
    for key in result.backend_keys if rows else ():
        statuses = [
            (row.cells[key].status, row.case.label.removeprefix("[stress] ")) for row in rows if key in row.cells
        ]
        failed = [f"{status} on {label}" for status, label in statuses if status != "ok"]
        lines += wrapped(
            "; ".join([f"{key}: survives {len(statuses) - len(failed)} of {len(statuses)}", *failed]), "  "
        )
    return ["", "Stress inputs, by kernel", *lines] if lines else []


def _lines_after_answers(chooser: Chooser, edition: Edition, shown: Sequence[Answer]) -> list[str]:
    """These are few, so that the answers stay in view."""
    result, before = chooser.result, {line[0]: line[1::2] for line in answer_rows(shown)}
    lines = _untimed_lines(result, ("oom",)) + failure_lines(result, FAILED_STATUSES)
    lines += _warning_lines(result, ("gpu_busy", "throttled", "low_accuracy"))
    changed = [
        answer
        for answer in popular_answers(chooser)
        if any(line[1::2] != before.get(line[0]) for line in answer_rows([answer]))
    ]
    if changed:
        lines += ["", "A later measurement changed these answers.", *run_answer_lines(chooser, changed, edition, False)]
    return lines


def summary_lines(chooser: Chooser, edition: Edition, verbose: bool, shown: Sequence[Answer] = ()) -> list[str]:
    """The answers come last, where the terminal stops. `shown` are those that the run has given already."""
    if shown and not verbose:
        return _lines_after_answers(chooser, edition, shown)
    result, answers = chooser.result, answers_of(chooser)
    with_rows = [answer for answer in answers if answer.rows]  # a model's calls may all go by another's name
    lines = _stress_lines(result) + _untimed_lines(result, ("skipped",)) + failure_lines(result)
    lines += _warning_lines(result) + _sparse_lines(result)
    if skipped := [row.skip for row in result.rows if row.skip]:
        lines += ["", *wrapped(f"{len(skipped)} of {len(result.rows)} rows were {one_line(skipped[0])}.", "", "")]
    on_cpu = result.env.is_cpu
    own = {a.group: a.rows for a in with_rows if on_cpu or not (a.model and a.is_given)}
    usable = ("fp32", *half_dtypes(result.env.card, chooser.comfyui.windows))
    unused = {a.group: a.rows[0].case.dtype for a in with_rows if a.model and a.rows[0].case.dtype not in usable}
    if unused := {} if on_cpu else unused:
        dtypes = " or ".join(sorted(set(unused.values())))
        note = f"ComfyUI does not compute in {dtypes} on this card, so such rows are saved but give no advice."
        lines += ["", *wrapped(note, "", "")]
    if own := {group: rows for group, rows in own.items() if group not in unused}:
        lines += _row_table(own, result)
    of_models = [answer for answer in answers if answer.is_of_a_model]
    if of_models and on_cpu:
        lines += ["", "A CPU's times do not tell what to set in ComfyUI. For that, run this on a graphics card."]
    elif of_models:
        lines += run_answer_lines(chooser, of_models, edition, verbose)
    return lines


def plan_lines(cases: Sequence[Case], keys: Sequence[str]) -> list[str]:
    rows = [(shown_label(c), c.shape_text, c.dtype, figure(c.flops / 1e9), figure(input_bytes(c) / MIB)) for c in cases]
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
        needs = ", ".join(f"{key} {describe(case, cell)}" for key, cell in cells.items())
        lines += wrapped(f"{shown_label(case)}: {needs}", "  ", "    ")
    return lines
