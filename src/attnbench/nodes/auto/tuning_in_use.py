"""One tuning in one sampling: the calls that it has met, and what its passes have shown."""

from __future__ import annotations

from typing import Any

from ...measure.environment import brief_error
from ..describe import AttentionCall
from ..host import outside_memory_plan
from ..interception import AttentionFunction, is_comfyuis
from .call_site import Offer, Site, is_ordinary_call
from .trials import KindTrials
from .tuning import LeftAlone, Tuning, Work


class TuningInUse:
    """What one sampling adds to a tuning."""

    def __init__(self, offer: Offer, tuning: Tuning) -> None:
        self.offer, self.tuning, self.is_tuning = offer, tuning, tuning.winner is None
        self.untimed_plans = tuning.untimed_plans()
        self.sites: dict[tuple[Any, ...], Site | LeftAlone] = {}
        self.sites_by_layer: dict[int, Site] = {}
        self.dropped: dict[str, str] = {}  # kernels that raised, with the reason
        self.left_alone: set[LeftAlone] = set()
        self.passes: list[tuple[Work | None, str]] = []  # each has its plan
        self.timed_plans: dict[int, str | None] = {}  # by step
        self.last_work: Work | None = None
        self.pass_s = 0.0  # the last time that was taken
        self.changes_pictures = False  # later generations will not make the same calls as this one
        self.needs_saving = False
        self._passes_begun = 0

    def begin_pass(self) -> None:
        """A tuning that had too few passes to time any goes on when a sampling has more."""
        self._passes_begun += 1
        if self.tuning.is_unmeasured and self._passes_begun > self.tuning.passes:
            self.tuning.winner, self.is_tuning = None, True

    def count_pass(self, work: Work | None, plan: str, is_timed: bool) -> None:
        self.passes.append((work, self.tuning.same_plan(plan)))
        if work and work.served_flops:
            self.last_work = work
            if is_timed:
                self.tuning.add_time(work, plan, self.pass_s)
                self.needs_saving = True

    def settle(self) -> None:
        """At the end of a sampling the times so far must do, so that the next one starts with a choice."""
        tuning, earlier = self.tuning, self.tuning.winner
        if self.is_tuning or (earlier in self.untimed_plans and tuning.ratios(earlier)):
            tuning.winner, self.needs_saving = tuning.leader() if self.is_tuning else tuning.quickest(), True
            self.changes_pictures |= bool(tuning.rivals) and tuning.winner != earlier
        if self.is_tuning:
            tuning.passes = self._passes_begun
            tuning.has_seen_calls = bool(self.sites or self.left_alone)
            tuning.left_alone = sorted(reason for reason in self.left_alone if not reason.may_pass)
            if tuning.winner == "before" and any(reason.may_pass for reason in self.left_alone):
                tuning.winner = None

    def saving_in(self, work: Work | None, plan: str) -> float | None:
        """Give the seconds that such a pass saves, or None where none has been measured."""
        times = self.tuning.times_for(work) if work else None
        if pair := times.before_and_after(plan) if times else None:
            return pair[0] - pair[1]
        return None if work is None or (work.served_flops and plan != "before") else 0.0

    def savings(self) -> list[float | None]:
        return [self.saving_in(*one) for one in self.passes]

    def site_of(self, function: AttentionFunction, call: AttentionCall) -> Site | LeftAlone:
        try:
            signature = (function, call.signature())
        except Exception:
            return LeftAlone("not_understood")
        if signature not in self.sites:
            self.sites[signature] = self._new_site(function, call)
        return self.sites[signature]

    def _new_site(self, function: AttentionFunction, call: AttentionCall) -> Site | LeftAlone:
        try:
            if not is_comfyuis(function):
                return LeftAlone("other_pack")
            if not is_ordinary_call(call):
                return LeftAlone("unusual")
            site = Site(self.offer, function, call)
            self.tuning.has_flag |= bool(site.flag)
            if known := next((kind for kind in self.tuning.kinds if kind.is_like(site.kind)), None):
                site.kind = known
            elif not site.is_tiny:
                return self._tried(site, call)
            elif site.flag and not self.tuning.winner:  # plans differ in it: only `before` gives it the flag's kernel
                self.tuning.kinds.append(site.kind)
        except Exception as error:
            self.offer.machine.raise_if_fatal(error, ())
            return LeftAlone("error", brief_error(error))
        return site

    def _tried(self, site: Site, call: AttentionCall) -> Site | LeftAlone:
        with outside_memory_plan():
            trials = KindTrials(site, call)
            reason = trials.run()
        if site.tightness:
            site.machine.give_memory_back()
        if reason:
            return reason
        self.tuning.kinds.append(site.kind)
        self.tuning.was_short_of_memory |= trials.was_short_of_memory
        self.needs_saving = True
        return site

    def ladder(self, site: Site, plan: str, layer: int) -> list[str]:
        """A layer that a sparse kernel fails goes dense. One that a dense kernel fails stays exact."""
        keys = [key for key in site.kind.ladder(plan) if key in site.backends]
        if refused := self.tuning.refusals.get(str(layer)):
            is_exact = any(key not in site.kind.sparse for key in refused)
            keys = [key for key in keys if key not in refused and (key in site.kind.exact or not is_exact)]
        return keys
