"""Choosing which real tensors to keep, under a size cap."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..catalogue.case import Case

if TYPE_CHECKING:
    from torch import Tensor

_STAGES = 4  # each stage of a sampling gives one sample of each call, from ever deeper layers
_SAMPLES_THAT_MUST_FIT = 8
_HEADER_BYTES = 1024  # each sample takes this much of the file's index


@dataclass(frozen=True)
class SavedSample:
    case: Case
    tensors: list[Tensor]
    step: int
    layer: int
    why: str

    @property
    def size(self) -> int:
        return sum(tensor.numel() * tensor.element_size() for tensor in self.tensors) + _HEADER_BYTES


def _magnitudes(tensor: Tensor, dims: tuple[int, ...]) -> Tensor:
    """The largest absolute values, without a copy of the tensor. NaN counts as nothing."""
    return tensor.amax(dims).maximum(-tensor.amin(dims)).float().nan_to_num(0.0, 0.0, 0.0)


def _window(length: int, size: int, around: int) -> slice:
    start = max(0, min(around - size // 2, length - size))
    return slice(start, start + size)


class SampleKeeper:
    def __init__(self, cap_bytes: int) -> None:
        self._cap_bytes = cap_bytes
        self._extremes: dict[str, SavedSample] = {}
        self._largest = dict.fromkeys("qkv", 0.0)
        self._spread: dict[tuple[Case, int], SavedSample] = {}
        self._offered: set[tuple[Case, int]] = set()

    @property
    def samples(self) -> list[SavedSample]:
        return [*self._extremes.values(), *self._spread.values()]

    def offer(self, case: Case, tensors: list[Tensor], step: int, steps: int, layer: int, layers: int) -> None:
        """`layer` counts this call's repeats within a pass, and `layers` is their number in an earlier pass."""
        for index, (name, tensor) in enumerate(zip("qkv", tensors, strict=True)):
            by_head = _magnitudes(tensor, (2, 3))
            if (largest := float(by_head.max())) > self._largest[name]:
                self._largest[name] = largest
                batch, head = divmod(int(by_head.argmax()), tensor.shape[1])
                token = int(_magnitudes(tensor[batch, head], (1,)).argmax())
                place = (batch, head * (case.heads // tensor.shape[1]), token * (index == 0), token * (index > 0))
                self._extremes[name] = SavedSample(
                    case, self._cut(case, tensors, *place), step, layer, f"largest {name}"
                )
        stages = max(1, min(_STAGES, steps))
        stage = min(stages - 1, step * stages // max(1, steps))
        if (case, stage) not in self._offered and layer >= (layers - 1) * stage // max(1, stages - 1):
            self._offered.add((case, stage))
            cut = self._cut(case, tensors, 0, stage * case.heads // stages, 0, 0)
            self._spread[case, stage] = SavedSample(case, cut, step, layer, "spread")
        while self._spread and sum(sample.size for sample in self.samples) > self._cap_bytes:
            # The smallest calls matter least.
            del self._spread[min(self._spread, key=lambda slot: (slot[0].flops, slot[1] in (0, stages - 1)))]

    def _cut(self, case: Case, tensors: list[Tensor], batch: int, head: int, query: int, key: int) -> list[Tensor]:
        """Keep two heads if they fit, or else one, or else windows of tokens around the given ones."""
        row_bytes = max(case.head_dim, case.value_dim) * tensors[0].element_size()
        rows = (self._cap_bytes // _SAMPLES_THAT_MUST_FIT - _HEADER_BYTES) // row_bytes
        heads = (
            [head, (head + 1) % case.heads] if case.heads > 1 and 2 * (case.seq + 2 * case.key_len) <= rows else [head]
        )
        queries = max(1, min(case.seq, max(rows - 2 * case.key_len, rows // 8)))
        keys = _window(case.key_len, max(1, min(case.key_len, (rows - queries) // 2)), key)
        key_heads = [head // (case.heads // case.key_heads) for head in heads]
        picks = ((heads, _window(case.seq, queries, query)), (key_heads, keys), (key_heads, keys))
        return [
            tensor.detach()[batch : batch + 1, :, tokens][:, chosen].cpu().contiguous()
            for tensor, (chosen, tokens) in zip(tensors, picks, strict=True)
        ]
