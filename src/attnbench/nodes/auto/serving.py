"""The calls of one forward pass: each goes to its kernel, and to the next if the result is bad."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

from ...base.text import JsonDict, one_line
from ...diagnosis.rules import is_out_of_memory
from ...measure.environment import error_text
from ...measure.spot_check import inputs_are_finite
from ..describe import AttentionCall
from ..host import outside_memory_plan
from ..interception import OVERRIDE_KEY, AttentionFunction, has_own_kernel, is_comfyuis, override_of, selected_function
from .call_site import Offer, Site, is_ordinary_call
from .guard import CallPlace, Guard
from .trials import KindTrials
from .tuning import COMFY_EXACT, LeftAlone, Tuning, Work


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

    def savings(self) -> Iterator[float | None]:
        """Give the seconds that each pass saved, or None where no such pass has been measured."""
        for work, plan in self.passes:
            times = self.tuning.times_for(work) if work else None
            if pair := times.before_and_after(plan) if times else None:
                yield pair[0] - pair[1]
            elif work is None or (work.served_flops and plan != "before"):
                yield None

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
            return LeftAlone("error", one_line(error_text(error), 200))
        return site

    def _tried(self, site: Site, call: AttentionCall) -> Site | LeftAlone:
        with outside_memory_plan():
            trials = KindTrials(site, call)
            if reason := trials.run():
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


class ServedPass:
    def __init__(
        self, state: TuningInUse, guard: Guard, plan: str, number: int, is_thorough: bool, used: set[str]
    ) -> None:
        """`is_thorough` judges every layer before the model sees it. The kernels that run are added to `used`."""
        self._state, self._guard, self._machine = state, guard, state.offer.machine
        self._plan, self._number, self._is_thorough = plan, number, is_thorough
        self._known_kinds, self._layer, self._flops = len(state.tuning.kinds), 0, 0.0
        self._has_repeated_a_call, self._used = False, used

    @property
    def work(self) -> Work | None:
        """It is None if the pass did not go as its plan usually does."""
        has_tried = len(self._state.tuning.kinds) != self._known_kinds
        return None if has_tried or self._has_repeated_a_call else Work(self._layer, self._flops)

    def serve(self, function: AttentionFunction, args: tuple[Any, ...], kwargs: JsonDict) -> Any:
        self._layer += 1
        if override := override_of(kwargs):
            return self._under_override(override, function, args, kwargs)
        if has_own_kernel(kwargs):
            self._state.left_alone.add(LeftAlone("own_kernel"))
            return function(*args, **kwargs)
        return self._route(function, *args, **kwargs)

    def _under_override(
        self, override: AttentionFunction, function: AttentionFunction, args: tuple[Any, ...], kwargs: JsonDict
    ) -> Any:
        """Another node's override runs as ever. Where it hands the call on to ComfyUI, we take it."""
        options, handed_on = kwargs["transformer_options"], []
        if is_comfyuis(function) and (selected := selected_function(override)):
            others = {name: value for name, value in options.items() if name != OVERRIDE_KEY}
            kwargs = {name: value for name, value in kwargs.items() if name != "preferred_attention"}
            return self._route(selected, *args, **kwargs | {"transformer_options": others})

        def take(inner: AttentionFunction, *args: Any, **kwargs: Any) -> Any:
            handed_on.append(inner)
            return self._route(inner, *args, **kwargs)

        @functools.wraps(override)
        def with_ours_behind(inner: AttentionFunction, *args: Any, **kwargs: Any) -> Any:
            ours = functools.wraps(inner)(functools.partial(take, inner))
            return override(ours, *args, **kwargs | {"transformer_options": options})

        output = function(*args, **kwargs | {"transformer_options": options | {OVERRIDE_KEY: with_ours_behind}})
        if not handed_on:
            self._state.left_alone.add(LeftAlone("other_node"))
        return output

    def _route(self, function: AttentionFunction, /, *args: Any, **kwargs: Any) -> Any:
        call, state = AttentionCall(args, kwargs), self._state
        site = state.site_of(function, call)
        if isinstance(site, LeftAlone):
            state.left_alone.add(site)
            return function(*args, **kwargs)
        self._flops += site.flops
        state.sites_by_layer[self._layer] = site
        for key in state.ladder(site, self._plan, self._layer):
            call = call.unpacked(empties_containers=True)
            if key not in state.dropped and (output := self._attempt(site, key, call)) is not None:
                return output
            self._has_repeated_a_call = True
        return site.functions[COMFY_EXACT](*call.args, **call.kwargs)

    def _attempt(self, site: Site, key: str, call: AttentionCall) -> Any:
        """Return None if the next kernel must make the call."""
        state, place = self._state, CallPlace(self._number, self._layer, key)
        self._used.add(key)
        try:
            output = site.attend(key, call)
            fault = self._guard.fault_in(place, site, call, output, self._machine.passes, self._is_thorough)
            if fault is None:
                return call.as_returned(output)
        except Exception as error:
            self._machine.raise_if_fatal(error, self._used)
            reason = one_line(error_text(error), 200)
            state.dropped[key] = "the card was out of memory for it" if is_out_of_memory(reason) else reason
            return None
        if inputs_are_finite(call.operands()):  # no kernel is to blame for what was bad before it ran
            state.tuning.refuse(self._layer, key, fault)
            state.needs_saving = state.changes_pictures = True
        return None
