"""The ways of timing a block of calls. docs/method.md says which one a call gets, and why."""

import statistics
from dataclasses import dataclass
from typing import Protocol

from .method import Standing
from .stopwatch import CallQueue, Stopwatch

_MOST_UNSETTLED_CALLS = 5
_MOST_SETTLED_CALLS = 36
_MOST_LEAD_IN_CALLS = 60


class Regime(Protocol):
    is_queued: bool  # its blocks are other calls than the single ones that --iters counts

    def fewest_blocks(self) -> int: ...

    def take_turn(self, standing: Standing) -> None: ...

    def card_times(self) -> tuple[list[float], float | None]:
        """Return the card's times for single calls, and the pace of queued ones."""


@dataclass
class CpuCalls:
    """Each call is timed by itself, which is all that a CPU needs."""

    watch: Stopwatch
    is_queued = False

    def fewest_blocks(self) -> int:
        return 2

    def take_turn(self, standing: Standing) -> None:
        self.watch.time_block_of_singles()

    def card_times(self) -> tuple[list[float], float | None]:
        return [], None


@dataclass
class LongCalls:
    """Launching is under 1% of such a call, so one set of single calls gives every figure."""

    queue: CallQueue
    follows_inputs: bool
    is_queued = False

    def fewest_blocks(self) -> int:
        watch = self.queue.watch
        return 1 if self.follows_inputs or watch.call_ms < watch.budget.settled_above_ms else 2

    def take_turn(self, standing: Standing) -> None:
        watch = self.queue.watch
        needs_lead_in = watch.call_ms < watch.budget.settled_above_ms and not watch.method.has_counts
        if needs_lead_in and self.queue.rest_if_due(1, 1):
            watch.spent_ms += watch.sample(False).wall_ms
        watch.time_block_of_singles()
        self.queue.note_load()

    def card_times(self) -> tuple[list[float], float | None]:
        return [sample.device_ms or sample.wall_ms for sample in self.queue.watch.singles], None


@dataclass
class ShortCalls:
    """A few queued calls, too short to move the card's clock."""

    queue: CallQueue
    is_queued = True

    def fewest_blocks(self) -> int:
        return 2

    def take_turn(self, standing: Standing) -> None:
        watch = self.queue.watch
        if not (watch.blocks_ms and watch.owes_singles):
            self._time_block(standing)
        if watch.blocks_ms:
            watch.time_singles_after_a_queue()

    def _time_block(self, standing: Standing) -> None:
        count = self.queue.calls_in(self.queue.watch.budget.short_block_ms, _MOST_UNSETTLED_CALLS)
        self.queue.time_block(0, count, statistics.median)

    def card_times(self) -> tuple[list[float], float | None]:
        """Queued calls follow each other at the pace of the card or of the host, whichever is slower."""
        queued_ms = max(statistics.median(self.queue.loaded_ms), statistics.median(self.queue.launches_ms))
        return self.queue.watch.rested_ms or self.queue.loaded_ms, queued_ms


class SettledCalls(ShortCalls):
    """A card's clock follows its power some 50 ms late, so untimed calls first make the clock this kernel's own."""

    def fewest_blocks(self) -> int:
        return 1

    def take_turn(self, standing: Standing) -> None:
        super().take_turn(standing)
        self.queue.note_load()

    def _time_block(self, standing: Standing) -> None:
        """A clock that meets the power cap drops too far and then recovers, so the block needs its mean."""
        queue, budget = self.queue, self.queue.watch.budget
        count = queue.calls_in(budget.settled_block_ms / (1 if standing.is_leader else 2), _MOST_SETTLED_CALLS)
        lead_in = queue.calls_in(budget.settle_ms, _MOST_LEAD_IN_CALLS)
        queue.time_block(lead_in if queue.rest_if_due(lead_in, count) else 0, count, statistics.fmean)


def time_rested_calls(queue: CallQueue) -> None:
    """A small call is also timed at full clock, as it runs between a model's other work."""
    watch = queue.watch
    queue.gpu.rest(watch.budget.rest_ms)
    count = max(2, queue.calls_in(watch.budget.short_block_ms, _MOST_UNSETTLED_CALLS))
    watch.rested_ms += queue.time_calls(0, count, watch.call_ms)
