"""Command lines, as users type them and as they can paste them."""

import ctypes
import re
import shlex
import sys
from collections.abc import Callable
from pathlib import Path

from .identity import STANDALONE, own_path


def typed_arguments() -> list[str]:
    """Windows takes the end of "my folder\\" for a quote inside the argument. No argument of ours holds one."""
    if sys.platform == "win32" and any('"' in argument for argument in sys.argv[1:]):
        command_line = ctypes.windll.kernel32.GetCommandLineW
        command_line.restype = ctypes.c_wchar_p
        words = [word.replace('"', "") for word in re.findall(r'(?:"[^"]*"?|[^ \t"])+', command_line())]
        return words[len(sys.orig_argv) - len(sys.argv) + 1 :]
    return sys.argv[1:]


def quote_path(path: object, windows: bool = sys.platform == "win32") -> str:
    text = str(path)
    if all(c.isalnum() or c in "/._-:+~" or (windows and c == "\\") for c in text):
        return text
    return f'"{text}"' if windows else shlex.quote(text)


def program_to_type(path: object, windows: bool = sys.platform == "win32") -> str:
    """PowerShell needs & before a quoted program, and cmd refuses that. This form runs in both."""
    quoted = quote_path(path, windows)
    return f"cmd /c call {quoted}" if quoted.startswith('"') else quoted


def python_to_type(python: object) -> str:
    return program_to_type(python) + (" -s" if sys.flags.no_user_site else "")


def own_command(written: Callable[[str], str] = str) -> str:
    """What a user types to run this program. `written` may give a path another form."""
    if not STANDALONE:
        return "attnbench"
    script = sys.argv[0] if Path(sys.argv[0]).name == own_path().name else own_path()
    return f"{python_to_type(written(sys.executable))} {quote_path(written(str(script)))}"
