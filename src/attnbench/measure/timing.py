"""Timing one cell, a turn at a time. docs/method.md explains the figures."""

from __future__ import annotations

import itertools
import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..text import JsonDict
from .device import Device, GpuDevice
from .stopping import Method, relative_noise, rule_for

RESTED_BELOW_FLOPS = 1e12  # by work, not by time, so that a row is measured the same way on every card
SHARED_ABOVE_MS = 40.0  # launch time is under 1%: one set of calls gives all three times
_SETTLED_ABOVE_MS = 150.0  # the clocks settle within the call
_REST_MS = 80.0
_SETTLE_MS = 60.0
_QUEUED_MS = {"rested": 20.0, "loaded": 45.0}
_WALL_MS = {"rested": 10.0, "loaded": 30.0}
_MAX_WALL_SAMPLES = 30
_NOISY_ABOVE = 0.03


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


class CellTimer:
    """`announce(seconds)` comes before each group of calls, with how long all but one of them should take."""

    def __init__(
        self,
        device: Device,
        run: Callable[[], Any],
        flops: float,
        method: Method,
        announce: Callable[[float], None],
        reset: Callable[[Any], None],
    ) -> None:
        self._device, self._run, self._method, self._announce, self._reset = device, run, method, announce, reset
        self._gpu = device if isinstance(device, GpuDevice) else None
        self._state = "rested" if flops < RESTED_BELOW_FLOPS else "loaded"
        self._wall: list[Sample] = []
        self._device_ms: list[float] = []
        self._queued_ms: list[float] = []
        self._call_ms = self._launch_ms = self._spent_ms = 0.0
        self._warmups_left = method.warmup
        self._loaded_turns = 0
        self._head_start = 2.0
        self._last: Any = None

    def start(self, first: Sample) -> Any:
        """Learn the call's length from a second call. A long call is too dear to waste: it counts."""
        sample = self._sample(True)
        if self._gpu and sample.wall_ms < 10:
            sample = min(sample, self._sample(True), self._sample(True), key=lambda s: s.wall_ms)
        self._call_ms, self._launch_ms = sample.wall_ms, sample.launch_ms
        if self._warmups_left:
            self._warmups_left -= 1
        elif self._call_ms >= _SETTLED_ABOVE_MS or (self._method.warmup == 0 and not self._gpu):
            uncompiled = self._call_ms >= _SETTLED_ABOVE_MS and abs(first.wall_ms / sample.wall_ms - 1) < 0.015
            self._keep_shared([first, sample] if uncompiled and self._method.iters is None else [sample])
        return self._take_last()

    @property
    def _shares_calls(self) -> bool:
        return self._gpu is None or self._call_ms >= SHARED_ABOVE_MS

    def _ranked_samples(self) -> list[float]:
        return self._device_ms if self._gpu else [sample.wall_ms for sample in self._wall]

    def _stop_reason(self) -> str | None:
        if self._method.iters is not None and self._shares_calls:
            return "count" if len(self._wall) >= self._method.iters else None
        return rule_for(self._call_ms).stop_reason(self._ranked_samples(), self._spent_ms)

    def wants_rested_turn(self) -> bool:
        return self._state == "rested" and not self._shares_calls and not self._stop_reason()

    def wants_loaded_turn(self) -> bool:
        if self._shares_calls:
            return not self._stop_reason()
        counted = len(self._wall) >= (self._method.iters or 0)
        return not (counted and self._stop_reason() and self._loaded_turns >= self._method.loaded_turns)

    def rested_turn(self) -> None:
        """Each call waits behind a spin, long enough for the host to queue all of it and for the card to rest."""
        gpu = self._gpu
        assert gpu
        gpu.rest(_REST_MS)
        began = time.perf_counter()
        spin_ms = max(self._call_ms, self._head_start * self._launch_ms + 0.1)
        count = 15 if self._call_ms < 0.15 else 3
        self._announce(count * (spin_ms + self._call_ms) / 1000)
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

    def loaded_turn(self) -> Any:
        """Returns what the last call returned, to be checked."""
        began = time.perf_counter()
        for _ in range(self._warmups_left or 0):
            self._sample(False)
            self._warmups_left = 0
        if self._shares_calls:
            self._shared_calls()
        else:
            self._queued_calls()
            if not self._wall:
                self._wall_calls()
            self._spent_ms += (time.perf_counter() - began) * 1000
        self._loaded_turns += 1
        if self._gpu:
            self._gpu.last_load = time.perf_counter()
        return self._take_last()

    def _sample(self, on_device_too: bool) -> Sample:
        self._reset(self._take_last())
        self._announce(0.0)
        self._last, sample = timed_call(self._device, self._run, on_device_too)
        return sample

    def _take_last(self) -> Any:
        last, self._last = self._last, None
        return last

    def _keep_shared(self, samples: list[Sample]) -> None:
        self._wall += samples
        self._device_ms += [sample.device_ms for sample in samples if sample.device_ms is not None]
        self._spent_ms += sum(sample.wall_ms for sample in samples)

    def _shared_calls(self) -> None:
        if self._gpu and self._call_ms < _SETTLED_ABOVE_MS and self._method.warmup is None:
            self._sample(False)
        count = 1 if self._call_ms >= _SETTLED_ABOVE_MS else 3 if self._call_ms >= 8 else 10
        if self._method.iters is not None:
            count = min(math.ceil(2000 / self._call_ms), self._method.iters - len(self._wall))
        self._keep_shared([self._sample(True) for _ in range(count)])

    def _queued_calls(self) -> None:
        """Back to back with no wait between, as a model calls, once the clocks have settled under this kernel."""
        gpu = self._gpu
        assert gpu
        self._take_last()
        device_ms = statistics.median(self._device_ms) if self._device_ms else self._call_ms - self._launch_ms / 2
        pace_ms = max(device_ms, self._launch_ms, 0.01)
        settle = math.ceil((_SETTLE_MS if device_ms > self._launch_ms else 5) / pace_ms)
        count = max(rule_for(self._call_ms).min_samples, math.ceil(_QUEUED_MS[self._state] / pace_ms))
        self._announce((settle + count) * pace_ms / 500)
        for _ in range(settle):
            self._run()
        marks = [gpu.event()]
        for index in range(count):
            self._run()
            if self._state == "loaded" or index == count - 1:
                marks.append(gpu.event())
        gpu.synchronize()
        self._queued_ms.append(marks[0].elapsed_time(marks[-1]) / count)
        if self._state == "loaded":
            self._device_ms += [start.elapsed_time(end) for start, end in itertools.pairwise(marks)]

    def _wall_calls(self) -> None:
        count = min(
            _MAX_WALL_SAMPLES, max(3 if self._call_ms > 15 else 9, math.ceil(_WALL_MS[self._state] / self._call_ms))
        )
        if self._method.iters is not None:
            count = self._method.iters - len(self._wall)
        # After the long wait for a queue, the host needs a few calls to launch at its usual pace again.
        for _ in range(0 if self._method.warmup == 0 else 5 if self._call_ms < 15 else 1):
            self._sample(False)
        self._wall += [self._sample(False) for _ in range(count)]

    def figures(self, flops: float) -> tuple[JsonDict, list[str]]:
        """The cell's times, and its warnings."""
        wall = [round(sample.wall_ms, 4) for sample in self._wall]
        median_ms = statistics.median(wall)
        gpu_ms = statistics.median(self._device_ms) if self._gpu else None
        noise = relative_noise(self._ranked_samples())
        times = {
            "mean_ms": statistics.fmean(wall),
            "median_ms": median_ms,
            "min_ms": min(wall),
            "max_ms": max(wall),
            "stdev_ms": statistics.stdev(wall) if len(wall) > 1 else 0.0,
            "gpu_ms": gpu_ms,
            "queued_ms": statistics.median(self._queued_ms) if self._queued_ms else gpu_ms or median_ms,
            "noise": noise,
        }
        cell: JsonDict = {name: None if value is None else round(value, 5) for name, value in times.items()}
        cell.update(tflops=float(f"{flops / median_ms / 1e9:.6g}"), stopped=self._stop_reason(), samples_ms=wall)
        launch_ms = statistics.median(sample.launch_ms for sample in self._wall)
        warnings = {"noisy": (noise or 0) > _NOISY_ABOVE, "host_bound": gpu_ms and launch_ms > 0.9 * gpu_ms}
        return cell, [name for name, applies in warnings.items() if applies]
