"""One sampling under Attention Auto: which plan each pass gets, until whole passes have shown the quickest."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from ...base.text import JsonDict
from ..clock import StepClock
from ..host import raise_if_cancelled
from ..interception import INTERCEPTION
from .call_site import Offer
from .guard import Guard, LateFault
from .pass_inputs import PassInputs
from .serving import ServedPass
from .share import AttentionShare, ShareWatch
from .tuning_in_use import TuningInUse

_DENSE_SHARE = 0.2  # the first steps lay the picture out; ComfyUI's sparse node has the same default
_REPEATS_S = 2.5
_Forward = Callable[[], Any]


class Sampling(contextlib.ExitStack):
    """One attempt at it. `suspect` is the fault that ended the attempt before."""

    def __init__(self, offer: Offer, model_options: JsonDict, sigmas: Any, suspect: LateFault | None) -> None:
        super().__init__()
        self.offer, self.machine, self.suspect = offer, offer.machine, suspect
        self._clock = StepClock(sigmas, offer.machine.torch_device)
        self._model, self._model_options = f"{offer.model} {offer.quality} {offer.keys}", model_options
        self.states: dict[tuple[str, int], TuningInUse] = {}  # by set-up and size
        self.guard: Guard | None = None  # there is one from the first pass that we have a part in
        self._used_kernels: set[str] = set()  # these have run since the card last answered
        self.has_other_cards = False
        self._passes = 0
        self._repeats_s = 0.0
        self._watch = ShareWatch(offer.machine.device)
        self._has_had_a_part = False

    def run_pass(self, forward: _Forward, inputs: PassInputs) -> Any:
        try:
            state = self._state_to_serve(inputs)
        except Exception:  # a model may take arguments that we do not understand
            state = None
        if state is None:
            return forward()
        self._has_had_a_part, tuning = True, state.tuning
        self._watch.begin_pass()
        if tuning.winner == "before" and not tuning.has_flag:
            return self._pass_left_alone(forward)
        if self.guard is None:
            self.enter_context(self.machine.crashes.keeping_notes())
            self.guard = Guard(inputs.latent.device, self.suspect)
        if tuning.winner in (None, "sparse"):  # reading the step waits for the card
            self._clock.find_step(inputs.sigma)
        if tuning.winner is None:
            return self._tuning_pass(forward, state, inputs)
        plan = self._allowed(tuning.winner)
        # The first pass loads the model.
        return self._one_pass(forward, state, plan, is_timed=plan in state.untimed_plans and bool(state.passes))

    def _state_to_serve(self, inputs: PassInputs) -> TuningInUse | None:
        if inputs.latent.device != self.machine.torch_device:
            self.has_other_cards = True
            return None
        name = f"{self._model} {inputs.setup()}", inputs.size()
        if name not in self.states:
            offer = self.offer._replace(is_lean=name in self.machine.lean)
            self.states[name] = TuningInUse(offer, self.machine.store.tuning_for(*name))
        state = self.states[name]
        if name in self.machine.given_up:
            return None
        state.begin_pass()
        return state

    def _pass_left_alone(self, forward: _Forward) -> Any:
        if not self._watch.is_watching:
            return forward()
        with INTERCEPTION.served_by(self._watch.around(lambda function, args, kwargs: function(*args, **kwargs))):
            output = forward()
        self._watch.end_pass(0.0)
        return output

    def _allowed(self, plan: str) -> str:
        return "dense" if plan == "sparse" and self._clock.step < _DENSE_SHARE * self._clock.steps else plan

    def _plan_to_time(self, state: TuningInUse) -> str | None:
        plans = state.tuning.plans_to_time(state.last_work)
        return next((plan for plan in plans if self._allowed(plan) == plan), None)

    def _tuning_pass(self, forward: _Forward, state: TuningInUse, inputs: PassInputs) -> Any:
        """The passes of one step get one plan. A pass that is not timed has all its layers compared."""
        step, tuning = self._clock.step, state.tuning
        if step not in state.timed_plans:
            state.timed_plans[step] = self._plan_to_time(state) if state.passes else None
        timed = state.timed_plans[step]
        plan = timed or self._allowed(tuning.leader() if state.passes else "sparse")
        output = self._one_pass(forward, state, plan, is_timed=bool(timed), is_thorough=not timed)
        # A short sampling ends before the plans have had their passes, so its last one is made again for them.
        if step >= self._clock.steps - 1 and inputs.can_be_repeated(self._model_options):
            while (timed := self._plan_to_time(state)) and self._has_time_to_repeat(state):
                raise_if_cancelled()
                self._one_pass(forward, state, timed, is_timed=True)
                self._repeats_s += state.pass_s
        return output

    def _has_time_to_repeat(self, state: TuningInUse) -> bool:
        if state.pass_s:
            return self._repeats_s + state.pass_s <= _REPEATS_S
        return not state.tuning.has_long_calls

    def _one_pass(
        self, forward: _Forward, state: TuningInUse, plan: str, is_timed: bool, is_thorough: bool = False
    ) -> Any:
        assert self.guard
        self._passes += 1
        self.machine.passes += 1
        served = ServedPass(state, self.guard, plan, self._passes, is_thorough, self._used_kernels)
        began = self._clock.now() if is_timed else 0.0
        with INTERCEPTION.served_by(served.serve if state.is_tuning else self._watch.around(served.serve)):
            output = forward()
        if is_timed:
            state.pass_s = self._clock.now() - began
            self._used_kernels.clear()
        self.guard.raise_late_fault(must_read=is_timed)
        state.count_pass(served.work, plan, is_timed and not self.suspect)
        if self._watch.is_watching:
            self._watch.end_pass(state.saving_in(*state.passes[-1]))
        return output

    def finish(self) -> None:
        """Raises LateFaultError."""
        if self.guard:
            self.guard.raise_late_fault(must_read=True)
        for name, state in self.states.items():
            if name not in self.machine.given_up:
                state.settle()

    def attention_share(self) -> AttentionShare | None:
        """A tuning's passes wait for the card, and so are not like a user's steps."""
        is_usual = not (self.has_other_cards or any(state.is_tuning for state in self.states.values()))
        return self._watch.share() if is_usual else None

    def may_have_caused(self, error: Exception) -> bool:
        """It raises if the card is lost, which shows some time after the call that faulted it."""
        self.machine.raise_if_fatal(error, self._used_kernels)
        return self._has_had_a_part

    def go_lean(self) -> bool:
        """Return whether that is a change."""
        was_lean = self.machine.lean.issuperset(self.states)
        self.machine.lean.update(self.states)
        return not was_lean

    def give_up(self, reason: str) -> None:
        self.machine.given_up |= dict.fromkeys(self.states, reason)
