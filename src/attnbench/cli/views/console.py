"""Text and tables that suit a terminal, a pipe, a legacy Windows console and Markdown."""

import contextlib
import errno
import io
import json
import os
import re
import sys
import textwrap
from collections.abc import Iterable, Sequence
from typing import TextIO

from ...base.errors import OutputError
from ...base.text import one_line, os_reason

LINE_WIDTH = 118
_LONGEST_CELL = 300
# A pipe or a terminal that was closed (Windows says EINVAL). The run and its file go on.
_READER_HAS_GONE = (errno.EPIPE, errno.EINVAL, errno.EIO)


def prepare_streams() -> None:
    """Our own text is ASCII; a user's label or path that the code page lacks is escaped, not fatal."""
    if sys.stderr is None:
        sys.stderr = io.StringIO()
    if sys.stdout is None:
        raise OutputError("standard output is closed. Run it in a terminal, or send the output to a file.")
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def write_text(text: str, stream: TextIO | None = None) -> None:
    target = stream or sys.stdout
    try:
        target.write(text)
        target.flush()
    except OSError as error:
        with contextlib.suppress(OSError, ValueError):  # else Python fails on the same text again as it exits
            os.dup2(os.open(os.devnull, os.O_WRONLY), target.fileno())
        if target is sys.stdout and error.errno not in _READER_HAS_GONE:
            raise OutputError(
                f"the output was cut short ({os_reason(error)}). Free some space, or send it to another place."
            ) from None


def say(lines: str | Iterable[str] = "", stream: TextIO | None = None) -> None:
    write_text("\n".join([lines] if isinstance(lines, str) else lines) + "\n", stream)


def say_json(value: object) -> None:
    say(json.dumps(value, indent=2, allow_nan=False))


def wrapped(text: str, indent: str = "", hanging: str = "  ") -> list[str]:
    """Wrap for a terminal. In a pipe a sentence stays on one line, where grep can find it."""
    if not sys.stdout.isatty():
        return [indent + one_line(text)]
    options = {"break_long_words": False, "break_on_hyphens": False}
    return textwrap.TextWrapper(LINE_WIDTH, indent, indent + hanging, **options).wrap(one_line(text))  # type: ignore[arg-type]


def paragraph(sentences: Iterable[str], indent: str = "") -> list[str]:
    """An empty line comes first, unless no sentence has any text."""
    lines = [line for sentence in sentences if sentence for line in wrapped(sentence, indent)]
    return ["", *lines] if lines else []


def with_commands(text: str, indent: str = "") -> list[str]:
    """What stands between backticks gets a line of its own, unwrapped, so that it can be copied."""
    lines = []
    for number, part in enumerate(text.split("`")):
        if number % 2:
            lines.append(f"{indent}    {one_line(part)}")
        elif sentences := part.lstrip(". "):
            lines += wrapped(sentences, indent + ("  " if number else ""))
    return lines


def text_table(
    rows: Sequence[Sequence[object]], right: Sequence[int] = (), indent: str = "  ", widest: int = _LONGEST_CELL
) -> list[str]:
    """`right` lists the columns of numbers. A cell beyond `widest` pushes its own line on, and widens no other."""
    cells = [[one_line(value, _LONGEST_CELL) for value in row] for row in rows]
    widths = [
        max((len(cell) for cell in column if len(cell) <= widest), default=0) for column in zip(*cells, strict=True)
    ]
    padded = [
        [(str.rjust if i in right else str.ljust)(cell, widths[i]) for i, cell in enumerate(row)] for row in cells
    ]
    return [(indent + "  ".join(row)).rstrip() for row in padded]


def markdown_text(value: str) -> str:
    text = one_line(value).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return re.sub(r"[\\`*\[\]|~$@#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)


def markdown_table(rows: Sequence[Sequence[str]]) -> list[str]:
    """The first row is the header."""
    lines = ["| " + " | ".join(map(markdown_text, row)) + " |" for row in rows]
    return [*lines[:1], *("|" + "---|" * len(row) for row in rows[:1]), *lines[1:]]
