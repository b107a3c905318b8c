"""Spending `max_error`: which layers get a rough kernel, which is a sparse or a 4-bit one."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from ...base.text import JsonDict

DEFAULT_MAX_ERROR = 6.0  # percent; docs/auto.md has the reason
# Shares of `max_error`. A plan is checked on one pass, and other steps and seeds err more.
_AIM, _MOST_USED, _LEAST_USED = 0.75, 0.85, 0.65
_FIRST_SCALE = 2.0  # layers' errors partly point the same way, so their squares add up to too little
_MOST_CHECKS = 2
_RETREAT = 2.0  # if the last check is over too, the whole gain is lost; so after one that was, it spends half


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


@dataclass
class ErrorBudget:
    """A pass's squared error is taken to be `floor` squared, and `scale` times the layers' weighted squares."""

    layers: list[LayerCosts] = field(default_factory=list)
    floor: float = 0.0  # with dense kernels alone
    scale: float = _FIRST_SCALE
    spend: float = 0.0  # the sum of those squares that the checked plan was allowed; 0 if no plan held
    error: float | None = None  # as measured for that plan, or else for the last that was tried

    @staticmethod
    def from_json(data: JsonDict) -> ErrorBudget:
        layers = [LayerCosts(layer, weight, [Degree(*one) for one in own]) for layer, weight, own in data["layers"]]
        return ErrorBudget(layers, data["floor"], data["scale"], data["spend"], data["error"])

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

    def _spend_for(self, max_error: float, scale: float) -> float:
        return max(0.0, (_AIM * max_error) ** 2 - self.floor**2) / scale

    def settle(self, max_error: float, error_of: Callable[[Choice], float]) -> None:
        """`error_of` makes a pass. Only a plan that has been measured is kept."""
        scale, tried = self.scale, Choice()
        for _ in range(_MOST_CHECKS):
            spend = self._spend_for(max_error, scale)
            if (choice := self.choice_for(spend)) in ({}, tried):
                return
            error, tried = error_of(choice), choice
            scale = (max(error**2 - self.floor**2, error**2 / 4) + 1e-12) / (self._surveyed_cost(choice) + 1e-12)
            if error <= _MOST_USED * max_error:
                self.scale, self.spend, self.error = scale, spend, error
                if error >= _LEAST_USED * max_error:
                    return
            elif not self.spend:
                self.error, scale = error, _RETREAT * scale

    def held_to(self, max_error: float, choice: Choice, errors: Mapping[int, float]) -> tuple[Choice, bool]:
        """Tighten a choice whose layers err more, with this prompt or at this step, than when it was checked.

        Also return whether their errors were near enough to `max_error` that the next step could pass it.
        """
        cost = self._cost_of({layer: errors.get(layer, degree.error) for layer, degree in choice.items()})
        error = math.sqrt(self.floor**2 + self.scale * cost)
        if error <= max_error:
            return choice, error > _MOST_USED * max_error
        growth = cost / (self._surveyed_cost(choice) + 1e-12)
        return self.choice_for(self._spend_for(max_error, self.scale * growth)), True
