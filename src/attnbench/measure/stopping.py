"""When a cell has enough samples, and the method that a run uses."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass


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
    min_samples: int = 6
    min_ms: float = 2.0
    noise_target: float = 0.01
    wall_limit_ms: float = 500.0

    def stop_reason(self, samples: Sequence[float], spent_ms: float) -> str | None:
        """None while more samples are wanted. The floors come first: no limit leaves a cell without them."""
        if len(samples) < self.min_samples or spent_ms < self.min_ms:
            return None
        noise = relative_noise(samples)
        if noise is not None and noise <= self.noise_target:
            return "steady"
        return "time_limit" if spent_ms >= self.wall_limit_ms else None


def rule_for(call_ms: float) -> StoppingRule:
    samples = 6 if call_ms < 8 else 3 if call_ms < 300 else 2
    return StoppingRule(min_samples=samples, wall_limit_ms=max(500.0, (samples + 0.5) * call_ms))


@dataclass(frozen=True)
class Method:
    warmup: int | None = None
    iters: int | None = None
    seed: int = 0
    loaded_turns: int = 1  # at least this many turns under load; advice takes more
    check_only: bool = False
    nvtx: bool = False
    tensor_files: tuple[str, ...] = ()
