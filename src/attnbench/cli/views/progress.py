"""What a run shows while it measures: one line on a terminal, and a line for each row in a log."""

import shutil
import time
from typing import TextIO

from ...base.text import one_line
from ...base.units import duration, figure
from ...catalogue.suites import shown_label
from ...measure.process.forecast import Forecast
from ...measure.process.messages import Doing, Event, Finished, Outcome
from ...results.cells import FailedCell, TimedCell
from .console import say, wrapped, write_text

_REDRAW_S = 0.5


def _outcome_text(cell: Outcome) -> str:
    if isinstance(cell, TimedCell):
        return figure(cell.card_ms) + (" (sparse)" if cell.density else "")
    return cell.status if isinstance(cell, FailedCell) else "ok"


class Progress:
    """Use it in a `with`, which takes its line off the terminal again. `lists_rows` keeps each row's times there."""

    def __init__(
        self, forecast: Forecast, pending: dict[int, list[str]], stream: TextIO, lists_rows: bool = False
    ) -> None:
        self._forecast, self._cases, self._stream = forecast, forecast.cases, stream
        self._lists_rows = lists_rows or not stream.isatty()
        self._waiting = {row: list(keys) for row, keys in pending.items()}
        self._results: dict[int, dict[str, str]] = {row: dict.fromkeys(keys, "") for row, keys in pending.items()}
        self._width, self._drawn_at = 0, 0.0

    def __enter__(self) -> "Progress":
        if self._lists_rows and self._waiting:
            say(
                f"Measuring; times are the {'CPU' if self._forecast.is_for_cpu else 'card'}'s ms for one call.",
                self._stream,
            )
        return self

    def __exit__(self, *exception: object) -> None:
        self._draw("")

    def _draw(self, text: str) -> None:
        """A line that reached the window's edge would wrap, and could not be written over."""
        if self._stream.isatty() and (text or self._width):
            columns = shutil.get_terminal_size().columns - 1
            text = one_line(text).encode("ascii", "replace").decode()[:columns]
            write_text(f"\r{text:{min(self._width, columns)}}\r", self._stream)
            self._width, self._drawn_at = len(text), time.monotonic() if text else 0.0

    def _time_left(self) -> str:
        is_known = self._waiting and self._forecast.has_rates
        return f"about {duration(max(1.0, self._forecast.seconds_for(self._waiting)))} left" if is_known else ""

    def show(self, event: Event) -> None:
        done, total = len(self._results) - len(self._waiting), len(self._results)
        if isinstance(event, Doing) and event.row is not None:
            if self._stream.isatty() and time.monotonic() - self._drawn_at > _REDRAW_S:
                counts = ", ".join(filter(None, (f"{done} of {total} done", self._time_left())))
                self._draw(f"{counts}: {event.key} on {shown_label(self._cases[event.row])}")
        elif isinstance(event, Finished):
            if isinstance(event.outcome, TimedCell | FailedCell):
                self._forecast.learn(self._cases[event.row], event.key, event.outcome)
            self._results[event.row][event.key] = _outcome_text(event.outcome)
            self._waiting[event.row].remove(event.key)
            if not self._waiting[event.row]:
                del self._waiting[event.row]
                if self._lists_rows:
                    self._list_row(event.row, f"[{done + 1}/{total}]")

    def _list_row(self, row: int, count: str) -> None:
        self._draw("")
        heading, left = f"{count} {one_line(shown_label(self._cases[row]), 200)}", self._time_left()
        times = ", ".join(f"{key} {text}" for key, text in self._results[row].items())
        say([f"{heading}  ({left})" if left else heading, *wrapped(times, "        ", "")], self._stream)
