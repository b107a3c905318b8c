"""Measuring again the cells whose intervals could change an answer."""

import dataclasses
import math
from collections.abc import Container, Iterable, Iterator

from ..measure.messages import Event
from ..measure.method import Method
from ..results.cells import FAILED_STATUSES, Cell, TimedCell
from ..results.result import Result, Row
from .runner import pending_events, record_event
from .supervisor import Supervisor

_PATIENCE = 4  # times a cell's usual limit of time


def unsteady_rivals(row: Row) -> list[tuple[Row, str]]:
    """For a row whose own fastest kernel is the answer: the unsteady cells that could be that one, or not."""
    dense = {key: cell for key, cell in row.timed().items() if not (cell.density or cell.same_as)}
    to_beat_ms = min((cell.card_ms * (1 + cell.doubt) for cell in dense.values()), default=0.0)
    close = [key for key, cell in dense.items() if cell.card_ms * (1 - cell.doubt) <= to_beat_ms]
    return [(row, key) for key in close if len(close) > 1 and not dense[key].is_steady]


def _twins(row: Row, key: str) -> list[str]:
    """The backends that share its measurement, with itself."""
    original = row.cells[key].same_as or key
    return [other for other, cell in row.cells.items() if (cell.same_as or other) == original]


def cells_to_repeat(
    result: Result,
    doubtful: Iterable[tuple[Row, str]],
    repeated: Container[tuple[int, str]],
    method: Method,
    card_stays_busy: bool,
) -> dict[int, list[str]]:
    """Those that another measurement can narrow. Fixed counts ask for no error bar."""
    numbers = {id(row.cells): number for number, row in enumerate(result.rows)}
    wanted: dict[int, set[str]] = {}
    for row, key in doubtful:
        cell, number = row.timed()[key], numbers[id(row.cells)]
        is_wide = cell.error_share > method.budget.error_target and not method.has_counts
        is_futile = (number, key) in repeated or (card_stays_busy and "gpu_busy" in cell.warnings)
        if (is_wide or not cell.is_steady) and not is_futile:
            wanted.setdefault(number, set()).update(_twins(row, key))
    return {number: [key for key in result.rows[number].cells if key in wanted[number]] for number in sorted(wanted)}


def _tells_more(new: Cell, old: TimedCell) -> bool:
    """By the width of the interval, never by the time itself. A fault always counts."""
    return new.doubt < old.doubt if isinstance(new, TimedCell) else new.status in FAILED_STATUSES


def second_look_events(
    result: Result, wanted: dict[int, list[str]], method: Method, supervisor: Supervisor
) -> Iterator[Event]:
    """`result` changes only when they are over, so a run that is stopped here loses no cell."""
    rows = [
        dataclasses.replace(row, cells={key: cell for key, cell in row.cells.items() if key not in wanted.get(n, ())})
        for n, row in enumerate(result.rows)
    ]
    again = dataclasses.replace(result, rows=rows)
    limit_ms = _PATIENCE * method.budget.wall_limit_ms
    budget = dataclasses.replace(method.budget, leaders_within=math.inf, wall_limit_ms=limit_ms)
    for event in pending_events(again, dataclasses.replace(method, budget=budget), supervisor):
        record_event(again, event)
        yield event
    for number, keys in wanted.items():
        row, new = result.rows[number], rows[number].cells
        better = [key for key in keys if _tells_more(new[key], row.timed()[key])]
        row.cells = row.cells | {twin: new[twin] for key in better for twin in _twins(row, key)}
