"""A comparison as a terminal table, Markdown, CSV or JSON."""

import csv
import functools
import io
import itertools
import json
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...advice.answers import Answer, answers_of
from ...advice.chooser import Chooser
from ...advice.compare import cell_changes, compare_results
from ...base.privacy import shareable
from ...base.text import JsonDict, one_line
from ...base.units import figure
from ...catalogue.notes import Note
from ...catalogue.suites import shown_label
from ...results.cells import Cell, FailedCell
from ...results.result import Result
from .answer_lines import ANSWER_HEADER, answer_rows, shared_notes
from .console import markdown_table, markdown_text, text_table, wrapped
from .notes import note_texts
from .verdict_text import file_verdicts, overall_verdict
from .wording import comfyui_text, how_to_get

_CSV_HEADER = (
    "file,gpu,label,batch,heads,seq,head_dim,dtype,backend,status,median_ms,"
    "gpu_ms,queued_ms,tflops,extra_vram_mib,rel_l2,speedup,verdict,kv_len,layout,warnings,error,rank_ms,rank_error"
)
_FASTEST_OF_EACH = "fastest of each"
_CELLS_SHOWN = 15
_SAID_FOR_EACH_FILE = ("no_advice_for", "for_models", "fails_large_values")
OLD_FILE_NOTE = (
    "the old tool checked no output; its gains are over an unknown SDPA kernel, which can be far slower than "
    "ComfyUI's default; its sa3 times are kernel-only"
)


class _Section(NamedTuple):
    heading: str
    table: Sequence[Sequence[str]] = ()  # its first row is its header
    caveats: Sequence[str] = ()
    notes: Sequence[str] = ()


@functools.lru_cache(maxsize=4096)
def _spreadsheet_text(value: str) -> str:
    text = one_line(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def _csv_figures(cell: Cell) -> tuple[list[float | None], list[str], str]:
    """Return its figures, its marks and its error."""
    if isinstance(cell, FailedCell):
        return [None] * 6, [], shareable(cell.error)
    marks = [*cell.warnings, *(mark for mark in ("unchecked", "kernel_only") if getattr(cell, mark))]
    if cell.density:
        marks.append("sparse")
    return [cell.median_ms, cell.gpu_ms, cell.queued_ms, cell.tflops, cell.extra_vram_mib, cell.rel_l2], marks, ""


def comparison_csv(runs: Sequence[Result]) -> Iterator[str]:
    yield _CSV_HEADER + "\n"
    for run in runs:
        buffer = io.StringIO()
        # Quoted throughout, so that a spreadsheet which splits on semicolons finds no formula inside a label.
        writer = csv.writer(buffer, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
        source = [_spreadsheet_text(run.name), _spreadsheet_text(run.env.gpu)]
        for row, key, _, change in cell_changes(runs[0], run):
            case, cell = row.case, row.cells[key]
            figures, marks, error = _csv_figures(cell)
            writer.writerow(
                [
                    *source,
                    *(_spreadsheet_text(case.label), case.batch, case.heads, case.seq, case.head_dim, case.dtype),
                    *(_spreadsheet_text(key), cell.status, *figures),
                    *((round(change.speedup, 4), change.verdict) if change else (None, None)),
                    *(case.key_len, case.layout, _spreadsheet_text(" ".join(marks)), _spreadsheet_text(error)),
                    *((None, None) if isinstance(cell, FailedCell) else (cell.rank_ms, cell.rank_error)),
                ]
            )
        yield buffer.getvalue()


def _answer_entries(choosers: Sequence[Chooser], answers: Sequence[Sequence[Answer]]) -> Iterator[JsonDict]:
    for chooser, own in zip(choosers, answers, strict=True):
        for model, advice in {answer.model: answer.advice for answer in own}.items():
            if model and advice:
                best, source = advice.best, {"file": chooser.result.name, "model": model, "verdict": advice.verdict}
                setting = {"backend": best and best.backend, "how": best and how_to_get(best)}
                yield source | setting | {"step_gain": best and best.step_gain, "with_node": advice.node_facts()}


def comparison_json(choosers: Sequence[Chooser]) -> Iterator[str]:
    runs, answers = [chooser.result for chooser in choosers], list(map(answers_of, choosers))
    comparison = compare_results(choosers, answers) | {"answers": list(_answer_entries(choosers, answers))}
    comparison["files"] = [
        file | ({"note": OLD_FILE_NOTE} if file["unchecked"] else {}) for file in comparison["files"]
    ]
    verdict = overall_verdict(choosers, file_verdicts(choosers, comparison))
    cells: list[JsonDict] = [
        {"file": run.name, "label": row.case.label, "backend": key}
        | {"speedup": change.speedup, "basis": change.basis, "verdict": change.verdict}
        for run in runs[1:]
        for row, key, _, change in cell_changes(runs[0], run)
        if change
    ]
    pieces = json.JSONEncoder(indent=1).iterencode(
        {"verdict": verdict.text, "verdict_code": verdict.code, **comparison, "cells": cells}
    )
    while batch := "".join(itertools.islice(pieces, 10_000)):
        yield batch
    yield "\n"


def _ratio(entry: JsonDict | None) -> str:
    return f"{entry['speedup']:.2f}x ({entry['rows']})" if entry else "-"


class _Advised(NamedTuple):
    file_name: str
    settings: dict[str, tuple[str, str]]  # by model


def _answer_sections(
    choosers: Sequence[Chooser], answers: Sequence[Sequence[Answer]], every_cell: bool
) -> Iterator[_Section]:
    """A file with the first one's models lists only the settings that differ. A note is not repeated."""
    first: _Advised | None = None
    said: set[Note] = set()
    for chooser, own in zip(choosers, answers, strict=True):
        name = chooser.result.name
        if chooser.damage:
            yield _Section(f"{name} is damaged, so no advice is given from it", notes=[chooser.damage])
        elif chooser.result.env.is_cpu:
            yield _Section(f"{name} was measured on a CPU, so it gives no advice for a graphics card")
        elif own:
            heading, table = f"What to use from {name}, for {comfyui_text(chooser.comfyui)}", answer_rows(own)
            before, notes = shared_notes(own)
            new_notes = note_texts(note for note in notes if note not in said or note.kind in _SAID_FOR_EACH_FILE)
            said.update(notes)
            settings = {model: (use, setting) for model, use, _, setting in table}
            if first and table and settings.keys() == first.settings.keys():
                table = [line for line in table if settings[line[0]] != first.settings[line[0]]]
                heading += f": the same settings as from {first.file_name}{', except these' if table else ''}"
            elif table and not (first or every_cell):
                first = _Advised(name, settings)
            yield _Section(heading, [ANSWER_HEADER, *table] if table else (), note_texts(before), new_notes)


def _changed_cells(reference: Result, run: Result, every_cell: bool) -> list[list[str]]:
    lines: list[tuple[int, list[str]]] = []  # each with its urgency, since only the first may be shown
    for row, key, before, change in cell_changes(reference, run):
        if change and (every_cell or change.verdict != "same"):
            urgency = 0 if change.verdict == "unclear" else 1
            lines.append((urgency, [shown_label(row.case), key, f"{change.speedup:.2f}x", change.verdict]))
        elif before and before.status != (now := row.cells[key].status) and {before.status, now} != {"ok", "skipped"}:
            lines.append((2, [shown_label(row.case), key, "-", f"was {before.status}, is {now}"]))
    if not every_cell:
        lines.sort(key=lambda entry: -entry[0])
    return [["row", "kernel", "speed-up", "verdict"], *(line for _, line in lines)]


def _file_note(run: Result, is_reference: bool) -> str:
    notes = {"reference": is_reference, "unfinished": not run.complete, f"unchecked: {OLD_FILE_NOTE}": run.is_old}
    return "; ".join(note for note, applies in notes.items() if applies)


def _file_row(chooser: Chooser, is_reference: bool) -> list[str]:
    run, score = chooser.result, chooser.score
    scores = [f"{figure(score.tflops)} ({score.kernel})", figure(score.default_tflops)] if score else ["-", "-"]
    return [run.name, run.env.card_title, *scores, _file_note(run, is_reference)]


def _ratio_sections(
    against: str, found: dict[tuple[str | None, str], JsonDict], main_keys: set[str], every_cell: bool
) -> Iterator[_Section]:
    keys = sorted(dict.fromkeys(key for _, key in found), key=lambda key: key != _FASTEST_OF_EACH)
    overall = [[key, _ratio(found[None, key]), *map(str, found[None, key]["verdicts"].values())] for key in keys]
    header = ["kernel", "speed-up", "faster", "slower", "same", "unclear"]
    yield _Section(f"{against}: speed-up (rows in common); above 1 is faster", [header, *overall])
    keys = [key for key in keys if every_cell or key in main_keys or key == _FASTEST_OF_EACH]
    any_moved = any(found[None, key]["verdicts"][verdict] for key in keys for verdict in ("faster", "slower"))
    models = [model for model in dict.fromkeys(model for model, _ in found) if model]
    if len(models) > 1 and (every_cell or any_moved):
        ratios = [[model, *(_ratio(found.get((model, key))) for key in keys)] for model in models]
        yield _Section(f"{against}: by model", [["model", *keys], *ratios])


def _sections(choosers: Sequence[Chooser], every_cell: bool) -> Iterator[_Section]:
    runs, answers = [chooser.result for chooser in choosers], list(map(answers_of, choosers))
    comparison = compare_results(choosers, answers)
    verdicts = file_verdicts(choosers, comparison)
    yield _Section(overall_verdict(choosers, verdicts).text)
    files = [_file_row(chooser, chooser is choosers[0]) for chooser in choosers]
    yield _Section("Files; scores are TFLOPS, attention only", [["file", "card", "score", "default", "note"], *files])
    entries: dict[str, dict[tuple[str | None, str], JsonDict]] = {run.name: {} for run in runs}
    for entry in comparison["summary"] + comparison["models"]:
        entries[entry["file"]][entry.get("model"), entry["backend"]] = entry
    for entry in comparison["best_against_best"]:
        entries[entry["file"]][entry.get("model"), _FASTEST_OF_EACH] = entry
    advised = {entry["backend"] for entry in _answer_entries(choosers, answers)}
    for run, file, verdict in zip(runs[1:], comparison["files"][1:], verdicts, strict=True):
        found, against = entries[run.name], f"{run.name} against {runs[0].name}"
        if len(runs) > 2:
            yield _Section(f"{against}: {verdict.text}")
        if not found:
            yield _Section(f"{against}: no row is ok in both")
        else:
            yield from _ratio_sections(against, found, advised, every_cell)
        # Between two cards every cell differs; between two runs on one card, the few that do are the answer.
        if every_cell or (len(runs) == 2 and run.env.card_title == runs[0].env.card_title):
            header, *changed = _changed_cells(runs[0], run, every_cell)
            shown = changed if every_cell else changed[:_CELLS_SHOWN]
            more = [f"And {len(changed) - len(shown)} more, which --cells lists."] if shown != changed else []
            if changed:
                heading = f"{against}: {'cells' if every_cell else 'cells that are not the same'}"
                yield _Section(heading, [header, *shown], notes=more)
        if differences := [[name, *(str(v or "-") for v in values)] for name, values in file["differences"].items()]:
            yield _Section(f"{against}: what differs", [["", runs[0].name, run.name], *differences])
    yield from _answer_sections(choosers, answers, every_cell)


def comparison_table(choosers: Sequence[Chooser], every_cell: bool) -> Iterator[str]:
    def paragraphs(texts: Sequence[str]) -> list[str]:
        return [line for text in texts for line in wrapped(text, "  ")]

    for heading, table, caveats, notes in _sections(choosers, every_cell):
        yield "\n".join([one_line(heading), *paragraphs(caveats), *text_table(table), *paragraphs(notes), "", ""])


def comparison_markdown(choosers: Sequence[Chooser], every_cell: bool) -> Iterator[str]:
    for number, (heading, table, caveats, notes) in enumerate(_sections(choosers, every_cell)):
        blocks = [f"### {markdown_text(heading)}" if number else markdown_text(heading), *map(markdown_text, caveats)]
        blocks += ["\n".join(markdown_table(table)), *map(markdown_text, notes)]
        yield "".join(f"{block}\n\n" for block in blocks if block)
