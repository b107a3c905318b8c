"""The device that a worker measures on."""

from __future__ import annotations

import collections
import contextlib
import ctypes
import functools
import gc
import os
import platform
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from ..base.errors import InputError
from ..base.units import GIB, MIB
from ..catalogue.comfyui.settings import spills_when_full
from ..catalogue.comfyui.version import ComfyUI
from ..catalogue.machine import Card

if TYPE_CHECKING:
    from torch import Tensor

_WINDOW_MS = 1000.0
_Result = TypeVar("_Result")
_DRIVER_MARGIN = 128 * MIB  # kernels and libraries that the driver loads later
_MOST_POISONED_BLOCKS = 64
_FILLS_EVERY_CORE = (2048, 512)  # the shape of a matrix whose product with itself does


class RecentLoad:
    def __init__(self) -> None:
        self._spans_ms: collections.deque[tuple[float, float]] = collections.deque()

    def add(self, began_s: float, ended_s: float) -> None:
        self._spans_ms.appendleft((1000 * began_s, 1000 * ended_s))
        while self._spans_ms[-1][1] < 1000 * ended_s - _WINDOW_MS:
            self._spans_ms.pop()

    def rest_ms(self, now_s: float, turn_ms: float, busy_share: float) -> float:
        """The least wait after which a turn this long leaves the card busy for at most that share of a second."""
        allowed_ms = busy_share * _WINDOW_MS - turn_ms
        for began_ms, ended_ms in self._spans_ms:
            if ended_ms - began_ms > allowed_ms:
                return max(0.0, ended_ms - allowed_ms + _WINDOW_MS - turn_ms - 1000 * now_s)
            allowed_ms -= ended_ms - began_ms
        return 0.0


@contextlib.contextmanager
def _collection_paused() -> Iterator[None]:
    """Older garbage freed in the middle of a call would hide that much of the call's own memory."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def system_memory() -> tuple[int, int]:
    """Available and total bytes."""
    if sys.platform == "win32":
        status = (ctypes.c_uint64 * 8)(64)  # MEMORYSTATUSEX, whose first field is its size
        ctypes.windll.kernel32.GlobalMemoryStatusEx(status)
        return status[2], status[1]
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    available = total // 2
    with contextlib.suppress(OSError, IndexError):
        available = int(Path("/proc/meminfo").read_text("ascii").split("MemAvailable:")[1].split()[0]) * 1024
    with contextlib.suppress(OSError, ValueError):
        available = min(available, int(Path("/sys/fs/cgroup/memory.max").read_text("ascii")))
    return available, total


class CpuDevice:
    name = "cpu"
    is_gpu = False
    card = Card("cpu")

    def __init__(self, cap_gib: float | None) -> None:
        self.cap_bytes = int(cap_gib * GIB) if cap_gib else sys.maxsize

    def synchronize(self) -> None:
        """CPU calls return when they are done."""

    def claim_memory(self) -> int:
        """Give back what is cached, and return the bytes that tensors may take in all."""
        return min(int(system_memory()[0] * 0.85), self.cap_bytes)

    def used_mib(self) -> int | None:
        return None

    def peak_of(self, function: Callable[[], _Result], needed: bool = True) -> tuple[_Result, int | None]:
        """Call `function`, and return its result and the most memory that it held."""
        import torch

        if not needed:
            return function(), None
        with _collection_paused(), torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
            result = function()
        changes = [(e.start_ns(), e.nbytes()) for e in profile.kineto_results.events() if e.name() == "[memory]"]
        held = peak = 0
        for _, change in sorted(changes, key=lambda pair: pair[0]):
            held += change
            peak = max(peak, held)
        return result, peak

    def poison_free_memory(self, output_bytes: int) -> None:
        """A kernel that never writes its output must not find the last kernel's answer there."""
        import torch

        blocks = [torch.full((output_bytes,), 255, dtype=torch.uint8) for _ in range(3 if output_bytes < GIB else 1)]
        del blocks


class GpuDevice:
    is_gpu = True

    def __init__(self, index: int, cap_gib: float | None) -> None:
        import torch

        torch.cuda.set_device(index)
        self._index, self.name = index, f"cuda:{index}"
        self.properties: Any = torch.cuda.get_device_properties(index)
        flash_built_in = getattr(torch.backends.cuda, "is_flash_attention_available", lambda: True)()
        if torch.version.hip:
            self.card = Card("hip", flash_built_in=flash_built_in)
        else:
            self.card = Card("cuda", (self.properties.major, self.properties.minor), flash_built_in)
        self.cap_bytes = int(cap_gib * GIB) if cap_gib else sys.maxsize
        self.first_fraction: float = getattr(torch.cuda, "get_per_process_memory_fraction", lambda: 1.0)()
        self.last_load = 0.0
        self.loaded_by: object = None  # a token of the kernel whose power has set the clock
        self._cycles_per_ms = 0.0

    @functools.cached_property
    def recent_load(self) -> RecentLoad:
        return RecentLoad()

    def synchronize(self) -> None:
        import torch

        torch.cuda.synchronize()

    def claim_memory(self) -> int:
        import torch

        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info()
        reserved = torch.cuda.memory_reserved()
        margin = _DRIVER_MARGIN
        if getattr(self.properties, "is_integrated", False):  # the system needs some of its own memory
            margin = total // 10
        elif spills_when_full(platform.platform()):
            margin = ComfyUI(windows=True).reserved_mib(min(total, self.cap_bytes) / MIB) * MIB
        outside_allocator = total - free - reserved
        budget = min(min(total, self.cap_bytes) - outside_allocator - margin, int(self.first_fraction * total))
        # A capped allocator fails where Windows would spill.
        torch.cuda.set_per_process_memory_fraction(max(budget, MIB) / total)
        return max(budget, 0)

    def used_mib(self) -> int | None:
        import torch

        free, total = torch.cuda.mem_get_info()
        return (total - free) // MIB

    def peak_of(self, function: Callable[[], _Result], needed: bool = True) -> tuple[_Result, int | None]:
        import torch

        def counter(name: str) -> int:
            stats = torch.cuda.memory_stats_as_nested_dict()
            # The cudaMallocAsync allocator leaves the exact counter at zero.
            return int(stats["requested_bytes"]["all"][name] or stats["allocated_bytes"]["all"][name])

        with _collection_paused():
            torch.cuda.reset_peak_memory_stats()
            before = counter("current")
            result = function()
            return result, counter("peak") - before

    def poison_free_memory(self, output_bytes: int) -> None:
        """The chip's shared memory gets NaN too. It keeps what the last kernel left, which in a model may be that."""
        import torch

        try:
            segments = torch.cuda.memory_snapshot()
        except RuntimeError:  # cudaMallocAsync lists no blocks: cover what it has cached, an output at a time
            cached = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
            sizes = [output_bytes] * min(max(1, cached // output_bytes), _MOST_POISONED_BLOCKS)
        else:
            sizes = [block["size"] for s in segments for block in s["blocks"] if block["state"] == "inactive"]
        blocks: list[Tensor] = []
        with contextlib.suppress(torch.cuda.OutOfMemoryError):
            for size in sorted((size for size in sizes if size >= output_bytes), reverse=True):
                blocks.append(torch.full((size,), 255, dtype=torch.uint8, device=self.name))
        del blocks
        with contextlib.suppress(torch.cuda.OutOfMemoryError):
            nans = torch.full(_FILLS_EVERY_CORE, -1, dtype=torch.int16, device=self.name).view(torch.float16)
            torch.mm(nans, nans.T)

    def event(self) -> Any:
        """An event recorded now, in the stream's order."""
        import torch

        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._index))  # without the index, torch looks for GPUs each time
        return event

    def spin(self, milliseconds: float) -> None:
        """Keep the stream busy at almost no power: the host gets ahead, and the card rests at full clocks."""
        import torch

        sleep: Any = torch.cuda._sleep
        if not self._cycles_per_ms:
            sleep(4_000_000)
            start = self.event()
            sleep(4_000_000)
            end = self.event()
            end.synchronize()
            self._cycles_per_ms = 4_000_000 / start.elapsed_time(end)
        sleep(int(milliseconds * self._cycles_per_ms))

    def rest(self, milliseconds: float) -> None:
        """Let this long pass since the last sustained load."""
        remaining = milliseconds - (time.perf_counter() - self.last_load) * 1000
        if remaining > 0:
            self.spin(remaining)


Device = CpuDevice | GpuDevice


def open_device(choice: str | None, cap_gib: float | None) -> Device:
    import torch

    count = torch.cuda.device_count() if choice != "cpu" and torch.cuda.is_available() else 0
    if choice == "cpu" or (choice is None and not count):
        return CpuDevice(cap_gib)
    index = int(choice or 0)
    if index >= count:
        remedy = f"Choose 0 to {count - 1}, or cpu." if count else "Use --device cpu, or run doctor to see why."
        raise InputError(f"--device {index}: torch sees {count} GPU(s). {remedy}")
    return GpuDevice(index, cap_gib)
