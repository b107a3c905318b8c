"""Reading result files: ours and the old tool's."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..text import JsonDict, os_reason, parse_json, read_text_file
from ..workloads.case import case_from_row
from .document import CELL_STATUSES, RESULT_FORMAT, row_cells
from .legacy import upgrade_old_result

RESULT_LIMIT_MIB = 32
MAX_ROWS = 10_000
CELL_TIMES = ("median_ms", "gpu_ms", "queued_ms")
CELL_FIGURES = ("tflops", "extra_vram_mib", "peak_vram_mib", "rel_l2", "cosine", "noise", "stdev_ms", "kernel_only_ms")
TIME_RANGE_MS = (1e-6, 1e12)
_NUMBER_TYPES = (float, int)


class InvalidResultError(InputError):
    """A result file whose content breaks the format."""


def is_number(value: Any) -> bool:
    return type(value) in _NUMBER_TYPES and -1e30 < value < 1e30


def _check_cell(cell: JsonDict) -> None:
    if cell.get("status") not in CELL_STATUSES:
        raise InputError(f"status {str(cell.get('status'))[:40]!r} is not one of {', '.join(CELL_STATUSES)}")
    if cell["status"] != "ok":
        return
    # This runs for every cell of every file, so is_number is written out.
    shortest, longest = TIME_RANGE_MS
    for name in CELL_TIMES:
        value: Any = cell.get(name)
        if not (type(value) in _NUMBER_TYPES and shortest <= value <= longest) and (
            value is not None or name == "median_ms"
        ):
            raise InputError(f"{name} is {repr(value)[:40]}, not a time above zero")
    for name in CELL_FIGURES:
        value = cell.get(name)
        if value is not None and not (type(value) in _NUMBER_TYPES and -1e30 < value < 1e30):
            raise InputError(f"{name} is {repr(value)[:40]}, not a number")
    warnings = cell.get("warnings", [])
    if type(warnings) is not list or (warnings and not all(isinstance(warning, str) for warning in warnings)):
        raise InputError("warnings is not a list of names")


def _check_rows(rows: list[JsonDict]) -> None:
    for number, row in enumerate(rows, 1):
        key = ""
        try:
            case_from_row(row)
            if not all(isinstance(row.get(name, ""), str) for name in ("baseline", "comfy_sdpa")):
                raise InputError("baseline is not a backend's key")
            for key in dict(row_cells(row)):
                _check_cell(row[key])
        except InputError as error:
            where = f"row {number}, {key[:40]}" if key else f"row {number}"
            raise InvalidResultError(f"{where}: {error}. The file was edited or damaged; get a fresh copy.") from None


def _as_document(data: Any) -> JsonDict:
    version = data.get("format") if isinstance(data, dict) else None
    if isinstance(data, dict) and data.get("kind") == "attnbench-capture":
        raise InputError("a capture, not a result. Measure it with --replay.")
    if type(version) is int and version > RESULT_FORMAT:
        raise InputError(f"format {version} is newer than this attnbench reads ({RESULT_FORMAT}). Update attnbench.")
    rows = data.get("configs") if isinstance(data, dict) else None
    if not isinstance(rows, list) or not all(isinstance(row, dict) for row in rows):
        raise InputError("not a result file: it has no list of rows under `configs`. Give a file that a run wrote.")
    if len(rows) > MAX_ROWS:
        raise InputError(f"more than the limit of {MAX_ROWS} rows. Split the run.")
    if version is not None and (type(version) is not int or version != RESULT_FORMAT):
        raise InputError(f"format {repr(version)[:40]} is not known. Give a file that a run wrote.")
    for name in ("env", "backends", "method", "tool"):
        if not isinstance(data.setdefault(name, {}), dict):
            raise InputError(f"`{name}` is not an object. The file was edited or damaged; get a fresh copy.")
    if not all(isinstance(backend, dict) for backend in data["backends"].values()):
        raise InputError("`backends` holds something that is not an object. Get a fresh copy.")
    document: JsonDict = upgrade_old_result(data) if version is None else data
    _check_rows(document["configs"])
    return document


def load_results(path: str | os.PathLike[str]) -> JsonDict:
    """Read a result file as a dict in today's format; docs/result-format.md describes it.

    Raises ValueError, with the file's name and the cause, if it cannot be read.
    """
    file = Path(path)
    data = parse_json(read_text_file(file, RESULT_LIMIT_MIB), file)
    try:
        return _as_document(data)
    except InputError as error:
        raise type(error)(f"{file}: {error}") from None


def expand_result_paths(arguments: Sequence[str]) -> Iterator[tuple[Path, bool]]:
    """Each file, and whether it was found in a folder rather than named."""
    for argument in arguments:
        path = Path(argument)
        try:
            if path.is_dir():
                found = sorted(p for p in path.iterdir() if p.suffix.lower() == ".json" and p.is_file())
            elif "*" in path.name and not os.path.exists(path):  # Windows shells leave patterns to the program
                found = sorted(path.parent.glob(path.name))
            else:
                yield path, False
                continue
        except (OSError, ValueError) as error:
            raise InputError(f"{path}: cannot be read ({os_reason(error)}). Check the path.") from None
        if not found:
            raise InputError(f"{path}: no .json files there. Give result files, or a folder that holds them.")
        yield from ((file, True) for file in found)
