"""How a run measures, and when a cell has enough blocks. docs/method.md gives the reasons."""

import math
import statistics
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from ..results.cells import Ranking, ranking_of


@dataclass(frozen=True)
class Budget:
    """How a run spends its time. The result file holds it."""

    error_target: float = 0.03
    noisy_above: float = 0.03
    grain_ms: float = 0.002  # the clock tells no smaller difference, so that is neither noise nor error
    wall_limit_ms: float = 250.0
    leaders_within: float = 1.3  # a kernel within this factor of the fastest is a leader
    leader_blocks: int = 3
    blocks_per_turn: int = 1  # with more, a leader settles the clock less often, and its error is wider
    most_blocks: int = 9
    long_call_ms: float = 300.0  # the clock settles within such a call, and two blocks will do
    rested_below_flops: float = 1e12  # work decides, not time, so every card measures a row in the same way
    shared_above_ms: float = 40.0  # launch time is under 1%: one set of calls gives every figure
    rest_ms: float = 80.0
    busy_share: float = 0.8  # a card rests so that it works for at most this share of any second
    settle_ms: float = 100.0
    settle_from_rest_ms: float = 200.0  # a rested card's clock swings for longer; rows that are timed rested get less
    timed_ms: float = 36.0  # the timed calls of a turn are spread over so much of it
    whole_second_ms: float = 900.0  # after its lead-in, so much of a turn holds the dip that a clock has each second
    rest_for_second_ms: float = 250.0  # after less, that dip comes at no known time
    check_every_ms: float = 6.0  # checks draw little power, so more of them would raise the clock
    short_block_ms: float = 4.0
    wall_ms: float = 5.0
    pace_ms: float = 250.0  # matrix products run this long to settle the clock, and as long again to be timed

    def is_narrow(self, time: Ranking) -> bool:
        return time.error <= max(self.error_target, self.grain_ms / time.ms)

    def is_noisy(self, times_ms: Sequence[float]) -> bool:
        return (relative_noise(times_ms) or 0.0) > max(self.noisy_above, self.grain_ms / max(times_ms))


STANDARD_BUDGET = Budget(blocks_per_turn=3)  # nearly a hundred rows leave a leader one turn on each


@dataclass(frozen=True)
class Method:
    warmup: int | None = None
    iters: int | None = None
    seed: int = 0
    budget: Budget = Budget()
    races: bool = False  # kernels that are far behind are skipped on later rows
    is_brief: bool = False  # the row is too small to change an answer, so no kernel leads it
    whole_second: bool = False  # each kernel runs unbroken for one
    check_only: bool = False
    nvtx: bool = False
    tensor_files: tuple[str, ...] = ()

    @property
    def has_counts(self) -> bool:
        return self.warmup is not None or self.iters is not None

    def usual_calls(self, call_s: float, is_behind: bool = False) -> int:
        """Estimate how many calls of this length a cell takes."""
        if self.check_only or (is_behind and not self.has_counts and 1000 * call_s >= self.budget.shared_above_ms):
            return 1
        is_long = 1000 * call_s >= self.budget.long_call_ms
        return max(1, self.warmup or 0) + (self.iters or (1 if is_long else self.budget.leader_blocks + 1))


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

    is_leader: bool = True
    is_close: bool = False  # it ties with another, and a user has to choose between the two
    is_default: bool = False  # every gain is over its time, however far behind it is

    @property
    def settles_clock(self) -> bool:
        return self.is_leader or self.is_default


def standings_of(
    times: dict[str, Ranking], selectable: Collection[str], budget: Budget, default: str = ""
) -> dict[str, Standing]:
    """A kernel that ComfyUI cannot select leads, but puts no other far behind: the choice lies among those."""
    choices = {key: time for key, time in times.items() if key in selectable} or times
    to_beat_ms = min((time.ms for time in choices.values()), default=0.0)
    return {
        key: Standing(
            time.ms <= budget.leaders_within * to_beat_ms or time.ms * (1 - time.error) <= to_beat_ms,
            key in choices and any(time.ties_with(other) for rival, other in choices.items() if rival != key),
            key == default,
        )
        for key, time in times.items()
    }


def stop_reason(blocks_ms: Sequence[float], spent_ms: float, standing: Standing, budget: Budget) -> str | None:
    """Return None while more blocks are wanted. It needs one block at least."""
    if not standing.is_leader:
        return "far_behind"
    time, count = ranking_of(blocks_ms), len(blocks_ms)
    least = 2 if time.ms >= budget.long_call_ms else budget.leader_blocks
    if count < least:
        return None
    if budget.is_narrow(time):
        return "steady"
    is_in_doubt = standing.is_close or budget.is_noisy(blocks_ms)
    has_time = spent_ms < budget.wall_limit_ms or (is_in_doubt and count == least)
    return None if has_time and count < budget.most_blocks else "time_limit"
