"""Finding an unfinished file, and deciding whether it may go on."""

import glob
import re
from pathlib import Path

from ..errors import InputError
from ..identity import VERSION
from ..results.reader import load_results
from ..text import JsonDict
from ..workloads.case import Case, case_from_row, case_to_row, is_count
from .supervisor import Supervisor

_MACHINE_KEYS = (
    "gpu",
    "total_mib",
    "device",
    "cpu",
    "platform",
    "python",
    "torch",
    "cuda_rt",
    "cudnn",
    "triton",
    "driver",
)
_START_AGAIN = "Run without --resume for a new file; this one is kept."


def find_resumable(wanted: Path) -> tuple[Path, JsonDict] | None:
    """The newest unfinished file among this name and its siblings, else the newest finished one."""
    siblings = wanted.parent.glob(f"{glob.escape(wanted.stem)}_*")
    numbered = re.compile(rf"{re.escape(wanted.stem)}_[0-9]+{re.escape(wanted.suffix)}")
    paths = [path for path in (wanted, *(s for s in siblings if numbered.fullmatch(s.name))) if path.is_file()]
    finished, unreadable = None, None
    for path in sorted(paths, key=lambda path: path.stat().st_mtime, reverse=True):
        try:
            document = load_results(path)
        except InputError as error:
            unreadable = error
            continue
        if not document.get("complete"):
            return path, document
        finished = finished or (path, document)
    if unreadable:
        raise InputError(f"cannot resume: {unreadable} {_START_AGAIN}")
    return finished


def require_same_request(path: Path, document: JsonDict, cases: list[Case], counts: JsonDict) -> None:
    """`counts` holds the method's settings that the user gave again."""
    rows = document["configs"]
    if len(rows) != len(cases) or any(
        case_to_row(case) != case_to_row(case_from_row(row)) for case, row in zip(cases, rows, strict=True)
    ):
        raise InputError(f"cannot resume {path}: it has other rows. Give the same options as before. {_START_AGAIN}")
    for name, value in counts.items():
        if value is not None and value != document["method"].get(name):
            was = document["method"].get(name)
            raise InputError(f"cannot resume {path}: its {name} is {was}, not {value}. {_START_AGAIN}")
    for name in ("warmup", "iters", "seed"):
        value = document["method"].get(name)
        if value is not None and not is_count(value, 1 if name == "iters" else 0):
            raise InputError(f"cannot resume {path}: its {name} is damaged. {_START_AGAIN}")


def require_same_machine(path: Path, document: JsonDict, supervisor: Supervisor) -> None:
    changes = {name: (document["env"].get(name), supervisor.env.get(name)) for name in _MACHINE_KEYS}
    changes["attnbench"] = (document["tool"].get("version"), VERSION)
    changes["the ComfyUI rule"] = (document["method"].get("comfyui"), supervisor.setup.comfyui.rule)
    for key, state in document["backends"].items():
        now = supervisor.states.get(key)
        if state.get("state") == "ok" and now is None:
            raise InputError(f"cannot resume {path}: it also measures {key}. Give the same --kernel and --backends.")
        if state.get("state") == "ok" and now:
            changes[key] = (f"ok {state.get('version')}", f"{now['state']} {now['version']}")
    for key in supervisor.working:
        if document["backends"].get(key, {}).get("state") != "ok":
            changes[key] = ("not measured", "present")
    different = [f"{name} was {before}, is {now}" for name, (before, now) in changes.items() if before != now]
    if different:
        raise InputError(f"cannot resume {path}: {'; '.join(different)}. {_START_AGAIN}")
