"""A line for each finished row, with the time left."""

import time
from typing import TextIO

from ..measure.messages import Doing, Event, Finished
from ..results.cells import FailedCell, TimedCell
from ..results.result import Result
from ..text import one_line
from .console import duration, figure, say, wrapped, write_text

_CELL_OVERHEAD_S = 0.15
_CALLS_PER_CELL = 3


class Progress:
    def __init__(self, result: Result, stream: TextIO) -> None:
        pending, method = result.pending_cells(), result.method
        self._cases, self._stream = [row.case for row in result.rows], stream
        self._calls = method.iters + (method.warmup or 0) if method.iters else _CALLS_PER_CELL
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
        if isinstance(event, Doing) and event.row is not None and time.monotonic() - self._status_at > 0.2:
            self._status(one_line(f"running {event.key} on {self._cases[event.row].label}", 78))
        if not isinstance(event, Finished):
            return
        case, cell = self._cases[event.row], event.outcome
        self._results[event.row][event.key] = cell.status if isinstance(cell, FailedCell) else "ok"
        if isinstance(cell, TimedCell):
            self._results[event.row][event.key] = figure(cell.card_ms)
            if case.flops >= self._largest.get(event.key, 0):
                self._largest[event.key] = case.flops
                self._rates[event.key] = 0.0 if cell.same_as else cell.card_ms / 1000 / case.flops
        self._waiting[event.row].remove(event.key)
        if not self._waiting[event.row]:
            del self._waiting[event.row]
            self._status("")
            done, total = len(self._results) - len(self._waiting), len(self._results)
            left = f"  (about {duration(self._seconds_left())} left)" if self._waiting else ""
            times = ", ".join(f"{key} {text}" for key, text in self._results[event.row].items())
            say([f"[{done}/{total}] {one_line(case.label, 200)}{left}", *wrapped(times, "        ", "")], self._stream)
