"""Queries that look at one key each, so that their answer is that key's value and needs no reference.

Among thousands of random keys, losing a tile changes the output less than 4-bit rounding does.
In a needle's row it changes everything.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..catalogue.case import Case
from ..catalogue.kernels.record import Operands
from ..catalogue.layout import has_overlap, visible_keys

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
    aims: Tensor  # each row looks at this place in `keys`


def _code_basis(head_dim: int) -> list[list[bool]]:
    """A Reed-Muller code: any two sums of these rows differ in a quarter of their places or more."""
    width = min(32, 1 << (head_dim.bit_length() - 1))
    terms = sorted((term for term in range(width) if term.bit_count() <= 2), key=int.bit_count)
    return [[place & term == term for place in range(width)] for term in terms]


def _distinct_words(case: Case, count: int, device: str) -> Tensor:
    """Random signs alone would collide in a narrow head."""
    import torch

    basis = torch.tensor(_code_basis(case.head_dim), dtype=torch.float64, device=device)
    digits = (torch.arange(count, device=device)[:, None] >> torch.arange(len(basis), device=device)) % 2
    generator = torch.Generator(device).manual_seed(0)
    bits = torch.randint(2, (count, case.head_dim), generator=generator, dtype=torch.int8, device=device)
    bits[:, : basis.shape[1]] = digits.double() @ basis % 2
    return 2 * bits - 1


def _word_count(case: Case) -> int:
    return 1 << len(_code_basis(case.head_dim))


def _tile_count(length: int) -> int:
    """Count the places that, spread over `length` with both ends, leave no tile without one."""
    return min(length, math.ceil(length / SMALLEST_TILE) + 1)


def _spread(count: int, length: int) -> Tensor:
    import torch

    return torch.arange(count) * (length - 1) // max(1, count - 1)


def _aimed_at(keys: Tensor, case: Case, mask: Tensor | None, device: str) -> Needles | None:
    """Put a needle in every tile of queries, unless that query may not see its key."""
    import torch

    rows = _spread(max(_tile_count(case.seq), len(keys)), case.seq)
    if case.causal or case.lengths or case.mask == "window":
        diagonal = rows * (visible_keys(case) - 1) // max(1, case.seq - 1)
        aims = (torch.bucketize(diagonal, keys, right=True) - 1).clamp_min(0)
    else:
        aims = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0)) % len(keys)
    is_seen = keys[aims] <= rows if case.causal else torch.ones_like(rows, dtype=torch.bool)
    if case.lengths:
        ends = torch.tensor(case.lengths).cumsum(0)
        is_seen &= torch.bucketize(rows, ends, right=True) == torch.bucketize(keys[aims], ends, right=True)
    if mask is not None:
        entries = mask[0, 0].expand(case.seq, case.key_len)[rows, keys[aims]].cpu()
        is_seen &= entries if mask.dtype == torch.bool else entries == 0
    if not is_seen.any():
        return None
    words = _distinct_words(case, len(keys), device)
    return Needles(rows[is_seen].to(device), keys.to(device), words, aims[is_seen].to(device))


def place_needles(case: Case, mask: Tensor | None, device: str) -> Needles | None:
    """Give the timed calls a needle for every tile of keys, as long as half of the queries stay ordinary."""
    if min(case.seq, case.key_len) < 64 or case.head_dim < 16 or case.backward or has_overlap(case):
        return None
    key_len = visible_keys(case)
    return _aimed_at(_spread(min(_tile_count(key_len), case.seq // 2, _word_count(case)), key_len), case, mask, device)


def sweep_needles(case: Case, placed: Needles | None, mask: Tensor | None, device: str) -> Iterator[Needles]:
    """If `placed` misses a tile, yield the needles of as many further calls as it takes to reach them all."""
    keys = _spread(_tile_count(visible_keys(case)), visible_keys(case))
    if has_overlap(case) or (placed and len(placed.keys) == len(keys)):
        return
    calls = math.ceil(len(keys) / min(case.seq, _word_count(case)))
    for number in range(calls):
        if needles := _aimed_at(keys[number::calls].contiguous(), case, mask, device):
            yield needles


def shrink_ordinary_keys(case: Case, k: Tensor) -> None:
    """Needles stand out less in a narrow head. Larger needles would help too, but are hard on 4-bit kernels."""
    if case.head_dim < _OWN_DEVIATIONS**2:
        k.mul_(math.sqrt(case.head_dim) / _OWN_DEVIATIONS)


def plant_needles(case: Case, views: Operands, needles: Needles, head_signs: Tensor) -> None:
    """`head_signs` is (batch, key heads, 1, dim), so that no head can answer for another."""
    views.k[:, :, needles.keys] = needles.words * head_signs
    query_size = _OWN_SCORE / (case.head_dim * case.softmax_scale)
    query_signs = head_signs.repeat_interleave(case.heads // case.key_heads, dim=1)
    views.q[:, :, needles.rows] = needles.words[needles.aims] * (query_signs * query_size)
