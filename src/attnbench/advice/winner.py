"""The one rule for picking a winner: the simplest of those that tie with the quickest."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from ..results.result import Row

# A lead is a tie below these shares: of the launch time where that sets the pace, and of a step.
_TIE_OF_LAUNCH = 0.25
_TIE_OF_STEP = 0.01


class Candidate(NamedTuple):
    """A kernel, a setting or a plan. Its figures are all in one unit of time."""

    name: str
    time: float
    error: float = 0.0
    effort: tuple[int, ...] = ()  # the least wins a tie
    doubt: float = 0.0  # the error, widened by warnings
    launch: float | None = None  # the time to launch it, where that sets the pace


@dataclass(frozen=True)
class Ties:
    share: float = 0.0  # a lead below this share of the slower time is a tie
    rest: float = 0.0  # a generation's time outside attention

    def _too_small_to_matter(self, slower: Candidate, quicker: Candidate) -> float:
        launch = min((one.launch for one in (slower, quicker) if one.launch is not None), default=0.0)
        step = slower.time + self.rest if self.rest else 0.0
        return max(self.share * slower.time, _TIE_OF_LAUNCH * launch, _TIE_OF_STEP * step)

    def beats(self, one: Candidate, other: Candidate) -> bool:
        """Only times and their errors count. A warning must not hand the answer to a kernel that measured slower."""
        return other.time - one.time > max(self._too_small_to_matter(other, one), one.error + other.error)

    def leaders(self, candidates: Iterable[Candidate]) -> list[Candidate]:
        """Return the quickest, and then those that tie with it."""
        by_time = sorted(candidates, key=lambda one: one.time)
        return [one for one in by_time if not self.beats(by_time[0], one)]

    def winner(self, candidates: Iterable[Candidate]) -> str:
        """Return its name, which is empty if there are no candidates."""
        leaders = self.leaders(candidates)
        return min(leaders, key=lambda one: one.effort).name if leaders else ""

    def could_replace(self, rival: Candidate, chosen: Candidate) -> bool:
        """Whether the rival would win, were both at the ends of their widened intervals that favour it."""
        lead = chosen.time + chosen.doubt - rival.time + rival.doubt
        if rival.effort < chosen.effort:
            return lead >= -self._too_small_to_matter(rival, chosen)
        return lead > self._too_small_to_matter(chosen, rival)


def candidates_in(row: Row) -> list[Candidate]:
    """Sparse kernels are never ranked, and the default wins a tie."""
    return [
        Candidate(key, cell.card_ms, cell.card_ms * cell.error_share, (key != row.defaults.kernel,))
        for key, cell in row.timed().items()
        if not cell.density
    ]
