"""What doctor's tests of each kernel come to: what works, what is worth installing, and the next step."""

from dataclasses import dataclass

from ..catalogue.kernels.registry import BACKENDS
from .install import TABLES_DATE, has_matching_triton, sage_remedy, sage_version_for
from .system import System

_NEEDS_REPAIR = ("broken", "crashed", "wrong")


@dataclass
class KernelReport:
    """What doctor found out about one backend."""

    state: str
    version: str | None = None
    reason: str | None = None
    remedy: str | None = None
    source: str | None = None
    ran: str | None = None
    how: str | None = None
    warning: str | None = None


@dataclass(frozen=True)
class Diagnosis:
    works: list[str]  # packages
    faulty: list[str]
    worth_installing: list[str]
    next_step: str  # commands stand between backticks
    fatal_flags: list[str]  # ComfyUI would not start with these
    remedy_given: str | None = None  # a backend's remedy that the next step holds already


def _by_package(report: dict[str, KernelReport]) -> dict[str, tuple[str, KernelReport]]:
    """A package is judged by its first backend."""
    main: dict[str, tuple[str, KernelReport]] = {}
    for key, state in report.items():
        main.setdefault(BACKENDS[key].package.name if key in BACKENDS else key, (key, state))
    return main


def _fatal_flags(unloadable: set[str]) -> list[str]:
    """ComfyUI imports a flag's package as it starts, and exits if that fails."""
    keys_by_flag: dict[str, list[str]] = {}
    for key, backend in BACKENDS.items():
        if backend.switch and backend.switch.flag:
            keys_by_flag.setdefault(backend.switch.flag, []).append(key)
    return [flag for flag, keys in keys_by_flag.items() if set(keys) <= unloadable]


def diagnose(report: dict[str, KernelReport], unloadable: set[str], system: System, triton: str, run: str) -> Diagnosis:
    """`triton` is the installed version, and `run` the command that starts this program."""
    main = _by_package(report)
    works = [name for name, (_, state) in main.items() if state.state == "ok"]
    faulty = {name: state for name, (_, state) in main.items() if state.state in _NEEDS_REPAIR}
    worth: dict[str, str] = {}
    version = sage_version_for(system) if system.maker else None
    sage = f"SageAttention {version}"
    if sage in main and not {sage, "SageAttention 2"} & {*works, *faulty}:
        steps = sage_remedy(system, has_matching_triton(system, triton))
        worth[sage] = f"{steps} (These come from those projects' own tables, of {TABLES_DATE}.)"
    if system.maker and system.is_measured and "ck_int8" in report and report["ck_int8"].state == "missing":
        worth["comfy-kitchen"] = "Update ComfyUI to 0.32 or later, which brings comfy-kitchen's attention."
    given = sage_remedy(system) if sage in worth else None
    if faulty:
        name, state = next(iter(faulty.items()))
        given = state.remedy
        step = f"Close ComfyUI, and repair {name}. {state.remedy} Then run doctor again."
    elif worth:
        step = f"Close ComfyUI. {next(iter(worth.values()))} Then run doctor again."
    elif not system.is_measured:
        step = "None: keep ComfyUI's default attention."
    elif not system.maker:
        step = "Run doctor with ComfyUI's Python on a machine with an NVIDIA or AMD card. This was a CPU."
    else:
        step = f"Time the kernels, to learn which setting is the quickest: `{run}`"
    return Diagnosis(works, list(faulty), list(worth), step, _fatal_flags(unloadable), given)
