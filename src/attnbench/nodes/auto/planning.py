"""The passes with which `fast` plans its budget."""

from __future__ import annotations

from typing import Any

from ..host import raise_if_cancelled
from .budget import Choice, ErrorBudget
from .pass_inputs import PassInputs
from .serving import MakePass, PassOrder
from .survey import Survey, pass_error
from .tuning import Work
from .tuning_in_use import TuningInUse


def plan_budget(make_pass: MakePass, state: TuningInUse, inputs: PassInputs, step: int, keeps_time: bool) -> Any:
    """Return an exact pass for the sampler. Up to three more are made beside it: a survey, and one or two checks."""
    state.sites_by_layer, state.changes_pictures, state.has_planned = {}, True, True
    exact, budget = make_pass(PassOrder("exact")), ErrorBudget()
    checked: list[tuple[Choice, Work | None, float]] = []

    def error_of(choice: Choice) -> float:
        raise_if_cancelled()
        state.choice = choice
        output = make_pass(PassOrder("sparse", is_timed=True, is_kept=False))
        checked.append((choice, state.passes[-1][0], state.pass_s))
        return pass_error(inputs, exact, output)

    # The first layer stays dense. Its error spreads through the keys of all others, which the survey cannot see.
    if sites := dict([(layer, site) for layer, site in state.sites_by_layer.items() if site.rough][1:]):
        survey = Survey(sites, inputs)
        budget = survey.budget(exact, make_pass(PassOrder("dense", is_thorough=True, survey=survey)))
        budget.settle(state.offer.max_error, error_of, state.offer.rough_steps[step])
        state.tuning.was_short_of_memory |= survey.was_short_of_memory
    if any(degree.key in state.dropped for choice, _, _ in checked for degree in choice.values()):
        state.choice = {}  # that pass did not measure its plan, so the next generation plans again
        return exact
    state.tuning.budget, state.choice = budget, budget.choice_for(budget.spend)
    if budget.needs_exact:
        state.keep_to_exact()
    for choice, work, seconds in checked:
        if keeps_time and work and choice and choice == state.choice:
            state.tuning.add_time(work, "sparse", seconds)
    if state.choice and len(checked) == 1 and step < max(state.offer.rough_steps):
        state.checked_at = state.offer.rough_steps[step]
    return exact


def check_late(make_pass: MakePass, state: TuningInUse, inputs: PassInputs, step: int) -> Any:
    """Return an exact pass for the sampler. A model may pass more of its layers' errors on in its late steps."""
    budget, early, state.checked_at = state.tuning.budget, state.checked_at, None
    assert budget and early is not None
    exact = make_pass(PassOrder("exact"))
    raise_if_cancelled()
    error = pass_error(inputs, exact, make_pass(PassOrder("sparse", is_timed=True, is_kept=False)))
    if not state.dropped:
        budget.add_late_check(state.offer.max_error, error, early, state.offer.rough_steps[step])
    return exact
