"""Text that is fit to share. Any folder may be named after a person or a firm, so a path keeps only its end."""

import contextlib
import getpass
import os
import platform
import re

from .text import one_line

# A letter of a name: also as a narrow code page escapes it, and with an apostrophe as in O'Brien.
_LETTER = r"""(?:\\(?:u[0-9a-f]{4}|x[89a-f][0-9a-f])|\\*'(?<=\S')(?=[.-]?\w)|[^\\/\s'"`:;|<>*?=])"""
_WORD = rf"{_LETTER}{{1,255}}"
_SLASH = r"[\\/]{1,4}"
_FILE_END = r"\.(?:py[cdi]?|so(?:\.[0-9]+)*|dll|exe|lib|[ch](?:pp|uh?)?|whl|json|safetensors|gguf|ckpt|pth?|bin|txt)"
_FOLDER = rf"(?!{_WORD}{_FILE_END}\W){_WORD}(?:'? {_WORD}){{0,8}}{_SLASH}"
_AT_A_START = r"""(?:(?<![^\s'"`(\[{=,;<|])|(?<=-[IL])|(?<=file://)|(?<=:)(?!//))"""
_ROOT = rf"(?<![^\W_])[A-Za-z]:{_SLASH}|{_AT_A_START}(?:(?:~\w*|\.\.?){_SLASH}|(?:\\\\\\\\|\\\\|//?)(?={_FOLDER}))"
# A last folder may hold spaces too. It ends at a closing quote, or else before the first word in lower case.
_LAST = (
    rf"(?(quote)(?:{_WORD}(?: {_WORD}){{0,8}}(?=(?P=quote)))?)"
    rf"(?:{_WORD}{_FILE_END}\b|{_WORD}(?:(?<![.,]) (?:- )?(?=[^\W\da-z_])(?![A-Z]:){_WORD}){{0,4}})?"
)
_PATH = re.compile(rf"""(?P<quote>['"])?(?P<path>(?:{_ROOT})(?:{_FOLDER}|{_WORD}{_SLASH}){{0,60}}{_LAST})""")
# Diagnosis needs to know which package, node pack or Python a file is of.
_NEEDED_END = re.compile(
    rf".*([\\/](?:(?:site|dist)-packages|custom_nodes|\.triton)(?:[\\/].*)?)"
    rf"|.*([\\/](?:python_embeded|\.?venv)[\\/]+(?:bin[\\/]+|Scripts[\\/]+)?[^\\/]+)|.*([\\/][^\\/]+{_FILE_END})"
)
_OWNER = rf"(?!{_WORD}{_FILE_END}(?![\w\\/]))({_WORD}(?: {_WORD}){{0,4}}(?=[\\/])|{_WORD})"  # never a file
_HOMES = r"[\\/](?:Users|Documents and Settings|home\d*)|(?<![\w.])(?:/run)?/media"
_HOME_OWNER = re.compile(rf"(?:{_HOMES}){_SLASH}?{_OWNER}", re.IGNORECASE)
_FOLDER_OWNER = re.compile(rf"(?:torchinductor_|pytest-of-){_OWNER}", re.IGNORECASE)
_ROOTS_HOME = re.compile(r"(?<![\w.])/root\b")
# Account and host names that identify nobody, and that error messages use as plain words.
_COMMON_NAME = re.compile(
    "root|user|admin|administrator|localhost|ubuntu|debian|linux|windows|python|torch|cuda|gpu|nvidia"
    "|comfy|comfyui|test|runner|sandbox|docker|default|home|host|main|app|dev|.{0,2}",
    re.IGNORECASE,
)
_LONGEST_TEXT = 20_000


def _shortened(match: re.Match[str]) -> str:
    path = match["path"].rstrip(".,)]}")
    needed = _NEEDED_END.fullmatch(path)
    end = next(filter(None, needed.groups())) if needed else ""
    return f"{match['quote'] or ''}{'...' + end if end else '<path>'}{match['path'][len(path) :]}"


def _names_pattern(text: str) -> str:
    """The user and host names of this machine, and those that folders in that text are named after."""
    host = platform.node()
    names = {host, host.split(".")[0], os.path.basename(os.path.expanduser("~")), *_HOME_OWNER.findall(text)}
    names.update(_FOLDER_OWNER.findall(text))
    with contextlib.suppress(Exception):  # an account without a name raises a different error on each system
        names.add(getpass.getuser())
    telling = sorted(
        (name for name in names if re.search(r"\w", name) and not _COMMON_NAME.fullmatch(name)), key=len, reverse=True
    )
    return rf"(?i)(?<![^\W_])(?:{'|'.join(map(re.escape, telling)) or '(?!)'})(?![^\W_])"


def has_home_folder(text: str) -> bool:
    """Any other folder that is named after its user counts too."""
    is_named = any(not _COMMON_NAME.fullmatch(owner) for owner in _FOLDER_OWNER.findall(text))
    return is_named or bool(_HOME_OWNER.search(text) or _ROOTS_HOME.search(text))


def names_a_person(text: str) -> bool:
    return re.search(_names_pattern(text), text) is not None


def without_personal_details(text: str) -> str:
    return re.sub(_names_pattern(text), "<name>", _PATH.sub(_shortened, text))


def shareable(value: object, limit: int = 2000) -> str:
    return one_line(without_personal_details(str(value)[:_LONGEST_TEXT]).strip(), limit)
