"""One sampling under Attention Auto: which plan each pass gets, until whole passes have shown the quickest."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from ...base.text import JsonDict
from ..clock import StepClock
from ..host import raise_if_cancelled
from ..interception import INTERCEPTION
from .call_site import Offer, is_rough
from .guard import Guard, LateFault
from .pass_inputs import PassInputs
from .planning import check_late, plan_budget
from .serving import MakePass, PassOrder, ServedPass
from .share import AttentionShare, ShareWatch
from .tuning_in_use import TuningInUse

_WATCHED_EVERY = 4  # steps
_REPEATS_S = 2.5
_Forward = Callable[[], Any]


class Sampling(contextlib.ExitStack):
    """One attempt at it. `suspect` is the fault that ended the attempt before."""

    def __init__(self, offer: Offer, model_options: JsonDict, sigmas: Any, suspect: LateFault | None) -> None:
        super().__init__()
        self.offer, self.machine, self.suspect = offer, offer.machine, suspect
        self._clock = StepClock(sigmas, offer.machine.torch_device)
        self._model = f"{offer.model} {offer.quality} {offer.keys} {'model_function_wrapper' in model_options}"
        self._model_options = model_options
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
        if must_plan := self._is_time_to_plan(state, inputs):
            state.tune_on()
        if tuning.winner == "before" and not tuning.has_flag:
            return self._pass_left_alone(forward)
        if self.guard is None:
            self.enter_context(self.machine.crashes.keeping_notes())
            self.guard = Guard(inputs.latent.device, self.suspect)
        make_pass = functools.partial(self._one_pass, forward, state, inputs)
        if must_plan:
            return plan_budget(make_pass, state, inputs, self._clock.step, keeps_time=not self.suspect)
        if tuning.winner in (None, "sparse"):  # reading the step waits for the card
            self._clock.find_step(inputs.sigma)
        if state.checked_at is not None and not state.was_tightened and self._clock.step == max(self.offer.rough_steps):
            return check_late(make_pass, state, inputs, self._clock.step)
        if tuning.winner is None:
            return self._tuning_pass(make_pass, state, inputs)
        plan = self._allowed(state, tuning.winner)
        # The first pass loads the model.
        return make_pass(self._order_for(state, plan, is_timed=plan in state.untimed_plans and bool(state.passes)))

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

    def _allowed(self, state: TuningInUse, plan: str) -> str:
        return "dense" if plan == "sparse" and self._clock.step not in state.rough_steps else plan

    def _order_for(self, state: TuningInUse, plan: str, is_timed: bool, is_thorough: bool = False) -> PassOrder:
        step, every = self._clock.step, 1 if state.has_neared_budget else _WATCHED_EVERY
        is_watched = plan == "sparse" and (step - min(self.offer.rough_steps)) % every == 0
        return PassOrder(plan, is_timed, is_thorough=is_thorough, watched_step=step if is_watched else None)

    def _is_time_to_plan(self, state: TuningInUse, inputs: PassInputs) -> bool:
        """The first rough step errs most. It may be a sampler's first pass, before any call has been seen."""
        tuning, steps = state.tuning, self.offer.rough_steps
        if tuning.budget or state.has_planned or not steps:
            return False
        if tuning.kinds or tuning.winner:
            may_be_rough = any(kind.has_rough for kind in tuning.kinds)
        else:
            may_be_rough = any(is_rough(self.machine.backends[key]) for key in self.offer.keys)
        if not may_be_rough:
            return False
        state.can_be_repeated = inputs.can_be_repeated(self._model_options)
        if state.can_be_repeated:
            self._clock.find_step(inputs.sigma)
        return state.can_be_repeated and self._clock.step in steps

    def _plan_to_time(self, state: TuningInUse) -> str | None:
        plans = state.tuning.plans_to_time(state.last_work, self._clock.step in state.rough_steps)
        return plans[0] if plans else None

    def _tuning_pass(self, make_pass: MakePass, state: TuningInUse, inputs: PassInputs) -> Any:
        """The passes of one step get one plan. A pass that is not timed has all its layers compared."""
        step, tuning = self._clock.step, state.tuning
        can_compare = tuning.has_been_thorough and bool(state.passes)
        if step not in state.timed_plans:
            state.timed_plans[step] = self._plan_to_time(state) if can_compare else None
        timed = state.timed_plans[step]
        plan = timed or (self._allowed(state, tuning.leader()) if can_compare else "dense")
        output = make_pass(self._order_for(state, plan, is_timed=bool(timed), is_thorough=not timed))
        # A short sampling ends before the plans have had their passes, so its last one is made again for them.
        if step >= self._clock.steps - 1 and inputs.can_be_repeated(self._model_options):
            while (timed := self._plan_to_time(state)) and self._has_time_to_repeat(state):
                raise_if_cancelled()
                make_pass(PassOrder(timed, is_timed=True))
                self._repeats_s += state.pass_s
        return output

    def _has_time_to_repeat(self, state: TuningInUse) -> bool:
        if state.has_planned:  # that has taken the three passes that a tuning may add
            return False
        if state.pass_s:
            return self._repeats_s + state.pass_s <= _REPEATS_S
        return not state.tuning.has_long_calls

    def _one_pass(self, forward: _Forward, state: TuningInUse, inputs: PassInputs, order: PassOrder) -> Any:
        assert self.guard
        self._passes += 1
        self.machine.passes += 1
        served = ServedPass(state, self.guard, inputs, order, self._passes, self._used_kernels)
        is_watched = order.watched_step is not None
        began = self._clock.now() if order.is_timed or is_watched else 0.0
        with INTERCEPTION.served_by(served.serve if state.is_tuning else self._watch.around(served.serve)):
            output = forward()
        if order.is_timed:
            state.pass_s = self._clock.now() - began
            self._used_kernels.clear()
        self.guard.raise_late_fault(must_read=order.is_timed or is_watched)
        if is_watched and state.tighten_if_over(self.guard.findings_in(self._passes)):
            state.lost_s += self._clock.now() - began
            self._watch.end_pass(None)
            raise_if_cancelled()
            return self._one_pass(forward, state, inputs, order)
        state.count_pass(served.work, order.plan, order.is_timed and order.is_kept and not self.suspect)
        if order.is_thorough and order.plan != "sparse":
            state.tuning.has_been_thorough = True
            state.move_outliers(self.guard.findings_in(self._passes))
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
