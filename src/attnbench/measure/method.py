"""How a run measures. docs/method.md gives the reasons."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Budget:
    """Where the time goes. The result file holds it."""

    error_target: float = 0.02
    noisy_above: float = 0.03
    wall_limit_ms: float = 250.0
    leaders_within: float = 1.3  # times the fastest
    leader_blocks: int = 3
    most_blocks: int = 10
    long_call_ms: float = 500.0  # two blocks will do
    rested_below_flops: float = 1e12  # by work, not by time, so that a row is measured the same way on every card
    settles_above_ms: float = 4.0  # of a row's fastest call: from here each kernel sets the clock for itself
    shared_above_ms: float = 40.0  # launch time is under 1%: one set of calls gives every figure
    settled_above_ms: float = 150.0  # the clocks settle within the call
    rest_ms: float = 80.0
    busy_share: float = 0.8  # at most, of the second that ends with a settled block
    settle_ms: float = 50.0
    short_block_ms: float = 2.5
    settled_block_ms: float = 40.0  # half of it for a kernel that is far behind
    wall_ms: float = 5.0
    pace_ms: float = 250.0  # of matrix products to settle the clocks, and as much again to time them


@dataclass(frozen=True)
class Method:
    warmup: int | None = None
    iters: int | None = None
    seed: int = 0
    budget: Budget = Budget()
    check_only: bool = False
    nvtx: bool = False
    tensor_files: tuple[str, ...] = ()

    @property
    def has_counts(self) -> bool:
        return self.warmup is not None or self.iters is not None

    def usual_calls(self, call_s: float, is_behind: bool = False) -> int:
        """About how many calls of this length a cell takes."""
        if self.check_only or (is_behind and not self.has_counts and 1000 * call_s >= self.budget.settled_above_ms):
            return 1
        is_long = 1000 * call_s >= self.budget.long_call_ms
        return max(1, self.warmup or 0) + (self.iters or (1 if is_long else self.budget.leader_blocks + 1))
