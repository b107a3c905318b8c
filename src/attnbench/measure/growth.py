"""How a kernel's memory grows with length: a fit to a few small probes."""

import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from ..workloads.case import Case
from ..workloads.layout import mask_dimensions

PROBE_STEPS = (2, 3, 4, 5)  # probe lengths, in units of a base length
KERNEL_TILE = 128


@dataclass(frozen=True)
class Growth:
    constant: float
    linear: float
    quadratic: float

    def bytes_at(self, length: float) -> int:
        return max(0, round(self.constant + self.linear * length + self.quadratic * length * length))


def fit_growth(points: Sequence[tuple[int, int]]) -> Growth:
    """Fit (length, bytes) from four probes, shortest first."""
    slopes = [(y1 - y0) / (x1 - x0) for (x0, y0), (x1, y1) in itertools.pairwise(points)]
    curves = [(slopes[i + 1] - slopes[i]) / (points[i + 2][0] - points[i][0]) for i in range(len(slopes) - 1)]
    (before, _), (last, last_bytes) = points[-2:]
    # A workspace that changes with size also bends the line, but not twice by the same amount.
    if min(*slopes, *curves) > 0 and min(curves) > 0.6 * max(curves):
        quadratic = curves[-1]
        linear = slopes[-1] - quadratic * (before + last)
        return Growth(last_bytes - linear * last - quadratic * last * last, linear, quadratic)
    if min(slopes) > 0.8 * max(slopes):
        return Growth(last_bytes - slopes[-1] * last, slopes[-1], 0.0)
    return Growth(0.0, min(size / length for length, size in points), 0.0)


def longest_side(case: Case) -> int:
    return max(case.seq, case.key_len)


def shrunk_case(case: Case, length: int, keep_below: int) -> Case:
    """The same call with its longest side near `length`. A short side, such as the text's, stays as it is."""

    def shrink(side: int) -> int:
        if side <= keep_below:
            return side
        # Kernels pad, and copy, by the remainder of a tile: keep whether there is one.
        remainder = 0 if side % KERNEL_TILE == 0 else 8 if side % 8 == 0 else 1
        return max(1, round(side * length / longest_side(case) / KERNEL_TILE)) * KERNEL_TILE + remainder

    lengths = tuple(max(1, part * length // case.seq) for part in case.lengths)
    seq = sum(lengths) or shrink(case.seq)
    keys = shrink(case.kv_len) if case.kv_len else seq
    full_mask = (case.batch, case.heads, seq, keys)
    mask = tuple(full if size > 1 else 1 for size, full in zip(mask_dimensions(case), full_mask, strict=True))
    return dataclasses.replace(
        case,
        seq=seq,
        kv_len=0 if keys == seq else keys,
        lengths=lengths,
        mask_shape=mask if case.mask_shape else (),
        strides=(),
        label="",
        inputs="normal",
        samples=(),
    )


def growth_bound(known: Case, known_bytes: int, case: Case) -> float:
    """The most that `case` can need if `known` needed `known_bytes`, whichever way the kernel grows."""
    return known_bytes * max(1.0, case.pairs / known.pairs, case.tokens / known.tokens)


def worst_case_bytes(case: Case) -> int:
    """Four fp32 score matrices, and eight fp32 copies of the inputs."""
    return 16 * case.pairs + 32 * case.tokens * max(case.head_dim, case.value_dim)
