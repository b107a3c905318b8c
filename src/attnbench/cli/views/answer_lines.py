"""A line for each model: at the end of a run, in a comparison and on the page."""

import dataclasses
from collections.abc import Callable, Sequence

from ...advice.answers import Answer, answers_of
from ...advice.cautions import (
    accuracy_note,
    caveats,
    doubts,
    failure_warnings,
    has_usual_accuracy,
    memory_warnings,
    stress_warnings,
    untested_notes,
    weights_notes,
)
from ...advice.chooser import Chooser
from ...advice.options import Option
from ...advice.record import Advice
from ...advice.winner import Ties, candidates_in
from ...base.text import JsonDict
from ...base.units import count_text
from ...catalogue.comfyui.version import Edition
from ...catalogue.kernels.registry import kernel_title
from ...catalogue.notes import Note, noted
from .console import paragraph, text_table, wrapped
from .notes import note_text, note_texts
from .turning_on import all_steps, node_steps, setting_steps
from .wording import (
    AUTO_TITLE,
    choice_title,
    comfyui_text,
    gain_text,
    how_to_get,
    reasons_to_keep,
    slower_settings,
    without_node_notes,
)

ANSWER_HEADER = ["model", "use", "expect", "setting"]
_MODELS_NAMED = 3
_WIDEST_CELL = 30


def _gain_cell(advice: Advice, lead: Option) -> str:
    is_unsteady = not lead.steady or advice.is_in_doubt
    if advice.recommended:
        return gain_text(advice, lead) + (" (unsteady times)" if is_unsteady else "")
    return "unsteady times" if is_unsteady else slower_settings(advice) or "no tested setting does better"


def advice_cells(advice: Advice, how: Callable[[Option], str] = how_to_get) -> list[str]:
    """What to use, what to expect, and the setting."""
    if advice.best is None or advice.lead is None:
        return [choice_title(advice), "too large for this card" if advice.verdict == "too_large" else "-", "-"]
    second = f", or else {how(advice.best)}" if advice.with_node and not advice.keeps_baseline else ""
    return [choice_title(advice), _gain_cell(advice, advice.lead), how(advice.lead) + second]


def answer_rows(answers: Sequence[Answer], how: Callable[[Option], str] = how_to_get) -> list[list[str]]:
    """Only the answers that say what to do get a row under ANSWER_HEADER."""
    return [[one.group, *advice_cells(one.advice, how)] for one in answers if one.advice and one.is_given]


def why_no_advice(advice: Advice | None) -> str:
    if advice is None:
        return "the rows are too far from the real calls. Run advise on that card"
    if advice.verdict == "no_default":
        return f"ComfyUI's default, {advice.defaults.kernel}, was not measured. Run again without --backends"
    return "no setting that ComfyUI offers worked"


def _unanswered_notes(answers: Sequence[Answer]) -> list[Note]:
    groups: dict[str, list[str]] = {}
    for answer in answers:
        if not answer.is_given:
            groups.setdefault(why_no_advice(answer.advice), []).append(answer.group)
    return [
        noted(
            "no_advice_for", ", ".join(names) if len(names) <= _MODELS_NAMED else count_text(len(names), "model"), why
        )
        for why, names in groups.items()
    ]


def shared_notes(answers: Sequence[Answer], verbose: bool = False) -> tuple[list[Note], list[Note]]:
    """Return what to read before the table of these answers, and after it."""
    given = {answer.group: answer.advice for answer in answers if answer.advice and answer.is_given}
    failures: dict[Note, list[str]] = {}
    for group, advice in given.items():
        for note in failure_warnings(advice):
            failures.setdefault(note, []).append(group)
    after = _unanswered_notes(answers)
    after += [noted("for_models", ", ".join(groups), note) for note, groups in failures.items()]
    for advice in given.values():
        after += [*stress_warnings(advice.options), *untested_notes(advice, is_brief=not verbose)]
    after += [note for advice in given.values() for note in weights_notes(advice)]
    return [note for advice in given.values() for note in caveats(advice)], after


def turning_on_lines(advices: Sequence[Advice], is_installed: bool, edition: Edition) -> list[str]:
    """Give the steps once for the node, and once for each kernel that is recommended."""
    steps: dict[str, list[Note]] = {}
    for advice in advices:
        if advice.with_node:
            steps.setdefault(AUTO_TITLE, []).extend(node_steps(advice, is_installed))
            steps[AUTO_TITLE].sort(key=lambda step: step.kind != "install")
        if advice.best and not advice.keeps_baseline:
            accuracy = [] if has_usual_accuracy(advice.best) else [accuracy_note(advice.best)]
            steps[kernel_title(advice.best.backend)] = setting_steps(advice, is_installed, edition) + accuracy
    lines = []
    for title, own in steps.items():
        if own:
            lines += [*paragraph([f"To turn on {title}"]), *paragraph(note_texts(own), "  ")[1:]]
    return lines


def _how_in_brief(option: Option) -> str:
    """A console has 120 columns, so the setting does not repeat what stands before it."""
    return {"auto": "the node", "default": "no flag"}.get(option.setting.kind) or how_to_get(option)


def run_answer_lines(chooser: Chooser, answers: Sequence[Answer], edition: Edition, verbose: bool) -> list[str]:
    before, after = map(note_texts, shared_notes(answers, verbose))
    lines = [line for caveat in before for line in wrapped(caveat)]
    if rows := answer_rows(answers, _how_in_brief):
        lines += wrapped(f"What to use, for {comfyui_text(chooser.comfyui)}")
        lines += text_table([ANSWER_HEADER, *rows], widest=_WIDEST_CELL)
        advices = [answer.advice for answer in answers if answer.advice]
        lines += [*turning_on_lines(advices, True, "unknown" if verbose else edition), ""]
        if any(answer.model for answer in answers):
            after.append(
                "Each model is at its usual size, which `shapes` lists. For another model or size, use `advise`."
            )
    return ["", *lines, *(line for note in after for line in wrapped(note))]


def _page_answer(answer: Answer, sentences: dict[Note, int]) -> JsonDict:
    """Most models share their sentences, so `steps` and `details` are places in `sentences`."""
    advice = answer.advice
    title, gain, _ = advice_cells(advice) if advice else ("no answer", "-", "-")
    notes = [] if answer.is_given else [noted("no_advice", why_no_advice(advice))]
    steps: list[Note] = []
    details: list[Note] = []
    if advice:
        if advice.keeps_baseline and not advice.recommended:
            notes.append(noted("keep_because", reasons_to_keep(advice)))
        notes += [*without_node_notes(advice), *failure_warnings(advice), *memory_warnings(advice)]
        notes += stress_warnings(advice.options) + doubts(advice)
        steps = all_steps(advice, is_installed=False)
        details = [*map(accuracy_note, advice.recommended[:1]), *weights_notes(advice), *untested_notes(advice)]
    return {
        "group": answer.group,
        "model": answer.model or None,
        "workload": advice and advice.generation.title,
        "verdict": advice.verdict if advice else "too_far",
        "backend": advice and advice.best and advice.best.backend,
        "with_node": advice and advice.node_facts(),
        "title": title,
        "gain": gain,
        "how": how_to_get(advice.lead) if advice and advice.lead else "-",
        "notes": list(map(note_text, notes)),
        "note_codes": [note.kind for note in notes],
        "interpolated": bool(advice and advice.interpolated),
        "steps": [sentences.setdefault(note, len(sentences)) for note in steps],
        "details": [sentences.setdefault(note, len(sentences)) for note in details],
    }


def page_answers(chooser: Chooser) -> JsonDict:
    """Work out all that the page shows of a choice. The page chooses nothing, so a finished result holds this too."""
    answers = answers_of(chooser, every_model=True)
    before = dict.fromkeys(note for answer in answers if answer.advice for note in caveats(answer.advice))
    if chooser.damage:
        before = {noted("damaged", chooser.damage): None}
    sentences: dict[Note, int] = {}
    models = [_page_answer(answer, sentences) for answer in answers]
    return {
        "comfyui": comfyui_text(chooser.comfyui),
        "score": chooser.score and dataclasses.asdict(chooser.score),
        "caveats": note_texts(before),
        "caveat_codes": [note.kind for note in before],
        "models": models,
        "sentences": note_texts(sentences),
        "sentence_codes": [note.kind for note in sentences],
        "fastest": [Ties().winner(candidates_in(row)) or None for row in chooser.rows],
    }
