"""A line for each model: at the end of a run, in a comparison and on the page."""

from collections.abc import Sequence

from ..analysis.answers import Answer, answers_of
from ..analysis.chooser import Chooser
from ..text import JsonDict
from .console import text_table, wrapped
from .wording import (
    WEIGHTS_CHANGE_IT,
    accuracy_sentence,
    caveats,
    choice_title,
    comfyui_text,
    gain_text,
    how_to_turn_on,
    memory_sentences,
    reasons_to_keep,
    slower_settings,
    stress_warnings,
    untested_sentences,
)

ANSWER_HEADER = ["model", "use", "expect", "setting"]


def answer_cells(answer: Answer) -> list[str]:
    """Under ANSWER_HEADER."""
    advice = answer.advice
    if advice and advice.nothing_fits:
        return [answer.group, choice_title(advice), "too large for this card", "-"]
    if advice is None or advice.best is None:
        hint = f"run advise {answer.model} on that card" if answer.model else "-"
        return [answer.group, choice_title(advice), "-", hint]
    gain = (slower_settings(advice) or "-") if advice.keeps_baseline else gain_text(advice, advice.best)
    if not advice.best.steady:
        gain = "unsteady times" if advice.keeps_baseline else f"{gain} (unsteady times)"
    return [answer.group, choice_title(advice), gain, advice.best.how]


def shared_notes(answers: Sequence[Answer]) -> tuple[list[str], list[str]]:
    """What to read before these answers, and after them."""
    advices = [answer.advice for answer in answers if answer.advice]
    before = [line for advice in advices for line in caveats(advice)]
    after = [line for advice in advices for line in (*stress_warnings(advice), *untested_sentences(advice))]
    if any(advice.total_s and advice.best and not advice.keeps_baseline for advice in advices):
        after.append(WEIGHTS_CHANGE_IT)
    return list(dict.fromkeys(before)), list(dict.fromkeys(after))


def run_answer_lines(chooser: Chooser, answers: Sequence[Answer]) -> list[str]:
    before, after = shared_notes(answers)
    lines = [line for caveat in before for line in wrapped(caveat)]
    lines += wrapped(f"What to use, for {comfyui_text(chooser.comfyui)}")
    lines += text_table([ANSWER_HEADER, *map(answer_cells, answers)])
    chosen = {
        a.advice.best.backend: a.advice for a in answers if a.advice and a.advice.best and not a.advice.keeps_baseline
    }
    for advice in chosen.values():
        assert advice.best
        steps = [*how_to_turn_on(advice, is_installed=True), accuracy_sentence(advice.best)]
        lines += [
            "",
            *wrapped(f"To turn on {choice_title(advice)}"),
            *(line for step in steps for line in wrapped(step, "  ")),
        ]
    if any(answer.model for answer in answers):
        after.append("Each model is at its usual size, which `shapes` lists. For your own size, use `advise`.")
    return ["", *lines, "", *(line for note in after for line in wrapped(note))]


def _page_answer(answer: Answer) -> JsonDict:
    advice = answer.advice
    _, title, gain, how = answer_cells(answer)
    notes = [reasons_to_keep(advice)] if advice and advice.keeps_baseline else []
    if advice:
        notes += [line for line in memory_sentences(advice) if line.startswith("Warning")]
    return {
        "group": answer.group,
        "model": answer.model or None,
        "workload": advice and advice.generation.title,
        "backend": advice and advice.best and advice.best.backend,
        "title": title,
        "gain": gain,
        "how": how,
        "notes": notes,
    }


def page_answers(chooser: Chooser) -> JsonDict:
    """All that the page shows of a choice. It ranks nothing itself, so a finished result holds this too."""
    answers = answers_of(chooser)
    before, after = shared_notes(answers)
    if chooser.damage:
        before = [f"This file was edited or damaged, so no advice is given from it ({chooser.damage})."]
    return {
        "comfyui": comfyui_text(chooser.comfyui),
        "caveats": before,
        "notes": after,
        "models": [_page_answer(answer) for answer in answers],
        "fastest": [row.fastest_steady() for row in chooser.rows],
    }
