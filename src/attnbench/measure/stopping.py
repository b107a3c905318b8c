"""When a cell has enough blocks: time goes where the decision is close."""

import math
import statistics
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from ..results.ranking import Ranking, ranking_of
from .method import Budget


def relative_noise(samples: Sequence[float]) -> float | None:
    """The standard error of the median, as a share of it; None for a single sample."""
    if len(samples) < 2:
        return None
    median = statistics.median(samples)
    deviations = sorted(abs(sample - median) for sample in samples)
    # With an odd count one deviation is the median's own zero, which would flatter a short series.
    spread = statistics.median(deviations[len(samples) % 2 :])
    return 1.858 * spread / math.sqrt(len(samples)) / median if median > 0 else 0.0


@dataclass(frozen=True)
class Standing:
    """A kernel's place in its row so far. The default suits a kernel that has no rivals."""

    fastest_ms: float = 0.0
    is_leader: bool = True
    is_close: bool = False  # it ties with another, and a user has to choose between the two


def standings_of(times: dict[str, Ranking], selectable: Collection[str], budget: Budget) -> dict[str, Standing]:
    """A kernel that ComfyUI cannot select leads, but puts no other far behind: the choice lies among those."""
    fastest_ms = min((time.ms for time in times.values()), default=0.0)
    choices = {key: time for key, time in times.items() if key in selectable} or times
    to_beat_ms = min((time.ms for time in choices.values()), default=0.0)
    return {
        key: Standing(
            fastest_ms,
            time.ms <= budget.leaders_within * to_beat_ms or time.ms * (1 - time.error) <= to_beat_ms,
            key in choices and any(time.ties_with(other) for rival, other in choices.items() if rival != key),
        )
        for key, time in times.items()
    }


def stop_reason(blocks_ms: Sequence[float], spent_ms: float, standing: Standing, budget: Budget) -> str | None:
    """None while more blocks are wanted. It needs one at least."""
    if not standing.is_leader:
        return "far_behind"
    time, count = ranking_of(blocks_ms), len(blocks_ms)
    least = 2 if time.ms >= budget.long_call_ms else budget.leader_blocks
    if count < least:
        return None
    if time.error <= budget.error_target:
        return "steady"
    is_in_doubt = standing.is_close or (relative_noise(blocks_ms) or 0.0) > budget.noisy_above
    has_time = spent_ms < budget.wall_limit_ms or (is_in_doubt and count == least)
    return None if has_time and count < budget.most_blocks else "time_limit"
