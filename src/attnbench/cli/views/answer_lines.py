"""A line for each model: at the end of a run, in a comparison and on the page."""

import dataclasses
from collections.abc import Sequence

from ...advice.answers import Answer, answers_of
from ...advice.chooser import Advice, Chooser
from ...advice.options import Option
from ...base.text import JsonDict
from ...base.units import count_text
from ...catalogue.comfyui.version import Edition
from ...catalogue.kernels.registry import kernel_title
from .cautions import (
    WEIGHTS_CHANGE_IT,
    accuracy_sentence,
    assumes_plain_weights,
    caveats,
    doubt_sentences,
    failure_warnings,
    has_usual_accuracy,
    memory_warnings,
    recommended,
    stress_warnings,
    untested_sentences,
)
from .console import text_table, wrapped
from .turning_on import all_steps, node_steps, setting_steps
from .wording import (
    AUTO_TITLE,
    choice_title,
    comfyui_text,
    gain_text,
    reasons_to_keep,
    slower_settings,
    without_node_sentence,
)

ANSWER_HEADER = ["model", "use", "expect", "setting"]
_MODELS_NAMED = 3


def _gain_cell(advice: Advice, lead: Option) -> str:
    is_unsteady = not lead.steady or advice.is_in_doubt
    if recommended(advice):
        return gain_text(advice, lead) + (" (unsteady times)" if is_unsteady else "")
    return "unsteady times" if is_unsteady else slower_settings(advice) or "no tested setting does better"


def advice_cells(advice: Advice) -> list[str]:
    """What to use, what to expect, and the setting."""
    if advice.best is None or advice.lead is None:
        return [choice_title(advice), "too large for this card" if advice.nothing_fits else "-", "-"]
    second = f", or else {advice.best.how}" if advice.with_node and not advice.keeps_baseline else ""
    return [choice_title(advice), _gain_cell(advice, advice.lead), advice.lead.how + second]


def answer_rows(answers: Sequence[Answer]) -> list[list[str]]:
    """Under ANSWER_HEADER, for those that say what to do."""
    return [[answer.group, *advice_cells(answer.advice)] for answer in answers if answer.advice and answer.is_given]


def why_no_advice(advice: Advice | None) -> str:
    if advice is None:
        return "the rows are too far from the real calls. Run advise on that card"
    if advice.lacks_default:
        return f"ComfyUI's default, {advice.defaults.kernel}, was not measured. Run again without --backends"
    return "no setting that ComfyUI offers worked"


def unanswered_sentences(answers: Sequence[Answer]) -> list[str]:
    groups: dict[str, list[str]] = {}
    for answer in answers:
        if not answer.is_given:
            groups.setdefault(why_no_advice(answer.advice), []).append(answer.group)
    return [
        f"No advice for {', '.join(names) if len(names) <= _MODELS_NAMED else count_text(len(names), 'model')}: {why}."
        for why, names in groups.items()
    ]


def shared_notes(answers: Sequence[Answer], verbose: bool = False) -> tuple[list[str], list[str]]:
    """What to read before the table of these answers, and after it."""
    given = {answer.group: answer.advice for answer in answers if answer.advice and answer.is_given}
    before = [line for advice in given.values() for line in caveats(advice)]
    after = unanswered_sentences(answers)
    failures: dict[str, list[str]] = {}
    for group, advice in given.items():
        for line in failure_warnings(advice):
            failures.setdefault(line, []).append(group)
    after += [f"{', '.join(groups)}: {line}" for line, groups in failures.items()]
    for advice in given.values():
        after += [*stress_warnings(advice.options), *untested_sentences(advice, is_brief=not verbose)]
    if any(map(assumes_plain_weights, given.values())):
        after.append(WEIGHTS_CHANGE_IT)
    return list(dict.fromkeys(before)), list(dict.fromkeys(after))


def turning_on_lines(advices: Sequence[Advice], is_installed: bool, edition: Edition) -> list[str]:
    """Once for the node, and once for each kernel that is recommended."""
    steps: dict[str, list[str]] = {}
    for advice in advices:
        if advice.with_node:  # the reverse order puts each "First install" before "Copy"
            steps[AUTO_TITLE] = sorted({*steps.get(AUTO_TITLE, ()), *node_steps(advice, is_installed)}, reverse=True)
        if advice.best and not advice.keeps_baseline:
            accuracy = [] if has_usual_accuracy(advice.best) else [accuracy_sentence(advice.best)]
            steps[kernel_title(advice.best.backend)] = setting_steps(advice, is_installed, edition) + accuracy
    lines = []
    for title, own in steps.items():
        if own:
            lines += ["", *wrapped(f"To turn on {title}"), *(line for step in own for line in wrapped(step, "  "))]
    return lines


def run_answer_lines(chooser: Chooser, answers: Sequence[Answer], edition: Edition, verbose: bool) -> list[str]:
    before, after = shared_notes(answers, verbose)
    lines = [line for caveat in before for line in wrapped(caveat)]
    if rows := answer_rows(answers):
        lines += wrapped(f"What to use, for {comfyui_text(chooser.comfyui)}")
        lines += text_table([ANSWER_HEADER, *rows])
        advices = [answer.advice for answer in answers if answer.advice]
        lines += [*turning_on_lines(advices, True, "unknown" if verbose else edition), ""]
        if any(answer.model for answer in answers):
            after.append("Each model is at its usual size, which `shapes` lists. For your own size, use `advise`.")
    return ["", *lines, *(line for note in after for line in wrapped(note))]


def _page_answer(answer: Answer, sentences: dict[str, int]) -> JsonDict:
    """Most models share their sentences, so `steps` and `details` are places in `sentences`."""
    advice = answer.advice
    title, gain, _ = advice_cells(advice) if advice else ("no answer", "-", "-")
    notes = [] if answer.is_given else [f"No advice: {why_no_advice(advice)}."]
    steps: list[str] = []
    details: list[str] = []
    if advice:
        chosen = recommended(advice)
        notes += [reasons_to_keep(advice)] if advice.keeps_baseline and not chosen else []
        notes += [without_node_sentence(advice), *failure_warnings(advice), *memory_warnings(advice)]
        notes += stress_warnings(advice.options) + doubt_sentences(advice)
        steps = all_steps(advice, is_installed=False)
        details = [*map(accuracy_sentence, chosen[:1]), *([WEIGHTS_CHANGE_IT] if assumes_plain_weights(advice) else [])]
        details += untested_sentences(advice)
    return {
        "group": answer.group,
        "model": answer.model or None,
        "workload": advice and advice.generation.title,
        "backend": advice and advice.best and advice.best.backend,
        "with_node": advice and advice.node_facts(),
        "title": title,
        "gain": gain,
        "how": advice.lead.how if advice and advice.lead else "-",
        "notes": list(filter(None, notes)),
        "interpolated": bool(advice and advice.interpolated),
        "steps": [sentences.setdefault(text, len(sentences)) for text in steps],
        "details": [sentences.setdefault(text, len(sentences)) for text in details],
    }


def page_answers(chooser: Chooser) -> JsonDict:
    """All that the page shows of a choice. It chooses nothing itself, so a finished result holds this too."""
    answers = answers_of(chooser, every_model=True)
    caveat_lines = [line for answer in answers if answer.advice for line in caveats(answer.advice)]
    if chooser.damage:
        caveat_lines = [f"This file was edited or damaged, so no advice is given from it ({chooser.damage})."]
    sentences: dict[str, int] = {}
    models = [_page_answer(answer, sentences) for answer in answers]
    return {
        "comfyui": comfyui_text(chooser.comfyui),
        "score": chooser.score and dataclasses.asdict(chooser.score),
        "caveats": list(dict.fromkeys(caveat_lines)),
        "models": models,
        "sentences": list(sentences),
        "fastest": [row.fastest() for row in chooser.rows],
    }
