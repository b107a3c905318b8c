"""Evidence from a model's own calls, cheap enough for every generation. It stays on the card until it is read."""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from ..catalogue.case import Case
from ..catalogue.kernels.record import Operands
from ..catalogue.limits import LIMIT_SLACK, Deviation
from .judge import Judgement, judge_deviation, limits_for

if TYPE_CHECKING:
    from torch import Tensor

_COMPARED_ROWS = 64


class SpotEvidence(NamedTuple):
    layer: int
    key: str
    precision: str
    figures: list[Tensor]  # the output's sum; then, if rows were compared, each head's error and size


def _exact_rows(case: Case, operands: Operands, rows: slice) -> Tensor:
    """This avoids cuDNN, which may be the kernel under test, and builds a plan for each shape."""
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel

    q, mask = operands.q[:, :, rows], operands.mask
    if mask is not None:
        mask = mask.expand(-1, -1, case.seq, case.key_len)[:, :, rows]
    shape = (*q.shape[:3], case.value_dim)
    if case.key_heads != case.heads:  # the heads that share keys become further rows of one head
        mask = (
            mask
            if mask is None
            else mask.expand(*q.shape[:3], -1).reshape(case.batch, case.key_heads, -1, case.key_len)
        )
        q = q.reshape(case.batch, case.key_heads, -1, case.head_dim)
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        exact = torch.nn.functional.scaled_dot_product_attention(
            q, operands.k, operands.v, attn_mask=mask, scale=case.softmax_scale
        )
    return exact.reshape(shape)


def output_figures(case: Case, operands: Operands | None, output: Tensor, stage: int) -> list[Tensor]:
    """With `operands`, rows are compared: other ones at each stage, from the first row to the last."""
    import torch

    figures = [output.sum(dtype=torch.float32).view(1)]
    if operands is not None:
        gap = max(1, case.seq // _COMPARED_ROWS)
        rows = slice((0, gap // 2, (case.seq - 1) % gap)[stage], None, gap)
        exact = _exact_rows(case, operands, rows).float()
        figures += [
            torch.linalg.vector_norm(part, dim=(2, 3)).flatten() for part in (output[:, :, rows] - exact, exact)
        ]
    return figures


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
    return judge_deviation(found, limits, math.isfinite(total))


def judge_spots(evidence: Sequence[SpotEvidence]) -> list[Judgement]:
    """It waits for the card, once."""
    import torch

    tensors = [tensor for one in evidence for tensor in one.figures]
    values = iter(torch.cat(tensors).tolist() if tensors else [])
    return [_judge_spot(one.precision, list(itertools.islice(values, sum(map(len, one.figures))))) for one in evidence]


def inputs_are_finite(operands: Operands) -> bool:
    import torch

    return all(tensor.sum(dtype=torch.float32).isfinite() for tensor in (operands.q, operands.k, operands.v))
