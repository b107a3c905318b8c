"""When a cell has enough samples."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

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
class StoppingRule:
    min_samples: int
    noise_target: float
    wall_limit_ms: float
    min_ms: float = 2.0

    def stop_reason(self, samples: Sequence[float], spent_ms: float) -> str | None:
        """None while more samples are wanted. The floors come first: no limit leaves a cell without them."""
        if len(samples) < self.min_samples or spent_ms < self.min_ms:
            return None
        noise = relative_noise(samples)
        if noise is not None and noise <= self.noise_target:
            return "steady"
        return "time_limit" if spent_ms >= self.wall_limit_ms else None


def rule_for(call_ms: float, budget: Budget) -> StoppingRule:
    samples = 6 if call_ms < 8 else 3 if call_ms < 300 else 2
    limit_ms = max(budget.wall_limit_ms, (samples + 0.5) * call_ms)
    return StoppingRule(samples, budget.noise_target, limit_ms)
