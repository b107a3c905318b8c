"""Checks on a model's own calls, cheap enough for every generation. Figures stay on the card until they are read."""

from __future__ import annotations

import math
import statistics
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from ..catalogue.case import Case
from ..catalogue.kernels.record import Operands
from ..catalogue.limits import LIMIT_SLACK, Deviation
from .judge import Judgement, judge_deviation, limits_for

if TYPE_CHECKING:
    from torch import Tensor

_COMPARED_ROWS = 64
_MOST_FIGURES = 2**16
_Place = TypeVar("_Place")


def _exact_rows(case: Case, operands: Operands, rows: slice) -> Tensor:
    """This avoids cuDNN, which may be the kernel under test, and builds a plan for each shape."""
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel

    q, mask, key_heads = operands.q[:, :, rows], operands.mask, operands.k.shape[1]
    if mask is not None:
        mask = mask.expand(-1, -1, case.seq, case.key_len)[:, :, rows]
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


def _judge_spot(precision: str, figures: list[float]) -> Judgement:
    """One head of a real model can be far from the rest, so only that limit gets slack."""
    total, *norms = figures
    if not norms:
        return judge_deviation(Deviation(), None, math.isfinite(total))._replace(deviation=None)
    errors, sizes = norms[: len(norms) // 2], norms[len(norms) // 2 :]
    usual = statistics.median(sizes) + 1e-12
    found = Deviation(
        rel_l2=math.hypot(*errors) / (math.hypot(*sizes) + 1e-12),
        part_rel_l2=max(error / max(size, usual) for error, size in zip(errors, sizes, strict=True)),
    )
    limits = limits_for(precision, LIMIT_SLACK["captured"])._replace(rel_l2=limits_for(precision).rel_l2)
    judgement = judge_deviation(found, limits, math.isfinite(total))
    return judgement._replace(fault=judgement.fault and judgement.fault._replace(place="one head"))


class SpotChecks(Generic[_Place]):
    """All figures go into one buffer, so that nothing which is allocated in a model's block outlives it."""

    def __init__(self, device: Any) -> None:
        import torch

        self._figures = torch.empty(_MOST_FIGURES, dtype=torch.float32, device=device)
        self._used = 0
        self._unread: list[tuple[_Place, str, slice]] = []
        self._judged: list[tuple[_Place, Judgement]] = []

    def scan(self, place: _Place, output: Tensor, more_figures: int = 0, precision: str = "") -> Tensor:
        """Look for NaN and infinity. Returns the room for the further figures."""
        import torch

        if self._used + 1 + more_figures > _MOST_FIGURES:
            self._judged = self.judge()
        span = slice(self._used, self._used + 1 + more_figures)
        torch.sum(output, (0, 1, 2, 3), dtype=torch.float32, out=self._figures[span.start])
        self._used = span.stop
        self._unread.append((place, precision, span))
        return self._figures[span.start + 1 : span.stop]

    def compare(
        self, place: _Place, precision: str, case: Case, operands: Operands, output: Tensor, groups: int, turn: int
    ) -> None:
        """Scan the output, and compare some rows of every head with exact ones. Each `turn` takes other rows."""
        import torch

        errors, sizes = self.scan(place, output, 2 * case.heads, precision).chunk(2)
        gap = max(1, case.seq // _COMPARED_ROWS)
        rows = slice(turn % gap, None, gap)
        try:
            for heads, group in operands.head_groups(groups):
                exact = _exact_rows(case, group, rows)
                torch.linalg.vector_norm(exact, dim=(0, 2, 3), dtype=torch.float32, out=sizes[heads])
                exact -= output[:, heads, rows]
                torch.linalg.vector_norm(exact, dim=(0, 2, 3), dtype=torch.float32, out=errors[heads])
        except Exception:
            self._unread.pop()  # its figures are not whole
            raise

    def judge(self) -> list[tuple[_Place, Judgement]]:
        """Judge the calls since the last time, in their order. It waits for the card, once."""
        figures = self._figures[: self._used].tolist() if self._unread else []
        judged = self._judged + [(place, _judge_spot(kind, figures[span])) for place, kind, span in self._unread]
        self._used, self._unread, self._judged = 0, [], []
        return judged


def inputs_are_finite(operands: Operands) -> bool:
    import torch

    return all(tensor.sum(dtype=torch.float32).isfinite() for tensor in (operands.q, operands.k, operands.v))
