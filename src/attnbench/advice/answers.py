"""The chooser's answer for each model of a result, and which of several runs speaks for a card."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..catalogue.models.generation import Generation, Stage, plan_generation
from ..catalogue.models.record import Model
from ..catalogue.models.registry import MODELS, popular_models
from ..catalogue.suites import model_id_of
from ..results.result import Row
from .chooser import Chooser
from .estimate import NoAnswerError
from .record import Advice


@dataclass(frozen=True)
class Answer:
    group: str
    model: str  # the catalogue's id, if the advice is that of `advise MODEL`
    rows: list[Row]
    advice: Advice | None  # None where the rows are too far from the model's real calls

    @property
    def is_of_a_model(self) -> bool:
        """Bare shapes are no model: only rows with counts make a generation."""
        return bool(self.model or self.rows[0].case.calls)

    @property
    def is_given(self) -> bool:
        return self.advice is not None and self.advice.is_given


@functools.cache
def _usual_generation(model_id: str, dtype: str) -> Generation:
    return plan_generation(MODELS[model_id], MODELS[model_id].default, dtype)


def _advice_if_any(chooser: Chooser, generation: Generation) -> Advice | None:
    try:
        return chooser.advise(generation)
    except NoAnswerError:
        return None


def _answer(chooser: Chooser, group: str, rows: list[Row]) -> Answer:
    if model := MODELS.get(model_id_of(rows[0].case)):
        advice = _advice_if_any(chooser, _usual_generation(model.id, chooser.dtype_of(model)))
        # The standard rows have no counts, and are not all the model's true calls.
        if advice or not rows[0].case.calls:
            return Answer(group, model.id, rows, advice)
    cases = [dataclasses.replace(row.case, calls=row.case.calls or 1) for row in rows]
    return Answer(group, "", rows, _advice_if_any(chooser, Generation("the rows as measured", [Stage(cases)], 0, [])))


def _is_twin(first: Model, second: Model) -> bool:
    return first.formula is second.formula and dataclasses.replace(first, id=second.id, name=second.name) == second


def _answer_without_rows(chooser: Chooser, model: Model, known: Sequence[Answer]) -> Answer:
    generation = _usual_generation(model.id, chooser.dtype_of(model))
    twin = next((one.advice for one in known if one.model and _is_twin(MODELS[one.model], model)), None)
    advice = dataclasses.replace(twin, generation=generation) if twin else _advice_if_any(chooser, generation)
    return Answer(model.name, model.id, [], advice)


def answers_of(chooser: Chooser, every_model: bool = False) -> list[Answer]:
    """The popular models come first, if the run began with them.

    `every_model` adds the rest of the catalogue for a standard run, whose rows span enough sizes to tell.
    """
    groups: dict[str, list[Row]] = {}
    for row in chooser.rows:
        if row.cells:
            groups.setdefault(row.group, []).append(row)
    answers = [_answer(chooser, group, rows) for group, rows in groups.items()]
    answered = {answer.model for answer in answers}
    popular = [model.id for model in popular_models()] if any(row.for_answers for row in chooser.rows) else []
    for model in MODELS.values():
        if model.id not in answered and (model.id in popular or (every_model and chooser.score)):
            answers.append(_answer_without_rows(chooser, model, answers))
    chooser.free_memory()
    return sorted(answers, key=lambda answer: popular.index(answer.model) if answer.model in popular else len(popular))


def popular_answers(chooser: Chooser) -> list[Answer]:
    return [answer for answer in answers_of(chooser) if answer.model and MODELS[answer.model].popular_rank]


def _standing(chooser: Chooser) -> tuple[bool, bool, bool, bool, str, int]:
    result = chooser.result
    is_sound = not (chooser.damage or result.is_old)
    is_current = result.comfyui.flash_first
    cells = sum(len(row.cells) for row in result.rows)
    return is_sound, result.complete, is_current, chooser.score is not None, result.method.date or "", cells


def by_standing(choosers: Sequence[Chooser]) -> list[Chooser]:
    """Checked and finished runs first; then those for a current ComfyUI, with a score, newer, and fuller."""
    return sorted(choosers, key=_standing, reverse=True)


def runs_by_card(choosers: Sequence[Chooser]) -> dict[str, list[Chooser]]:
    """Sort the cards by their score, and each card's runs by their standing."""
    cards: dict[str, list[Chooser]] = {}
    for chooser in by_standing(choosers):
        cards.setdefault(chooser.result.env.card_title, []).append(chooser)

    def tflops(card: str) -> float:
        return next((chooser.score.tflops for chooser in cards[card] if chooser.score), 0.0)

    return {card: cards[card] for card in sorted(cards, key=tflops, reverse=True)}


def advice_for_card(runs: Sequence[Chooser], ask: Callable[[Chooser], Advice]) -> Advice | NoAnswerError:
    """Ask the first run that can answer, unless that would recommend what an earlier one saw fail."""
    found: list[Advice | NoAnswerError] = []
    failed: set[str] = set()
    for chooser in runs:
        try:
            found.append(advice := ask(chooser))
            if advice.is_given and not failed & {
                option.backend for option in (advice.best, advice.with_node) if option
            }:
                return advice
        except NoAnswerError as error:
            found.append(error)
        failed |= chooser.result.failed_keys
    return found[0]
