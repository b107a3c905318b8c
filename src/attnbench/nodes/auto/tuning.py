"""What was learnt about one model at one size: kernels for each kind of call, and which plan wins whole passes."""

from __future__ import annotations

import math
import statistics
from dataclasses import dataclass, field

from ...advice.winner import Candidate, Ties
from ...base.text import JsonDict
from ...catalogue.case import Case
from ...measure.judge import Fault
from ...results.cells import Ranking, ranking_of

# Beside the backends' keys: ComfyUI's exact function, and the approximate one that a flag has put in its place.
COMFY_EXACT, COMFY_FLAG = "comfyui", "comfyui_flag"
PLANS = ("before", "exact", "dense", "sparse")  # the simplest first
_LONG_PASS_S = 1.0  # such passes repeat within about 1%
_FEW_PASSES_ERROR = 0.01
_TIE_OF_PASS = 0.01
_LEAST_GAIN = 0.02  # less is not worth a change, and the checks may cost as much


def kind_of_call(case: Case) -> str:
    """Lengths count in steps of a quarter, so that another prompt makes the same kinds of call."""
    lengths = [round(3 * math.log2(max(length, 128))) for length in (case.seq, case.key_len)]
    heads = [case.batch, case.heads, case.key_heads, case.head_dim, case.value_dim]
    details = [case.dtype, case.layout, case.mask, case.mask_dtype, case.low_precision, case.key_len == case.seq]
    return " ".join(map(str, [*lengths, *heads, *details]))


@dataclass
class CallKind:
    """Each list holds the kernels to try in turn. ComfyUI's exact function follows them all."""

    before: list[str] = field(default_factory=list)  # the flag's function, where it may run
    exact: list[str] = field(default_factory=list)
    dense: list[str] = field(default_factory=list)
    sparse: list[str] = field(default_factory=list)
    call_ms: dict[str, float] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)  # each kernel has its reason

    def ladder(self, plan: str) -> list[str]:
        keys = {"before": self.before, "exact": self.exact, "dense": self.dense + self.exact}
        keys["sparse"] = self.sparse + keys["dense"]
        return [*(key for key in keys[plan] if key not in self.left_out), COMFY_EXACT]


@dataclass
class Tuning:
    kinds: dict[str, CallKind] = field(default_factory=dict)
    refusals: dict[str, dict[str, Fault]] = field(default_factory=dict)  # by layer and kernel
    pass_seconds: dict[str, list[float]] = field(default_factory=dict)  # by plan
    winner: str | None = None

    @staticmethod
    def from_json(data: JsonDict) -> Tuning:
        kinds = {name: CallKind(**kind) for name, kind in data["kinds"].items()}
        refusals = {layer: {key: Fault(*own[key]) for key in own} for layer, own in data["refusals"].items()}
        return Tuning(kinds, refusals, data["pass_seconds"], data["winner"])

    def reopen(self) -> None:
        """The plans have changed, so their times no longer hold."""
        self.pass_seconds, self.winner = {}, None

    def distinct_plans(self) -> list[str]:
        by_kernels: dict[tuple[str, ...], str] = {}
        for plan in PLANS:
            by_kernels.setdefault(tuple(kind.ladder(plan)[0] for kind in self.kinds.values()), plan)
        return list(by_kernels.values())

    def time_of(self, plan: str) -> Ranking | None:
        """The time is in seconds. Of two passes the quicker counts, since one may hold a first use."""
        seconds = self.pass_seconds.get(plan, [])
        if len(seconds) < 3:
            return Ranking(min(seconds), _FEW_PASSES_ERROR) if seconds else None
        return ranking_of(seconds)

    def usual_seconds(self, plan: str) -> float:
        """Take a mean, so that the passes with checks count. A hiccup is capped."""
        longest = 1.1 * statistics.median(self.pass_seconds[plan])
        return statistics.fmean(min(seconds, longest) for seconds in self.pass_seconds[plan])

    def _doubt_in_lead_of(self, plan: str) -> float:
        """The doubt is a share of a pass. Plans take turns, so their ratios hold while the machine's pace drifts."""
        pairs = zip(self.pass_seconds[plan], self.pass_seconds.get("before", []), strict=False)
        ratios = [after / before for after, before in pairs]
        ratio = ranking_of(ratios) if len(ratios) >= 3 else Ranking(1.0, 0.0)
        return max(_LEAST_GAIN, ratio.ms * ratio.error)

    def leader(self) -> str:
        """Before any pass is timed, the leader is the plan that single calls favour."""
        timed = {plan: time for plan in self.distinct_plans() if (time := self.time_of(plan))}
        if not timed:
            return self.distinct_plans()[-1]
        doubt = self._doubt_in_lead_of(min(timed, key=timed.__getitem__))
        return Ties(_TIE_OF_PASS).winner(
            Candidate(plan, time.ms, doubt * time.ms if plan == "before" else 0.0, (PLANS.index(plan),))
            for plan, time in timed.items()
        )

    def plans_to_time(self) -> list[str]:
        """The plan with the fewest passes comes first. A plan gets more while it ties with the quickest."""
        times = {plan: self.time_of(plan) for plan in reversed(self.distinct_plans())}
        known = sorted(filter(None, times.values()))
        if len(times) == 1:
            return []
        least, most = (1, 2) if known and known[0].ms >= _LONG_PASS_S else (3, 7)
        close = [plan for plan, time in times.items() if time and time.ties_with(known[0])]
        counts = {plan: len(self.pass_seconds.get(plan, [])) for plan in times}
        wanted = [plan for plan in times if counts[plan] < (most if plan in close and len(close) > 1 else least)]
        return sorted(wanted, key=counts.__getitem__)

    def settle(self, is_last_chance: bool = False) -> None:
        """At the end of a sampling one pass of each plan must do, so that the next generation starts with a choice."""
        has_all_times = all(map(self.time_of, self.distinct_plans()))
        if self.kinds and self.winner is None and (not self.plans_to_time() or (is_last_chance and has_all_times)):
            self.winner = self.leader()
