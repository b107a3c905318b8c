"""A run's passes over its rows: the popular models' calls and their answers, and then the rest."""

import dataclasses
import itertools
import sys
import time
from collections.abc import Iterator, Sequence

from ...advice.answers import Answer, answers_of, popular_answers
from ...advice.chooser import Chooser
from ...catalogue.comfyui.version import Edition
from ...catalogue.kernels.registry import CLASSIC_KEYS
from ...measure.method import Method
from ...measure.process.forecast import Forecast
from ...measure.process.messages import Disturbed, Finished
from ...measure.process.race import is_minor_row
from ...measure.process.runner import careful_events, pending_events, record_event, unsteady_rivals
from ...measure.process.supervisor import Supervisor
from ...results.result import Result, Row
from ...results.store import ResultStore
from ..views.answer_lines import page_answers, run_answer_lines
from ..views.console import say
from ..views.progress import Progress
from ..views.run_summary import after_answers_lines, between_passes_lines, fixed_count_lines
from .measuring import settle_doubts, time_whole_seconds

_TELLS_SPEED_FLOPS = 1e11


def _kernel_groups(result: Result, method: Method) -> list[list[str]]:
    """The kernels that take turns. Fixed counts take long, so the old tool's kernels do not wait for the others."""
    classic = [key for key in result.working if key in CLASSIC_KEYS or not method.has_counts]
    others = [key for key in result.working if key not in classic]
    return [keys for keys in (classic, others) if result.pending_cells(keys)] or [result.working]


def _cells_of_pass(result: Result, keys: list[str], for_answers: bool) -> dict[int, list[str]]:
    """The models' calls go from the short to the long, so that a slow kernel is out before it costs much.

    The shortest follow, since they say nothing of the time that is left; and last the minor ones, whose race is over.
    """

    def place(number: int) -> tuple[bool, bool, float]:
        row = result.rows[number]
        return is_minor_row(row), row.case.flops < _TELLS_SPEED_FLOPS, row.case.flops

    pending = result.pending_cells(keys)
    numbers = [number for number in pending if result.rows[number].for_answers == for_answers]
    return {number: pending[number] for number in (sorted(numbers, key=place) if for_answers else numbers)}


def _doubtful_cells(answers: Sequence[Answer], method: Method) -> Iterator[tuple[Row, str]]:
    for answer in answers:
        if answer.advice and answer.is_of_a_model:
            yield from answer.advice.doubtful_cells
        elif not (answer.model or method.has_counts):
            yield from itertools.chain.from_iterable(map(unsteady_rivals, answer.rows))


@dataclasses.dataclass
class Run:
    """Fills a result, and saves it after every cell."""

    store: ResultStore
    method: Method
    supervisor: Supervisor
    began: float
    is_resumed: bool
    edition: Edition
    is_verbose: bool
    shown_answers: list[Answer] = dataclasses.field(default_factory=list)

    def __post_init__(self) -> None:
        self.result = self.store.result
        self._earlier_s, self._forecast = self.result.method.elapsed_s or 0.0, Forecast(self.result, self.method)
        self._has_answer_rows = any(row.for_answers for row in self.result.rows)

    def measure(self) -> None:
        result, groups = self.result, _kernel_groups(self.result, self.method)
        if self.method.has_counts:
            self._forecast.probe(self.supervisor)
            say(fixed_count_lines([(keys, self._seconds_left(keys)) for keys in groups]))
        try:
            for keys in groups:
                if self._has_answer_rows:
                    self._measure_pass(keys, for_answers=True)
                    if keys is groups[-1] and not result.env.is_cpu:
                        self._show_answers()
                self._measure_pass(keys, for_answers=False)
                if keys is not groups[-1]:
                    say(between_passes_lines(self.store.path, groups[-1], self._seconds_left(groups[-1])))
        except KeyboardInterrupt:
            if result.in_flight:  # the user stopped it; the cell is not to blame
                result.in_flight = None
                self._save()
            raise
        self._settle(every_model=True)
        for row in time_whole_seconds(result, self.method, self.supervisor, sys.stdout):
            self._save(row)
        result.complete = True
        result.page_answers = page_answers(Chooser(result))
        self._save()

    def _seconds_left(self, keys: list[str]) -> float:
        return self._forecast.seconds_for(self.result.pending_cells(keys))

    def _save(self, row: int | None = None) -> None:
        self.result.method.elapsed_s = round(self._earlier_s + time.monotonic() - self.began, 2)
        self.store.save(row)

    def _measure_pass(self, keys: list[str], for_answers: bool) -> None:
        result, method, pending = self.result, self.method, _cells_of_pass(self.result, keys, for_answers)
        events = pending_events(result, method, self.supervisor, pending)
        if self.is_resumed and pending:
            events = itertools.chain(careful_events(result, method, self.supervisor, pending, self._save), events)
            self.is_resumed = False
        # Whoever names rows, or gives the old tool's counts for its kernels, has come for the times.
        wants_times = not self._has_answer_rows or (method.has_counts and keys[0] in CLASSIC_KEYS)
        with Progress(self._forecast, pending, sys.stdout, self.is_verbose or wants_times) as progress:
            for event in events:
                record_event(result, event)
                if isinstance(event, Finished | Disturbed):
                    cells = result.rows[event.row].cells  # a row's skipped cells come together, and share one save
                    if cells[event.key].status != "skipped" or cells.keys() >= set(pending[event.row]):
                        self._save(event.row)
                progress.show(event)

    def _chooser(self) -> Chooser:
        """It answers as if the run had ended here."""
        return Chooser(dataclasses.replace(self.result, complete=True), self.supervisor.setup.comfyui)

    def _settle(self, every_model: bool) -> None:
        def in_doubt() -> Iterator[tuple[Row, str]]:
            answers = answers_of(self._chooser(), every_model=True) if every_model else popular_answers(self._chooser())
            return _doubtful_cells(answers, self.method)

        for row in settle_doubts(self.result, in_doubt, self.method, self.supervisor, sys.stdout):
            self._save(row)

    def _show_answers(self) -> None:
        self._settle(every_model=False)
        self.result.page_answers = page_answers(Chooser(self.result))
        self._save()
        chooser = self._chooser()
        self.shown_answers = popular_answers(chooser)
        say(run_answer_lines(chooser, self.shown_answers, self.edition, self.is_verbose))
        if self.result.pending_cells():
            say(after_answers_lines(self.store.path, self._seconds_left(self.result.working)))
