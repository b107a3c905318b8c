"""The name of a result file, and saving it after every cell."""

import contextlib
import json
import os
import re
from dataclasses import dataclass
from pathlib import Path

from ..base.errors import InputError
from ..base.files import create_file, replace_file
from ..base.text import JsonDict, os_reason
from ..catalogue.machine import marketed_gb
from .result import Result
from .serial import head_to_json, row_to_json

_NAME_RULES = (
    (r"\((?:r|tm)\)", ""),
    (r"nvidia\s*(?:geforce\s*(?:rtx)?)?", ""),
    (r"\bti super\b", "ti_super"),
    (r"\bgpu\b", ""),
    (r"[^a-z0-9._]+", "-"),
    (r"\.\.+", "."),
)
_WINDOWS_DEVICE = re.compile(r"(?:con|prn|aux|nul|com\d|lpt\d)\.")


def result_file_name(gpu_name: str, total_mib: float) -> str:
    """`<gpu>-<vram>.json`, safe on every system."""
    name = gpu_name.lower()
    for pattern, replacement in _NAME_RULES:
        name = re.sub(pattern, replacement, name)
    name = name[:100].strip("-._") or "gpu"
    if _WINDOWS_DEVICE.match(name):
        name = name.replace(".", "-")
    return f"{name}-{marketed_gb(total_mib)}.json"


@dataclass(frozen=True)
class Destination:
    folder: Path
    file_name: str | None

    def path(self, default_name: str) -> Path:
        return self.folder / (self.file_name or default_name)


def parse_destination(out: str | None) -> Destination:
    path = Path(os.path.expanduser(out or "."))
    names_folder = os.path.isdir(path) or (out or "").endswith(("/", os.sep))
    if names_folder or not (path.suffix or os.path.lexists(path)):
        return Destination(path, None)
    return Destination(path.parent, path.name)


def ensure_writable(destination: Destination) -> None:
    trial = destination.folder / f".attnbench-{os.getpid()}.tmp"
    try:
        destination.folder.mkdir(parents=True, exist_ok=True)
        trial.write_bytes(b"{}")
        trial.unlink()
        with contextlib.suppress(FileNotFoundError):
            destination.path("result.json").lstat()  # fails on a name that this system cannot hold
    except (OSError, ValueError) as error:
        where = destination.path("")
        raise InputError(f"cannot write to {where} ({os_reason(error)}). Choose another place with --out.") from None


def _compact_json(value: object) -> str:
    return json.dumps(value, allow_nan=False)


def _object_lines(mapping: JsonDict, indent: str) -> str:
    lines = [f"{indent}  {_compact_json(key)}: {_compact_json(value)}" for key, value in mapping.items()]
    return "{\n" + ",\n".join(lines) + f"\n{indent}}}"


class ResultStore:
    """Writes one cell a line. Rows are kept as text, since the file is written again after every cell."""

    def __init__(self, result: Result, path: Path, exists: bool) -> None:
        self.result = result
        self._rows = [_object_lines(row_to_json(row), "    ") for row in result.rows]
        self.path = path if exists else create_file(path, self._text())

    def _text(self) -> bytes:
        head = [
            f"  {_compact_json(key)}: {_object_lines(value, '  ') if isinstance(value, dict) else _compact_json(value)}"
            for key, value in head_to_json(self.result).items()
        ]
        rows = '  "configs": [\n    ' + ",\n    ".join(self._rows) + "\n  ]"
        return ("{\n" + ",\n".join([*head, rows]) + "\n}\n").encode("ascii")

    def save(self, changed_row: int | None = None) -> None:
        if changed_row is not None:
            self._rows[changed_row] = _object_lines(row_to_json(self.result.rows[changed_row]), "    ")
        replace_file(self.path, self._text())
