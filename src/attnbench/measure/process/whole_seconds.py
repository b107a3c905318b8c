"""A run's last pass. A capped clock may dip once a second, which slows some leaders more than others."""

import dataclasses
import math
from collections.abc import Iterator

from ...catalogue.kernels.registry import is_selectable
from ...catalogue.suites import is_score_call
from ...results.cells import FAILED_STATUSES, UNSTEADY_WARNINGS, Cell, FailedCell, TimedCell
from ...results.result import Result, Row
from ..method import Budget, Method, standings_of
from ..timing import SHORTEST_LOAD_MS
from .messages import Disturbed, Event, Finished, Outcome
from .runner import twins_of
from .supervisor import Supervisor

_RETAKEN_FIELDS = (
    "rank_ms rank_error rank_samples_ms turns queued_ms stopped clock_mhz power_w temperature_c throttle_reasons"
)


def _leaders_to_time(row: Row, budget: Budget) -> list[str]:
    """A lone leader has no ratio to get right, but the score must not depend on whether it has a rival."""
    dense = {key: cell for key, cell in row.timed().items() if not cell.density}
    selectable = set(filter(is_selectable, dense))
    standings = standings_of({key: cell.ranking for key, cell in dense.items()}, selectable, budget)
    leaders = {key: cell for key, cell in dense.items() if standings[key].is_leader and not cell.same_as}
    are_long = all(cell.card_ms >= budget.shared_above_ms for cell in leaders.values())
    if are_long or (len(leaders) < 2 and not is_score_call(row.case)):
        return []
    return [
        key
        for key, cell in leaders.items()
        if cell.card_ms > max(cell.host_ms, SHORTEST_LOAD_MS) and cell.stopped != "minor" and not cell.whole_second
    ]


def whole_second_method(method: Method) -> Method:
    budget = dataclasses.replace(method.budget, leaders_within=math.inf)
    return Method(seed=method.seed, budget=budget, whole_second=True, tensor_files=method.tensor_files)


def cells_for_whole_seconds(result: Result) -> dict[int, list[str]]:
    """The models' own calls come first, in case the run is stopped."""
    numbers = sorted(range(len(result.rows)), key=lambda number: not result.rows[number].for_answers)
    return {number: keys for number in numbers if (keys := _leaders_to_time(result.rows[number], Budget()))}


def _with_whole_second(old: TimedCell, new: Outcome) -> Cell:
    """Its ranking and the card's readings change; fixed counts keep their samples. A fault always counts."""
    if isinstance(new, FailedCell) and new.status in FAILED_STATUSES:
        return new
    if not isinstance(new, TimedCell) or "gpu_busy" in new.warnings:
        return old
    kept = [warning for warning in old.warnings if warning not in (*UNSTEADY_WARNINGS, "throttled")]
    cell = dataclasses.replace(old, **{name: getattr(new, name) for name in _RETAKEN_FIELDS.split()})
    return dataclasses.replace(cell, whole_second=True, warnings=tuple(dict.fromkeys([*kept, *new.warnings])))


def whole_second_events(
    result: Result, wanted: dict[int, list[str]], method: Method, supervisor: Supervisor
) -> Iterator[Event]:
    """`result` has taken in each event by the time that it is yielded."""
    before = [row.timed() for row in result.rows]

    def events() -> Iterator[Event]:
        yield from supervisor.measure([Row(row.case, row.defaults) for row in result.rows], wanted, method)
        yield from supervisor.monitor.late_warnings(waits=True)

    for event in events():
        if isinstance(event, Finished | Disturbed):
            row, cell = result.rows[event.row], before[event.row][event.key]
            new = _with_whole_second(cell, event.outcome) if isinstance(event, Finished) else cell
            for twin in twins_of(row, event.key):
                row.cells[twin] = dataclasses.replace(new, same_as=row.cells[twin].same_as)
        yield event
