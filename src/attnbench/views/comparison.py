"""A comparison as a terminal table, Markdown, CSV or JSON."""

import csv
import functools
import io
import json
import re
from collections.abc import Iterator, Sequence

from ..analysis.compare import OLD_FILE_NOTE, cell_changes
from ..analysis.runs import Run
from ..text import JsonDict, one_line
from .console import text_table

_CSV_HEADER = (
    "file,gpu,label,batch,heads,seq,head_dim,dtype,backend,status,median_ms,"
    "gpu_ms,queued_ms,tflops,extra_vram_mib,rel_l2,speedup,verdict,kv_len,layout,warnings,error"
)
_Section = tuple[str, list[list[str]]]  # a heading, and a table whose first row is its header


@functools.lru_cache(maxsize=4096)
def _spreadsheet_text(value: str) -> str:
    text = one_line(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def comparison_csv(runs: Sequence[Run]) -> Iterator[str]:
    yield _CSV_HEADER + "\n"
    for run in runs:
        buffer = io.StringIO()
        # Quoted throughout, so that a spreadsheet which splits on semicolons finds no formula inside a label.
        writer = csv.writer(buffer, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
        source = [_spreadsheet_text(run.name), _spreadsheet_text(str(run.env.get("gpu") or ""))]
        for row, key, _, change in cell_changes(runs[0], run):
            case, cell = row.case, row.cells[key]
            marks = [*cell.warnings, *["unchecked"] * cell.unchecked, *["kernel_only"] * cell.kernel_only]
            writer.writerow(
                [
                    *source,
                    *(_spreadsheet_text(case.label), case.batch, case.heads, case.seq, case.head_dim, case.dtype),
                    *(_spreadsheet_text(key), cell.status, cell.median_ms or None, cell.gpu_ms, cell.queued_ms),
                    *(cell.tflops, cell.extra_vram_mib, cell.rel_l2),
                    *((round(change.speedup, 4), change.verdict) if change else (None, None)),
                    *(case.key_len, case.layout, _spreadsheet_text(" ".join(marks)), _spreadsheet_text(cell.error)),
                ]
            )
        yield buffer.getvalue()


def comparison_json(runs: Sequence[Run], comparison: JsonDict) -> Iterator[str]:
    cells = [
        {"file": run.name, "label": row.case.label, "backend": key}
        | {"speedup": change.speedup, "basis": change.basis, "verdict": change.verdict}
        for run in runs[1:]
        for row, key, _, change in cell_changes(runs[0], run)
        if change
    ]
    yield json.dumps({**comparison, "cells": cells}, indent=1) + "\n"


def _ratio(entry: JsonDict | None) -> str:
    return f"{entry['speedup']:.2f}x ({entry['rows']})" if entry else "-"


def _best_section(comparison: JsonDict) -> _Section:
    table = [["file", "model", "kernel", "gain over the default (rows)"]]
    for file in comparison["files"]:
        for number, (model, best) in enumerate(file["best"].items()):
            kernel = best["backend"] + " (unchecked)" * file["unchecked"] if best else "no steady, correct cell"
            gain = f"{best['gain']:.2f}x ({best['rows']})" if best and best["gain"] else "-"
            table.append(["" if number else file["file"], model, kernel, gain])
    return "Best correct kernel", table


def _changed_cells(reference: Run, run: Run, every_cell: bool) -> list[list[str]]:
    table = [["row", "kernel", "speed-up", "verdict"]]
    for row, key, before, change in cell_changes(reference, run):
        if change and (every_cell or change.verdict != "same"):
            table.append([row.case.label, key, f"{change.speedup:.2f}x", change.verdict])
        elif before and before.status != row.cells[key].status:
            table.append([row.case.label, key, "-", f"was {before.status}, is {row.cells[key].status}"])
    return table


def _sections(runs: Sequence[Run], comparison: JsonDict, every_cell: bool) -> Iterator[_Section]:
    files = [["file", "card", "note"]]
    for run in runs:
        notes = ["reference"] * (run is runs[0]) + ["unfinished"] * (not run.complete)
        files.append([run.name, run.card, "; ".join(notes + [f"unchecked: {OLD_FILE_NOTE}"] * run.is_old)])
    yield "Files", files
    yield _best_section(comparison)
    entries: dict[str, dict[tuple[str | None, str], JsonDict]] = {run.name: {} for run in runs}
    for entry in comparison["summary"] + comparison["models"]:
        entries[entry["file"]][entry.get("model"), entry["backend"]] = entry
    for entry in comparison["best_against_best"]:
        entries[entry["file"]][entry.get("model"), "best of each"] = entry
    for run, file in zip(runs[1:], comparison["files"][1:], strict=True):
        found, against = entries[run.name], f"{run.name} against {runs[0].name}"
        keys = sorted(dict.fromkeys(key for _, key in found), key=lambda key: key != "best of each")
        models = sorted(dict.fromkeys(model for model, _ in found), key=lambda model: model is None)
        ratios = [[model or "all models", *(_ratio(found.get((model, key))) for key in keys)] for model in models]
        if not found:
            yield f"{against}: no row is ok in both", []
        else:
            yield f"{against}: speed-up (rows in common); above 1 is faster", [["model", *keys], *ratios]
            verdicts = [[key, *map(str, found[None, key]["verdicts"].values())] for key in keys]
            yield f"{against}: verdicts", [["kernel", "faster", "slower", "same", "unclear"], *verdicts]
        # Between two cards every cell differs; between two runs on one card, the few that do are the answer.
        lists_cells = every_cell or (len(runs) == 2 and run.card == runs[0].card)
        if lists_cells and len(changed := _changed_cells(runs[0], run, every_cell)) > 1:
            yield f"{against}: {'cells' if every_cell else 'cells that are not the same'}", changed
        if differences := [[name, *(str(v or "-") for v in values)] for name, values in file["differences"].items()]:
            yield f"{against}: what differs", [["", runs[0].name, run.name], *differences]


def comparison_table(runs: Sequence[Run], comparison: JsonDict, every_cell: bool) -> Iterator[str]:
    for heading, table in _sections(runs, comparison, every_cell):
        yield "\n".join([one_line(heading), *text_table(table), "", ""])


def _markdown_text(value: str) -> str:
    text = one_line(value).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return re.sub(r"[\\`*\[\]|~$@#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)


def comparison_markdown(runs: Sequence[Run], comparison: JsonDict, every_cell: bool) -> Iterator[str]:
    for heading, table in _sections(runs, comparison, every_cell):
        lines = ["| " + " | ".join(map(_markdown_text, row)) + " |" for row in table]
        rule = ["|" + "---|" * len(row) for row in table[:1]]
        yield "\n".join([f"### {_markdown_text(heading)}", "", *lines[:1], *rule, *lines[1:], "", ""])
