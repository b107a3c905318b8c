"""Checks on a model's own calls. What they find stays on the card until it is read, so that the host need not wait."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..catalogue.case import Case
from ..catalogue.kernels.record import Operands
from ..catalogue.limits import ACCURACY_LIMITS, LIMIT_SLACK

if TYPE_CHECKING:
    from torch import Tensor

_COMPARED_ROWS = 64


@dataclass(frozen=True)
class Observation:
    layer: int
    key: str
    precision: str
    figures: list[Tensor]  # the output's sum; then, if rows were compared, each head's error and size


@dataclass(frozen=True)
class Judgement:
    observation: Observation
    fault: str | None
    rel_l2: float | None = None


def _exact_rows(case: Case, operands: Operands, rows: slice) -> Tensor:
    """Not cuDNN, which may be the kernel under test, and builds a plan for each shape."""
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


def _judged(observation: Observation, figures: list[float]) -> Judgement:
    total, *norms = figures
    if not math.isfinite(total):
        return Judgement(observation, "it gave NaN or infinity")
    if not norms:
        return Judgement(observation, None)
    errors, sizes = norms[: len(norms) // 2], norms[len(norms) // 2 :]
    limits, usual = ACCURACY_LIMITS[observation.precision], statistics.median(sizes) + 1e-12
    rel_l2 = math.hypot(*errors) / (math.hypot(*sizes) + 1e-12)
    worst_head = max(error / max(size, usual) for error, size in zip(errors, sizes, strict=True))
    if not rel_l2 <= limits.rel_l2:
        return Judgement(observation, f"its error was {rel_l2:.0%}, above the limit of {limits.rel_l2:.0%}")
    if not worst_head <= (limit := limits.part_rel_l2 * LIMIT_SLACK["captured"]):
        return Judgement(observation, f"its error in one head was {worst_head:.0%}, above the limit of {limit:.0%}")
    return Judgement(observation, None, rel_l2)


def read_observations(observations: Sequence[Observation]) -> list[Judgement]:
    """It waits for the card, once."""
    import torch

    tensors = [tensor for observation in observations for tensor in observation.figures]
    values, judgements, start = torch.cat(tensors).tolist() if tensors else [], [], 0
    for observation in observations:
        count = sum(map(len, observation.figures))
        judgements.append(_judged(observation, values[start : start + count]))
        start += count
    return judgements


def inputs_are_finite(operands: Operands) -> bool:
    import torch

    return all(tensor.sum(dtype=torch.float32).isfinite() for tensor in (operands.q, operands.k, operands.v))
