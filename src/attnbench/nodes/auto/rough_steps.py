"""The steps in which a rough kernel may run. The first lay the picture out, and the last leaves its error in it."""

from __future__ import annotations

from typing import Any

_DENSE_SHARE = 0.25


def rough_steps(patcher: Any, noise: Any, sigmas: Any) -> dict[int, float]:
    """Each has the share of the sampler's steps that come before it.

    Wan 2.2 shares a generation among samplers. Then the model's schedule says where its first quarter ends.
    """
    *starts, end = sigmas.tolist()
    is_first, is_last = bool(noise.any()), end <= 1e-3
    steps = {step: step / len(starts) for step in range(len(starts) - is_last)}
    steps = {step: progress for step, progress in steps.items() if progress >= is_first * _DENSE_SHARE}
    if is_first and is_last:
        return steps
    highest = 1.001 * float(patcher.get_model_object("model_sampling").percent_to_sigma(_DENSE_SHARE))
    return {step: progress for step, progress in steps.items() if starts[step] <= highest}
