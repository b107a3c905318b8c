"""The tensors that a trial works on: seeded numbers, which are the same for every kernel, or a model's own."""

from __future__ import annotations

import dataclasses
import importlib
import itertools
import math
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from ..catalogue.case import Case, call_key
from ..catalogue.kernels.record import Operands
from ..catalogue.layout import has_overlap, mask_dimensions, place_inputs, visible_keys
from ..workflows.captures import read_tensor_index, sample_case
from .needles import Needles, place_needles, plant_needles, shrink_ordinary_keys, sweep_needles

if TYPE_CHECKING:
    from torch import Tensor

MASK_WINDOW = 128
_CHECKSUM_WIDTH = 512
_BUFFER_MULTIPLE = 8 * _CHECKSUM_WIDTH
_SIGN_PATTERNS = 509


class Tensors(Protocol):
    case: Case
    grad_out: Tensor | None
    are_real: bool  # a model's own values, not our random ones
    needles: Needles | None
    signs: Tensor  # `vary` has multiplied each channel of v, and so of the right output, by these

    def operands(self) -> Operands:
        """Make new views each time, so that a kernel which reshapes them in place affects no other."""

    def vary(self) -> None:
        """Make the last answer a wrong one, without a new reference. It does not wait for the device."""

    def sweep(self, afresh: bool) -> Iterator[Needles]:
        """Plant each further set of needles in turn, then restore. `afresh` is for a kernel that changes its inputs."""

    def changed(self) -> bool:
        """Say whether a kernel has changed them. This undoes `vary`."""

    def restore(self) -> None: ...


class BorrowedTensors:
    """Captured q, k and v, which serve one kernel once."""

    are_real = True

    def __init__(self, case: Case, operands: Operands) -> None:
        self.case, self._lent = case, operands
        self.grad_out: Tensor | None = None
        self.needles: Needles | None = None
        self.signs = operands.v.new_ones(())

    def operands(self) -> Operands:
        return dataclasses.replace(
            self._lent, q=self._lent.q.detach(), k=self._lent.k.detach(), v=self._lent.v.detach()
        )

    def vary(self) -> None:
        """The values stay as they are."""

    def sweep(self, afresh: bool) -> Iterator[Needles]:
        return iter(())

    def changed(self) -> bool:
        return False

    def restore(self) -> None:
        """No later call reads them."""


def torch_dtype(name: str) -> Any:
    import torch

    return {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}[name]


def case_seed(case: Case, seed: int) -> int:
    return zlib.crc32(repr((seed, case.label, call_key(case))).encode("utf-8", "replace"))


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
            self._fill_mask(self.mask)
        self.offsets: Tensor | None = None
        if case.lengths:
            self.offsets = torch.tensor([0, *itertools.accumulate(case.lengths)], dtype=torch.int32, device=device)
        self.grad_out: Tensor | None = None
        if case.backward:
            self.grad_out = torch.empty((case.batch, case.heads, case.seq, case.value_dim), dtype=dtype, device=device)
        self.needles = place_needles(case, self.mask, device)
        self._values, self._variations = self.operands().v, itertools.count()
        self._flips = self._random_signs((_SIGN_PATTERNS, case.value_dim), torch.Generator(device).manual_seed(0))
        self._can_vary = not has_overlap(case)
        self.signs = self._no_flip = torch.ones_like(self._flips[0])
        self._draw()
        self._checksums = self._checksum()

    def operands(self) -> Operands:
        q, k, v = (
            self._buffers[place.buffer].as_strided(place.shape, place.strides, place.offset).detach()
            for place in self._placements
        )
        return Operands(q, k, v, None if self.mask is None else self.mask.detach(), self.offsets)

    def redraw(self) -> None:
        """Put other numbers into the same memory."""
        self._seed += 1
        self.restore()
        self._checksums = self._checksum()

    def vary(self) -> None:
        if self._can_vary:
            self._flip(self._flips[next(self._variations) % _SIGN_PATTERNS])

    def sweep(self, afresh: bool) -> Iterator[Needles]:
        import torch

        views, generator, has_begun = self.operands(), torch.Generator(self.device).manual_seed(self._seed + 1), False
        for needles in sweep_needles(self.case, self.needles, self.mask, self.device):
            if afresh:
                self.restore()
            if afresh or not has_begun:
                shrink_ordinary_keys(self.case, views.k.normal_(generator=generator))
            has_begun, ordinary = True, views.k[:, :, needles.keys]
            plant_needles(self.case, views, needles, self._head_signs(generator))
            yield needles
            views.k[:, :, needles.keys] = ordinary
        if has_begun:
            self.restore()

    def restore(self) -> None:
        self._draw()
        if self.mask is not None:
            self._fill_mask(self.mask)

    def changed(self) -> bool:
        import torch

        if self.signs is not self._no_flip:
            self._flip(self.signs)
            self.signs = self._no_flip
        return not torch.equal(self._checksum(), self._checksums)

    def _flip(self, signs: Tensor) -> None:
        self._values.mul_(signs)
        if self.grad_out is not None:
            self.grad_out.mul_(signs)  # this leaves the gradients of q and k as they were
        self.signs = self.signs * signs

    def _random_signs(self, shape: tuple[int, ...], generator: Any) -> Tensor:
        return self._values.new_empty(shape).bernoulli_(generator=generator).mul_(2).sub_(1)

    def _head_signs(self, generator: Any) -> Tensor:
        return self._random_signs((self.case.batch, self.case.key_heads, 1, self.case.head_dim), generator)

    def _draw(self) -> None:
        import torch

        generator = torch.Generator(self.device).manual_seed(self._seed)
        for buffer in (*self._buffers, self.grad_out):
            if buffer is not None:
                buffer.normal_(generator=generator)
        self._shape_values(self.operands(), generator)
        self.signs = self._no_flip

    def _checksum(self) -> Tensor:
        """Sum the raw bits of every 4 KiB. A tensor's version counter misses writes by a compiled kernel."""
        import torch

        grids = [buffer.view(torch.int64).view(-1, _CHECKSUM_WIDTH) for buffer in self._buffers]
        sums = [grid[:, ::step].sum(1) for grid in grids for step in (1, 7)]  # the second notices reordering
        if self.mask is not None:
            sums.append(self.mask.view(torch.uint8).sum(-1, dtype=torch.uint8).flatten().long())
        return torch.cat(sums)

    def _shape_values(self, views: Operands, generator: Any) -> None:
        case, kind = self.case, self.case.inputs
        if case.scale:
            views.q.div_(case.scale * math.sqrt(case.head_dim))  # scores keep their usual spread
        if kind == "peaked":
            views.q.mul_(3)
        if kind == "large-v":
            views.q.mul_(0.5)  # flat attention adds up many values, which is what overflows fp16
        if self.needles:
            shrink_ordinary_keys(case, views.k)
            plant_needles(case, views, self.needles, self._head_signs(generator))
        if kind == "outlier-k":
            views.k[..., 3::32] += 20
        if kind == "large-v":
            views.v.mul_(2000).add_(2000)

    def _fill_mask(self, mask: Tensor) -> None:
        import torch

        rows, keys = mask.shape[-2:]
        key = torch.arange(keys, device=self.device)
        for start in range(0, rows, step := max(1, 2**21 // keys)):
            row = torch.arange(start, min(rows, start + step), device=self.device)[:, None]
            if self.case.mask == "window":
                allowed = (key - row * keys // rows).abs() <= min(MASK_WINDOW, keys // 4)
            else:
                allowed = (key < visible_keys(self.case)).expand(len(row), -1)
            blocked = 0.0 if mask.dtype == torch.bool else torch.finfo(mask.dtype).min
            mask[:, :, start : start + step] = allowed if mask.dtype == torch.bool else ~allowed * blocked


def captured_tensors(case: Case, sample: str, tensor_files: Sequence[str], device: str) -> BorrowedTensors | None:
    """`sample` is "<number of the file>:<name>". None if the model's own values were not finite already."""
    number, _, name = sample.partition(":")
    path = Path(tensor_files[int(number)])
    index = read_tensor_index(path)
    with importlib.import_module("safetensors").safe_open(path, "pt") as file:
        tensors = [file.get_tensor(f"{name}.{part}") for part in "qkv"]
    if not all(tensor.isfinite().all() for tensor in tensors):
        return None
    laid_out = Inputs(sample_case(case, name, index), device, 0)
    views = laid_out.operands()
    for view, tensor in zip((views.q, views.k, views.v), tensors, strict=True):
        view.copy_(tensor)
    return BorrowedTensors(laid_out.case, views)
