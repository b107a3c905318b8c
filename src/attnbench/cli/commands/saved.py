"""`share`, `compare`, `report` and `check`: the commands that only read result files."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from ...advice.check import check_result
from ...advice.chooser import Chooser
from ...advice.compare import Gated, gated_cells
from ...base.errors import InputError
from ...base.files import replace_file, write_failure
from ...base.text import one_line
from ...catalogue.comfyui.installation import choose_comfyui
from ...results.reader import InvalidResultError, expand_result_paths, read_both_forms, read_results
from ..views.comparison import comparison_csv, comparison_json, comparison_markdown, comparison_table
from ..views.console import say, write_text
from ..views.report import PAGE_MARK, report_page, script_links_for
from ..views.share_text import share_lines
from ..views.verdict_text import gate_lines

_FAULTS_SHOWN = 20
_HEAD_BYTES = 200


def read_choosers(paths: Sequence[str], args: argparse.Namespace, max_vram_gib: float | None = None) -> list[Chooser]:
    comfyui = None if args.comfyui is None else choose_comfyui(args.comfyui)
    results, problems = read_results(paths)
    choosers = [Chooser(result, comfyui, max_vram_gib) for result in results]
    notices = [f"skipped {problem}" for problem in problems]
    notices += [f"no advice from {c.result.name}, which is damaged: {c.damage}" for c in choosers if c.damage]
    for notice in notices:
        say(one_line(f"attnbench: {notice}"), sys.stderr)
    return choosers


def _write_utf8() -> None:
    """Output that is saved or pasted must not depend on the code page."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")


def share_command(args: argparse.Namespace) -> int:
    choosers = read_choosers(args.files, args)
    if len(choosers) > 1:
        raise InputError(f"share takes one result file, and was given {len(choosers)}. Name one, or use compare.")
    if choosers[0].damage:
        raise InputError(f"{choosers[0].result.name} is not fit to share. Get a fresh copy, or run again.")
    _write_utf8()
    say(share_lines(choosers[0]))
    return 0


def _gates(choosers: Sequence[Chooser]) -> dict[str, list[Gated]]:
    """Judge each file after the first. A gate that has nothing to judge must not pass."""
    if len(choosers) < 2:
        raise InputError("--gate needs two files: the reference, and then the new run.")
    if damaged := next((chooser for chooser in choosers if chooser.damage), None):
        raise InputError(f"--gate cannot judge {damaged.result.name}, which was edited or damaged. Run again.")
    old, *others = (chooser.result for chooser in choosers)
    gates = {new.name: list(gated_cells(old, new)) for new in others}
    if empty := next((name for name, cells in gates.items() if not cells), None):
        raise InputError(
            f"--gate has nothing to judge: no kernel that is ok in {old.name} has that row in {empty}. "
            "Run both with the same rows and kernels."
        )
    return gates


def compare_command(args: argparse.Namespace) -> int:
    choosers = read_choosers(args.files, args)
    gates = _gates(choosers) if args.gate else {}
    if args.format != "table":
        _write_utf8()
    if args.format == "csv":
        pieces = comparison_csv([chooser.result for chooser in choosers])
    elif args.format == "json":
        pieces = comparison_json(choosers)
    else:
        pieces = (comparison_markdown if args.format == "md" else comparison_table)(choosers, args.cells)
    for piece in pieces:
        write_text(piece)
    for name, cells in gates.items():
        say(map(one_line, gate_lines(name, cells)), sys.stdout if args.format == "table" else sys.stderr)
    return int(any(cell.fault for cells in gates.values() for cell in cells))


def _require_no_other_file(page: Path) -> None:
    if not page.is_file():
        return
    with page.open("rb") as file:
        start = file.read(_HEAD_BYTES)
    if start and PAGE_MARK.encode() not in start:
        raise InputError(
            f"{page} exists, and is not a page that report wrote. Name another file with -o, or delete it."
        )


def report_command(args: argparse.Namespace) -> int:
    page = Path(args.output, "index.html") if os.path.isdir(args.output) else Path(args.output)
    if page.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"-o {page}: the page's name must end in .html, so that no result is overwritten.")
    choosers = read_choosers(args.files, args)
    try:
        _require_no_other_file(page)
        page.parent.mkdir(parents=True, exist_ok=True)
        replace_file(page, report_page(choosers, script_links_for(page)).encode("utf-8"))
    except OSError as error:
        raise InputError(f"cannot write {page}. {write_failure(error)} Or choose another place with -o.") from None
    say(one_line(f"Wrote {page.resolve()} with {len(choosers)} file(s). Open it in a browser; it needs no network."))
    return 0


def check_command(args: argparse.Namespace) -> int:
    status = 0
    for path, in_folder in expand_result_paths(args.files):
        try:
            faults, remarks = check_result(*read_both_forms(path))
        except InputError as error:
            say(one_line(f"FAULT {error}"))
            status = max(status, 1 if in_folder or isinstance(error, InvalidResultError) else 2)
            continue
        say(one_line(f"{'FAULT' if faults else 'ok   '} {path}" + (f" ({'; '.join(remarks)})" if remarks else "")))
        hidden = [f"and {len(faults) - _FAULTS_SHOWN} more"] if len(faults) > _FAULTS_SHOWN else []
        for fault in faults[:_FAULTS_SHOWN] + hidden:
            say(one_line(f"      {fault}"))
        status = max(status, int(bool(faults)))
    return status
