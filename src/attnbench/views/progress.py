"""A line for each finished row, with the time left."""

import time
from collections.abc import Sequence
from typing import TextIO

from ..run.supervisor import Event
from ..text import one_line
from ..workloads.case import Case
from .console import duration, figure, say, wrapped, write_text

_CELL_OVERHEAD_S = 0.15
_CALLS_PER_CELL = 3


class Progress:
    def __init__(self, cases: Sequence[Case], pending: dict[int, list[str]], calls: int | None, stream: TextIO) -> None:
        self._cases, self._stream, self._calls = cases, stream, calls or _CALLS_PER_CELL
        self._waiting = {row: list(keys) for row, keys in pending.items()}
        self._results: dict[int, dict[str, str]] = {row: dict.fromkeys(keys, "") for row, keys in pending.items()}
        self._rates: dict[str, float] = {}  # seconds for each FLOP, from each backend's largest row so far
        self._largest: dict[str, float] = {}
        self._status_width, self._status_at = 0, 0.0

    def _seconds_left(self) -> float:
        usual = min(self._rates.values(), default=0.0)
        return sum(
            _CELL_OVERHEAD_S + self._calls * self._cases[row].flops * self._rates.get(key, usual)
            for row, keys in self._waiting.items()
            for key in keys
        )

    def _status(self, text: str) -> None:
        if self._stream.isatty():
            write_text(f"\r{text:{self._status_width}}\r", self._stream)
            self._status_width, self._status_at = len(text), time.monotonic()

    def show(self, event: Event) -> None:
        case = self._cases[event.row]
        if event.kind == "doing" and time.monotonic() - self._status_at > 0.2:
            self._status(one_line(f"running {event.key} on {case.label}", 78))
        if event.kind != "cell":
            return
        cell = event.cell
        time_ms = cell.get("queued_ms")
        self._results[event.row][event.key] = figure(time_ms) if time_ms else cell["status"]
        if time_ms and case.flops >= self._largest.get(event.key, 0):
            self._largest[event.key] = case.flops
            self._rates[event.key] = 0.0 if "same_as" in cell else (cell["gpu_ms"] or time_ms) / 1000 / case.flops
        self._waiting[event.row].remove(event.key)
        if not self._waiting[event.row]:
            del self._waiting[event.row]
            self._status("")
            done, total = len(self._results) - len(self._waiting), len(self._results)
            left = f"  (about {duration(self._seconds_left())} left)" if self._waiting else ""
            times = ", ".join(f"{key} {text}" for key, text in self._results[event.row].items())
            say([f"[{done}/{total}] {one_line(case.label, 200)}{left}", *wrapped(times, "        ", "")], self._stream)
