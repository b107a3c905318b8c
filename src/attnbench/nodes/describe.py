"""From the arguments of ComfyUI's attention function to a case."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ..text import JsonDict
from ..workloads.case import Case, checked_case
from ..workloads.layout import named_strides

if TYPE_CHECKING:
    from torch import Tensor

_ATTENTION_PARAMETERS = ("q", "k", "v", "heads", "mask", "attn_precision", "skip_reshape", "skip_output_reshape")


def _memory_name(tensor: Tensor) -> str | None:
    batch, heads, tokens, dim = tensor.shape
    for name in ("hnd", "nhd", f"fused{min(99, max(2, tensor.stride(2) // (heads * dim)))}"):
        wanted = named_strides(name, (batch, heads, tokens, dim))
        # A dimension of size 1 can have any stride.
        if all(
            size == 1 or have == want for size, have, want in zip(tensor.shape, tensor.stride(), wanted, strict=False)
        ):
            return name
    return None


def _layout_fields(tensors: list[Tensor], order: str) -> JsonDict:
    names = [_memory_name(tensor) for tensor in tensors]
    if None in names:
        return {"layout": order, "strides": tuple(stride for tensor in tensors for stride in tensor.stride()[:3])}
    return {"layout": order if set(names) == {order.lower()} else f"{order}:{'/'.join(map(str, names))}"}


def _mask_fields(mask: Tensor | None) -> JsonDict:
    if mask is None:
        return {}
    shape = tuple(mask.shape)
    shape = (shape[0], 1, *shape[1:]) if len(shape) == 3 else (1,) * (4 - len(shape)) + shape  # as ComfyUI widens it
    kind = "window" if shape[2] > 1 else "padding"
    return {"mask": kind, "mask_shape": shape, "mask_dtype": "additive" if mask.is_floating_point() else "bool"}


def describe_call(args: tuple[Any, ...], kwargs: JsonDict, patchable: bool) -> tuple[Case, list[Tensor]]:
    """The case, and q, k and v as (batch, heads, tokens, dim) views. Nothing is copied or changed."""
    given = {**dict(zip(_ATTENTION_PARAMETERS, args, strict=False)), **kwargs}
    # Newer models wrap tensors in containers; `take` would empty them.
    tensors = [given[name].peek() if hasattr(given[name], "peek") else given[name] for name in "qkv"]
    if not given.get("skip_reshape"):
        dim = tensors[0].shape[-1] // given["heads"]
        key_heads = tensors[1].shape[-1] // dim
        counts = (given["heads"], key_heads, key_heads)
        tensors = [t.unflatten(-1, (heads, -1)).transpose(1, 2) for t, heads in zip(tensors, counts, strict=True)]
    q, k, v = tensors
    batch, heads, seq, head_dim = q.shape
    case = Case(
        batch,
        heads,
        seq,
        head_dim,
        dtype=str(q.dtype),
        kv_len=k.shape[2],
        kv_heads=k.shape[1],
        v_dim=v.shape[3],
        merge_heads=not given.get("skip_output_reshape"),
        low_precision=given.get("low_precision_attention") is not False,
        scale=float(given.get("scale") or 0),
        patchable=patchable,
        **_layout_fields(tensors, "HND" if given.get("skip_reshape") else "NHD"),
        **_mask_fields(given.get("mask")),
    )
    return checked_case(case), tensors
