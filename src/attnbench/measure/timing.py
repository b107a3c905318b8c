"""Timing one cell, a turn at a time. docs/method.md explains the figures."""

from __future__ import annotations

import enum
import itertools
import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..results.cells import CellWarning, TimedCell
from .device import Device, GpuDevice
from .method import Method
from .stopping import relative_noise, rule_for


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
    return returned, Sample(
        (ended - began) * 1000, (launched - began) * 1000, start.elapsed_time(end) if start else None
    )


class Timer:
    """Times each call by itself, which is all that a CPU needs."""

    def __init__(self, device: Device, flops: float, method: Method, announce: Announcer) -> None:
        self.device, self.method, self.announce = device, method, announce
        self._flops, self._budget = flops, method.budget
        self._wall: list[Sample] = []
        self._call_ms = self._launch_ms = self._spent_ms = 0.0
        self._warmups_left = method.warmup
        self._last: Any = None

    def attach(self, run: Callable[[], Any], reset: Callable[[Any], None], first: Sample) -> None:
        """`reset` gets each call's result before the next single call. `first` is the call that was checked."""
        self._run, self._reset, self._first = run, reset, first

    def next_phase(self) -> Phase | None:
        """None when the cell has enough samples."""
        if not self._call_ms:
            return Phase.START
        return None if self._stop_reason() else Phase.LOADED

    def take_turn(self) -> Any:
        """Returns what the last call returned, to be checked; None if it was not kept."""
        phase = self.next_phase()
        if phase == Phase.START:
            self._start()
        elif phase == Phase.RESTED:
            self._rested_turn()
        else:
            self._loaded_turn()
        return self._take_last()

    def cell(self) -> TimedCell:
        """The times, and the warnings about them."""
        wall = tuple(round(sample.wall_ms, 4) for sample in self._wall)
        median_ms, (gpu_ms, queued_ms) = statistics.median(wall), self._card_times()
        launch_ms = statistics.median(sample.launch_ms for sample in self._wall)
        noise = relative_noise(self._ranked_samples())
        warnings: list[CellWarning] = []
        if noise is not None and noise > self._budget.noisy_above:
            warnings.append("noisy")
        if gpu_ms is not None and launch_ms > 0.9 * gpu_ms:
            warnings.append("host_bound")
        return TimedCell(
            median_ms=round(median_ms, 5),
            mean_ms=round(statistics.fmean(wall), 5),
            min_ms=min(wall),
            max_ms=max(wall),
            stdev_ms=round(statistics.stdev(wall), 5) if len(wall) > 1 else 0.0,
            gpu_ms=gpu_ms and round(gpu_ms, 5),
            queued_ms=round(queued_ms or median_ms, 5),
            launch_ms=round(launch_ms, 5),
            noise=noise and round(noise, 5),
            tflops=float(f"{self._flops / median_ms / 1e9:.6g}"),
            stopped=self._stop_reason(),
            samples_ms=wall,
            warnings=tuple(warnings),
        )

    def _card_times(self) -> tuple[float | None, float | None]:
        """Of one call, and of a queued one."""
        return None, None

    def _ranked_samples(self) -> list[float]:
        return [sample.wall_ms for sample in self._wall]

    @property
    def _times_singly(self) -> bool:
        return True

    def _stop_reason(self) -> str | None:
        if self.method.iters is not None and self._times_singly:
            return "count" if len(self._wall) >= self.method.iters else None
        return rule_for(self._call_ms, self._budget).stop_reason(self._ranked_samples(), self._spent_ms)

    def _start(self) -> None:
        """Learn the call's length from a second call. A long call is too dear to waste: it counts."""
        sample = self._length_sample()
        self._call_ms, self._launch_ms = sample.wall_ms, sample.launch_ms
        is_long = self._call_ms >= self._budget.settled_above_ms
        if self._warmups_left:
            self._warmups_left -= 1
        elif is_long and self.method.iters is None and abs(self._first.wall_ms / sample.wall_ms - 1) < 0.015:
            self._keep([self._first, sample])  # the first call compiled nothing
        elif is_long or (self.method.warmup == 0 and not self.device.is_gpu):
            self._keep([sample])

    def _length_sample(self) -> Sample:
        return self._sample(True)

    def _rested_turn(self) -> None:
        """A CPU needs no rest."""

    def _loaded_turn(self) -> None:
        self._warm_up()
        count = 1 if self._call_ms >= self._budget.settled_above_ms else 3 if self._call_ms >= 8 else 10
        if self.method.iters is not None:
            count = min(math.ceil(2000 / self._call_ms), self.method.iters - len(self._wall))
        self._keep([self._sample(True) for _ in range(count)])

    def _warm_up(self) -> None:
        for _ in range(self._warmups_left or 0):
            self._sample(False)
            self._warmups_left = 0

    def _sample(self, on_device_too: bool) -> Sample:
        self._reset(self._take_last())
        self.announce.kernel(0.0)
        self._last, sample = timed_call(self.device, self._run, on_device_too)
        return sample

    def _take_last(self) -> Any:
        last, self._last = self._last, None
        return last

    def _keep(self, samples: list[Sample]) -> None:
        self._wall += samples
        self._spent_ms += sum(sample.wall_ms for sample in samples)


class GpuTimer(Timer):
    """Keeps the card's time apart from the host's. Long calls are still timed one by one."""

    def __init__(self, gpu: GpuDevice, flops: float, method: Method, announce: Announcer) -> None:
        super().__init__(gpu, flops, method, announce)
        self._gpu, self._is_rested = gpu, flops < method.budget.rested_below_flops
        self._device_ms: list[float] = []
        self._queued_ms: list[float] = []
        self._loaded_turns = 0
        self._head_start = 2.0

    def next_phase(self) -> Phase | None:
        if not self._call_ms or self._times_singly:
            return super().next_phase()
        if not self._stop_reason():
            return Phase.RESTED if self._is_rested else Phase.LOADED
        is_counted = len(self._wall) >= (self.method.iters or 0)
        return None if is_counted and self._loaded_turns >= self._budget.least_loaded_turns else Phase.LOADED

    def _card_times(self) -> tuple[float | None, float | None]:
        return statistics.median(self._device_ms), statistics.median(self._queued_ms or self._device_ms)

    def _ranked_samples(self) -> list[float]:
        return self._device_ms

    @property
    def _times_singly(self) -> bool:
        return self._call_ms >= self._budget.shared_above_ms

    def _keep(self, samples: list[Sample]) -> None:
        super()._keep(samples)
        self._device_ms += [sample.device_ms for sample in samples if sample.device_ms is not None]

    def _length_sample(self) -> Sample:
        sample = self._sample(True)
        if sample.wall_ms >= 10:
            return sample
        return min(sample, self._sample(True), self._sample(True), key=lambda one: one.wall_ms)

    def _rested_turn(self) -> None:
        """Each call waits behind a spin, long enough for the host to queue all of it and for the card to rest."""
        gpu = self._gpu
        gpu.rest(self._budget.rest_ms)
        began = time.perf_counter()
        spin_ms = max(self._call_ms, self._head_start * self._launch_ms + 0.1)
        count = 15 if self._call_ms < 0.15 else 3
        self.announce.kernel(count * (spin_ms + self._call_ms) / 1000)
        marks = []
        for _ in range(count):
            gpu.spin(spin_ms)
            start = gpu.event()
            self._run()
            marks.append((start, gpu.event(), not start.query()))
        gpu.synchronize()
        # A kernel that waits for the device can never be queued ahead; it gets the host_bound warning.
        gives_up = self._head_start >= 8
        self._device_ms += [start.elapsed_time(end) for start, end, hidden in marks if hidden or gives_up]
        if not gives_up and sum(hidden for _, _, hidden in marks) < count / 2:
            self._head_start *= 2
        self._spent_ms += (time.perf_counter() - began) * 1000

    def _loaded_turn(self) -> None:
        began = time.perf_counter()
        if self._times_singly:
            if self._call_ms < self._budget.settled_above_ms and self.method.warmup is None:
                self._sample(False)
            super()._loaded_turn()
        else:
            self._warm_up()
            self._queued_calls()
            if not self._wall:
                self._wall_calls()
            self._spent_ms += (time.perf_counter() - began) * 1000
        self._loaded_turns += 1
        self._gpu.last_load = time.perf_counter()

    def _queued_calls(self) -> None:
        """Back to back with no wait between, once the clocks have settled under this kernel."""
        gpu, budget = self._gpu, self._budget
        self._take_last()
        device_ms = statistics.median(self._device_ms) if self._device_ms else self._call_ms - self._launch_ms / 2
        pace_ms = max(device_ms, self._launch_ms, 0.01)
        settle = math.ceil((budget.settle_ms if device_ms > self._launch_ms else 5) / pace_ms)
        queue_ms = budget.rested_queue_ms if self._is_rested else budget.loaded_queue_ms
        count = max(rule_for(self._call_ms, budget).min_samples, math.ceil(queue_ms / pace_ms))
        self.announce.kernel((settle + count) * pace_ms / 500)
        for _ in range(settle):
            self._run()
        marks = [gpu.event()]
        for index in range(count):
            self._run()
            if not self._is_rested or index == count - 1:
                marks.append(gpu.event())
        gpu.synchronize()
        self._queued_ms.append(marks[0].elapsed_time(marks[-1]) / count)
        if not self._is_rested:
            self._device_ms += [start.elapsed_time(end) for start, end in itertools.pairwise(marks)]

    def _wall_calls(self) -> None:
        budget = self._budget
        wall_ms = budget.rested_wall_ms if self._is_rested else budget.loaded_wall_ms
        count = min(budget.max_wall_samples, max(3 if self._call_ms > 15 else 9, math.ceil(wall_ms / self._call_ms)))
        # After the long wait for a queue, the host needs a few calls to launch at its usual pace again.
        for _ in range(0 if self.method.warmup == 0 else 5 if self._call_ms < 15 else 1):
            self._sample(False)
        self._wall += [self._sample(False) for _ in range(self.method.iters or count)]


def new_timer(device: Device, flops: float, method: Method, announce: Announcer | None = None) -> Timer:
    if isinstance(device, GpuDevice):
        return GpuTimer(device, flops, method, announce or Announcer())
    return Timer(device, flops, method, announce or Announcer())
