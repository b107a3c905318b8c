"""What became of one kernel on one call, and its ranking time. docs/result-format.md explains the fields."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

_T_95 = (12.71, 4.30, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26, 2.23)  # Student's t, from two blocks up
# What the blocks of one run cannot show: the card's state in another run. docs/method.md has the evidence.
_LEAST_ERRORS = (0.08, 0.015, 0.01)  # these are for one block, two, and more
_ERROR_OF_ONE_TURN = 0.025  # the blocks of one turn share the card's clock, so only further turns narrow this
Failure = Literal["wrong", "unsupported", "oom", "crashed", "timeout", "skipped"]
CellWarning = Literal["noisy", "throttled", "gpu_busy", "host_bound", "mutates_input", "low_accuracy"]
# The reader holds a field to the name of its type.
Time = float  # above zero
Amount = float  # zero or more
Count = int  # zero or more

FAILED_STATUSES: tuple[Failure, ...] = ("wrong", "crashed", "timeout")  # the kernel is at fault
CELL_STATUSES = ("ok", "unsupported", "oom", "skipped", *FAILED_STATUSES)
# With one of these, a time may be off by this share, whatever its own blocks show.
UNSTEADY_WARNINGS: dict[CellWarning, float] = {"noisy": 0.06, "gpu_busy": 0.5}
CELL_WARNINGS: dict[CellWarning, str] = {
    "noisy": "the times varied by more than 3%; close other programs and run again",
    "throttled": "heat or the power limit cut the card's clock hard; a cooler card is faster",
    "gpu_busy": "another program was using the card; close it and run again",
    "host_bound": "the CPU takes longer to launch the call than the card takes to run it",
    "mutates_input": "the kernel changes its inputs; the other kernels got clean ones",
    "low_accuracy": "relative error above 10%, as 4-bit kernels have; look at your pictures",
}


class Ranking(NamedTuple):
    ms: float
    error: float  # half the width of its 95% interval, as a share of it

    def ties_with(self, other: Ranking) -> bool:
        return abs(self.ms - other.ms) <= self.ms * self.error + other.ms * other.error


def ranking_of(blocks_ms: Sequence[float], turns: int | None = None) -> Ranking:
    """A trimmed mean with Yuen's interval, so that from five blocks one hiccup spoils neither."""
    count, trim = len(blocks_ms), len(blocks_ms) // 5
    kept = sorted(blocks_ms)[trim : count - trim]
    mean, scatter = statistics.fmean(kept), 0.0
    if count > 1:
        winsorised = [kept[0]] * trim + kept + [kept[-1]] * trim
        centre = statistics.fmean(winsorised)
        variance = sum((block - centre) ** 2 for block in winsorised) / (len(kept) * (len(kept) - 1))
        scatter = _T_95[min(len(kept) - 2, len(_T_95) - 1)] * math.sqrt(variance) / mean
    least = _LEAST_ERRORS[min(count, len(_LEAST_ERRORS)) - 1]
    return Ranking(mean, math.hypot(scatter, max(least, _ERROR_OF_ONE_TURN / math.sqrt(turns) if turns else 0.0)))


@dataclass(slots=True)  # never changed, but a frozen one takes several times as long to make
class TimedCell:
    status = "ok"

    median_ms: Time
    rank_ms: Time | None = None
    rank_error: Amount | None = None
    rank_samples_ms: tuple[Time, ...] = ()
    turns: Count | None = None  # a CPU has none, nor has a release that did not rank under lasting load
    whole_second: bool = False  # those blocks are from a second of unbroken calls
    mean_ms: Time | None = None
    min_ms: Amount | None = None
    max_ms: Time | None = None
    stdev_ms: Amount | None = None
    gpu_ms: Time | None = None
    queued_ms: Time | None = None
    launch_ms: Amount | None = None
    noise: Amount | None = None
    tflops: Amount | None = None
    stopped: str | None = None
    samples_ms: tuple[Time, ...] = ()
    density: Amount | None = None  # only a sparse kernel has one, and it is never ranked
    kernel_only_ms: Amount | None = None
    peak_vram_mib: Amount | None = None
    extra_vram_mib: Amount | None = None
    cosine: float | None = None
    rel_l2: Amount | None = None
    accuracy_on: str = ""
    warnings: tuple[CellWarning, ...] = ()
    ran: str = ""
    same_as: str = ""
    clock_mhz: Amount | None = None
    power_w: Amount | None = None
    temperature_c: float | None = None
    throttle_reasons: tuple[str, ...] | None = None
    # Only in the old tool's files.
    unchecked: bool = False
    kernel_only: bool = False

    @property
    def card_ms(self) -> float:
        """The card's time for a call. Every ranking uses it."""
        return self.rank_ms or self.gpu_ms or self.median_ms

    @property
    def error_share(self) -> float:
        """Older files have only a standard error."""
        return 2 * (self.noise or 0.0) if self.rank_error is None else self.rank_error

    @property
    def ranking(self) -> Ranking:
        return Ranking(self.card_ms, self.error_share)

    @property
    def doubt(self) -> float:
        """Its warnings widen its error."""
        widest = self.error_share
        for warning in self.warnings:
            widest = max(widest, UNSTEADY_WARNINGS.get(warning, 0.0))
        return widest

    @property
    def host_ms(self) -> float:
        """The host's time to launch a call; 0 where it is not known, or where the host is the device."""
        if self.gpu_ms is None:
            return 0.0
        if self.launch_ms is not None:
            return self.launch_ms
        # Release 1.0 shows it only where it set the pace of queued calls.
        return (self.queued_ms or 0.0) if "host_bound" in self.warnings else 0.0

    @property
    def was_skipped(self) -> bool:
        """Whether advice worked it out for a kernel that the run skipped. No file holds such a cell."""
        return self.stopped == "skipped"

    @property
    def is_steady(self) -> bool:
        return UNSTEADY_WARNINGS.keys().isdisjoint(self.warnings)


@dataclass(frozen=True, slots=True)
class FailedCell:
    status: Failure
    error: str = ""
    cause: str = ""
    remedy: str = ""
    needs_mib: Amount | None = None
    cosine: float | None = None
    rel_l2: Amount | None = None
    accuracy_on: str = ""
    ran: str = ""
    same_as: str = ""
    # A skipped kernel took so many times as long as that backend on the nearest row where both were timed.
    behind: str = ""
    times_as_long: Time | None = None

    @property
    def is_not_finite(self) -> bool:
        return self.cause == "black_output"


@dataclass(frozen=True, slots=True)
class CheckedCell:
    """A right output that was not timed. No file holds one."""

    status = "ok"

    cosine: float | None
    rel_l2: float | None
    accuracy_on: str = ""
    warnings: tuple[CellWarning, ...] = ()
    ran: str = ""
    same_as: str = ""


Cell = TimedCell | FailedCell
