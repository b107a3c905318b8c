"""Errors that reach the user as a message and an exit status."""

import difflib
import re
from collections.abc import Iterable


class InputError(ValueError):
    """A bad argument or an unreadable file (exit status 2)."""


class OutputError(Exception):
    """What a command printed did not arrive (exit status 2)."""


class CannotMeasureError(RuntimeError):
    """Nothing could be measured on this system (exit status 1)."""


class TorchUnusableError(CannotMeasureError):
    """`cause` holds a remedy too. `python_advice` says which Python to use, and holds the user's paths."""

    def __init__(self, cause: str, python_advice: str = "") -> None:
        super().__init__(f"{cause} {python_advice}".strip())
        self.cause, self.suggests_python = cause, bool(python_advice)


def unknown_name(kind: str, name: str, known: Iterable[str]) -> InputError:
    choices = list(known)
    # Another number is another version, and no slip of the finger.
    digits = re.findall("[0-9]", name)
    alike = [choice for choice in choices if re.findall("[0-9]", choice)[: len(digits)] == digits]
    close = difflib.get_close_matches(name.lower(), alike, n=1, cutoff=0.5)
    hint = f" Did you mean {close[0]}?" if close else ""
    return InputError(f"unknown {kind} {name[:60]!r}.{hint} Choose from: {', '.join(choices)}")
