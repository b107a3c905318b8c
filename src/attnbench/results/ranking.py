"""A ranking time with its error bar, from the blocks that were timed. `check` works both out again."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

_T_95 = (12.71, 4.30, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26, 2.23)  # Student's t, from two blocks up
# What the blocks of one run cannot show: the card's state in another run. docs/method.md has the evidence.
_LEAST_ERRORS = (0.08, 0.015, 0.01)  # from one block up


class Ranking(NamedTuple):
    ms: float
    error: float  # half the width of its 95% interval, as a share of it

    def ties_with(self, other: "Ranking") -> bool:
        return abs(self.ms - other.ms) <= self.ms * self.error + other.ms * other.error


def ranking_of(blocks_ms: Sequence[float]) -> Ranking:
    """A trimmed mean with Yuen's interval, so that from five blocks one hiccup spoils neither."""
    count, trim = len(blocks_ms), len(blocks_ms) // 5
    kept = sorted(blocks_ms)[trim : count - trim]
    mean, scatter = statistics.fmean(kept), 0.0
    if count > 1:
        winsorised = [kept[0]] * trim + kept + [kept[-1]] * trim
        centre = statistics.fmean(winsorised)
        variance = sum((block - centre) ** 2 for block in winsorised) / (len(kept) * (len(kept) - 1))
        scatter = _T_95[min(len(kept) - 2, len(_T_95) - 1)] * math.sqrt(variance) / mean
    return Ranking(mean, math.hypot(scatter, _LEAST_ERRORS[min(count, len(_LEAST_ERRORS)) - 1]))
