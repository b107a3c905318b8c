"""Exact attention in fp64, on sampled rows and in small pieces."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..catalogue.case import Case
from ..catalogue.kernels.record import Operands
from .needles import SMALLEST_TILE, Needles

if TYPE_CHECKING:
    from torch import Tensor

EDGE_ROWS = 16
SPREAD_ROWS = 96
_PIECE_ELEMENTS = 2**22  # 32 MiB in fp64; about four such tensors are alive at once


@dataclass(frozen=True)
class Expected:
    """Some rows of a (batch, heads, tokens, dim) tensor."""

    name: str
    shape: tuple[int, ...]
    rows: Tensor  # (heads, sampled)
    values: Tensor  # (batch, heads, sampled, dim)


def sample_rows(case: Case, heads: int, tokens: int, device: str) -> Tensor:
    """Pick both ends, where padding and overflow faults live, and rows between that differ from head to head."""
    import torch

    # Gradients have no needles, and their reference visits every row anyway.
    spread = max(SPREAD_ROWS, tokens // SMALLEST_TILE) if case.backward else SPREAD_ROWS
    if tokens <= 2 * EDGE_ROWS + spread:
        return torch.arange(tokens, device=device).expand(heads, -1)
    position = torch.arange(spread) * heads + torch.arange(heads)[:, None]
    between = EDGE_ROWS + position * (tokens - 2 * EDGE_ROWS) // (spread * heads)
    edge = torch.arange(EDGE_ROWS).expand(heads, -1)
    return torch.cat([edge, between, edge + tokens - EDGE_ROWS], dim=1).to(device)


def expected_needles(case: Case, operands: Operands, needles: Needles) -> Expected:
    import torch

    key_heads = torch.arange(case.heads, device=needles.rows.device) // (case.heads // case.key_heads)
    values = operands.v[:, key_heads[:, None], needles.keys[needles.aims]]
    return Expected(
        "output", (*values.shape[:2], case.seq, case.value_dim), needles.rows.expand(case.heads, -1), values
    )


def _masked(
    scores: Tensor, case: Case, operands: Operands, batch: int, heads: Tensor, rows: Tensor, keys: slice
) -> Tensor:
    """`scores` is (heads, rows, keys)."""
    import torch

    if operands.mask is not None:
        mask = operands.mask.expand(case.batch, case.heads, case.seq, case.key_len)[batch, :, :, keys][
            heads[:, None], rows
        ]
        scores = scores.masked_fill_(~mask, -math.inf) if mask.dtype == torch.bool else scores.add_(mask)
    if case.causal or case.lengths:
        key = torch.arange(keys.start, keys.start + scores.shape[-1], device=scores.device)
        if case.causal:
            scores.masked_fill_(key > rows[..., None], -math.inf)
        if operands.offsets is not None:
            of_row, of_key = (torch.bucketize(i.contiguous(), operands.offsets.long(), right=True) for i in (rows, key))
            scores.masked_fill_(of_key != of_row[..., None], -math.inf)
    return scores


def _attend(case: Case, operands: Operands, batch: int, heads: Tensor, rows: Tensor, key_step: int) -> Tensor:
    """Take the softmax over all keys, a piece at a time."""
    import torch

    q = operands.q[batch][heads[:, None], rows].double() * case.softmax_scale
    key_heads = heads // (case.heads // case.key_heads)
    highest = q.new_full((*rows.shape, 1), -1e300)
    total, weighted = q.new_zeros((*rows.shape, 1)), q.new_zeros((*rows.shape, case.value_dim))
    for start in range(0, case.key_len, key_step):
        keys = slice(start, start + key_step)
        scores = _masked(
            q @ operands.k[batch, :, keys][key_heads].double().mT, case, operands, batch, heads, rows, keys
        )
        previous, highest = highest, torch.maximum(highest, scores.amax(-1, keepdim=True))
        weights, fade = scores.sub_(highest).exp_(), (previous - highest).exp()
        total = total * fade + weights.sum(-1, keepdim=True)
        weighted = weighted * fade + weights @ operands.v[batch, :, keys][key_heads].double()
    return weighted / total


def expected_output(case: Case, operands: Operands) -> Expected:
    import torch

    rows = sample_rows(case, case.heads, case.seq, str(operands.q.device))
    width = max(case.head_dim, case.value_dim, rows.shape[1])
    key_step = max(1, min(case.key_len, _PIECE_ELEMENTS // width))
    head_groups = torch.arange(case.heads, device=rows.device).split(
        max(1, _PIECE_ELEMENTS // width // max(key_step, width))
    )
    values = torch.stack(
        [
            torch.cat([_attend(case, operands, batch, heads, rows[heads], key_step) for heads in head_groups])
            for batch in range(case.batch)
        ]
    )
    return Expected("output", (case.batch, case.heads, case.seq, case.value_dim), rows, values.float())


def expected_gradients(case: Case, operands: Operands, grad_out: Tensor) -> list[Expected]:
    """A key's gradient depends on every query, so this visits all pairs."""
    import torch

    device, scale, group = str(grad_out.device), case.softmax_scale, case.heads // case.key_heads
    rows = [sample_rows(case, heads, tokens, device) for _, heads, tokens, _ in case.shapes]
    values = [
        torch.zeros((batch, heads, picked.shape[1], dim), dtype=torch.float64, device=device)
        for (batch, heads, _, dim), picked in zip(case.shapes, rows, strict=True)
    ]
    query_pieces = torch.arange(case.seq, device=device).split(max(1, _PIECE_ELEMENTS // case.key_len))
    for batch in range(case.batch):
        for head in range(case.heads):
            key_head, heads = head // group, torch.tensor([head], device=device)
            k, v, keys = operands.k[batch, key_head].double(), operands.v[batch, key_head].double(), rows[1][key_head]
            dq = []
            for piece in query_pieces:
                q, d_out = operands.q[batch, head, piece].double(), grad_out[batch, head, piece].double()
                scores = _masked((q @ k.T * scale)[None], case, operands, batch, heads, piece[None], slice(0, None))
                weights = scores[0].softmax(-1)
                d_weights = d_out @ v.T
                d_scores = weights * (d_weights - (weights * d_weights).sum(-1, keepdim=True)) * scale
                dq.append(d_scores @ k)
                values[1][batch, key_head] += d_scores[:, keys].T @ q
                values[2][batch, key_head] += weights[:, keys].T @ d_out
            values[0][batch, head] = torch.cat(dq)[rows[0][head]]
    names = ("gradient of q", "gradient of k", "gradient of v")
    return [Expected(*parts) for parts in zip(names, case.shapes, rows, map(torch.Tensor.float, values), strict=True)]
