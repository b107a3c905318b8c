"""`compare`, `report` and `check`: the commands that only read result files."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from ..analysis.check import check_result
from ..analysis.compare import compare_runs
from ..analysis.runs import Run, load_runs
from ..errors import InputError
from ..results.reader import InvalidResultError, expand_result_paths, read_both_forms
from ..results.store import replace_file
from ..text import one_line, os_reason
from ..views.comparison import comparison_csv, comparison_json, comparison_markdown, comparison_table
from ..views.console import say, write_text
from ..views.report import report_page

_FAULTS_SHOWN = 20


def _load_and_warn(files: Sequence[str]) -> list[Run]:
    runs, problems = load_runs(files)
    for problem in problems:
        say(one_line(f"attnbench: skipped {problem}"), sys.stderr)
    return runs


def compare_command(args: argparse.Namespace) -> int:
    runs = _load_and_warn(args.files)
    if args.format != "table" and isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")  # a file, whatever the code page
    if args.format == "csv":
        pieces = comparison_csv(runs)
    elif args.format == "json":
        pieces = comparison_json(runs, compare_runs(runs))
    else:
        pieces = (comparison_markdown if args.format == "md" else comparison_table)(
            runs, compare_runs(runs), args.cells
        )
    for piece in pieces:
        write_text(piece)
    return 0


def report_command(args: argparse.Namespace) -> int:
    page = Path(args.output, "index.html") if os.path.isdir(args.output) else Path(args.output)
    if page.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"-o {page}: the page's name must end in .html, so that no result is overwritten.")
    runs = _load_and_warn(args.files)
    try:
        page.parent.mkdir(parents=True, exist_ok=True)
        replace_file(page, report_page(runs).encode("utf-8"))
    except OSError as error:
        raise InputError(f"cannot write {page} ({os_reason(error)}). Choose another place with -o.") from None
    say(one_line(f"Wrote {page.resolve()} with {len(runs)} file(s). Open it in a browser; it needs no network."))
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
