"""Finding an unfinished file, and deciding whether it may go on."""

import glob
import re
from collections.abc import Callable, Collection
from pathlib import Path

from ...base.errors import InputError
from ...base.identity import VERSION
from ...base.text import JsonDict
from ...catalogue.case import Case
from ...catalogue.comfyui.version import version_text
from ...results.reader import read_result
from ...results.result import Result
from .supervisor import Supervisor

_MACHINE_FIELDS = "gpu total_mib device cpu platform python torch cuda_rt cudnn triton driver allocator"
_START_AGAIN = "Run without --resume for a new file; this one is kept."


def find_resumable(wanted: Path, require_same: Callable[[Path, Result], None]) -> Path | None:
    """The newest file of this command among this name and its siblings, an unfinished one first.

    `require_same` refuses another command's file. With only such an unfinished one, an option was probably forgotten.
    """
    siblings = wanted.parent.glob(f"{glob.escape(wanted.stem)}_*")
    numbered = re.compile(rf"{re.escape(wanted.stem)}_[0-9]+{re.escape(wanted.suffix)}")
    paths = [path for path in (wanted, *(s for s in siblings if numbered.fullmatch(s.name))) if path.is_file()]
    finished, refusal, unreadable = None, None, None
    for path in sorted(paths, key=lambda path: path.stat().st_mtime, reverse=True):
        try:
            result = read_result(path)
        except InputError as error:
            unreadable = InputError(f"cannot resume: {error} {_START_AGAIN}")
            continue
        try:
            require_same(path, result)
        except InputError as error:
            refusal = refusal or (None if result.complete else error)
            continue
        if not result.complete:
            return path
        finished = finished or path
    if obstacle := unreadable or (None if finished else refusal):
        raise obstacle
    return finished


def require_same_request(path: Path, result: Result, cases: list[Case], settings: JsonDict) -> None:
    """`settings` holds those of the method that the user gave again."""
    if cases != [row.case for row in result.rows]:
        raise InputError(f"cannot resume {path}: it has other rows. Give the same options as before. {_START_AGAIN}")
    for name, value in settings.items():
        if value is not None and value != (was := getattr(result.method, name)):
            raise InputError(f"cannot resume {path}: its {name} is {was}, not {value}. {_START_AGAIN}")
    if result.method.iters == 0:
        raise InputError(f"cannot resume {path}: its iters is damaged. {_START_AGAIN}")


def require_same_machine(path: Path, result: Result, supervisor: Supervisor, keys: Collection[str]) -> None:
    """`keys` are the backends that would be measured."""
    changes = {name: (getattr(result.env, name), getattr(supervisor.env, name)) for name in _MACHINE_FIELDS.split()}
    changes["attnbench"] = (result.tool.get("version"), VERSION)
    saved, here = result.comfyui, supervisor.setup.comfyui
    changes["ComfyUI"] = (
        f"{version_text(saved.release)} ({saved.rule})",
        f"{version_text(here.release)} ({here.rule})",
    )
    for key in result.working:
        now = supervisor.states.get(key)
        if now is None:
            raise InputError(f"cannot resume {path}: it also measures {key}. Give the same --kernel and --backends.")
        changes[key] = (f"ok {result.backends[key].version}", f"{now.state} {now.version}")
    for key in supervisor.working:
        if key in keys and key not in result.working:
            changes[key] = ("not measured", "present")
    if result.method.kernels:  # each with a hash of its source file
        changes["--kernel"] = (", ".join(result.method.kernels), ", ".join(supervisor.own_kernels))
        changes["--precision"] = (result.method.precision, supervisor.setup.precision)
    different = [f"{name} was {before}, is {now}" for name, (before, now) in changes.items() if before != now]
    if different:
        raise InputError(f"cannot resume {path}: {'; '.join(different)}. {_START_AGAIN}")
