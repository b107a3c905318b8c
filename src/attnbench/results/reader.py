"""Reading result files: ours and the old tool's."""

import collections
import gc
import glob
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ..base.errors import InputError
from ..base.text import JsonDict, os_reason, parse_json, read_text_file
from .legacy import upgrade_old_result
from .result import RESULT_FORMAT, Result
from .serial import result_from_json

RESULT_LIMIT_MIB = 32
MAX_ROWS = 10_000


class InvalidResultError(InputError):
    """A result file whose content breaks the format."""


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
    return upgrade_old_result(data) if version is None else dict(data)


def _require_a_card(result: Result) -> None:
    env = result.env
    if not (result.is_old or (env.gpu and env.vram_gb > 0 and env.total_mib > 0)):
        raise InputError("env: gpu must name a card, and vram_gb and total_mib must be above zero")


def read_both_forms(path: Path, name: str = "") -> tuple[JsonDict, Result]:
    data = parse_json(read_text_file(path, RESULT_LIMIT_MIB), path)
    try:
        document = _as_document(data)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    try:
        result = result_from_json(document, name or path.name)
        _require_a_card(result)
        return document, result
    except InputError as error:
        raise InvalidResultError(f"{path}: {error}. The file was edited or damaged; get a fresh copy.") from None


def read_result(path: Path, name: str = "") -> Result:
    return read_both_forms(path, name)[1]


def load_results(path: str | os.PathLike[str]) -> JsonDict:
    """Read a result file as a dict in today's format; docs/result-format.md describes it.

    Raises ValueError, with the file's name and the cause, if it cannot be read.
    """
    return read_both_forms(Path(path))[0]


def _json_files_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.suffix.lower() == ".json" and path.is_file())


def expand_result_paths(arguments: Sequence[str]) -> Iterator[tuple[Path, bool]]:
    """Each file, and whether it was found in a folder rather than named."""
    for argument in arguments:
        path = Path(argument)
        is_pattern = re.search("[*?]", argument) and not os.path.exists(path)
        if not (is_pattern or os.path.isdir(path)):
            yield path, False
            continue
        try:
            # Windows shells leave patterns to the program, and brackets are plain characters there.
            places = map(Path, sorted(glob.glob(argument.replace("[", "[[]")))) if is_pattern else [path]
            found = [file for place in places for file in (_json_files_in(place) if place.is_dir() else [place])]
        except (OSError, ValueError) as error:
            raise InputError(f"{path}: cannot be read ({os_reason(error)}). Check the path.") from None
        if not found:
            raise InputError(f"{path}: no .json files there. Give result files, or a folder that holds them.")
        yield from ((file, True) for file in found)


def read_results(arguments: Sequence[str]) -> tuple[list[Result], list[str]]:
    """The results, and a message for each file in a folder that could not be read."""
    paths = list(expand_result_paths(arguments))
    uses: collections.Counter[str] = collections.Counter()
    results, problems = [], []
    for path, in_folder in paths:
        name = path.name  # never its folder, which may be named after its user: these names end up on shared pages
        uses[name] += 1
        gc.freeze()  # the results read so far all stay, and each collection would walk them again
        try:
            results.append(read_result(path, name if uses[name] == 1 else f"{name} ({uses[name]})"))
        except InputError as error:
            if not in_folder:
                raise
            problems.append(str(error))
    if not results:
        raise InputError("no file could be read.\n" + "\n".join(problems))
    return results, problems
