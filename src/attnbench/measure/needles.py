"""Queries that look at one key each, so that their answer is that key's value and needs no reference.

Among thousands of random keys, losing a tile changes the output less than 4-bit rounding does.
In a needle's row it changes everything.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..backends.record import Operands
from ..workloads.case import Case
from ..workloads.layout import has_overlap, visible_keys

if TYPE_CHECKING:
    from torch import Tensor

SMALLEST_TILE = 16
_OWN_SCORE = 24.0  # a million ordinary keys together get under 1% of the weight
_OWN_DEVIATIONS = 9.0  # how far that lies out among the scores of ordinary keys


@dataclass(frozen=True)
class Needles:
    rows: Tensor
    keys: Tensor  # each once
    words: Tensor  # a pattern of signs for each of them
    aims: Tensor  # for each row, a place in `keys`


def _code_basis(head_dim: int) -> list[list[bool]]:
    """A Reed-Muller code: any two sums of these rows differ in a quarter of their places or more."""
    width = 32 if head_dim >= 32 else 16
    terms = sorted((term for term in range(width) if term.bit_count() <= 2), key=int.bit_count)
    return [[place & term == term for place in range(width)] for term in terms]


def _distinct_words(case: Case, count: int, device: str) -> Tensor:
    """Random signs alone would collide in a narrow head."""
    import torch

    basis = torch.tensor(_code_basis(case.head_dim), dtype=torch.float32)
    digits = (torch.arange(count)[:, None] >> torch.arange(len(basis))) % 2
    bits = torch.randint(2, (count, case.head_dim), generator=torch.Generator().manual_seed(0), dtype=torch.int8)
    bits[:, : basis.shape[1]] = digits.float() @ basis % 2
    return (2 * bits - 1).to(device)


def place_needles(case: Case, mask: Tensor | None, device: str) -> Needles | None:
    """One in every tile of queries, and one for every tile of keys while half of the queries stay ordinary."""
    import torch

    if min(case.seq, case.key_len) < 64 or case.head_dim < 16 or case.backward or has_overlap(case):
        return None
    key_len = visible_keys(case)
    key_count = min(math.ceil(key_len / SMALLEST_TILE) + 1, case.seq // 2, 2 ** len(_code_basis(case.head_dim)))
    row_count = max(math.ceil(case.seq / SMALLEST_TILE) + 1, key_count)
    rows = torch.arange(row_count) * (case.seq - 1) // (row_count - 1)
    keys = torch.arange(key_count) * (key_len - 1) // (key_count - 1)
    if case.causal or case.lengths or case.mask == "window":
        aims = torch.bucketize(rows * (key_len - 1) // (case.seq - 1), keys, right=True) - 1
    else:
        aims = torch.randperm(row_count, generator=torch.Generator().manual_seed(0)) % key_count
    rows, keys, aims = rows.to(device), keys.to(device), aims.to(device)
    words = _distinct_words(case, key_count, device)
    if case.lengths:
        ends = torch.tensor(case.lengths, device=device).cumsum(0)
        is_seen = torch.bucketize(rows, ends, right=True) == torch.bucketize(keys[aims], ends, right=True)
    elif mask is not None:
        entries = mask[0, 0].expand(case.seq, case.key_len)[rows, keys[aims]]
        is_seen = entries if mask.dtype == torch.bool else entries == 0
    else:
        return Needles(rows, keys, words, aims)
    return Needles(rows[is_seen], keys, words, aims[is_seen]) if is_seen.any() else None


def plant_needles(case: Case, views: Operands, needles: Needles, head_signs: Tensor) -> None:
    """`head_signs` is (batch, key heads, 1, dim), so that no head can answer for another."""
    if case.head_dim < _OWN_DEVIATIONS**2:  # larger needles would stand out as well, but are hard on 4-bit kernels
        views.k.mul_(math.sqrt(case.head_dim) / _OWN_DEVIATIONS)
    views.k[:, :, needles.keys] = needles.words * head_signs
    query_size = _OWN_SCORE / (case.head_dim * case.softmax_scale)
    query_signs = head_signs.repeat_interleave(case.heads // case.key_heads, dim=1)
    views.q[:, :, needles.rows] = needles.words[needles.aims] * (query_signs * query_size)
