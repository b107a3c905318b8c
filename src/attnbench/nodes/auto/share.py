"""How much of a step attention takes. Marks on the card's own clock are read afterwards, so no call waits."""

from __future__ import annotations

import time
from typing import Any, NamedTuple

from ...base.text import JsonDict
from ...measure.device import Device, GpuDevice
from ..interception import AttentionFunction, CallHandler

# The first pass loads the model. Two more make whole steps, with or without a negative prompt.
_WATCHED_PASSES = (2, 3)


class AttentionShare(NamedTuple):
    now: float
    before: float | None  # without the node, where that is known and differs


class ShareWatch:
    def __init__(self, device: Device) -> None:
        self._device, self._passes = device, 0
        self._calls: list[tuple[Any, Any]] = []
        self._began = self._ended = None
        self._saved_s: float | None = 0.0

    def _mark(self) -> Any:
        return self._device.event() if isinstance(self._device, GpuDevice) else time.perf_counter()

    def _seconds(self, start: Any, end: Any) -> float:
        return float(start.elapsed_time(end) / 1000 if isinstance(self._device, GpuDevice) else end - start)

    @property
    def is_watching(self) -> bool:
        return self._passes in _WATCHED_PASSES

    def begin_pass(self) -> None:
        """The span ends where the next pass begins, so that it has what a step does between passes."""
        self._passes += 1
        if self._passes == _WATCHED_PASSES[0]:
            self._began = self._mark()
        elif self._passes == _WATCHED_PASSES[-1] + 1:
            self._ended = self._mark()

    def end_pass(self, saved_s: float | None) -> None:
        if self.is_watching:
            self._ended = self._mark()
            self._saved_s = None if saved_s is None or self._saved_s is None else self._saved_s + saved_s

    def around(self, serve: CallHandler) -> CallHandler:
        def watched(function: AttentionFunction, args: tuple[Any, ...], kwargs: JsonDict) -> Any:
            start = self._mark()
            output = serve(function, args, kwargs)
            self._calls.append((start, self._mark()))
            return output

        return watched if self.is_watching else serve

    def share(self) -> AttentionShare | None:
        if not self._calls or self._ended is None:
            return None
        if isinstance(self._device, GpuDevice):
            self._ended.synchronize()
        whole_s, saved_s = self._seconds(self._began, self._ended), self._saved_s or 0.0
        attention_s = sum(self._seconds(*call) for call in self._calls)
        return AttentionShare(
            attention_s / whole_s, (attention_s + saved_s) / (whole_s + saved_s) if saved_s > 0 else None
        )
