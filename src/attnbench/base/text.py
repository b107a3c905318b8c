"""Users' text: reading it from files, and making it safe to show."""

import json
import re
import sys
from pathlib import Path
from typing import Any

from .errors import InputError
from .units import MIB

JsonDict = dict[str, Any]
MAX_NESTING = 32

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_ANSI_STYLE = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_UTF_16_RUN = re.compile(rb"(?:[ -~]\0){12}")
_UTF_8_LINE = re.compile(rb"[ -~]{24}\r?\n")
_NOT_BRACKET = bytes(set(range(256)) - set(b'[]{}"'))


def read_text_file(path: Path, limit_mib: int) -> str:
    """A file's text, in UTF-8 or UTF-16 with or without a byte-order mark."""
    try:
        with path.open("rb") as file:
            too_big = path.stat().st_size > limit_mib * MIB
            data = b"" if too_big else file.read(limit_mib * MIB + 1)
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: cannot be read ({os_reason(error)}). Check the path.") from None
    if too_big or len(data) > limit_mib * MIB:
        raise InputError(f"{path}: larger than the limit of {limit_mib} MiB. Give a smaller file.")
    encoding = json.detect_encoding(data)
    if b"\0" in data and (_UTF_8_LINE if "16" in encoding else _UTF_16_RUN).search(data):
        raise InputError(
            f"{path}: it mixes two encodings, UTF-8 and UTF-16, as when PowerShell's >> adds to a file that another "
            "program began. Send the output to a new file with >, or paste the text into one."
        )
    text = data.decode(encoding, errors="replace")
    if "\ufffd" in text:
        loss = f"attnbench: {path}: some characters were lost, as it is not UTF-8. Save it as UTF-8 to keep them."
        print(one_line(loss), file=sys.stderr)
    return text


def os_reason(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)


def _nested_too_deep(text: str) -> bool:
    """Count brackets before parsing: the parser recurses, and can overflow its stack."""
    unescaped = text.encode("utf-8", "replace").replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = unescaped.translate(None, _NOT_BRACKET).replace(b'""', b"")
    depth = 0
    for bracket in b"".join(marks.split(b'"')[::2]):
        depth += 1 if bracket in b"[{" else -1
        if depth > MAX_NESTING:
            return True
    return False


def parse_json(text: str, path: Path, allow_nan: bool = False) -> Any:
    def refuse(constant: str) -> None:
        raise ValueError(f"{constant} is not a JSON number")

    if not text.strip():
        raise InputError(f"{path}: the file is empty. Copy or download it again.")
    if _nested_too_deep(text):
        raise InputError(f"{path}: nested deeper than the limit of {MAX_NESTING} levels. Is it the right file?")
    try:
        return json.loads(text, parse_constant=None if allow_nan else refuse)
    except ValueError as error:
        raise InputError(
            f"{path}: not valid JSON ({error}). It may be truncated or another kind of file; get a whole copy."
        ) from None


def one_line(value: object, limit: int = 2000) -> str:
    """Text that cannot move a terminal's cursor or break a table's row."""
    text = _CONTROL.sub(" ", _ANSI_STYLE.sub("", str(value))).rstrip()
    return text if len(text) <= limit else text[: limit - 3] + "..."
