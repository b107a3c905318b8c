"""Spending `max_error`: which layers get a rough kernel, which is a sparse or a 4-bit one."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ...base.text import JsonDict

DEFAULT_MAX_ERROR = 6.0  # percent; docs/auto.md has the reason
# Shares of `max_error`. A plan is checked on one pass, and other steps and seeds err more.
_AIM, _MOST_USED, _LEAST_USED = 0.75, 0.85, 0.4
_LAST_AIM = 0.55  # no pass is left to correct a second plan, or to check it in a late step
_ALIKE = 0.025  # layers' errors partly point the same way, so each layer adds this share to the sum of their squares
_MOST_GROWTH = 0.9  # of a pass's error over a whole sampling: the most that a trained model has shown


class Degree(NamedTuple):
    """One rough kernel in one layer."""

    key: str
    saved_ms: float
    error: float


class LayerCosts(NamedTuple):
    layer: int
    weight: float  # the square of a pass's error, over the square of this layer's
    degrees: list[Degree]


Choice = dict[int, Degree]  # by layer; the others stay dense
_DENSE = Degree("", 0.0, 0.0)


def _worthwhile(degrees: list[Degree]) -> list[Degree]:
    """Start from dense, and always take the step that saves most for its error."""
    path = [_DENSE]
    while quicker := [degree for degree in degrees if degree.saved_ms > path[-1].saved_ms]:
        path.append(min(quicker, key=lambda degree: _price(path[-1], degree)))
    return path


def _price(before: Degree, after: Degree) -> float:
    return (after.error**2 - before.error**2) / (after.saved_ms - before.saved_ms)


def _reach_from(progress: float, used: float) -> float:
    """Return where a pass that uses this share of `max_error` could have grown to all of it."""
    return progress + (1 / (used + 1e-12) - 1) / _MOST_GROWTH


@dataclass
class ErrorBudget:
    """A pass's squared error is taken to be `floor` squared, and `scale` times the layers' weighted squares."""

    layers: list[LayerCosts] = field(default_factory=list)
    floor: float = 0.0  # with dense kernels alone
    dense_error: float = 0.0  # a pass with them errs at most this much; `floor` is only an estimate
    needs_exact: bool = False  # that leaves no margin within `max_error`
    scale: float = 1.0
    spend: float = 0.0  # the sum of those squares that the checked plan was allowed; 0 if no plan held
    error: float | None = None  # as measured for that plan, or else for the last that was tried
    reach: float = 0.0  # the share of a sampling's steps after which that plan may be over `max_error`

    @staticmethod
    def from_json(data: JsonDict) -> ErrorBudget:
        layers = [LayerCosts(layer, weight, [Degree(*one) for one in own]) for layer, weight, own in data["layers"]]
        return replace(ErrorBudget(**data), layers=layers)

    def choice_for(self, spend: float) -> Choice:
        """The cheapest steps come first. A layer whose next step does not fit takes no later one."""
        steps = [
            (costs.weight * _price(*pair), order, costs, *pair)
            for costs in self.layers
            for order, pair in enumerate(itertools.pairwise(_worthwhile(costs.degrees)))
        ]
        choice: Choice = {}
        for *_, costs, before, after in sorted(steps, key=lambda step: step[:2]):
            cost = costs.weight * (after.error**2 - before.error**2)
            if choice.get(costs.layer, _DENSE) == before and cost < spend:
                choice[costs.layer], spend = after, spend - cost
        return choice

    def _cost_of(self, errors: Mapping[int, float]) -> float:
        return sum(costs.weight * errors.get(costs.layer, 0.0) ** 2 for costs in self.layers)

    def _surveyed_cost(self, choice: Choice) -> float:
        return self._cost_of({layer: degree.error for layer, degree in choice.items()})

    def _spend_for(self, error: float, scale: float) -> float:
        return max(0.0, error**2 - self.floor**2) / scale

    def settle(self, max_error: float, error_of: Callable[[Choice], float], progress: float) -> None:
        """`error_of` makes a pass at this share of the steps. Only a plan that has been measured is kept."""
        scale, tried = 1 + _ALIKE * len(self.layers), Choice()
        for aim in (_AIM, _LAST_AIM):
            spend = self._spend_for(aim * max_error, scale)
            choice = self.choice_for(spend)
            # If no plan holds, the dense kernels serve alone. So the last check is theirs, if they may be over too.
            if not self.spend and (tried or not choice) and self.dense_error > _AIM * max_error:
                self.dense_error = error_of({})
                self.needs_exact = self.dense_error > _AIM * max_error
                return
            if choice in ({}, tried):
                return
            error, tried = error_of(choice), choice
            scale = (max(error**2 - self.floor**2, error**2 / 4) + 1e-12) / (self._surveyed_cost(choice) + 1e-12)
            if error <= _MOST_USED * max_error:
                self.scale, self.spend, self.error = scale, spend, error
                self.reach = _reach_from(progress, error / max_error)
                if error >= _LEAST_USED * max_error:
                    return
            elif not self.spend:
                self.error = error

    def add_late_check(self, max_error: float, error: float, early: float, late: float) -> None:
        """The plan was settled at the `early` share of the steps, and has this error at the `late` one."""
        assert self.error is not None
        if error <= max_error:
            self.error, self.reach = max(self.error, error), _reach_from(late, error / max_error)
        else:
            self.reach = early + (late - early) * (max_error - self.error) / (error - self.error)

    def held_to(self, max_error: float, choice: Choice, errors: Mapping[int, float]) -> tuple[Choice, bool]:
        """Tighten a choice whose layers err more, with this prompt or at this step, than when it was checked.

        Also return whether their errors were near enough to `max_error` that the next step could pass it.
        """
        cost = self._cost_of({layer: errors.get(layer, degree.error) for layer, degree in choice.items()})
        error = math.sqrt(self.floor**2 + self.scale * cost)
        if error <= max_error:
            return choice, error > _MOST_USED * max_error
        growth = cost / (self._surveyed_cost(choice) + 1e-12)
        return self.choice_for(self._spend_for(_AIM * max_error, self.scale * growth)), True
