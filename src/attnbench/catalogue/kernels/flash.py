"""FlashAttention 2, 3 and 4."""

from __future__ import annotations

import dataclasses
import importlib.metadata
from typing import Any

from ..case import Case
from ..machine import Card
from .record import (
    NOT_INSTALLED,
    WORD_START,
    Backend,
    BoundKernel,
    CallStyle,
    Limits,
    Node,
    NotInstalledError,
    Package,
    Suspect,
    Switch,
    bind_packed,
    first_result,
    given_scale,
    token_major,
)

_FLASH_LIMITS = Limits(packed=True, backward=True)

_FLASH_SUSPECT = Suspect(
    "flash",
    "FlashAttention",
    traces=rf"{WORD_START}(?:flash[ _-]?att(?:ention|n)|attention_flash|flash_fwd)",
    turn_off="Remove --use-flash-attention from ComfyUI's command line, and set any node's attention to sdpa.",
    distribution="flash-attn",
    flag="--use-flash-attention",
    module="flash_attn",
    start_word="Flash",
    node_line=r"Using flash attention \d",
    fallback_line="Flash Attention failed, using",
    vagueness=5,
)


def _load_fa2(card: Card) -> Any:
    package = importlib.import_module("flash_attn")
    if not hasattr(package, "flash_attn_func"):
        raise NotInstalledError("the flash_attn folder holds FlashAttention 4 only")
    return package


def _load_fa3(card: Card) -> Any:
    try:
        return importlib.import_module("flash_attn_interface")
    except ModuleNotFoundError as error:
        if error.name != "flash_attn_interface":
            raise
    return importlib.import_module("flash_attn_3.flash_attn_interface")


def _load_fa4(card: Card) -> Any:
    try:
        return importlib.import_module("flash_attn.cute")
    except ImportError:
        # FlashAttention 2 ships an early, unusable copy of this folder.
        if not any(importlib.metadata.distributions(name="flash-attn-4")):
            raise NotInstalledError(NOT_INSTALLED) from None
        raise


def _bind_flash(package: Any, case: Case, style: CallStyle) -> BoundKernel:
    options = {"causal": case.causal, **given_scale(case, "softmax_scale")}
    if case.lengths:
        return BoundKernel(bind_packed(package.flash_attn_varlen_func, case, **options))
    function = package.flash_attn_func
    return BoundKernel(lambda operands: first_result(function(*token_major(operands), **options)).transpose(1, 2))


FLASH_BACKENDS = (
    Backend(
        key="fa2",
        title="FlashAttention 2",
        package=Package(
            "FlashAttention 2", ("flash_attn",), ("flash-attn",), "see github.com/Dao-AILab/flash-attention"
        ),
        precision="exact",
        load=_load_fa2,
        bind=_bind_flash,
        suspect=_FLASH_SUSPECT,
        needs="NVIDIA RTX 30 or newer, or a ROCm build",
        runs_on=lambda card: card.kind == "hip" or card.capability >= (8, 0),
        limits=_FLASH_LIMITS,
        comfy_function="attention_flash",
        switch=Switch(_FLASH_SUSPECT.flag, falls_back=True, mask_falls_back=True, beats_xformers_since=(0, 23)),
    ),
    Backend(
        key="fa3",
        title="FlashAttention 3",
        package=Package(
            "FlashAttention 3",
            ("flash_attn_interface", "flash_attn_3"),
            ("flash-attn-3",),
            "the source is in github.com/Dao-AILab/flash-attention, under hopper",
        ),
        precision="exact",
        load=_load_fa3,
        bind=_bind_flash,
        suspect=_FLASH_SUSPECT,
        needs="NVIDIA compute capability 8.x or 9.0",
        runs_on=lambda card: card.capability[0] in (8, 9),
        limits=dataclasses.replace(_FLASH_LIMITS, own_value_dim=True),
        switch=Switch(node=Node("Patch Flash Attention KJ", "with FlashAttention 2 not installed", "KJNodes")),
    ),
    Backend(
        key="fa4",
        title="FlashAttention 4",
        package=Package(
            "FlashAttention 4",
            ("flash_attn",),
            ("flash-attn-4",),
            'python -m pip install --pre "flash-attn-4[cu13]", or without [cu13] beside a torch for CUDA 12',
        ),
        precision="exact",
        load=_load_fa4,
        bind=_bind_flash,
        suspect=_FLASH_SUSPECT,
        needs="NVIDIA RTX 30 or newer",
        runs_on=lambda card: card.capability >= (8, 0),
        limits=dataclasses.replace(_FLASH_LIMITS, own_value_dim=True, backward_from=(9, 0)),
    ),
)
