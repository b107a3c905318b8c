"""From the arguments of ComfyUI's attention function to a case and its operands."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ..base.text import JsonDict
from ..catalogue.case import Case, checked_case
from ..catalogue.kernels.record import Operands
from ..catalogue.layout import named_strides

if TYPE_CHECKING:
    from torch import Tensor

_ATTENTION_PARAMETERS = ("q", "k", "v", "heads", "mask", "attn_precision", "skip_reshape", "skip_output_reshape")
_DESCRIBING_ARGUMENTS = (
    "heads",
    "attn_precision",
    "skip_reshape",
    "skip_output_reshape",
    "low_precision_attention",
    "scale",
)
KNOWN_ARGUMENTS = {
    *_ATTENTION_PARAMETERS,
    *_DESCRIBING_ARGUMENTS,
    *("enable_gqa", "transformer_options", "preferred_attention", "_inside_attn_wrapper"),
}


def _memory_name(tensor: Tensor) -> str | None:
    batch, heads, tokens, dim = tensor.shape
    for name in ("hnd", "nhd", f"fused{min(99, max(2, tensor.stride(2) // (heads * dim)))}"):
        wanted = (*named_strides(name, (batch, heads, tokens, dim)), 1)
        # A dimension of size 1 can have any stride.
        if all(
            size == 1 or have == want for size, have, want in zip(tensor.shape, tensor.stride(), wanted, strict=True)
        ):
            return name
    return None


def _layout_fields(tensors: list[Tensor], order: str) -> JsonDict:
    names = [_memory_name(tensor) for tensor in tensors]
    if None in names:
        count = 3 if all(tensor.stride(3) == 1 for tensor in tensors) else 4
        return {"layout": order, "strides": tuple(stride for tensor in tensors for stride in tensor.stride()[:count])}
    return {"layout": order if set(names) == {order.lower()} else f"{order}:{'/'.join(map(str, names))}"}


def _mask_fields(mask: Tensor | None) -> JsonDict:
    if mask is None:
        return {}
    shape = tuple(mask.shape)
    kind = "window" if shape[2] > 1 else "padding"
    return {"mask": kind, "mask_shape": shape, "mask_dtype": "additive" if mask.is_floating_point() else "bool"}


class AttentionCall:
    """It holds the arguments as they came, so a kernel can still free what is in a container."""

    def __init__(self, args: tuple[Any, ...], kwargs: JsonDict) -> None:
        self.args, self.kwargs = args, kwargs
        self.given = dict(zip(_ATTENTION_PARAMETERS, args, strict=False), **kwargs)

    @property
    def has_containers(self) -> bool:
        return hasattr(self.given["q"], "peek")

    def _tensors(self) -> list[Tensor]:
        return [self.given[name].peek() if self.has_containers else self.given[name] for name in "qkv"]

    def unpacked(self, empties_containers: bool) -> AttentionCall:
        """The same call on plain tensors, which can be made more than once."""
        if not self.has_containers:
            return self
        tensors = [self.given[name].take() for name in "qkv"] if empties_containers else self._tensors()
        return AttentionCall((*tensors, *self.args[3:]), self.kwargs)

    def signature(self) -> tuple[Any, ...]:
        """Calls with the same case have the same signature, which is far cheaper to work out."""
        given, (q, k, v) = self.given, self._tensors()
        mask = given.get("mask")
        return (
            (q.shape, q.stride(), q.dtype, k.shape, k.stride(), k.dtype, v.shape, v.stride(), v.dtype),
            (q.data_ptr() | k.data_ptr() | v.data_ptr()) % 16,
            None if mask is None else (mask.shape, mask.dtype),
            tuple(given),
            tuple(map(given.get, _DESCRIBING_ARGUMENTS)),
        )

    def operands(self) -> Operands:
        """These are views: nothing is copied or changed."""
        (q, k, v), mask = self._tensors(), self.given.get("mask")
        if not self.given.get("skip_reshape"):
            heads = self.given["heads"]
            key_heads = k.shape[-1] // (q.shape[-1] // heads)
            q = q.view(*q.shape[:2], heads, -1).transpose(1, 2)
            k, v = (tensor.view(*tensor.shape[:2], key_heads, -1).transpose(1, 2) for tensor in (k, v))
        if mask is not None:  # ComfyUI widens a mask in this way
            mask = mask[:, None] if mask.ndim == 3 else mask[(None,) * (4 - mask.ndim)]
        return Operands(q, k, v, mask)

    def as_returned(self, output: Tensor) -> Tensor:
        """Turn (batch, heads, tokens, dim) into what the model expects."""
        return output if self.given.get("skip_output_reshape") else output.transpose(1, 2).flatten(2)

    def by_heads(self, returned: Tensor) -> Tensor:
        """Turn what the model expects into (batch, heads, tokens, dim)."""
        if self.given.get("skip_output_reshape"):
            return returned
        return returned.view(*returned.shape[:2], self.given["heads"], -1).transpose(1, 2)

    def case(self, patchable: bool = True) -> Case:
        given, operands = self.given, self.operands()
        batch, heads, seq, head_dim = operands.q.shape
        case = Case(
            batch,
            heads,
            seq,
            head_dim,
            dtype=str(operands.q.dtype),
            kv_len=operands.k.shape[2],
            kv_heads=operands.k.shape[1],
            v_dim=operands.v.shape[3],
            merge_heads=not given.get("skip_output_reshape"),
            low_precision=given.get("low_precision_attention") is not False,
            scale=float(given.get("scale") or 0),
            patchable=patchable,
            **_layout_fields([operands.q, operands.k, operands.v], "HND" if given.get("skip_reshape") else "NHD"),
            **_mask_fields(operands.mask),
        )
        return checked_case(case)
