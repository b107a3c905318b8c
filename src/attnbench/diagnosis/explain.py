"""From an error's text to its cause and remedy."""

import dataclasses
import re
from collections.abc import Iterable
from dataclasses import dataclass

from ..backends.record import Backend
from ..backends.registry import BACKENDS
from ..privacy import shareable
from ..results.cells import FailedCell
from ..results.result import BackendState
from ..text import one_line
from .install import headers_remedy, sage_remedy, triton_remedy
from .rules import RULES, Rule, Scene
from .suspects import suspect_of
from .system import System, major_minor

UNKNOWN_REMEDY = "This error is unknown to attnbench. Search for its text, or report it with the output of doctor."
NOTHING_TO_REPAIR = "Nothing to do: reinstalling will not help, and ComfyUI works without it."
_PYTHON_WARNING = re.compile(r"^.*:\d+: \w*Warning: .*\n(?:  .*)?", re.MULTILINE)
_FP16_MODE = (
    "On RTX 30 or 40, if another mode of SageAttention ran, try its fp16 CUDA mode: sageattn_qk_int8_pv_fp16_cuda in "
    "the node Patch Sage Attention KJ."
)
_NO_ATTENTION_SETTING = (
    "Start ComfyUI with --use-pytorch-cross-attention in place of any other attention flag, and bypass any attention "
    "node."
)


@dataclass(frozen=True)
class Finding:
    kind: str
    state: str
    reason: str
    remedy: str  # commands stand between backticks
    evidence: str


def _install_remedy(scene: Scene) -> str:
    system, suspect = scene.system, scene.suspect
    if suspect and suspect.name == "sage":
        return sage_remedy(system)
    if suspect and suspect.name == "comfy_kitchen":
        return "Update ComfyUI, whose requirements bring comfy-kitchen. On NVIDIA it needs driver 580 or later."
    if not system.is_measured:
        return f"It is not made for {system.maker} GPUs."
    return f"With ComfyUI's own Python, install {system.wheel}."


def _reinstall_remedy(scene: Scene) -> str:
    system, suspect = scene.system, scene.suspect
    if suspect and suspect.name in ("xformers", "flash"):
        uninstall = system.pip(f"uninstall {suspect.distribution}")
        flag = f" Remove {suspect.flag} too." if suspect.flag else ""
        return f"ComfyUI works without it, so uninstall it: {uninstall}{flag} To keep it, install {system.wheel}."
    if suspect and suspect.name == "pytorch":
        return "Update the card's driver, and install torch again as https://pytorch.org shows."
    if suspect and suspect.name in ("sage", "comfy_kitchen"):
        return _install_remedy(scene)
    if suspect and suspect.name == "sparse":
        return "Update ComfyUI, and the node pack that it comes from."
    package = (suspect and suspect.distribution) or scene.package
    if not package:
        return f"Find the package that this file belongs to, and replace it with {system.wheel}."
    return f"Uninstall {package}, then install {system.wheel}; or delete its build folder and rebuild it from source."


def _cache_remedy(system: System) -> str:
    folders = "%USERPROFILE%\\.triton\\cache and the torchinductor folder in %TEMP%"
    if system.windows is False:
        folders = "~/.triton/cache and the torchinductor folder in /tmp"
    return f"Close ComfyUI, and delete the cache folders: {folders}."


def _rule_out_remedy(scene: Scene) -> str:
    """For a fault that can show far from its cause. Empty unless the log points to attention, or a kernel was on."""
    if scene.suspect:
        return scene.suspect.turn_off
    if scene.active and (scene.in_attention or scene.active.name not in ("pytorch", "xformers")):
        return f"{scene.active.title} was on. To rule it out: {scene.active.turn_off}"
    return _NO_ATTENTION_SETTING if scene.in_attention else ""


def words_for(scene: Scene) -> dict[str, str]:
    system, suspect = scene.system, scene.suspect
    in_use = suspect or scene.active
    is_sage, arch = in_use is not None and in_use.name == "sage" and system.maker != "AMD", major_minor(system.arch)
    fp16_mode = _FP16_MODE if is_sage and arch[:1] in ((), (8,)) else ""  # on later cards that mode can abort
    compiler = headers_remedy(system)
    if system.windows is not False:
        compiler += f" On Windows, a current triton-windows brings its own compiler. {triton_remedy(system)}"
    may_lack_fp8 = is_sage and major_minor(system.cuda) < (12, 8) and not () < arch < (8, 9)
    rule_out = _rule_out_remedy(scene)
    fatal_flag = "ComfyUI does not start with a flag whose package is missing."
    return {
        "fatal_flag": fatal_flag if suspect and suspect.flag else "",
        "wheel": system.wheel,
        "cuda": system.cuda or "as torch needs it",
        "arch": system.arch or "<your card's compute capability>",
        "maker": system.maker,
        "kernel": suspect.title if suspect else "The kernel",
        "binary": f"This build of {suspect.title}" if suspect else "The binary",
        "blame": ""
        if suspect or scene.in_attention
        else "The log points to no kernel, so the cause may not be attention.",
        "turn_off": in_use.turn_off if in_use else _NO_ATTENTION_SETTING,
        "rule_out": rule_out,
        "rule_out_first": rule_out and f"{rule_out} If it stays:",
        "if_sage_is_on": "" if in_use else "If SageAttention is on, try without it first. Otherwise:",
        "no_xformers": system.pip("uninstall xformers"),
        "fp16_mode": fp16_mode,
        "safe_fp16_mode": fp16_mode if arch else "",
        "fp8_needs": "Its fp8 modes need a torch and a wheel for CUDA 12.8 or newer." if may_lack_fp8 else "",
        "install": _install_remedy(scene),
        "reinstall": _reinstall_remedy(scene),
        "upgrade": system.pip(f"install --upgrade --no-deps {scene.package or 'bitsandbytes'}"),
        "sage": sage_remedy(system),
        "triton": triton_remedy(system),
        "headers": headers_remedy(system),
        "compiler": compiler,
        "clear_cache": _cache_remedy(system),
    }


def match_rule(text: str, scene: Scene, rules: Iterable[Rule] = RULES) -> tuple[Rule, Finding] | None:
    for rule in rules:
        if rule.when(scene) and (match := re.search(rule.pattern, text, re.IGNORECASE)):
            words = {**words_for(scene), "name": next((group for group in match.groups() if group), "")}
            line = text[text.rfind("\n", 0, match.start()) + 1 :].partition("\n")[0]
            reason, remedy = (" ".join(part.format(**words).split()) for part in (rule.reason, rule.remedy))
            return rule, Finding(rule.kind, rule.state, reason, remedy, shareable(line[:800], 400))
    return None


def find_cause(text: str, scene: Scene, states: tuple[str, ...] = ()) -> Finding | None:
    found = match_rule(text, scene, (rule for rule in RULES if not states or rule.state in states))
    return found and found[1]


def explain_cell(cell: FailedCell, log: str, system: System, backend: Backend | None = None) -> FailedCell:
    """A failed cell with its final status, its cause and a remedy, fit to share."""
    status, error = cell.status, cell.error[:20_000]
    scene = Scene(system, suspect_of(backend))
    cause = find_cause(error, scene, () if status == "crashed" else (status,))
    if status == "crashed" and (cause is None or cause.kind in ("compiler", "process_crash")):
        # A compiler, or a process that aborts, gives its real complaint only on the error stream.
        log = _PYTHON_WARNING.sub("", log).strip()
        logged = find_cause(log, scene, ("broken", "oom"))
        if logged and (cause is None or logged.kind != cause.kind):
            cause, error = logged, f"{error}; it printed: {logged.evidence}"
        elif log and error.startswith("the worker"):
            error += f"; its last output: {shareable(' '.join(log.splitlines()[-3:]), 500)}"
    if cause is None:
        kind, remedy = ("unknown", UNKNOWN_REMEDY) if status == "crashed" else ("", "")
        return dataclasses.replace(cell, error=shareable(error, 600), cause=kind, remedy=remedy)
    if cause.state in ("oom", "unsupported"):
        status = "oom" if cause.state == "oom" else "unsupported"
    if status == "oom" and "out of memory" not in error:
        error = f"out of memory: {error}"  # the old viewer looks for these words
    return dataclasses.replace(cell, status=status, error=shareable(error, 600), cause=cause.kind, remedy=cause.remedy)


def _missing_remedy(backend: Backend, reason: str, system: System) -> str:
    if backend.replaced_by and reason != "not installed":
        return f"None needed: {BACKENDS[backend.replaced_by].title} replaces it."
    if suspect_of(backend).name == "sage" and system.maker:
        return sage_remedy(system)
    where = backend.package.source or f"get {backend.package.name} from its authors"
    return f"To use it, install it with ComfyUI's Python: {where}. A binary must be {system.wheel}."


def explain_backend(key: str, state: BackendState, system: System, log: str = "") -> BackendState:
    """A backend's state as the result file holds it."""
    reason, remedy, backend = state.reason or "", None, BACKENDS.get(key)
    if state.state in ("missing", "unsupported") and not system.is_measured:
        remedy = f"None: attnbench does not measure {system.maker} GPUs."
    elif state.state == "missing" and backend:
        remedy = _missing_remedy(backend, reason, system)
    elif state.state == "unsupported":
        remedy = NOTHING_TO_REPAIR
        if "on the CPU" in reason:
            remedy = "Run on a GPU that it supports, with a GPU build of torch."
    elif state.state == "broken":
        scene = Scene(system, suspect_of(backend))
        cause = find_cause(f"{reason[:20_000]}\n{log}", scene, ("broken", "missing", "crashed", "oom"))
        reason = f"{cause.reason} ({reason})" if cause else f"Unknown error: {reason}"
        remedy = cause.remedy if cause else f"{UNKNOWN_REMEDY} {_reinstall_remedy(scene)}"
        if state.version:
            remedy += f" Installed now: version {one_line(state.version)}."
    return dataclasses.replace(state, reason=shareable(reason, 800) or None, remedy=remedy)
