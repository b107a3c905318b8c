"""From an error's text to its cause and remedy."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from ..base.privacy import shareable
from .install import headers_remedy, sage_remedy, triton_remedy
from .rules import RULES, Rule, Scene
from .system import System, major_minor

UNKNOWN_REMEDY = "This error is unknown to attnbench. Search for its text, or report it with the output of doctor."
NOTHING_TO_REPAIR = "Nothing to do: reinstalling will not help, and ComfyUI works without it."
_FP16_MODE = (
    "On RTX 30 or 40, if another mode of SageAttention ran, try its fp16 CUDA mode: sageattn_qk_int8_pv_fp16_cuda in "
    "the node Patch Sage Attention KJ."
)
_NO_ATTENTION_SETTING = (
    "Start ComfyUI with --use-pytorch-cross-attention in place of any other attention flag, and bypass any attention "
    "node."
)


Stopped = Literal["prompt", "start"]


@dataclass(frozen=True)
class Finding:
    kind: str
    state: str
    reason: str
    remedy: str  # commands stand between backticks
    evidence: str
    stopped: Stopped | None = None


def _install_remedy(scene: Scene) -> str:
    system, suspect = scene.system, scene.suspect
    if suspect and suspect.name == "sage":
        return sage_remedy(system)
    if suspect and suspect.name == "comfy_kitchen":
        return "Update ComfyUI, whose requirements bring comfy-kitchen. On NVIDIA it needs driver 580 or later."
    if not system.is_measured:
        return f"It is not made for {system.maker} GPUs."
    return f"With ComfyUI's own Python, install {system.wheel}."


def reinstall_remedy(scene: Scene) -> str:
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
    """A fault can show far from its cause. This is empty unless the log points to attention, or a kernel was on."""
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
        "reinstall": reinstall_remedy(scene),
        "upgrade": system.pip(f"install --upgrade --no-deps {scene.package or 'bitsandbytes'}"),
        "sage": sage_remedy(system),
        "triton": triton_remedy(system),
        "headers": headers_remedy(system),
        "compiler": compiler,
        "clear_cache": _cache_remedy(system),
    }


def _finding(rule: Rule, scene: Scene, name: str = "", line: str = "") -> Finding:
    words = {**words_for(scene), "name": name}
    reason, remedy = (" ".join(part.format(**words).split()) for part in (rule.reason, rule.remedy))
    return Finding(rule.kind, rule.state, reason, remedy, shareable(line[:800], 400))


def match_rule(text: str, scene: Scene, rules: Iterable[Rule] = RULES) -> tuple[Rule, Finding] | None:
    for rule in rules:
        if rule.when(scene) and (match := re.search(rule.pattern, text, re.IGNORECASE)):
            line = text[text.rfind("\n", 0, match.start()) + 1 :].partition("\n")[0]
            return rule, _finding(rule, scene, next(filter(None, match.groups()), ""), line)
    return None


def finding_of_kind(kind: str, scene: Scene) -> Finding | None:
    return next((_finding(rule, scene) for rule in RULES if rule.kind == kind and rule.when(scene)), None)


def find_cause(text: str, scene: Scene, states: tuple[str, ...] = ()) -> Finding | None:
    found = match_rule(text, scene, (rule for rule in RULES if not states or rule.state in states))
    return found and found[1]
