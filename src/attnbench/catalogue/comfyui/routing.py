"""Which kernel ComfyUI runs for a call: by default, and under a flag or a node."""

import dataclasses
import re
from dataclasses import dataclass
from typing import Literal, NamedTuple

from ..case import Case
from ..kernels.kitchen import SPARSE_FROM_TOKENS
from ..kernels.record import Switch, refusal
from ..kernels.registry import BACKENDS, SPARSE_KEYS
from ..kernels.sdpa import PYTORCH_SWITCH
from ..machine import Card, Environment
from ..notes import Detour
from .version import ComfyUI

DEFAULT_CANDIDATES = ("sdpa", "sdpa_flash", "sdpa_cudnn", "sdpa_efficient", "xformers")
_ORDER_APPLIES_FROM = 131072  # elements of q
_AMD_WITH_SDPA = r"gfx(90a|942|950|110[01]|11[57][01])"
_AMD_WITH_SDPA_FROM_ROCM_7 = r"gfx120[01]"


@dataclass(frozen=True)
class Defaults:
    """Backend keys for one call."""

    kernel: str = "sdpa"  # it runs this with no flag
    sdpa: str = "sdpa"  # its own order of SDPA's kernels picks this, and other kernels fall back to it

    def with_sdpa(self, key: str) -> "Defaults":
        return Defaults("xformers" if self.kernel == "xformers" else key, key)


class Route(NamedTuple):
    """The backend that really serves a call, and why if it is not the one that was turned on."""

    backend: str
    detour: Detour | None = None


class Setting(NamedTuple):
    """What a user does to get a backend. Only the kinds "switch" and "needs_update" have a switch."""

    kind: Literal[
        "default",
        "unmeasured_default",
        "switch",
        "needs_update",
        "own_kernel",
        "auto",
        "auto_fast",
        "trained_only",
        "barred",
        "none",
    ]
    switch: Switch = Switch()
    value: str = ""  # for the widget of a node that the workflow has already


def starting_defaults(card: Card, xformers_works: bool) -> Defaults:
    """These hold until PyTorch has said which of SDPA's kernels it takes."""
    return Defaults("xformers" if xformers_works and card.kind != "cpu" else "sdpa")


def sdpa_order_for(comfyui: ComfyUI, card: Card, case: Case) -> tuple[str, ...]:
    """The order is empty where ComfyUI makes the bare call."""
    is_large = case.batch * case.heads * case.seq * case.head_dim >= _ORDER_APPLIES_FROM
    return comfyui.sdpa_order if is_large and card.kind != "cpu" else ()


def can_be_sparse(case: Case) -> bool:
    return case.seq >= SPARSE_FROM_TOKENS and any(refusal(BACKENDS[key], case) is None for key in SPARSE_KEYS)


def default_is_sub_quadratic(env: Environment, defaults: Defaults) -> bool:
    """On most AMD chips, ComfyUI takes SDPA only when it is asked to."""
    card = env.card
    if card.kind != "hip" or defaults.kernel == "xformers" or re.match(_AMD_WITH_SDPA, card.architecture):
        return False
    is_rocm_7 = re.match(r"([7-9]|[1-9][0-9])\.", env.hip or "")
    return not (is_rocm_7 and re.match(_AMD_WITH_SDPA_FROM_ROCM_7, card.architecture))


def setting_for(key: str, defaults: Defaults, comfyui: ComfyUI, build: str = "") -> Setting:
    """How this ComfyUI is made to run that backend, or why it cannot be. `build` is its version and `ran`."""
    if key not in BACKENDS:
        return Setting("own_kernel")
    switch, other = BACKENDS[key].switch, BACKENDS[key].other_switch
    if other and re.search(other[0], build):
        switch = other[1]
    if key.startswith("sdpa"):  # the flag gets ComfyUI's own order, which is not always the bare call's
        switch = PYTORCH_SWITCH if key == defaults.sdpa else None
    if key in SPARSE_KEYS:
        return Setting("auto_fast" if BACKENDS[key].degrees else "trained_only")
    if switch is None:
        return Setting("none")
    if switch.since > comfyui.release:
        return Setting("needs_update", switch)
    if switch.node and switch.node.since > comfyui.release:
        switch = dataclasses.replace(switch, node=None)
    if defaults.kernel == "xformers" and switch.beats_xformers_since > comfyui.release:
        switch = dataclasses.replace(switch, flag=f"{switch.flag} --disable-xformers")
    return Setting("switch", switch)


def route_call(key: str, setting: Setting, case: Case, defaults: Defaults, refused: bool, comfyui: ComfyUI) -> Route:
    """`refused` says that the kernel cannot serve this call."""
    if key in SPARSE_KEYS and (refused or not can_be_sparse(case)):
        return Route(defaults.kernel)
    if setting.kind != "switch":
        return Route(key)
    switch = setting.switch
    if switch.flag == PYTORCH_SWITCH.flag:
        return Route(defaults.sdpa)
    if not switch.flag and not case.patchable:
        return Route(defaults.kernel, "ignores_patch_nodes")
    if switch.low_precision and not case.low_precision:
        return Route(defaults.sdpa, "masks_fall_back" if case.mask else "refuses_low_precision")
    # A kernel that drops a mask raises nothing, so only a ComfyUI that looks for that falls back.
    if refused and case.mask and (switch.mask_falls_back or (switch.falls_back and comfyui.sage_checks_masks)):
        return Route(defaults.sdpa, "masks_fall_back")
    if refused and not case.mask and switch.falls_back:
        return Route(defaults.sdpa, "others_fall_back")
    return Route(key)
