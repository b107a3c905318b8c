"""Where q, k, v and the mask lie in memory."""

import functools
from dataclasses import dataclass

from .case import DTYPE_BYTES, Case


@dataclass(frozen=True)
class Placement:
    """A (batch, heads, tokens, dim) view into one of the case's flat buffers."""

    buffer: int
    offset: int
    shape: tuple[int, int, int, int]
    strides: tuple[int, ...]


def named_strides(memory: str, shape: tuple[int, int, int, int]) -> tuple[int, int, int]:
    """Return the batch, head and token strides for "hnd", "nhd" or "fusedX"."""
    _, heads, tokens, dim = shape
    if memory == "hnd":
        return heads * tokens * dim, tokens * dim, dim
    token_stride = heads * dim * (1 if memory == "nhd" else int(memory.removeprefix("fused")))
    return tokens * token_stride, dim, token_stride


def place_inputs(case: Case) -> tuple[list[int], list[Placement]]:
    """The buffers' sizes in elements, and the views of q, k and v."""
    order, _, detail = case.layout.partition(":")
    memories = detail.split("/") if detail else [order.lower()] * 3
    sizes: list[int] = []
    placements = []
    fused: dict[tuple[str, tuple[int, ...]], int] = {}
    for index, (memory, shape) in enumerate(zip(memories, case.shapes, strict=True)):
        buffer, offset = len(sizes), 0
        if case.strides:
            count = len(case.strides) // 3
            strides = (*case.strides[count * index : count * (index + 1)], 1)[:4]
            size = 1 + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
        else:
            strides = (*named_strides(memory, shape), 1)
            size = shape[0] * strides[0]
            if memory.startswith("fused") and int(memory.removeprefix("fused")) >= 3:
                # Slices of one projection share its buffer, as they do in the model.
                buffer, offset = fused.setdefault((memory, shape), buffer), index * shape[1] * shape[3]
        if buffer == len(sizes):
            sizes.append(size)
        placements.append(Placement(buffer, offset, shape, strides))
    return sizes, placements


def has_long_offsets(case: Case) -> bool:
    """Whether one of its buffers is too large for the 32-bit offsets that many kernels use."""
    return max(*place_inputs(case)[0], case.batch * case.heads * case.seq * case.value_dim) >= 2**31


def has_overlap(case: Case) -> bool:
    """Whether a captured view holds one element twice, as an expanded one does. It cannot be written."""
    for place in place_inputs(case)[1]:
        reach = 0
        for stride, size in sorted(zip(place.strides, place.shape, strict=True)):
            if size > 1 and stride <= reach:
                return True
            reach += (size - 1) * stride
    return False


def visible_keys(case: Case) -> int:
    """A padding mask hides the last quarter."""
    return case.key_len - case.key_len // 4 if case.mask == "padding" else case.key_len


def mask_dimensions(case: Case) -> tuple[int, ...]:
    if case.mask_shape:
        return case.mask_shape
    return (1, 1, case.seq, case.key_len) if case.mask == "window" else (case.batch, 1, 1, case.key_len)


def output_bytes(case: Case) -> int:
    return case.batch * case.heads * case.seq * case.value_dim * DTYPE_BYTES[case.dtype]


@functools.lru_cache(maxsize=256)
def input_bytes(case: Case) -> int:
    elements = sum(place_inputs(case)[0])
    if case.mask:
        batch, heads, rows, keys = mask_dimensions(case)
        elements += batch * heads * rows * keys
    return elements * DTYPE_BYTES[case.dtype] + (output_bytes(case) if case.backward else 0)
