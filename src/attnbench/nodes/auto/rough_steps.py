"""The steps in which a rough kernel may run. The first lay the picture out, and the last leaves its error in it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

_DENSE_SHARE = 0.25
_CHECKED_AT = 0.4  # of the steps; a pass's error can still grow after the first quarter


def rough_steps(patcher: Any, noise: Any, sigmas: Any) -> list[int]:
    """Wan 2.2 shares a generation among samplers. Then the model's schedule says where its first quarter ends."""
    *starts, end = sigmas.tolist()
    is_first, is_last = bool(noise.any()), end <= 1e-3
    steps = range(len(starts) - is_last)
    if is_first and is_last:
        return [step for step in steps if step >= _DENSE_SHARE * len(starts)]
    highest = 1.001 * float(patcher.get_model_object("model_sampling").percent_to_sigma(_DENSE_SHARE))
    return [step for step in steps if starts[step] <= highest and step >= is_first * _DENSE_SHARE * len(starts)]


def step_to_check(allowed: Sequence[int], steps: int) -> int:
    return min(allowed, key=lambda step: abs(step - _CHECKED_AT * steps))
