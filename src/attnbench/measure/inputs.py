"""Seeded inputs for a case, the same for every backend."""

from __future__ import annotations

import itertools
import math
import zlib
from typing import TYPE_CHECKING, Any

from ..backends.record import Operands
from ..workloads.case import Case, call_key
from ..workloads.layout import mask_dimensions, place_inputs

if TYPE_CHECKING:
    from torch import Tensor

MASK_WINDOW = 128
_CHECKSUM_WIDTH = 512
_BUFFER_MULTIPLE = 8 * _CHECKSUM_WIDTH


def torch_dtype(name: str) -> Any:
    import torch

    return {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}[name]


def case_seed(case: Case, seed: int) -> int:
    return zlib.crc32(repr((seed, case.label, call_key(case))).encode("utf-8", "replace"))


def needle_rows(case: Case) -> list[int]:
    """Query rows that look at one key each.

    Among thousands of random keys, losing the last few changes the output less than 4-bit rounding does.
    In a needle's row it changes everything.
    """
    if min(case.seq, case.key_len) < 64 or case.backward or case.strides or case.head_dim < 32:
        return []
    return [*range(8, 16), case.seq - 1]


class Inputs:
    """Owns the buffers. It keeps no spare copy: `restore` draws the same numbers again."""

    are_real = False

    def __init__(self, case: Case, device: str, seed: int) -> None:
        import torch

        self.case, self.device, self._seed = case, device, case_seed(case, seed)
        sizes, self._placements = place_inputs(case)
        dtype = torch_dtype(case.dtype)
        self._buffers = [torch.empty(size + -size % _BUFFER_MULTIPLE, dtype=dtype, device=device) for size in sizes]
        self.mask: Tensor | None = None
        if case.mask:
            is_bool = (case.mask_dtype or ("bool" if case.mask == "padding" else "additive")) == "bool"
            self.mask = torch.empty(mask_dimensions(case), dtype=torch.bool if is_bool else dtype, device=device)
        self.offsets: Tensor | None = None
        if case.lengths:
            self.offsets = torch.tensor([0, *itertools.accumulate(case.lengths)], dtype=torch.int32, device=device)
        self.grad_out: Tensor | None = None
        if case.backward:
            self.grad_out = torch.empty((case.batch, case.heads, case.seq, case.value_dim), dtype=dtype, device=device)
        self.restore()
        self._checksums = self._checksum()

    def operands(self) -> Operands:
        q, k, v = (
            self._buffers[place.buffer].as_strided(place.shape, place.strides, place.offset).detach()
            for place in self._placements
        )
        return Operands(q, k, v, None if self.mask is None else self.mask.detach(), self.offsets)

    def restore(self) -> None:
        import torch

        generator = torch.Generator(self.device).manual_seed(self._seed)
        for buffer in (*self._buffers, self.grad_out):
            if buffer is not None:
                buffer.normal_(generator=generator)
        self._shape_values(self.operands())
        if self.mask is not None:
            self._fill_mask(self.mask)

    def changed(self) -> bool:
        import torch

        return not torch.equal(self._checksum(), self._checksums)

    def _checksum(self) -> Tensor:
        """Sums of the raw bits, for every 4 KiB. A tensor's version counter misses writes by a compiled kernel."""
        import torch

        grids = [buffer.view(torch.int64).view(-1, _CHECKSUM_WIDTH) for buffer in self._buffers]
        sums = [grid[:, ::step].sum(1) for grid in grids for step in (1, 7)]  # the second notices reordering
        if self.mask is not None:
            sums.append(self.mask.view(torch.uint8).sum(-1, dtype=torch.uint8).flatten().long())
        return torch.cat(sums)

    def _shape_values(self, views: Operands) -> None:
        kind = self.case.inputs
        if self.case.scale:
            views.q.div_(self.case.scale * math.sqrt(self.case.head_dim))  # scores keep their usual spread
        if kind == "peaked":
            views.q.mul_(3)
        if kind == "large-v":
            views.q.mul_(0.5)  # flat attention adds up many values, which is what overflows fp16
        if rows := needle_rows(self.case):
            self._plant_needles(views, rows)
        if kind == "outlier-k":
            views.k[..., 3::32] += 20
        if kind == "large-v":
            views.v.mul_(2000).add_(2000)

    def _plant_needles(self, views: Operands, rows: list[int]) -> None:
        import torch

        case = self.case
        heads = torch.arange(case.heads)[:, None]
        spread = torch.arange(len(rows)) * case.heads + heads
        keys = spread * case.key_len // (len(rows) * case.heads)
        keys[:, 0], keys[:, -1] = 0, case.key_len - 1
        found = views.k[:, (heads // (case.heads // case.key_heads)).to(self.device), keys.to(self.device)].float()
        # A score that outweighs all the other keys together.
        score = math.log(case.key_len) + 3
        views.q[:, :, rows] = (found * (score / case.softmax_scale / found.square().sum(-1, True))).to(views.q)

    def _fill_mask(self, mask: Tensor) -> None:
        import torch

        rows, keys = mask.shape[-2:]
        key = torch.arange(keys, device=self.device)
        for start in range(0, rows, step := max(1, 2**21 // keys)):
            row = torch.arange(start, min(rows, start + step), device=self.device)[:, None]
            if self.case.mask == "window":
                allowed = (key - row * keys // rows).abs() <= min(MASK_WINDOW, keys // 4)
            else:
                allowed = (key < keys - keys // 4).expand(len(row), -1)
            blocked = 0.0 if mask.dtype == torch.bool else torch.finfo(mask.dtype).min
            mask[:, :, start : start + step] = allowed if mask.dtype == torch.bool else ~allowed * blocked
