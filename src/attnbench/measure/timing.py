"""Timing one cell, a turn at a time. docs/method.md explains the figures."""

from __future__ import annotations

import enum
import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..results.cells import CellWarning, TimedCell
from ..results.ranking import Ranking, ranking_of
from .device import Device, GpuDevice
from .method import Method, Standing, relative_noise, stop_reason

_MOST_SINGLES = 50  # in a turn, whose evidence is held until it ends
_COUNTED_BLOCKS = 5  # that --iters is divided into


class Phase(enum.IntEnum):
    """Every kernel of a row ends one phase before any begins the next."""

    START = 0
    RESTED = 1
    LOADED = 2


@dataclass(frozen=True)
class Announcer:
    """Tells whoever keeps watch whose code runs next. `kernel` takes the seconds that queued calls will add."""

    kernel: Callable[[float], None] = lambda seconds: None
    own_work: Callable[[], None] = lambda: None


@dataclass(frozen=True)
class Subject:
    """A call, and what goes round it outside the clock. Neither `prepare` nor `inspect` waits for the device."""

    prepare: Callable[[], None]
    run: Callable[[], Any]
    inspect: Callable[[Any], None]
    review: Callable[[], None]  # judges the calls inspected so far, and raises on a fault


@dataclass(frozen=True)
class Sample:
    wall_ms: float
    launch_ms: float
    device_ms: float | None


def timed_call(device: Device, run: Callable[[], Any], on_device_too: bool) -> tuple[Any, Sample]:
    """One synchronised call. Events cost microseconds, so short calls are timed without them."""
    gpu = device if on_device_too and isinstance(device, GpuDevice) else None
    device.synchronize()
    start = gpu.event() if gpu else None
    began = time.perf_counter()
    returned = run()
    launched = time.perf_counter()
    end = gpu.event() if gpu else None
    device.synchronize()
    ended = time.perf_counter()
    if isinstance(device, GpuDevice):
        device.recent_load.add(launched, ended)
    return returned, Sample(
        (ended - began) * 1000, (launched - began) * 1000, start.elapsed_time(end) if start else None
    )


class Timer:
    """Times each call by itself, which is all that a CPU needs."""

    def __init__(self, device: Device, flops: float, method: Method, announce: Announcer) -> None:
        self.device, self.method, self.announce = device, method, announce
        self._flops, self._budget = flops, method.budget
        self._wall: list[Sample] = []
        self._blocks_ms: list[float] = []
        self._call_ms = self._launch_ms = self._spent_ms = 0.0
        self._warmups_left = method.warmup or 0
        self._standing = Standing()

    def attach(self, subject: Subject, first: Sample, is_proven: bool) -> None:
        """`first` is the call that was checked. `is_proven` says that the kernel follows a change of inputs."""
        self._subject = subject

    @property
    def has_samples(self) -> bool:
        return bool(self._wall)

    def so_far(self) -> Ranking | None:
        if self._blocks_ms:
            return ranking_of(self._blocks_ms)
        return ranking_of([self._guess_ms()]) if self._call_ms else None

    def next_phase(self, standing: Standing) -> Phase | None:
        """None when the cell has enough samples."""
        self._standing = standing
        if not self._call_ms or self._warmups_left:
            return Phase.START
        return None if self._stop_reason() else Phase.LOADED

    def take_turn(self, phase: Phase) -> None:
        if phase != Phase.START:
            self._single_block()
        elif not self._call_ms:
            self._start()
        else:
            self._warm_up()

    def cell(self) -> TimedCell:
        """The times, and the warnings about them."""
        wall = tuple(round(sample.wall_ms, 4) for sample in self._wall)
        median_ms, (card_ms, queued_ms) = statistics.median(wall), self._card_times()
        gpu_ms = statistics.median(card_ms) if card_ms else None
        launch_ms = statistics.median(sample.launch_ms for sample in self._wall)
        blocks_ms = tuple(round(block, 5) for block in self._blocks_ms)
        ranking, noise = ranking_of(blocks_ms), relative_noise(card_ms or wall)
        warnings: list[CellWarning] = []
        if max(noise or 0.0, relative_noise(blocks_ms) or 0.0) > self._budget.noisy_above:
            warnings.append("noisy")
        if gpu_ms is not None and launch_ms > 0.9 * gpu_ms:
            warnings.append("host_bound")
        return TimedCell(
            rank_ms=round(ranking.ms, 5),
            rank_error=round(ranking.error, 4),
            rank_samples_ms=blocks_ms,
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

    def _guess_ms(self) -> float:
        return self._call_ms

    def _card_times(self) -> tuple[list[float], float | None]:
        """Of single calls, and of a queued one."""
        return [], None

    def _fewest_blocks(self) -> int:
        return 2

    @property
    def _counts_blocks(self) -> bool:
        """Whether the calls that --iters asks for are the blocks too."""
        return self.method.iters is not None

    def _stop_reason(self) -> str | None:
        if len(self._wall) < (self.method.iters or 1):
            return None
        if self._counts_blocks:
            return "count"
        if len(self._blocks_ms) < self._fewest_blocks():
            return None
        return stop_reason(self._blocks_ms, self._spent_ms, self._standing, self._budget)

    def _start(self) -> None:
        """Learn the call's length from a second call. A long call is too dear to waste: it counts."""
        sample = self._length_sample()
        self._call_ms, self._launch_ms = sample.wall_ms, sample.launch_ms
        counts = self._call_ms >= self._budget.settled_above_ms or (self.method.warmup == 0 and not self.device.is_gpu)
        if not self._take_warmups(1) and counts:
            self._keep_block([sample])

    def _take_warmups(self, calls: int) -> int:
        """Count as many of these calls as are still owed as warm-ups, and return their number."""
        taken = min(calls, self._warmups_left)
        self._warmups_left -= taken
        return taken

    def _length_sample(self) -> Sample:
        return self._sample(True)

    def _warm_up(self) -> None:
        for _ in range(self._take_warmups(_MOST_SINGLES)):
            self._sample(False)

    def _single_block(self) -> None:
        count = 1 if self._call_ms >= self._budget.shared_above_ms else 3 if self._call_ms >= 8 else 10
        if iters := self.method.iters:
            count = min(math.ceil(iters / _COUNTED_BLOCKS), _MOST_SINGLES, iters - len(self._wall))
        self._keep_block([self._sample(True) for _ in range(count)])

    def _sample(self, on_device_too: bool) -> Sample:
        self._subject.prepare()
        self.announce.kernel(0.0)
        returned, sample = timed_call(self.device, self._subject.run, on_device_too)
        self._subject.inspect(returned)
        return sample

    def _keep_block(self, samples: list[Sample]) -> None:
        self._wall += samples
        self._blocks_ms.append(statistics.median(sample.device_ms or sample.wall_ms for sample in samples))
        self._spent_ms += sum(sample.wall_ms for sample in samples)


class GpuTimer(Timer):
    """Keeps the card's time apart from the host's. Long calls are still timed one by one."""

    def __init__(self, gpu: GpuDevice, flops: float, method: Method, announce: Announcer) -> None:
        super().__init__(gpu, flops, method, announce)
        self._gpu, self._is_small = gpu, flops < method.budget.rested_below_flops
        self._rested_ms: list[float] = []
        self._loaded_ms: list[float] = []
        self._queued_launches_ms: list[float] = []
        self._settles = not self._is_small
        self._is_proven = False
        self._token = object()  # the timer itself would keep the row's tensors
        self._head_start = 1.5
        self._overhead_ms = 0.3  # the host's, round each queued call

    def attach(self, subject: Subject, first: Sample, is_proven: bool) -> None:
        """A call that compiles keeps the host. So what follows its launch is the card's own time."""
        super().attach(subject, first, is_proven)
        self._is_proven = is_proven
        if first.wall_ms - first.launch_ms >= self._budget.shared_above_ms:
            self._call_ms = first.wall_ms - first.launch_ms
        compiled_nothing = first.launch_ms <= 0.01 * first.wall_ms
        if self._times_singly:
            self._take_warmups(1)
        if compiled_nothing and self._call_ms >= self._budget.settled_above_ms and not self.method.has_counts:
            self._keep_block([first])

    def next_phase(self, standing: Standing) -> Phase | None:
        phase = super().next_phase(standing)
        if phase == Phase.START and self._call_ms and not self._times_singly:
            phase = Phase.LOADED  # its queued calls count as warm-ups
        if phase == Phase.LOADED and self._is_small and not (self._times_singly or self._rested_ms):
            return Phase.RESTED
        return phase

    def take_turn(self, phase: Phase) -> None:
        if phase == Phase.START:
            super().take_turn(phase)
        elif phase == Phase.RESTED:
            self._gpu.rest(self._budget.rest_ms)
            self._rested_ms += self._queue(0, max(2, self._calls_in(self._budget.short_block_ms)), self._call_ms)
        else:
            self._loaded_turn()

    def _guess_ms(self) -> float:
        return statistics.median(self._rested_ms) if self._rested_ms else self._call_ms - self._launch_ms / 2

    def _card_times(self) -> tuple[list[float], float | None]:
        if self._times_singly:
            return [sample.device_ms or sample.wall_ms for sample in self._wall], None
        # Queued calls follow each other at the pace of the card or of the host, whichever is slower.
        queued_ms = max(statistics.median(self._loaded_ms), statistics.median(self._queued_launches_ms))
        return self._rested_ms or self._loaded_ms, queued_ms

    def _fewest_blocks(self) -> int:
        if self._times_singly:
            return 1 if self._is_proven or self._call_ms < self._budget.settled_above_ms else 2
        return 1 if self._settles else 2

    @property
    def _times_singly(self) -> bool:
        return self._call_ms >= self._budget.shared_above_ms

    @property
    def _counts_blocks(self) -> bool:
        return super()._counts_blocks and self._times_singly

    def _length_sample(self) -> Sample:
        sample = self._sample(True)
        return sample if sample.wall_ms >= 10 else min(sample, self._sample(True), key=lambda one: one.wall_ms)

    def _calls_in(self, milliseconds: float) -> int:
        """So few that the driver's queue holds them."""
        return min(math.ceil(milliseconds / self._guess_ms()), 36 if self._settles else 5)

    def _loaded_turn(self) -> None:
        """A card's clock follows its power some 50 ms late, so a block would pay for the kernel before it."""
        budget = self._budget
        if not self._blocks_ms:
            self._settles |= self._times_singly or self._standing.fastest_ms >= budget.settles_above_ms
        if self._times_singly:
            if self._call_ms < budget.settled_above_ms and not self.method.has_counts and self._rest_if_due(1, 1):
                self._spent_ms += self._sample(False).wall_ms
            self._single_block()
        else:
            if not (self._blocks_ms and len(self._wall) < (self.method.iters or 1)):
                self._queued_block()
            if self._blocks_ms:
                self._wall_calls()
        if self._settles:
            self._gpu.last_load, self._gpu.loaded_by = time.perf_counter(), self._token

    def _rest_if_due(self, lead_in: int, count: int) -> bool:
        """Before a block of `count` calls. Says whether `lead_in` more must settle the clock first."""

        def rest_ms(calls: int) -> float:
            return self._gpu.recent_load.rest_ms(time.perf_counter(), calls * self._guess_ms(), self._budget.busy_share)

        if self._gpu.loaded_by is self._token and not rest_ms(count):
            return False
        self._gpu.spin(rest_ms(lead_in + count))
        self._gpu.synchronize()
        return True

    def _queued_block(self) -> None:
        """A clock that meets the power cap drops too far and then recovers, so a settled block needs its mean."""
        budget, lead_in, count = self._budget, 0, self._calls_in(self._budget.short_block_ms)
        if self._settles:
            count = self._calls_in(budget.settled_block_ms / (1 if self._standing.is_leader else 2))
            lead_in = min(math.ceil(budget.settle_ms / self._guess_ms()), 60)
            if not self._rest_if_due(lead_in, count):
                lead_in = 0
        began = time.perf_counter()
        if times_ms := self._queue(lead_in, count, 0.0):
            self._loaded_ms += times_ms
            self._blocks_ms.append(statistics.fmean(times_ms) if self._settles else statistics.median(times_ms))
        self._spent_ms += (time.perf_counter() - began) * 1000

    def _queue(self, lead_in: int, count: int, rest_ms: float) -> list[float]:
        """The card's times for calls that wait behind a spin while the host queues them. Each may rest first."""
        gpu, subject, card_ms = self._gpu, self._subject, self._guess_ms()
        host_ms = self._head_start * (self._launch_ms + self._overhead_ms)
        spin_ms = host_ms + (lead_in + count - 1) * max(0.0, host_ms - card_ms - rest_ms)
        self.announce.kernel((spin_ms + (lead_in + count) * (self._call_ms + rest_ms)) / 500)
        gpu.spin(spin_ms)
        busy_from = time.perf_counter() + (spin_ms + (lead_in + count) * rest_ms) / 1000
        marks, overheads_ms = [], []
        for _ in range(lead_in + count):
            began = time.perf_counter()
            subject.prepare()
            if rest_ms:
                gpu.spin(rest_ms)
            start, called = gpu.event(), time.perf_counter()
            returned = subject.run()
            launch_s = time.perf_counter() - called
            marks.append((start, gpu.event(), not start.query()))
            subject.inspect(returned)
            del returned  # two outputs at once might not fit
            self._queued_launches_ms.append(launch_s * 1000)
            overheads_ms.append((time.perf_counter() - began - launch_s) * 1000)
        subject.review()  # the host would only wait
        gpu.synchronize()
        gpu.recent_load.add(busy_from, time.perf_counter())
        self._take_warmups(len(marks))
        self._overhead_ms = statistics.median(overheads_ms)
        # A kernel that waits for the device can never be queued ahead; it gets the host_bound warning.
        gives_up = self._head_start >= 6
        times_ms = [start.elapsed_time(end) for start, end, was_ahead in marks[lead_in:] if was_ahead or gives_up]
        if 2 * len(times_ms) < count:
            self._head_start *= 2
            return []
        return times_ms

    def _wall_calls(self) -> None:
        wanted = self.method.iters or min(5, max(2, math.ceil(self._budget.wall_ms / self._call_ms)))
        self._warm_up()
        if not self._warmups_left and (count := min(wanted - len(self._wall), _MOST_SINGLES)):
            # After the long wait for a queue, the host needs a call to launch at its usual pace again.
            if self._call_ms < 5 and self.method.warmup != 0:
                self._sample(False)
            self._wall += [self._sample(False) for _ in range(count)]


def new_timer(device: Device, flops: float, method: Method, announce: Announcer | None = None) -> Timer:
    if isinstance(device, GpuDevice):
        return GpuTimer(device, flops, method, announce or Announcer())
    return Timer(device, flops, method, announce or Announcer())
