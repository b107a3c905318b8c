"""Making the calls of one cell under a clock, one by one or queued, and keeping what they showed."""

import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .device import Device, GpuDevice
from .method import Method

MOST_CHECKED_CALLS = 50  # a turn's evidence is held until it ends, so a turn must be short
_COUNTED_BLOCKS = 5  # --iters is divided into so many
_MOST_RETAKES = 4
_STAYS_LOADED_MS = 20.0  # a shorter pause leaves the clock where it was
_EVENTS_MS = 0.1  # the host's time to mark the start and the end of a call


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
    repeat: Callable[[], object]  # makes a call that only keeps the card loaded, and is neither timed nor checked
    inspect: Callable[[Any], None]
    review: Callable[[], None]  # judges the calls inspected so far, and raises on a fault


@dataclass(frozen=True)
class Sample:
    wall_ms: float
    launch_ms: float
    device_ms: float | None


def timed_call(device: Device, run: Callable[[], Any], on_device_too: bool) -> tuple[Any, Sample]:
    """Time one synchronised call. Events cost microseconds, so short calls are timed without them."""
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


class Stopwatch:
    def __init__(self, device: Device, method: Method, announce: Announcer, subject: Subject) -> None:
        self.device, self.method, self.budget, self.announce = device, method, method.budget, announce
        self.subject = subject
        self.singles: list[Sample] = []
        self.blocks_ms: list[float] = []
        self.rested_ms: list[float] = []
        self.spare: Sample | None = None  # the checked call, if it may stand as a sample
        self.turns = self._retakes = 0
        self.is_settled = self.has_repeated = False
        self.call_ms = self.spent_ms = 0.0
        self.launch_ms = 0.0  # the quickest so far
        self.warmups_left = method.warmup or 0

    @property
    def guess_ms(self) -> float:
        """The card's time for a call, as far as it is known before any block."""
        if self.rested_ms:
            return statistics.median(self.rested_ms)
        return self.call_ms - self.launch_ms / 2 if self.device.is_gpu else self.call_ms

    @property
    def owes_singles(self) -> bool:
        return len(self.singles) < (self.method.iters or 1)

    def sample(self, on_device_too: bool) -> Sample:
        self.subject.prepare()
        self.has_repeated = True
        self.announce.kernel(0.0)
        returned, sample = timed_call(self.device, self.subject.run, on_device_too)
        self.subject.inspect(returned)
        return sample

    def take_warmups(self, calls: int) -> int:
        """Count as many of these calls as are still owed as warm-ups, and return their number."""
        taken = min(calls, self.warmups_left)
        self.warmups_left -= taken
        return taken

    def warm_up(self) -> None:
        for _ in range(self.take_warmups(MOST_CHECKED_CALLS)):
            self.sample(False)

    def begin_turn(self, settles: bool = False) -> None:
        """Blocks from before the clock was this kernel's own give way to those after."""
        if settles and not self.is_settled:
            self.is_settled, self.turns, self.blocks_ms = True, 0, []
        self.turns += 1

    def keep_block(self, samples: list[Sample]) -> None:
        self.singles += samples
        self.blocks_ms.append(statistics.median(sample.device_ms or sample.wall_ms for sample in samples))
        self.spent_ms += sum(sample.wall_ms for sample in samples)

    def time_block_of_singles(self) -> None:
        count = 1 if self.call_ms >= self.budget.shared_above_ms else 3 if self.call_ms >= 8 else 10
        if iters := self.method.iters:
            count = min(math.ceil(iters / _COUNTED_BLOCKS), MOST_CHECKED_CALLS, iters - len(self.singles))
        self.keep_block([self.sample(True) for _ in range(count)])

    def time_singles_after_a_queue(self) -> None:
        wanted = self.method.iters or min(5, math.ceil(self.budget.wall_ms / self.guess_ms))
        self.warm_up()
        if not self.warmups_left and (count := min(wanted - len(self.singles), MOST_CHECKED_CALLS)):
            # After the long wait for a queue, the host needs a call to launch at its usual pace again.
            if self.call_ms < 5 and self.method.warmup != 0:
                self.sample(False)
            samples = [self.sample(False) for _ in range(count)]
            if self.method.iters is None and self._retakes < _MOST_RETAKES and self._met_a_slow_host(samples):
                self._retakes += 1
            else:
                self.singles += samples

    def _met_a_slow_host(self, samples: list[Sample]) -> bool:
        """A host has spells in which it launches many times slower, and so few samples can all fall into one."""
        usual_ms = 1.2 * self.guess_ms + 2 * self.launch_ms + _EVENTS_MS
        return statistics.median(sample.wall_ms for sample in samples) > usual_ms


class CallQueue:
    """Calls that the host queues ahead of the card, so that the card's time holds none of the host's."""

    def __init__(self, gpu: GpuDevice, watch: Stopwatch, is_small: bool) -> None:
        self.gpu, self.watch, self._is_small = gpu, watch, is_small
        self.loaded_ms: list[float] = []
        self.launches_ms: list[float] = []
        self.token = object()  # it marks the card as loaded by this kernel, and keeps none of the row's tensors
        self._head_start = 1.5

    def calls_in(self, milliseconds: float) -> int:
        return math.ceil(milliseconds / self.watch.guess_ms)

    def rest_if_due(self, count: int) -> int:
        """Rest before `count` timed calls, and return the number of calls that must first settle the clock."""
        gpu, budget, now = self.gpu, self.watch.budget, time.perf_counter()

        def rest_ms(lead_in: int) -> float:
            return gpu.recent_load.rest_ms(now, (lead_in + count) * self.watch.guess_ms, budget.busy_share)

        lead_in = 0 if gpu.loaded_by is self.token else self.calls_in(budget.settle_ms)
        if 1000 * (now - gpu.last_load) > _STAYS_LOADED_MS or rest_ms(lead_in):
            lead_in = self.calls_in(budget.settle_ms if self._is_small else budget.settle_from_rest_ms)
            gpu.spin(rest_ms(lead_in))
            gpu.synchronize()
        return lead_in

    def _usual_launch_ms(self) -> float:
        return statistics.median(self.launches_ms or [self.watch.launch_ms])

    def note_load(self) -> None:
        self.gpu.last_load, self.gpu.loaded_by = time.perf_counter(), self.token

    def time_calls(self, count: int, lead_in: int = 0, spacing: int = 1, rest_ms: float = 0.0) -> list[float]:
        """Return the card's times for `count` calls that follow `lead_in` others; none if the host fell behind.

        Each of those is checked, and is the last of `spacing` calls. It may rest first.
        """
        gpu, watch, subject = self.gpu, self.watch, self.watch.subject
        steps, wait_ms = lead_in + count, max(rest_ms, self._head_start * (self._usual_launch_ms() + _EVENTS_MS))
        watch.announce.kernel(steps * (spacing * watch.call_ms + wait_ms) / 500)
        began, watch.has_repeated = time.perf_counter(), True
        marks: list[tuple[Any, Any, bool]] = []
        for _ in range(steps):
            for _ in range(spacing - 1):
                subject.repeat()
            subject.prepare()
            if rest_ms or not marks or marks[-1][0].query():  # the card is less than a step behind the host
                gpu.spin(wait_ms)
            start, called = gpu.event(), time.perf_counter()
            returned = subject.run()
            if spacing == 1:  # more calls could fill the driver's queue, and keep a launch waiting
                self.launches_ms.append((time.perf_counter() - called) * 1000)
            marks.append((start, gpu.event(), not start.query()))
            subject.inspect(returned)
            del returned  # two outputs at once might not fit
        subject.review()  # the host would only wait
        gpu.synchronize()
        ended = time.perf_counter()
        gpu.recent_load.add(began + steps * rest_ms / 1000, ended)
        watch.spent_ms += (ended - began) * 1000
        watch.take_warmups(steps * spacing)
        watch.launch_ms = min([watch.launch_ms, *self.launches_ms])
        # A kernel that waits for the device can never be queued ahead; it gets the host_bound warning.
        gives_up = self._head_start >= 6
        times_ms = [start.elapsed_time(end) for start, end, was_ahead in marks[lead_in:] if was_ahead or gives_up]
        if 2 * len(times_ms) < count:
            self._head_start *= 2
            return []
        return times_ms

    def keep_turn(self, times_ms: list[float], blocks: int, settles: bool) -> None:
        """A clock that meets the power cap drops too far and then recovers, so a settled block needs its mean."""
        if not times_ms:
            return
        watch, count, blocks = self.watch, len(times_ms), min(blocks, len(times_ms))
        self.loaded_ms = (self.loaded_ms if settles == watch.is_settled else []) + times_ms
        watch.begin_turn(settles)
        average = statistics.fmean if settles else statistics.median
        watch.blocks_ms += [average(times_ms[n * count // blocks : (n + 1) * count // blocks]) for n in range(blocks)]
