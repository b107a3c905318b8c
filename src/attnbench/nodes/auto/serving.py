"""The calls of one forward pass: each goes to its kernel, and to the next if the result is bad."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from ...base.text import JsonDict
from ...diagnosis.rules import is_out_of_memory
from ...measure.environment import brief_error
from ...measure.judge import Fault
from ...measure.spot_check import inputs_are_finite
from ..describe import AttentionCall
from ..interception import OVERRIDE_KEY, AttentionFunction, has_own_kernel, is_comfyuis, override_of, selected_function
from .call_site import Site, split_key
from .guard import CallPlace, Care, Guard
from .pass_inputs import PassInputs
from .survey import Survey
from .tuning import COMFY_EXACT, LeftAlone, Work
from .tuning_in_use import TuningInUse


class PassOrder(NamedTuple):
    plan: str
    is_timed: bool = False
    is_kept: bool = True  # its time counts for its plan
    is_thorough: bool = False  # every layer is judged before the model sees it
    watched_step: int | None = None  # every rough layer is compared, on rows that this step decides
    survey: Survey | None = None


MakePass = Callable[[PassOrder], Any]


class ServedPass:
    def __init__(
        self, state: TuningInUse, guard: Guard, inputs: PassInputs, order: PassOrder, number: int, used: set[str]
    ) -> None:
        """The kernels that run are added to `used`."""
        self._state, self._guard, self._machine = state, guard, state.offer.machine
        self._inputs, self._order, self._number = inputs, order, number
        self._known_kinds, self._layer, self._flops = len(state.tuning.kinds), 0, 0.0
        self._has_repeated_a_call, self._used, self._tightness = False, used, 0

    @property
    def work(self) -> Work | None:
        """It is None if the pass did not go as its plan usually does."""
        has_tried = len(self._state.tuning.kinds) != self._known_kinds
        return None if has_tried or self._has_repeated_a_call else Work(self._layer, self._flops, self._tightness)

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
        site = state.site_of(function, call, self._inputs)
        if isinstance(site, LeftAlone):
            state.left_alone.add(site)
            return function(*args, **kwargs)
        self._flops, self._tightness = self._flops + site.flops, max(self._tightness, site.tightness)
        state.sites_by_layer[self._layer] = site
        if survey := self._order.survey:
            return survey.around(self._layer, site, call, lambda: self._down_the_ladder(site, call))
        return self._down_the_ladder(site, call)

    def _down_the_ladder(self, site: Site, call: AttentionCall) -> Any:
        state = self._state
        for key in state.ladder(site, self._order.plan, self._layer):
            call = call.unpacked(empties_containers=True)
            if key not in state.dropped and (output := self._attempt(site, key, call)) is not None:
                return output
            self._has_repeated_a_call = True
        return site.functions[COMFY_EXACT](*call.args, **call.kwargs)

    def _fault_in(self, site: Site, key: str, call: AttentionCall, output: Any) -> Fault | None:
        state, layer, order, turn = self._state, self._layer, self._order, self._machine.passes
        is_new_rung = state.needs_vetting(site, layer, key)
        care: Care = "at_once" if order.is_thorough or is_new_rung else "usual"
        if key in site.rough and order.watched_step is not None:  # what is seen here can change the picture
            care, turn = "compared" if care == "usual" else care, order.watched_step
        place = CallPlace(self._number, layer, key)
        surveyed_error = state.choice[layer].error if key in site.rough else 0.0
        fault = self._guard.fault_in(place, site, call, output, turn, care, surveyed_error)
        if is_new_rung and not fault:
            fault = state.vet(self._guard.findings[layer])
        # A card that has waited runs out of memory sooner, unless it also gets its memory back.
        if site.tightness and (site.is_lean or self._guard.waits_for(care)):
            self._machine.give_memory_back()
        return fault

    def _attempt(self, site: Site, key: str, call: AttentionCall) -> Any:
        """Return None if the next kernel must make the call."""
        state = self._state
        self._used.add(split_key(key)[0])
        try:
            output = site.attend(key, call)
            if (fault := self._fault_in(site, key, call, output)) is None:
                return call.as_returned(output)
        except Exception as error:
            self._machine.raise_if_fatal(error, self._used)
            reason = brief_error(error)
            state.dropped[key] = "the card was out of memory for it" if is_out_of_memory(reason) else reason
            return None
        if inputs_are_finite(call.operands()):  # no kernel is to blame for what was bad before it ran
            state.refuse(self._layer, key, fault)
        return None
