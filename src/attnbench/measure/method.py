"""How a run measures. docs/method.md gives the reasons."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Budget:
    """Where the time goes. The result file holds it."""

    noise_target: float = 0.01
    noisy_above: float = 0.03
    wall_limit_ms: float = 500.0
    rested_below_flops: float = 1e12  # by work, not by time, so that a row is measured the same way on every card
    shared_above_ms: float = 40.0  # launch time is under 1%: one set of calls gives every figure
    settled_above_ms: float = 150.0  # the clocks settle within the call
    rest_ms: float = 80.0
    settle_ms: float = 60.0
    rested_queue_ms: float = 20.0
    loaded_queue_ms: float = 45.0
    rested_wall_ms: float = 10.0
    loaded_wall_ms: float = 30.0
    max_wall_samples: int = 30
    least_loaded_turns: int = 1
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
