"""Nodes that choose the attention kernel themselves, and what the values of their widgets run, from their source."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ...base.text import JsonDict

COMFYUI_DEFAULT, COMFYUI_SDPA = "comfyui_default", "comfyui_sdpa"  # these stand beside the backends' keys


@dataclass(frozen=True)
class Menu:
    widget: str
    kernels: Mapping[str, str] = field(compare=False)  # for each value, the backends that it may run
    hands_back: str = ""  # under this value, ComfyUI's flag decides
    is_override: bool = False  # the model is ComfyUI's own, so it can refuse the kernel, and the node can be left out
    makers_choice: str = ""  # for kernels that attnbench cannot time


_SAGE = "sa2 sa1"
_KJ_SAGE = Menu(
    "sage_attention",
    {
        "disabled": COMFYUI_DEFAULT,
        "auto": _SAGE,
        "sageattn_qk_int8_pv_fp16_cuda": "sa2_fp16_cuda",
        "sageattn_qk_int8_pv_fp16_triton": "sa2_fp16_triton",
        "sageattn_qk_int8_pv_fp8_cuda": "sa2_fp8_fp32",
        "sageattn_qk_int8_pv_fp8_cuda++": "sa2_fp8_fp16",
        "sageattn3": "sa3_global_mean",
        "sageattn3_per_block_mean": "sa3 sa3_per_block_mean",
    },
    hands_back="disabled",
    is_override=True,
)
_WAN_WRAPPER = {"sdpa": "sdpa", "sageattn": _SAGE, "sageattn_compiled": _SAGE, "flash_attn_2": "fa2"}
_WAN_WRAPPER |= {"flash_attn_3": "fa3", "sageattn_3": "sa3_global_mean"}
_KJ_GGUF = {"none": COMFYUI_DEFAULT, "sdpa": COMFYUI_SDPA, "sageattn": _SAGE, "xformers": "xformers"}
_CORE = {"pytorch attention": COMFYUI_SDPA, "comfy kitchen attention": "ck_int8"}
MENUS = {
    "WanVideoModelLoader": Menu("attention_mode", _WAN_WRAPPER, hands_back="comfy"),
    "HyVideoModelLoader": Menu("attention_mode", {"sdpa": "sdpa", "sageattn": _SAGE}, hands_back="comfy"),
    "NunchakuFluxDiTLoader": Menu("attention", {}, makers_choice="nunchaku-fp16"),
    "CheckpointLoaderKJ": _KJ_SAGE,
    "DiffusionModelLoaderKJ": _KJ_SAGE,
    "PathchSageAttentionKJ": _KJ_SAGE,
    "GGUFLoaderKJ": Menu("attention_override", _KJ_GGUF | {"flashattn": "fa2"}, hands_back="none", is_override=True),
    "ModelAttentionBackend": Menu("attention", _CORE, is_override=True),
}
# Other packs' loaders name their kernels in these ways. Which of them one offers is not known.
_USUAL_VALUES = {r"(torch_?)?sdpa": "sdpa", r"sage_?att[a-z]*(_?2)?": _SAGE, r"flash_?att[a-z]*(_?2)?": "fa2"}
_UNKNOWN_VALUES = {"its SDPA mode": "sdpa", "its SageAttention mode, if it has one": _SAGE}


class KernelNode(NamedTuple):
    """A node of a workflow that chooses the kernel, whatever the flag."""

    type: str
    label: str
    menu: Menu | None = None
    value: str | None = None  # None where it cannot be read

    def as_json(self) -> JsonDict:
        return {"node": self.type, "widget": (self.menu and self.menu.widget) or None, "value": self.value}


def deciding_node(nodes: Sequence[KernelNode]) -> KernelNode | None:
    """The last wins. Attention Auto serves only what the others, and the flag, leave to it."""
    return next((node for node in reversed(nodes) if node.type != "AttentionAuto"), None)


def plain_setting(value: object) -> str | None:
    """A wire can bring any text to a widget, a prompt too, so only what looks like a setting is kept."""
    is_plain = isinstance(value, str) and (value in _CORE or re.fullmatch(r"[\w+-]{1,40}", value, re.ASCII))
    return str(value) if is_plain else None


def menu_of_other_loader(widget: str, value: object) -> Menu | None:
    """Return None unless that value names a kernel. `widget` is empty where the file has no name for it."""
    text = plain_setting(value) or ""
    if not re.match(r"(?i)(torch_?)?sdpa|sage|flash_?att|xformers", text):
        return None
    keys = next((keys for pattern, keys in _USUAL_VALUES.items() if re.fullmatch(pattern, text.lower())), "")
    return Menu(widget, {text: keys} | _UNKNOWN_VALUES)
