"""Checks on a model's own calls, cheap enough for every generation. Figures stay on the card until they are read."""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

from ..catalogue.case import Case
from ..catalogue.kernels.record import Operands
from ..catalogue.limits import LIMIT_SLACK, Deviation
from .judge import Fault, judge_deviation, limits_for

if TYPE_CHECKING:
    from torch import Tensor

ALL_ROWS = "all rows"
_COMPARED_ROWS = 64
_MOST_FIGURES = 2**17
_FAINTEST_GROUP = 0.1  # of the usual row's size; rounding is large beside an output that nearly cancels
_Place = TypeVar("_Place")


class RowGroup(NamedTuple):
    name: str
    start: int
    stop: int

    def sample(self, count: int, turn: int) -> range:
        """A gap that shares a factor with a frame's width would reach only some of its columns."""
        rows = self.stop - self.start
        gap = next(gap for gap in itertools.count(max(1, rows // count)) if math.gcd(gap, rows) == 1)
        return range(self.start + turn % gap, self.stop, gap)


class Spot(NamedTuple):
    fault: Fault | None
    errors: dict[str, float]  # relative L2, by group of rows; it is empty after a scan


class Comparison(NamedTuple):
    """How one call's outputs are compared with exact rows."""

    case: Case
    row_groups: Sequence[RowGroup] = ()
    head_groups: int = 1
    rows: int = _COMPARED_ROWS


def _picked(tensor: Tensor, samples: Sequence[range]) -> Tensor:
    import torch

    parts = [tensor[:, :, rows.start : rows.stop : rows.step] for rows in samples]
    return torch.cat(parts, dim=2) if len(parts) > 1 else parts[0]


def _exact_rows(case: Case, operands: Operands, samples: Sequence[range]) -> Tensor:
    """This avoids cuDNN, which may be the kernel under test, and builds a plan for each shape."""
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel

    q, mask, key_heads = _picked(operands.q, samples), operands.mask, operands.k.shape[1]
    if mask is not None:
        mask = _picked(mask.expand(-1, -1, case.seq, case.key_len), samples)
    shape = (*q.shape[:3], case.value_dim)
    if case.key_heads != case.heads:  # the heads that share keys become further rows of one head
        if mask is not None:
            mask = mask.expand(*q.shape[:3], -1).reshape(case.batch, key_heads, -1, case.key_len)
        q = q.reshape(case.batch, key_heads, -1, case.head_dim)
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        exact = torch.nn.functional.scaled_dot_product_attention(
            q, operands.k, operands.v, attn_mask=mask, scale=case.softmax_scale
        )
    return exact.reshape(shape)


def spot_limits(precision: str) -> Deviation:
    """One head or group of a real model can be far from the rest, so they get slack. `row_rel_l2` is for a group."""
    slack = limits_for(precision, LIMIT_SLACK["captured"])
    return Deviation(limits_for(precision).rel_l2, part_rel_l2=slack.part_rel_l2, row_rel_l2=slack.rel_l2)


def _judge_spot(limits: Deviation, samples: Sequence[tuple[str, int]], figures: list[float]) -> Spot:
    """`samples` has each group's name and count of rows."""
    total, *norms = figures
    if not samples or not math.isfinite(total):
        return Spot(judge_deviation(Deviation(), None, math.isfinite(total)).fault, {})
    heads = len(norms) // (2 * len(samples))
    by_head = [norms[start : start + heads] for start in range(0, len(norms), heads)]
    row_size, errors = math.hypot(*by_head[1]) / math.sqrt(samples[0][1]), dict[str, float]()
    for (name, rows), wrong, sizes in zip(samples, by_head[::2], by_head[1::2], strict=True):
        least = _FAINTEST_GROUP * row_size * math.sqrt(rows) + 1e-12
        errors[name] = max(math.hypot(*wrong) / max(math.hypot(*sizes), least), errors.get(name, 0.0))
    usual, in_groups = statistics.median(by_head[1]) + 1e-12, [name for name, _ in samples[1:]]
    worst_group = max(in_groups, key=errors.__getitem__, default="")
    found = Deviation(
        rel_l2=errors[ALL_ROWS],
        part_rel_l2=max(error / max(size, usual) for error, size in zip(*by_head[:2], strict=True)),
        row_rel_l2=errors.get(worst_group, 0.0),
    )
    if fault := judge_deviation(found, limits).fault:
        fault = fault._replace(place={"rel_l2": ALL_ROWS, "part_rel_l2": "one head"}.get(fault.kind, worst_group))
    return Spot(fault, errors)


class SpotChecks(Generic[_Place]):
    """All figures go into one buffer, so that nothing which is allocated in a model's block outlives it."""

    def __init__(self, device: Any) -> None:
        import torch

        self._figures = torch.empty(_MOST_FIGURES, dtype=torch.float32, device=device)
        self._used = 0
        self._unread: list[tuple[_Place, Deviation, list[tuple[str, int]], slice]] = []
        self._judged: list[tuple[_Place, Spot]] = []

    def _scanned(self, output: Tensor, more_figures: int) -> slice:
        """Return the place of its sum, and of the further figures after that."""
        import torch

        if self._used + 1 + more_figures > _MOST_FIGURES:
            self._judged = self.judge()
        span = slice(self._used, self._used + 1 + more_figures)
        torch.sum(output, (0, 1, 2, 3), dtype=torch.float32, out=self._figures[span.start])
        self._used = span.stop
        return span

    def scan(self, place: _Place, output: Tensor) -> None:
        """Look for NaN and infinity."""
        span = self._scanned(output, 0)
        self._unread.append((place, Deviation(), [], span))

    def compare(
        self, place: _Place, limits: Deviation, how: Comparison, operands: Operands, output: Tensor, turn: int
    ) -> None:
        """Scan the output, and compare some rows of every head with exact ones. Each `turn` takes other rows."""
        import torch

        case, groups = how.case, [RowGroup(ALL_ROWS, 0, how.case.seq), *how.row_groups]
        samples = [group.sample(how.rows, turn) for group in groups]
        span, counts = self._scanned(output, 2 * len(groups) * case.heads), [len(rows) for rows in samples]
        figures = self._figures[span.start + 1 : span.stop].view(len(groups), 2, case.heads)

        def write_norms(rows: Tensor, norms: Tensor) -> None:
            for index, part in enumerate(rows.split(counts, dim=2)):
                torch.linalg.vector_norm(part, dim=(0, 2, 3), dtype=torch.float32, out=norms[index])

        for heads, some in operands.head_groups(how.head_groups):
            exact = _exact_rows(case, some, samples)
            write_norms(exact, figures[:, 1, heads])
            exact -= _picked(output[:, heads], samples)
            write_norms(exact, figures[:, 0, heads])
        named = [(group.name, count) for group, count in zip(groups, counts, strict=True)]
        self._unread.append((place, limits, named, span))

    def judge(self) -> list[tuple[_Place, Spot]]:
        """Judge the calls since the last time, in their order. It waits for the card, once."""
        figures = self._figures[: self._used].tolist() if self._unread else []
        spots = [(place, _judge_spot(limits, named, figures[span])) for place, limits, named, span in self._unread]
        judged, self._used, self._unread, self._judged = self._judged + spots, 0, [], []
        return judged


def inputs_are_finite(operands: Operands) -> bool:
    import torch

    return all(tensor.sum(dtype=torch.float32).isfinite() for tensor in (operands.q, operands.k, operands.v))
