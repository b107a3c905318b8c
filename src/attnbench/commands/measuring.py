"""What `run` and `advise` both do while they measure."""

from collections.abc import Iterable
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
    result: Result, doubtful: Iterable[tuple[Row, str]], method: Method, supervisor: Supervisor, stream: TextIO
) -> list[int]:
    """Returns the rows that were measured again."""
    wanted = cells_to_repeat(result, doubtful, method, supervisor.monitor.was_busy_at_start)
    if wanted:
        times = count_text(sum(map(len, wanted.values())), "time")
        say(f"Measuring {times} again, since noise could change an answer.", stream)
        progress = Progress(Forecast(result.rows, method), wanted, stream)
        for event in second_look_events(result, wanted, method, supervisor):
            progress.show(event)
    return list(wanted)
