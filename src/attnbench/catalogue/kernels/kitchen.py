"""comfy-kitchen's int8 and sparse attention."""

from __future__ import annotations

import functools
import importlib
import inspect
import math
from collections.abc import Callable
from typing import Any

from ..case import Case
from ..machine import Card
from .record import (
    Backend,
    BoundKernel,
    CallStyle,
    Limits,
    NotInstalledError,
    Operands,
    Package,
    Suspect,
    Switch,
    UnsupportedError,
    core_node,
    token_major,
)

SPARSE_FROM_TOKENS = 12288  # ComfyUI's own node leaves shorter calls dense
_SPARSE_BLOCK = 64
# On random inputs, these thresholds keep 16%, 7% and 1% of the blocks. A lower one costs time, and errs little less.
# ComfyUI's own node adds 256 extra tokens. With few blocks kept, they are a large part of the time.
_SOL_DEGREES: dict[str, dict[str, float]] = {
    **{f"Sol, tau {tau}, extra tokens": {"tau": tau, "token_aug": 256} for tau in (1.0, 1.5)},
    **{f"Sol, tau {tau}": {"tau": tau} for tau in (1.5, 2.2)},
}
_SPARK_DEGREES = {f"Spark, {share:.0%} kept": {"topk_ratio": share} for share in (0.15, 0.05)}
_KITCHEN = Package(
    "comfy-kitchen",
    ("comfy_kitchen",),
    ("comfy-kitchen",),
    "python -m pip install --upgrade comfy-kitchen",
    comes_with_comfyui=True,
)


# These two have SageAttention in their own names, so they are the least vague.
_SPARSE_SUSPECT = Suspect(
    "sparse",
    "Sparse attention",
    traces=r"(?<![a-z])(?:sol[_-]?att(?:ention|n)|sparse[ _]?(?:sage)?att(?:ention|n)|spas_sage|sparge|radial[ _]att)",
    turn_off="Bypass the node for sparse attention, such as Model Sparse Attention, or set it to a dense mode.",
)
_KITCHEN_SUSPECT = Suspect(
    "comfy_kitchen",
    "Comfy Kitchen attention",
    traces=r"kitchen attention|attention_comfy_kitchen|int8_attention|comfy_kitchen[\\/.]\w*attention"
    r"|sage_sdpa|\bsage_attn: |quant_(?:qk_per_thread|v)_int8",
    turn_off='Remove --use-ck-attention, and set any ModelAttentionBackend node to "pytorch attention".',
    distribution="comfy-kitchen",
    flag="--use-ck-attention",
    start_word="Comfy Kitchen",
    vagueness=1,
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


def _load_sparse_kitchen(card: Card) -> Any:
    package = importlib.import_module("comfy_kitchen")
    if not hasattr(package, "sol_attn_is_available"):  # it came with 0.2.33, as did `token_aug`
        raise NotInstalledError("this version of comfy-kitchen has no sparse attention")
    if card.kind != "cpu" and not package.sol_attn_is_available():
        raise UnsupportedError("comfy-kitchen has no sparse kernel here; on NVIDIA it needs a torch for CUDA 13")
    return package


def _bind_degrees(function: Any, scale: float | None) -> dict[str, Callable[[Operands, int], Any]]:
    """Spark-Attn groups like keys before it picks blocks. It came with comfy-kitchen 0.2.43."""

    def attend(selection: dict[str, float], operands: Operands, exact_rows: int) -> Any:
        blocks = [0, math.ceil(exact_rows / _SPARSE_BLOCK)]
        order = {"key_order_from": blocks[1] * _SPARSE_BLOCK} if "topk_ratio" in selection else {}
        options = {"scale": scale, "sink_blocks": blocks, "sink_q": blocks}
        return function(*token_major(operands), **options, **selection, **order).transpose(1, 2)

    selections = _SOL_DEGREES | (_SPARK_DEGREES if "key_order_from" in inspect.signature(function).parameters else {})
    return {name: functools.partial(attend, selection) for name, selection in selections.items()}


def _bind_sparse_kitchen(selection: dict[str, float], package: Any, case: Case, style: CallStyle) -> BoundKernel:
    scale = case.scale or None
    function = functools.partial(package.sol_attn, scale=scale, **selection)

    def attend(operands: Operands, dense_query_blocks: int = 0) -> Any:
        return function(*token_major(operands), sink_q=[0, dense_query_blocks]).transpose(1, 2)

    every_block = functools.partial(attend, dense_query_blocks=math.ceil(case.seq / _SPARSE_BLOCK))
    return BoundKernel(every_block, attend_sparsely=attend, at_degree=_bind_degrees(package.sol_attn, scale))


def _sparse_kitchen(key: str, title: str, degrees: tuple[str, ...], **selection: float) -> Backend:
    return Backend(
        key=key,
        title=title,
        package=_KITCHEN,
        precision="8-bit",
        load=_load_sparse_kitchen,
        bind=functools.partial(_bind_sparse_kitchen, selection),
        needs="NVIDIA RTX 20 or newer, or AMD RDNA3 or newer",
        runs_on=lambda card: card.kind == "cpu" or _kitchen_runs_on(card),
        limits=Limits(head_dims=(128,), causal=False, gqa=False, cross=False),
        memory_in_outputs=3.4,
        density=0.1,
        degrees=degrees,
        suspect=_SPARSE_SUSPECT,
    )


KITCHEN_BACKENDS = (
    Backend(
        key="ck_int8",
        title="Comfy Kitchen int8",
        package=_KITCHEN,
        precision="8-bit",
        load=_load_kitchen,
        bind=_bind_kitchen,
        needs="NVIDIA RTX 20 or newer, or AMD RDNA3 or newer",
        runs_on=_kitchen_runs_on,
        limits=Limits(fp32=True, causal=False, mask=True),
        switch=Switch(_KITCHEN_SUSPECT.flag, core_node("comfy kitchen attention"), since=(0, 32)),
        memory_in_outputs=3.0,
        takes_long_offsets=True,
        comfy_function="attention_comfy_kitchen_int8",
        suspect=_KITCHEN_SUSPECT,
    ),
    # The defaults of ComfyUI's node. A tenth of a normal distribution lies above 1.3 deviations.
    _sparse_kitchen("ck_sol", "Comfy Kitchen sparse (Sol)", (*_SOL_DEGREES, *_SPARK_DEGREES), tau=1.3),
    _sparse_kitchen("ck_sla", "Comfy Kitchen sparse (SLA)", (), topk_ratio=0.1),
)
