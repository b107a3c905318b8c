"""What `advise` prints: a short answer, all that is known, or a line for each card."""

import dataclasses
import re
from collections.abc import Sequence
from dataclasses import dataclass

from ...advice.cautions import (
    LEADING_NOTES,
    accuracy_note,
    caveats,
    doubts,
    failure_warnings,
    has_usual_accuracy,
    memory_need,
    memory_warnings,
    stress_warnings,
    untested_notes,
    weights_notes,
    workflow_caveats,
)
from ...advice.options import Option
from ...advice.record import Advice
from ...base.text import JsonDict, one_line
from ...base.units import count_text, figure
from ...catalogue.comfyui.version import Edition
from ...catalogue.kernels.registry import backends_behind, kernel_title
from ...catalogue.notes import Note, noted
from .answer_lines import advice_cells, turning_on_lines
from .console import paragraph, text_table, wrapped
from .notes import NOTE_TEXTS, note_texts
from .turning_on import all_steps, ignored_flag_notes, node_steps, setting_steps
from .wording import answer_sentences, comfyui_name, comfyui_text, how_to_get, other_choice_notes

MOST_WORDS = 150
_LAST_LINE_WORDS = 8
_LARGE_SHARE_OF_CARD = 0.25


def word_count(texts: Sequence[str]) -> int:
    return sum(len(text.split()) for text in texts)


def sentences_of(text: str) -> list[str]:
    return re.split(r"(?<=\.) (?=[A-Z])", text)


def fitted(cautions: Sequence[str], words: int) -> list[str]:
    """Cut each caution to whole sentences, or to nothing. All first sentences come before any second one."""
    waiting = list(map(sentences_of, cautions))
    kept: list[list[str]] = [[] for _ in cautions]
    while any(waiting):
        for own, rest in zip(kept, waiting, strict=True):
            if rest and (needed := word_count(rest[:1])) <= words:
                words -= needed
                own.append(rest.pop(0))
            else:
                rest.clear()
    return [" ".join(sentences) for sentences in kept]


@dataclasses.dataclass(frozen=True)
class AdviceReport:
    advice: Advice
    source: str  # the file's name; empty if it was measured here
    notes: Sequence[Note] = ()  # these say how it was worked out
    saved: Sequence[str] = ()  # where the measurement was saved

    @property
    def title(self) -> str:
        where = f", from {self.source}" if self.source else ""
        return f"{self.advice.generation.title}, on {self.advice.result.env.card_title}{where}"

    def _step_after(self, option: Option | None) -> float | None:
        advice = self.advice
        if not (advice.step_seconds and advice.follows_given_step) or option is None or option.saved_s is None:
            return None
        return advice.step_seconds - option.saved_s / advice.generation.steps

    def _step_prediction(self) -> str:
        advice, given, steps = self.advice, self.advice.step_seconds, self.advice.generation.steps
        attention_s, after = advice.baseline.attention_s, self._step_after(advice.lead)
        if given is None:
            return ""
        if attention_s is None or advice.lead is None or not steps:
            return "Without the default's time and the number of steps, s/it cannot be predicted."
        if after is None:
            alone = f"attention alone takes {figure(attention_s / steps)} s a step, more than the {given:g} s/it given"
            if advice.is_over_old_sdpa:
                return f"No s/it can be predicted: with the old tool's SDPA, {alone}."
            return f"But the default's {alone}. Check the size, frames and CFG, and give s/it (not it/s) with no flag."
        at_best = " at best" if advice.with_node or advice.is_over_old_sdpa else ""
        sentence = f"Expect {given:g} s/it to become {figure(after)} s/it{at_best}."
        if not advice.recommended:
            sentence = (
                f"{'As it is' if advice.generation.decider else 'With the default'}, expect {figure(after)} s/it."
            )
        if seen := advice.generation.seen:
            flag = " with its flag" if backends_behind(seen.attention) else ""
            sentence = f"The capture ran at {figure(seen.step_seconds)} s/it{flag}. {sentence}"
        return sentence

    def _caveats(self) -> list[Note]:
        return [*caveats(self.advice), *workflow_caveats(self.advice)]

    def _workload_notes(self) -> list[Note]:
        return [note for note in self.advice.generation.notes if note.kind not in LEADING_NOTES]

    def _cautions(self) -> list[str]:
        """The gravest caution comes first."""
        advice, chosen = self.advice, self.advice.recommended
        first = [*failure_warnings(advice), *stress_warnings(chosen), *memory_warnings(advice)]
        first += [accuracy_note(option) for option in chosen[:1] if not has_usual_accuracy(option)]
        first += [*doubts(advice), *(note for note in self._workload_notes() if note.kind != "text_assumed")]
        last = ignored_flag_notes(advice) if advice.generation.weights == "quantised" and not advice.with_node else []
        last += [*untested_notes(advice, is_brief=True), *memory_need(advice, _LARGE_SHARE_OF_CARD)]
        weights = ["That gain assumes unquantised weights that fit the card."] if advice.assumes_plain_weights else []
        return [*note_texts(first), *weights, *note_texts(last)]

    def short_lines(self, edition: Edition) -> list[str]:
        advice, is_installed, before = self.advice, not self.source, note_texts(self._caveats())
        title, answer = one_line(self.title, 300), [*answer_sentences(advice), self._step_prediction()]
        steps = node_steps(advice, is_installed) if advice.with_node else setting_steps(advice, is_installed, edition)
        room = MOST_WORDS - _LAST_LINE_WORDS - word_count([title, *answer, *note_texts(steps), *self.saved])
        shown = fitted([*before, *self._cautions()], room)
        more = f"{count_text(shown.count(''), 'more caution')}, and" if "" in shown else "the details, and"
        return [
            *["", title, *paragraph([*shown[: len(before)], *answer]), *paragraph(note_texts(steps))],
            *paragraph([*shown[len(before) :], *self.saved, f"--verbose shows {more} every kernel."]),
        ]

    def _answer(self) -> list[str]:
        return [*note_texts(self._caveats()), *answer_sentences(self.advice), *note_texts(doubts(self.advice))]

    def _warnings(self) -> list[Note]:
        return [*failure_warnings(self.advice), *stress_warnings(self.advice.options)]

    def _details(self) -> list[Note]:
        advice = self.advice
        notes = [*weights_notes(advice), *map(accuracy_note, advice.recommended[:1])]
        return [*notes, *memory_need(advice), *memory_warnings(advice), *untested_notes(advice)]

    def _detail_sentences(self) -> list[str]:
        return list(
            filter(None, [*note_texts(self._warnings()), self._step_prediction(), *note_texts(self._details())])
        )

    def _basis(self) -> list[Note]:
        shapes = ", ".join(dict.fromkeys(case.shape_text for case in self.advice.interpolated))
        return [*self._workload_notes(), *self.notes, *([noted("interpolated", shapes)] if shapes else [])]

    def _closing_sentences(self) -> list[str]:
        return [f"This answer is for {comfyui_text(self.advice.comfyui)}.", *note_texts(self._basis()), *self.saved]

    def verbose_lines(self) -> list[str]:
        advice = self.advice
        remarks = [f"{one.backend}: {'; '.join(note_texts(one.notes))}" for one in advice.options if one.notes]
        options = [*filter(None, [advice.with_node]), *advice.options]
        if advice.step_gain_is != "expected":
            options = [dataclasses.replace(option, step_gain=None) for option in options]
        return [
            *["", one_line(self.title), *paragraph(self._answer())],
            *paragraph(note_texts(all_steps(advice, is_installed=not self.source))),
            *paragraph(self._detail_sentences()),
            *["", *_option_table(options), *paragraph(remarks, "  ")[1:]],
            *_sparse_option_lines(advice.sparse),
            *paragraph(self._closing_sentences()),
        ]

    def as_json(self) -> JsonDict:
        advice, steps = self.advice, all_steps(self.advice, is_installed=not self.source)
        sparse = [noted("sparse")] if advice.sparse else []
        notes = [
            *self._caveats(),
            *other_choice_notes(advice),
            *doubts(advice),
            *steps,
            *self._warnings(),
            *self._details(),
            *sparse,
            *self._basis(),
        ]
        return {
            "workload": self.title,
            "comfyui": advice.comfyui.facts(),
            "verdict": advice.verdict,
            "baseline": advice.baseline.backend,
            "best": advice.best and advice.best.backend,
            "with_node": advice.node_facts(),
            "advice": " ".join(self._answer()),
            "instructions": note_texts(steps),
            "predicted_step_s": self._step_after(advice.best),
            "step_gain_is": advice.step_gain_is,
            "options": [_option_json(option) for option in advice.options + advice.sparse],
            "untested": advice.untested,
            "notes": self._detail_sentences() + note_texts(sparse) + self._closing_sentences(),
            "note_codes": list(dict.fromkeys(note.kind for note in notes)),
        }


def _option_json(option: Option) -> JsonDict:
    words = {"how": how_to_get(option), "setting": option.setting.kind, "notes": note_texts(option.notes)}
    return dataclasses.asdict(option) | words | {"note_codes": [note.kind for note in option.notes]}


def _option_row(option: Option) -> list[str]:
    step = "-"
    if option.step_gain:
        step = f"{abs(option.step_gain):.1%} {'quicker' if option.step_gain > 0 else 'slower'}"
    time, error = option.status, "-"
    if option.status == "ok":
        time, error = figure(option.attention_s), "not checked" if option.rel_l2 is None else f"{option.rel_l2:.2%}"
    memory = [figure(option.extra_vram_mib), figure(option.predicted_vram_mib)]
    return [kernel_title(option.backend), option.backend, time, step, *memory, error, how_to_get(option)]


def _option_table(options: Sequence[Option]) -> list[str]:
    header = ["kernel", "key", "attention s", "a step", "MiB", "predicted MiB", "error", "setting"]
    columns = [column for column in zip(header, *map(_option_row, options), strict=True) if set(column[1:]) != {"-"}]
    return text_table(list(zip(*columns, strict=True)), right=range(2, len(columns) - 1))


def _sparse_option_lines(options: Sequence[Option]) -> list[str]:
    if not options:
        return []
    unjudged = [dataclasses.replace(option, rel_l2=None) for option in options]
    heading = f"Sparse kernels, keeping {options[0].density:.0%} of the blocks of every long call"
    return ["", heading, *_option_table(unjudged), *wrapped(NOTE_TEXTS["sparse"], "  ")]


@dataclass(frozen=True)
class CardAdvice:
    card: str
    report: AdviceReport | None
    reason: str = ""  # why there is none

    def as_json(self) -> JsonDict:
        if self.report is None:
            return {"card": self.card, "file": None, "best": None, "advice": self.reason}
        return {"card": self.card, "file": self.report.source, **self.report.as_json()}

    def row(self) -> list[str]:
        if self.report is None:
            return [self.card, "no answer", "-", "-", "-"]
        advice = self.report.advice
        source = f"{self.report.source}, for {comfyui_name(advice.comfyui)}"
        return [self.card, *advice_cells(advice), source]

    def remarks(self) -> list[str]:
        if self.report is None:
            return [self.reason]
        advice = self.report.advice
        if advice.verdict == "no_default" and advice.generation.decider:
            return answer_sentences(advice)
        warnings = [*failure_warnings(advice), *stress_warnings(advice.options), *memory_warnings(advice)]
        changes = [note for note in other_choice_notes(advice) if note.kind != "same_at_other_sizes"]
        return note_texts([*caveats(advice), *warnings, *changes])


def cards_advice_lines(cards: Sequence[CardAdvice], edition: Edition) -> list[str]:
    advices = [card.report.advice for card in cards if card.report]
    notes = note_texts(note for advice in advices for note in advice.generation.notes if note.kind not in LEADING_NOTES)
    if any(advice.interpolated for advice in advices):
        notes.append(NOTE_TEXTS["some_interpolated"])
    if any(advice.assumes_plain_weights for advice in advices):
        notes.append(sentences_of(NOTE_TEXTS["plain_weights"])[0])
    return [
        *paragraph([advice.generation.title for advice in advices[:1]]),
        *paragraph(note_texts(note for advice in advices for note in workflow_caveats(advice))),
        "",
        *text_table([["card", "use", "expect", "setting", "from"], *(card.row() for card in cards)]),
        *paragraph(dict.fromkeys(f"{card.card}: {remark}" for card in cards for remark in card.remarks())),
        *turning_on_lines(advices, False, edition),
        *paragraph([*notes, "For one card's whole answer, give its file to --from."]),
    ]
