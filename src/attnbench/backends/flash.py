"""FlashAttention 2, 3 and 4."""

from __future__ import annotations

import dataclasses
import importlib
import importlib.metadata
from typing import Any

from ..workloads.case import Case
from .record import (
    Backend,
    BoundCall,
    Card,
    Limits,
    NotInstalledError,
    Operands,
    Switch,
    bind_packed,
    first_result,
    token_major,
)

_FLASH_LIMITS = Limits(packed=True, backward=True)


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
            raise NotInstalledError("not installed") from None
        raise


def _bind_flash(package: Any, case: Case, operands: Operands) -> BoundCall:
    if case.lengths:
        return BoundCall(bind_packed(package.flash_attn_varlen_func, case, operands, causal=case.causal))
    q, k, v = token_major(operands)
    return BoundCall(lambda: first_result(package.flash_attn_func(q, k, v, causal=case.causal)).transpose(1, 2))


FLASH_BACKENDS = (
    Backend(
        key="fa2",
        title="FlashAttention 2",
        modules=("flash_attn",),
        distributions=("flash-attn",),
        precision="exact",
        load=_load_fa2,
        bind=_bind_flash,
        needs="NVIDIA RTX 30 or newer, or a ROCm build",
        runs_on=lambda card: card.kind == "hip" or card.capability >= (8, 0),
        limits=_FLASH_LIMITS,
        switch=Switch("--use-flash-attention", falls_back=True, mask_falls_back=True),
    ),
    Backend(
        key="fa3",
        title="FlashAttention 3",
        modules=("flash_attn_interface", "flash_attn_3"),
        distributions=("flash-attn-3",),
        precision="exact",
        load=_load_fa3,
        bind=_bind_flash,
        needs="NVIDIA compute capability 8.x or 9.0",
        runs_on=lambda card: card.capability[0] in (8, 9),
        limits=dataclasses.replace(_FLASH_LIMITS, own_value_dim=True),
        switch=Switch('node "Patch Flash Attention KJ", with FlashAttention 2 not installed', is_node=True),
    ),
    Backend(
        key="fa4",
        title="FlashAttention 4",
        modules=("flash_attn",),
        distributions=("flash-attn-4",),
        precision="exact",
        load=_load_fa4,
        bind=_bind_flash,
        needs="NVIDIA RTX 30 or newer",
        runs_on=lambda card: card.capability >= (8, 0),
        limits=dataclasses.replace(_FLASH_LIMITS, own_value_dim=True),
    ),
)
