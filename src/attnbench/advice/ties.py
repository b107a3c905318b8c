"""The one rule for picking among options: the simplest of those that tie with the quickest."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from .options import Option

# A lead is a tie below these shares: of the launch time where that sets the pace, and of a step.
_TIE_OF_LAUNCH = 0.25
_TIE_OF_STEP = 0.01

Effort = Callable[[Option], tuple[int, ...]]


@dataclass(frozen=True)
class Ties:
    share: float  # of attention's time
    rest_s: float = 0.0  # the generation's time outside attention

    def _too_small_to_matter_s(self, slower: Option, quicker: Option) -> float:
        slower_s = slower.attention_s or 0.0
        launches = (one.launch_s or 0.0 for one in (slower, quicker) if one.host_sets_pace)
        of_launch_s = _TIE_OF_LAUNCH * min(launches, default=0.0)
        return max(self.share * slower_s, of_launch_s, _TIE_OF_STEP * (slower_s + self.rest_s))

    def beats(self, option: Option, other: Option) -> bool:
        """Only times and their errors count. A warning must not hand the answer to a kernel that measured slower."""
        lead_s = (other.attention_s or 0.0) - (option.attention_s or 0.0)
        return lead_s > max(self._too_small_to_matter_s(other, option), option.error_s + other.error_s)

    def simplest_of_quickest(self, options: Sequence[Option], effort: Effort) -> Option:
        by_time = sorted(options, key=lambda option: option.attention_s or 0.0)
        return min((option for option in by_time if not self.beats(by_time[0], option)), key=effort)

    def could_replace(self, rival: Option, chosen: Option, is_simpler: bool) -> bool:
        """Whether the rival would be chosen, were both at the ends of their widened intervals that favour it."""
        lead_s = (chosen.attention_s or 0.0) + chosen.doubt_s - (rival.attention_s or 0.0) + rival.doubt_s
        if is_simpler:
            return lead_s >= -self._too_small_to_matter_s(rival, chosen)
        return lead_s > self._too_small_to_matter_s(chosen, rival)
