"""One tuning in one sampling: the calls that it has met, and what its passes have shown."""

from __future__ import annotations

import collections
from typing import Any

from ...measure.environment import brief_error
from ...measure.judge import Fault
from ...measure.spot_check import ALL_ROWS
from ..describe import AttentionCall
from ..host import outside_memory_plan
from ..interception import AttentionFunction, is_comfyuis
from .budget import Choice
from .call_site import Offer, Site, is_ordinary_call
from .guard import ComparedCall
from .outliers import outlier_fault, usual_errors
from .pass_inputs import PassInputs
from .row_layout import row_layout
from .trials import KindTrials
from .tuning import COMFY_EXACT, LeftAlone, Tuning, Work


class TuningInUse:
    """What one sampling adds to a tuning."""

    def __init__(self, offer: Offer, tuning: Tuning) -> None:
        self.offer = offer._replace(quality="exact") if tuning.budget and tuning.budget.needs_exact else offer
        self.tuning, self.is_tuning = tuning, tuning.winner is None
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
        self.has_planned = False
        self.checked_at: float | None = None  # the share of the steps, while a pass is left for a late check
        self.can_be_repeated = True
        self.choice: Choice = tuning.budget.choice_for(tuning.budget.spend) if tuning.budget else {}
        self.was_tightened = False  # this sampling has fewer rough layers than the tuning
        self.has_neared_budget = False
        self.lost_s = 0.0  # in passes that were over the budget, and were made again
        self._passes_begun = 0

    def begin_pass(self) -> None:
        """A tuning that had too few passes to time any goes on when a sampling has more."""
        self._passes_begun += 1
        if self.tuning.is_unmeasured and self._passes_begun > self.tuning.passes:
            self.tune_on()

    def tune_on(self) -> None:
        self.tuning.winner, self.is_tuning = None, True

    def keep_to_exact(self) -> None:
        """Go on as quality `exact` would. The times so far may be those of the user's own 8-bit kernel."""
        self.offer, self.tuning.times, self.tuning.refusals = self.offer._replace(quality="exact"), [], {}
        for kind in (*self.tuning.kinds, *(site.kind for site in self.sites_by_layer.values())):
            kind.before, kind.dense = [], []

    def count_pass(self, work: Work | None, plan: str, is_timed: bool) -> None:
        if plan == "sparse" and self.was_tightened:  # it saves at least as much as a dense pass
            plan, is_timed = "dense", False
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
            tuning.passes = self._passes_begun - self.has_planned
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

    def site_of(self, function: AttentionFunction, call: AttentionCall, inputs: PassInputs) -> Site | LeftAlone:
        try:
            signature = (function, call.signature())
        except Exception:
            return LeftAlone("not_understood")
        if signature not in self.sites:
            self.sites[signature] = self._new_site(function, call, inputs)
        return self.sites[signature]

    def _new_site(self, function: AttentionFunction, call: AttentionCall, inputs: PassInputs) -> Site | LeftAlone:
        try:
            if not is_comfyuis(function):
                return LeftAlone("other_pack")
            if not is_ordinary_call(call):
                return LeftAlone("unusual")
            layout = row_layout(call.case(), call.given.get("transformer_options") or {}, inputs)
            site = Site(self.offer, function, call, layout)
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
        """A layer that a kernel fails goes to the next. The user's own setting may be that kernel under another key."""
        keys = site.kind.ladder(plan)
        if plan == "sparse" and (degree := self.choice.get(layer)) and degree.key in site.rough:
            keys = [degree.key, *keys]
        refusals = self.tuning.refusals.get(str(layer), ())
        refused = [site.backends[key].key for key in refusals if key in site.backends]
        return [key for key in keys if key in site.backends and site.backends[key].key not in refused]

    def kernel_of(self, layer: int, plan: str) -> str:
        ladder = self.ladder(self.sites_by_layer[layer], plan, layer)
        return next((key for key in ladder if key not in self.dropped), COMFY_EXACT)

    @property
    def rough_steps(self) -> list[int]:
        reach = self.tuning.budget.reach if self.tuning.budget else 1.0
        return [step for step, progress in self.offer.rough_steps.items() if progress <= reach]

    @property
    def served_plan(self) -> str:
        """A tuning's last pass may have had another plan than its choice."""
        plan = self.tuning.winner or "before"
        return "dense" if plan == "sparse" and not self.rough_steps else plan

    def refuse(self, layer: int, key: str, fault: Fault) -> None:
        self.tuning.refuse(layer, key, fault)
        self.needs_saving = self.changes_pictures = True

    def move_outliers(self, findings: list[ComparedCall]) -> None:
        """Take what a thorough pass found, and compare each layer with the others that have its kernel."""
        alike: dict[tuple[int, str], list[ComparedCall]] = collections.defaultdict(list)
        for found in findings:
            if self._is_8_bit(found.site, found.place.key) and str(found.place.layer) not in self.tuning.vetted:
                alike[id(found.site.kind), found.place.key].append(found)
        for layers in alike.values():
            layers[0].site.kind.usual_errors = usual = usual_errors([found.errors for found in layers])
            for place, _, errors in layers:
                if fault := outlier_fault(errors, usual):
                    self.refuse(place.layer, place.key, fault)

    @staticmethod
    def _is_8_bit(site: Site, key: str) -> bool:
        return site.backends[key].precision == "8-bit" and key not in site.rough

    def needs_vetting(self, site: Site, layer: int, key: str) -> bool:
        """Whether a layer has come down its ladder to a kernel that has not been compared there."""
        refused = self.tuning.refusals.get(str(layer), ())
        has_moved = any(one not in site.rough for one in refused)
        return has_moved and self._is_8_bit(site, key) and self.tuning.vetted.get(str(layer)) != key

    def vet(self, found: ComparedCall) -> Fault | None:
        if not (fault := outlier_fault(found.errors, found.site.kind.usual_errors)):
            self.tuning.vetted[str(found.place.layer)], self.needs_saving = found.place.key, True
        return fault

    def tighten_if_over(self, findings: list[ComparedCall]) -> bool:
        """It holds for the rest of this sampling alone, so that one hard prompt does not slow the others."""
        assert self.tuning.budget
        errors = {place.layer: own[ALL_ROWS] for place, site, own in findings if place.key in site.rough}
        choice, is_near = self.tuning.budget.held_to(self.offer.max_error, self.choice, errors)
        is_over, self.choice = choice != self.choice, choice
        self.was_tightened |= is_over
        self.has_neared_budget |= is_near
        return is_over
