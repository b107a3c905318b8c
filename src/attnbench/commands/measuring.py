"""What `run` and `advise` both do while they measure."""

from collections.abc import Callable, Iterable, Iterator
from typing import TextIO

from ..measure.method import Method
from ..results.result import Result, Row
from ..run.forecast import Forecast
from ..run.second_look import cells_to_repeat, second_look_events
from ..run.supervisor import Supervisor
from ..text import count_text
from ..views.console import say
from ..views.progress import Progress


def settle_doubts(
    result: Result,
    in_doubt: Callable[[], Iterable[tuple[Row, str]]],
    method: Method,
    supervisor: Supervisor,
    stream: TextIO,
) -> Iterator[int]:
    """Yields each row that was measured again. A new time can put another cell in doubt, but none is repeated twice."""
    repeated: set[tuple[int, str]] = set()
    while wanted := cells_to_repeat(result, in_doubt(), repeated, method, supervisor.monitor.was_busy_at_start):
        cells = {(row, key) for row, keys in wanted.items() for key in keys}
        say(f"Measuring {count_text(len(cells), 'result')} again, since noise could change an answer.", stream)
        progress = Progress(Forecast(result.rows, method), wanted, stream)
        for event in second_look_events(result, wanted, method, supervisor):
            progress.show(event)
        repeated |= cells
        yield from wanted
