"""Timing one cell, a turn at a time. docs/method.md explains the figures."""

import enum
import statistics

from ..results.cells import CellWarning, Ranking, TimedCell, ranking_of
from .device import Device, GpuDevice
from .method import Method, Standing, relative_noise, stop_reason
from .regimes import CpuCalls, LongCalls, Regime, SettledCalls, ShortCalls, WholeSecond, time_rested_calls
from .stopwatch import Announcer, CallQueue, Sample, Stopwatch, Subject

_SAME_CLOCK = 1.02
SHORTEST_LOAD_MS = 0.06  # no host launches shorter calls quickly enough to keep a card busy


class Phase(enum.IntEnum):
    """Every kernel of a row ends one phase before any begins the next."""

    START = 0
    RESTED = 1
    LOADED = 2


class Timer:
    """Learns how long a call is, picks the regime for it, and says when the cell has enough samples."""

    def __init__(
        self, device: Device, flops: float, method: Method, announce: Announcer | None = None, keeps_clock: bool = False
    ) -> None:
        """`keeps_clock` says that on a like row, this kernel was no slower under lasting load than on a rested card."""
        self.device, self.method, self.announce = device, method, announce or Announcer()
        self._flops, self._is_small = flops, flops < method.budget.rested_below_flops
        self._standing, self._keeps_clock = Standing(), keeps_clock and self._is_small

    def attach(self, subject: Subject, first: Sample, follows_inputs: bool) -> None:
        """`first` is the call that was checked. `follows_inputs` says that the kernel was seen to use new inputs."""
        watch = self._watch = Stopwatch(self.device, self.method, self.announce, subject)
        self._queue = CallQueue(self.device, watch, self._is_small) if isinstance(self.device, GpuDevice) else None
        self._follows_inputs = follows_inputs
        # A call that compiles keeps the host, so what follows its launch is the card's own time.
        if self._queue and first.wall_ms - first.launch_ms >= watch.budget.shared_above_ms:
            watch.call_ms = first.wall_ms - first.launch_ms
            watch.take_warmups(1)
            if first.launch_ms <= 0.02 * first.wall_ms and not self.method.has_counts:  # it compiled nothing
                watch.spare = first
        self._regime = self._pick_regime()

    def _pick_regime(self) -> Regime:
        watch, queue, budget = self._watch, self._queue, self.method.budget
        if queue is None:
            return CpuCalls(watch)
        if self.method.whole_second:
            return WholeSecond(queue, lowers_clock=True)
        settles = watch.is_settled or self._standing.settles_clock
        if watch.call_ms >= budget.shared_above_ms:
            return LongCalls(queue, settles and watch.call_ms < budget.long_call_ms and not self.method.has_counts)
        keeps_card_busy = watch.guess_ms > max(min(watch.launch_ms, budget.check_every_ms), SHORTEST_LOAD_MS)
        lowers_clock = watch.is_settled or (keeps_card_busy and not self._keeps_clock)
        return (SettledCalls if settles and lowers_clock else ShortCalls)(queue, lowers_clock)

    @property
    def kept_clock(self) -> bool | None:
        """Return None unless it was timed both rested and under lasting load."""
        watch = self._watch
        if not (watch.is_settled and watch.rested_ms):
            return None
        return ranking_of(watch.blocks_ms).ms <= _SAME_CLOCK * watch.guess_ms

    @property
    def may_keep_first_call(self) -> bool:
        return self._watch.spare is not None

    @property
    def _turns(self) -> int | None:
        return self._watch.turns if self._queue else None

    def so_far(self) -> Ranking | None:
        watch = self._watch
        return ranking_of(watch.blocks_ms or [watch.guess_ms], self._turns) if watch.call_ms else None

    def next_phase(self, standing: Standing) -> Phase | None:
        """Return None when the cell has enough samples."""
        watch, self._standing = self._watch, standing
        self._regime = self._pick_regime()
        if not watch.call_ms or (watch.warmups_left and not self._regime.is_queued):  # queued calls count as warm-ups
            return Phase.START
        if not watch.warmups_left and self._stop_reason():
            return None
        return Phase.RESTED if self._is_small and self._regime.is_queued and not watch.rested_ms else Phase.LOADED

    def take_turn(self, phase: Phase) -> None:
        if phase == Phase.LOADED:
            self._regime.take_turn(self._standing)
        elif phase == Phase.RESTED and self._queue:
            time_rested_calls(self._queue)
        elif self._watch.call_ms:
            self._watch.warm_up()
        else:
            self._learn_length()

    def _learn_length(self) -> None:
        """A long call is too dear to waste, so it counts as a sample."""
        watch, sample = self._watch, self._watch.sample(True)
        if self._queue and sample.wall_ms < 10:
            sample = min(sample, watch.sample(True), key=lambda one: one.wall_ms)
        watch.call_ms, watch.launch_ms = sample.wall_ms, sample.launch_ms
        counts = watch.call_ms >= watch.budget.long_call_ms or (self.method.warmup == 0 and not self._queue)
        if not watch.take_warmups(1) and counts:
            watch.begin_turn()
            watch.keep_block([sample])

    def _stop_reason(self) -> str | None:
        watch = self._watch
        if watch.owes_singles:
            return None
        if self.method.iters is not None and not self._regime.is_queued:
            return "count"
        if len(watch.blocks_ms) < self._regime.fewest_blocks or not (watch.has_repeated or self._follows_inputs):
            return None
        if isinstance(self._regime, SettledCalls) and not watch.is_settled:
            return None
        if self.method.is_brief:
            return "minor"
        return stop_reason(watch.blocks_ms, watch.spent_ms, self._standing, watch.budget)

    def cell(self) -> TimedCell:
        watch = self._watch
        wall = tuple(round(sample.wall_ms, 4) for sample in watch.singles)
        median_ms, (card_ms, queued_ms) = statistics.median(wall), self._regime.card_times()
        gpu_ms = statistics.median(card_ms) if card_ms else None
        launch_ms = statistics.median(sample.launch_ms for sample in watch.singles)
        blocks_ms = tuple(round(block, 5) for block in watch.blocks_ms)
        ranking, noise = ranking_of(blocks_ms, self._turns), relative_noise(card_ms or wall)
        warnings: list[CellWarning] = []
        if watch.budget.is_noisy(card_ms or wall) or watch.budget.is_noisy(blocks_ms):
            warnings.append("noisy")
        if gpu_ms is not None and launch_ms > 0.9 * gpu_ms:
            warnings.append("host_bound")
        return TimedCell(
            rank_ms=round(ranking.ms, 5),
            rank_error=round(ranking.error, 4),
            rank_samples_ms=blocks_ms,
            turns=self._turns,
            median_ms=round(median_ms, 5),
            mean_ms=round(statistics.fmean(wall), 5),
            min_ms=min(wall),
            max_ms=max(wall),
            stdev_ms=round(statistics.stdev(wall), 5) if len(wall) > 1 else 0.0,
            gpu_ms=gpu_ms and round(gpu_ms, 5),
            queued_ms=round(queued_ms or gpu_ms or median_ms, 5),
            launch_ms=round(launch_ms, 5),
            noise=noise and round(noise, 5),
            tflops=float(f"{self._flops / median_ms / 1e9:.6g}"),
            stopped=self._stop_reason(),
            samples_ms=wall,
            warnings=tuple(warnings),
        )
