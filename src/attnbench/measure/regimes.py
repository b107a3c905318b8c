"""The ways of timing a turn of calls. docs/method.md says which one a call gets, and why."""

import math
import statistics
from dataclasses import dataclass
from typing import Protocol

from .method import Standing
from .stopwatch import MOST_CHECKED_CALLS, CallQueue, Stopwatch

_MOST_RESTED_CALLS = 6


class Regime(Protocol):
    is_queued: bool  # its blocks are other calls than the single ones that --iters counts
    fewest_blocks: int

    def take_turn(self, standing: Standing) -> None: ...

    def card_times(self) -> tuple[list[float], float | None]:
        """Return the card's times for single calls, and the pace of queued ones."""


@dataclass
class CpuCalls:
    """Each call is timed by itself, which is all that a CPU needs."""

    watch: Stopwatch
    is_queued = False
    fewest_blocks = 2

    def take_turn(self, standing: Standing) -> None:
        self.watch.time_block_of_singles()

    def card_times(self) -> tuple[list[float], float | None]:
        return [], None


@dataclass
class LongCalls:
    """Launching is a small part of such a call, so one set of single calls gives every figure."""

    queue: CallQueue
    settles: bool
    is_queued = False
    fewest_blocks = 1

    def take_turn(self, standing: Standing) -> None:
        queue, watch = self.queue, self.queue.watch
        spare, watch.spare = watch.spare, None
        watch.begin_turn(self.settles)
        if spare and not self.settles:
            watch.keep_block([spare])
            return
        blocks = watch.budget.blocks_per_turn if self.settles and standing.is_leader else 1
        for _ in range(queue.rest_if_due(blocks) if self.settles else 0):
            watch.spent_ms += watch.sample(False).wall_ms
        for _ in range(blocks):
            watch.time_block_of_singles()
        queue.note_load()

    def card_times(self) -> tuple[list[float], float | None]:
        return [sample.device_ms or sample.wall_ms for sample in self.queue.watch.singles], None


@dataclass
class ShortCalls:
    """A few calls at whatever clock the card has."""

    queue: CallQueue
    lowers_clock: bool  # it may, if it runs unbroken
    is_queued = True
    fewest_blocks = 1

    def take_turn(self, standing: Standing) -> None:
        watch = self.queue.watch
        if not (watch.blocks_ms and watch.owes_singles):
            self._time_blocks()
        if watch.blocks_ms:
            watch.time_singles_after_a_queue()

    def _time_blocks(self) -> None:
        """One block has a wide error, which covers the clock that lasting load would give."""
        queue, watch = self.queue, self.queue.watch
        times_ms = watch.rested_ms if watch.rested_ms and not watch.blocks_ms else _time_apart(queue, 1)
        is_rough = self.lowers_clock or len(times_ms) < watch.budget.blocks_per_turn
        queue.keep_turn(times_ms, 1 if is_rough else watch.budget.blocks_per_turn, settles=False)

    def card_times(self) -> tuple[list[float], float | None]:
        """Queued calls follow each other at the pace of the card or of the host, whichever is slower."""
        queued_ms = max(statistics.median(self.queue.loaded_ms), statistics.median(self.queue.launches_ms or [0.0]))
        return self.queue.watch.rested_ms or self.queue.loaded_ms, queued_ms


class SettledCalls(ShortCalls):
    """A card's clock follows its power late, so the kernel runs unbroken until the clock is its own."""

    def take_turn(self, standing: Standing) -> None:
        super().take_turn(standing)
        self.queue.note_load()

    def _time_blocks(self) -> None:
        queue, watch, budget = self.queue, self.queue.watch, self.queue.watch.budget
        spacing = max(1, round(budget.check_every_ms / watch.guess_ms))
        blocks = budget.blocks_per_turn
        count = blocks * max(1, round(budget.timed_ms / blocks / (spacing * watch.guess_ms)))
        lead_in = math.ceil(queue.rest_if_due(count * spacing) / spacing)
        queue.keep_turn(queue.time_calls(count, lead_in, spacing), blocks, settles=True)


class WholeSecond(SettledCalls):
    """The turn is long enough to hold one of the clock's dips."""

    def _time_blocks(self) -> None:
        queue, budget = self.queue, self.queue.watch.budget
        lead_in, calls = queue.calls_in(budget.settle_ms), queue.calls_in(budget.whole_second_ms)
        spacing, blocks = math.ceil((lead_in + calls) / MOST_CHECKED_CALLS), budget.leader_blocks
        queue.gpu.rest(budget.rest_for_second_ms)
        queue.gpu.synchronize()
        times_ms = queue.time_calls(round(calls / spacing), round(lead_in / spacing), spacing)
        # Every block gets its share of the dip.
        queue.keep_turn([one for block in range(blocks) for one in times_ms[block::blocks]], blocks, settles=True)


def _time_apart(queue: CallQueue, fewest: int) -> list[float]:
    """Each call rests first, and so leaves the clock as it is."""
    watch = queue.watch
    count = max(fewest, min(queue.calls_in(watch.budget.short_block_ms), _MOST_RESTED_CALLS))
    return queue.time_calls(count, rest_ms=watch.call_ms)


def time_rested_calls(queue: CallQueue) -> None:
    """A small call is also timed at full clock, as it runs between a model's other work."""
    queue.gpu.rest(queue.watch.budget.rest_ms)
    queue.watch.rested_ms += _time_apart(queue, 2)
