"""xformers' memory-efficient attention."""

from __future__ import annotations

import functools
import importlib
from typing import TYPE_CHECKING, Any

from ..case import Case
from ..machine import Card
from .record import (
    WORD_START,
    Backend,
    BoundKernel,
    CallStyle,
    Limits,
    Operands,
    Package,
    Suspect,
    UnsupportedError,
    token_major,
)

if TYPE_CHECKING:
    from torch import Tensor


def _load_xformers(card: Card) -> Any:
    package, ops = importlib.import_module("xformers"), importlib.import_module("xformers.ops")
    if not getattr(package, "_has_cpp_library", True):
        hidden_error = getattr(getattr(package, "_cpp_lib", None), "_cpp_library_load_exception", "")
        if hidden_error is None:
            raise UnsupportedError("this xformers is pure Python, as it is from 0.0.36, and ComfyUI does not use that")
        raise ImportError(f"xFormers can't load C++/CUDA extensions: {hidden_error}")
    return ops


def _aligned_bias(mask: Tensor, case: Case, like: Tensor) -> Tensor:
    """Rows must start at multiples of 8; ComfyUI pays for this copy on every call."""
    import torch

    bias = like.new_empty((*mask.shape[:2], case.seq, case.key_len + 8 - case.key_len % 8))[..., : case.key_len]
    bias.copy_(torch.where(mask, 0.0, -torch.inf) if mask.dtype == torch.bool else mask)
    return bias.expand(case.batch, case.heads, -1, -1)


def _bind_xformers(ops: Any, case: Case, style: CallStyle) -> BoundKernel:
    structure = ops.LowerTriangularMask() if case.causal else None
    if case.lengths:
        structure = ops.fmha.attn_bias.BlockDiagonalMask.from_seqlens(list(case.lengths))
        structure = structure.make_causal() if case.causal else structure
    group = case.heads // case.key_heads
    function = functools.partial(ops.memory_efficient_attention, scale=case.scale or None)

    def attend(operands: Operands) -> Any:
        q, k, v = token_major(operands)
        bias = structure if operands.mask is None else _aligned_bias(operands.mask, case, q)
        if group == 1:
            return function(q, k, v, attn_bias=bias).transpose(1, 2)
        q = q.unflatten(2, (case.key_heads, group))
        k, v = (tensor.unsqueeze(3).expand(-1, -1, -1, group, -1) for tensor in (k, v))
        if operands.mask is not None and bias is not None:
            bias = bias.unflatten(1, (case.key_heads, group))
        return function(q, k, v, attn_bias=bias).flatten(2, 3).transpose(1, 2)

    return BoundKernel(attend)


XFORMERS_BACKEND = Backend(
    key="xformers",
    title="xformers",
    package=Package(
        "xformers",
        ("xformers",),
        ("xformers",),
        "see github.com/facebookresearch/xformers; a plain pip install may replace your torch",
    ),
    precision="exact",
    load=_load_xformers,
    bind=_bind_xformers,
    needs="a GPU",
    runs_on=lambda card: card.kind != "cpu",
    limits=Limits(fp32=True, max_head_dim=2**16, mask=True, packed=True, own_value_dim=True, backward=True),
    suspect=Suspect(
        "xformers",
        "xformers",
        traces=rf"{WORD_START}(?:xformers(?![\w-])|memory_efficient_attention|attention_xformers)",
        turn_off="Start ComfyUI with --use-pytorch-cross-attention, or uninstall xformers.",
        distribution="xformers",
        module="xformers",
        start_word="xformers",
        vagueness=4,
    ),
)
