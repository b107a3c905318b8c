"""What was learnt about one set of calls and patches: kernels for each kind of call, and the plan that wins."""

from __future__ import annotations

import statistics
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ...advice.winner import Candidate, Ties
from ...base.text import JsonDict
from ...catalogue.case import Case
from ...measure.judge import Fault
from ...results.cells import ranking_of
from .budget import ErrorBudget

# Beside the backends' keys: ComfyUI's exact function, and an approximate one that the user has put in its place.
COMFY_EXACT, COMFY_FLAG = "comfyui", "comfyui_flag"
PLANS = ("before", "exact", "dense", "sparse")  # the simplest first
_LONG_PASS_S = 0.5  # such passes repeat within about 1%
_LONG_CALL_MS = 10.0  # with such calls the host never sets the pace, so single calls rank the kernels well
_TIE_OF_PASS = 0.005
_LEAST_GAIN = 0.01
_NEAR_LENGTHS = 1.5
_SAME_WORK = 1.03
_LONGEST_PROMPT = 1024


def are_near(one: float, other: float, factor: float) -> bool:
    return max(one, other) <= factor * min(one, other)


class LeftAlone(NamedTuple):
    """Why Attention Auto has no part in a call."""

    kind: Literal["not_understood", "unusual", "other_node", "other_pack", "own_kernel", "unchecked", "error"]
    detail: str = ""

    @property
    def may_pass(self) -> bool:
        """Whether the next generation could be luckier."""
        return self.kind in ("unchecked", "error")


@dataclass
class CallKind:
    """Calls that differ only a little in length. Each list holds the kernels to try in turn."""

    features: str = ""
    seq: int = 0
    key_len: int = 0
    before: list[str] = field(default_factory=list)  # the user's approximate function, where it may run
    exact: list[str] = field(default_factory=list)
    dense: list[str] = field(default_factory=list)  # the 8-bit kernels that beat the exact ones, the quickest first
    has_rough: bool = False
    usual_errors: dict[str, float] = field(default_factory=dict)  # of the first 8-bit kernel, by group of rows
    call_ms: float = 0.0  # the time of the quickest dense kernel
    left_out: dict[str, str] = field(default_factory=dict)  # each kernel has its reason

    @staticmethod
    def of(case: Case, function_name: str) -> CallKind:
        heads = [case.batch, case.heads, case.key_heads, case.head_dim, case.value_dim]
        details = [case.dtype, case.layout, case.mask, case.mask_dtype, case.low_precision, case.key_len == case.seq]
        features = " ".join(map(str, [*heads, *details, function_name]))
        return CallKind(features, case.seq, max(case.key_len, _LONGEST_PROMPT))

    def is_like(self, other: CallKind) -> bool:
        lengths = ((self.seq, other.seq), (self.key_len, other.key_len))
        return self.features == other.features and all(are_near(*pair, _NEAR_LENGTHS) for pair in lengths)

    def ladder(self, plan: str) -> list[str]:
        """ComfyUI's exact function follows these, and a layer's rough kernel may come before them."""
        if plan == "before":
            return list(dict.fromkeys(self.before and self.before + self.dense + self.exact))
        return self.exact if plan == "exact" else self.dense + self.exact


class Work(NamedTuple):
    """The attention in one pass. Plans are compared only on passes with the same work."""

    calls: int
    served_flops: float
    tightness: int

    def is_like(self, other: Work) -> bool:
        has_same_calls = (self.calls, self.tightness) == (other.calls, other.tightness)
        return has_same_calls and are_near(self.served_flops, other.served_flops, _SAME_WORK)


@dataclass
class PassTimes:
    work: Work
    seconds: dict[str, list[float]] = field(default_factory=dict)  # by plan

    def ratios(self, plan: str) -> list[float]:
        """Plans take turns, so their ratios hold while the machine's pace drifts."""
        pairs = zip(self.seconds.get(plan, []), self.seconds.get("before", []), strict=False)
        return [after / before for after, before in pairs]

    def before_and_after(self, plan: str) -> tuple[float, float] | None:
        if not (ratios := self.ratios(plan)):
            return None
        before = statistics.median(self.seconds["before"])
        return before, before * statistics.median(ratios)


@dataclass
class Tuning:
    size: int = 0  # the elements of the latent and of its reference pictures
    kinds: list[CallKind] = field(default_factory=list)
    refusals: dict[str, dict[str, Fault]] = field(default_factory=dict)  # by layer and kernel
    vetted: dict[str, str] = field(default_factory=dict)  # by layer: the next kernel, which does not stand out there
    budget: ErrorBudget | None = None
    times: list[PassTimes] = field(default_factory=list)
    left_alone: list[LeftAlone] = field(default_factory=list)
    winner: str | None = None
    has_seen_calls: bool = False
    has_flag: bool = False  # the user has chosen an approximate kernel, which is checked even where it stays
    passes: int = 0  # of the sampling that tuned it, but for one that planned the budget
    has_been_thorough: bool = False  # a pass has had the dense kernels of all layers compared
    was_short_of_memory: bool = False  # a trial did not fit, so the choice is not worth keeping for long

    @staticmethod
    def from_json(data: JsonDict) -> Tuning:
        records: JsonDict = {
            "kinds": [CallKind(**kind) for kind in data["kinds"]],
            "refusals": {layer: {key: Fault(*own[key]) for key in own} for layer, own in data["refusals"].items()},
            "times": [PassTimes(Work(*times["work"]), times["seconds"]) for times in data["times"]],
            "budget": data["budget"] and ErrorBudget.from_json(data["budget"]),
            "left_alone": [LeftAlone(*reason) for reason in data["left_alone"]],
        }
        return Tuning(**data | records)

    def times_for(self, work: Work) -> PassTimes | None:
        return next((times for times in self.times if times.work.is_like(work)), None)

    def add_time(self, work: Work, plan: str, seconds: float) -> None:
        """Once there is a winner, only work that has a time from before can use another."""
        if (times := self.times_for(work)) is None:
            times = PassTimes(work)
            self.times += [] if self.winner else [times]
        times.seconds.setdefault(plan, []).append(seconds)

    def refuse(self, layer: int, key: str, fault: Fault) -> None:
        """The plans with that kernel have changed, so their times no longer hold. The user's own is as it was."""
        self.refusals.setdefault(str(layer), {})[key] = fault
        for plan in PLANS[1:]:
            if plan == "sparse" or any(key in kind.ladder(plan) for kind in self.kinds):
                for times in self.times:
                    times.seconds.pop(plan, None)

    def same_plan(self, plan: str) -> str:
        """Name the simplest plan that has the same kernels."""
        if plan == "sparse" and self.budget and self.budget.spend:
            return plan
        return next(one for one in PLANS if all(k.ladder(one)[:1] == k.ladder(plan)[:1] for k in self.kinds))

    @property
    def favourite(self) -> str:
        """It is the plan that single calls favour."""
        return self.same_plan("sparse")

    @property
    def has_long_calls(self) -> bool:
        return any(kind.call_ms >= _LONG_CALL_MS for kind in self.kinds)

    @property
    def rivals(self) -> list[str]:
        """These are the plans that are compared with `before`, the favourite first."""
        plans = ("sparse", "dense") if self.has_long_calls else ("sparse", "dense", "exact")
        return [plan for plan in dict.fromkeys(map(self.same_plan, plans)) if plan != "before"]

    def ratios(self, plan: str) -> list[float]:
        return [ratio for times in self.times for ratio in times.ratios(plan)]

    def doubt_in(self, plan: str) -> float:
        """It is half the 95% interval of its gain. Passes that are too long to repeat often vary little."""
        if len(ratios := self.ratios(plan)) < 3:
            return _LEAST_GAIN
        ratio = ranking_of(ratios)
        return ratio.error * ratio.ms

    def _candidates(self) -> list[Candidate]:
        """Their times are shares of the time before. A lead over that must be more than its own doubt."""
        timed = {plan: statistics.median(ratios) for plan in self.rivals if (ratios := self.ratios(plan))}
        doubt = self.doubt_in(min(timed, key=timed.__getitem__, default="before"))
        rivals = [Candidate(plan, share, effort=(PLANS.index(plan),)) for plan, share in timed.items()]
        return [Candidate("before", 1.0, doubt, (0,)), *rivals]

    @property
    def _has_time_before(self) -> bool:
        return any("before" in times.seconds for times in self.times)

    @property
    def is_unmeasured(self) -> bool:
        return not self._has_time_before and bool(self.rivals)

    def untimed_plans(self) -> list[str]:
        """A sampling of two steps can time only `before`. The next one then times the winner."""
        return [plan for plan in self.rivals if self._has_time_before and not self.ratios(plan)]

    def leader(self) -> str:
        """Single calls decide until whole passes have tested the favourite, where that can wait or cannot matter."""
        if self.favourite in self.untimed_plans() or (self.has_long_calls and not self._has_time_before):
            return self.favourite
        return self.quickest()

    def quickest(self) -> str:
        return Ties(_TIE_OF_PASS).winner(self._candidates())

    def plans_to_time(self, work: Work | None, may_be_sparse: bool) -> list[str]:
        """The plan with the fewest such passes comes first. Plans get more while the lead is in doubt."""
        seconds = times.seconds if work and (times := self.times_for(work)) else {}
        least, most = (1, 2) if min(seconds.get("before", [0.0])) >= _LONG_PASS_S else (4, 10)
        wanted = [plan for plan in self.rivals if len(self.ratios(plan)) < (most if self._is_in_doubt(plan) else least)]
        if "sparse" in wanted and not may_be_sparse:
            wanted.remove("sparse")
            if not wanted and len(seconds.get("before", [])) < max(1, len(seconds.get("sparse", []))):
                return ["before"]  # a sparse pass still lacks its pair
        return sorted(["before", *wanted], key=lambda plan: len(seconds.get(plan, []))) if wanted else []

    def _is_in_doubt(self, plan: str) -> bool:
        """Whether it may be the quickest, and its gain is not yet known to about a point."""
        if len(ratios := self.ratios(plan)) < 2:
            return len(ratios) == 1 and ratios[0] > 0.9
        ratio, best = ranking_of(ratios), min(one.time for one in self._candidates())
        return ratio.error * ratio.ms > 0.015 and ratio.ms * (1 - ratio.error) < best
