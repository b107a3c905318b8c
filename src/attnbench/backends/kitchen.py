"""comfy-kitchen's int8 attention."""

from __future__ import annotations

import importlib
from typing import Any

from ..workloads.case import Case
from .record import (
    Backend,
    BoundKernel,
    CallStyle,
    Card,
    Limits,
    NotInstalledError,
    Package,
    Switch,
    UnsupportedError,
    core_node,
)


def _kitchen_runs_on(card: Card) -> bool:
    return card.kind == "hip" or card.capability >= (7, 5)


def _load_kitchen(card: Card) -> Any:
    package = importlib.import_module("comfy_kitchen")
    if not hasattr(package, "int8_attention"):
        raise NotInstalledError("this version of comfy-kitchen has no int8 attention")
    if _kitchen_runs_on(card) and not package.int8_attention_is_available():
        if card.kind == "hip":
            raise UnsupportedError("comfy-kitchen's int8 attention needs RDNA3 or newer, and its ROCm build")
        hidden_error = getattr(importlib.import_module("comfy_kitchen.backends.cuda"), "_EXT_ERROR", None)
        raise ImportError(f"comfy-kitchen's CUDA extension did not load: {hidden_error}")
    return package


def _bind_kitchen(package: Any, case: Case, style: CallStyle) -> BoundKernel:
    function, scale = package.int8_attention, case.scale or None
    return BoundKernel(
        lambda operands: function(operands.q, operands.k, operands.v, scale=scale, attn_mask=operands.mask)
    )


KITCHEN_BACKEND = Backend(
    key="ck_int8",
    title="Comfy Kitchen int8",
    package=Package(
        "comfy-kitchen",
        ("comfy_kitchen",),
        ("comfy-kitchen",),
        "python -m pip install --upgrade comfy-kitchen",
        comes_with_comfyui=True,
    ),
    precision="8-bit",
    load=_load_kitchen,
    bind=_bind_kitchen,
    needs="NVIDIA RTX 20 or newer, or AMD RDNA3 or newer",
    runs_on=_kitchen_runs_on,
    limits=Limits(fp32=True, causal=False, mask=True),
    switch=Switch("--use-ck-attention", core_node("comfy kitchen attention"), since=(0, 32)),
    memory_in_outputs=3.0,
)
