"""What `advise` prints: a short answer, all that is known, or a line for each card."""

import dataclasses
import re
from collections.abc import Sequence
from dataclasses import dataclass

from ...advice.chooser import Advice
from ...advice.options import Option
from ...base.text import JsonDict, one_line
from ...base.units import count_text, figure
from ...catalogue.comfyui.version import Edition
from ...catalogue.kernels.registry import backends_behind, kernel_title
from ...workflows.reading import PROMPTS_ARE_NOT_READ
from .answer_lines import advice_cells, turning_on_lines
from .cautions import (
    SPARSE_CAVEAT,
    WEIGHTS_CHANGE_IT,
    accuracy_sentence,
    assumes_plain_weights,
    caveats,
    doubt_sentences,
    failure_warnings,
    has_usual_accuracy,
    memory_need,
    memory_warnings,
    recommended,
    stress_warnings,
    untested_sentences,
    workflow_caveats,
)
from .console import paragraph, text_table, wrapped
from .turning_on import all_steps, ignored_flag_sentence, lead_steps
from .wording import answer_sentences, comfyui_name, comfyui_text

MOST_WORDS = 150
_LAST_LINE_WORDS = 8
_LARGE_SHARE_OF_CARD = 0.25


def word_count(texts: Sequence[str]) -> int:
    return sum(len(text.split()) for text in texts)


def sentences_of(text: str) -> list[str]:
    return re.split(r"(?<=\.) (?=[A-Z])", text)


def fitted(cautions: Sequence[str], words: int) -> list[str]:
    """Each one, cut to whole sentences; empty where none fits. All first sentences come before any second one."""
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
    notes: Sequence[str] = ()  # on how it was worked out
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
            if advice.result.is_old:
                return f"No s/it can be predicted: with the old tool's SDPA, {alone}."
            return f"But the default's {alone}. Check the size, frames and CFG, and give s/it (not it/s) with no flag."
        at_best = " at best" if advice.with_node or advice.result.is_old else ""
        sentence = f"Expect {given:g} s/it to become {figure(after)} s/it{at_best}."
        if not recommended(advice):
            sentence = f"With the default, expect {figure(after)} s/it."
        if seen := advice.generation.seen:
            flag = " with its flag" if backends_behind(seen.attention) else ""
            sentence = f"The capture ran at {figure(seen.step_seconds)} s/it{flag}. {sentence}"
        return sentence

    def _caveats(self) -> list[str]:
        return [*caveats(self.advice), *workflow_caveats(self.advice)]

    def _cautions(self) -> list[str]:
        """Those that apply to this answer, the gravest first."""
        advice, chosen = self.advice, recommended(self.advice)
        cautions = [*failure_warnings(advice), *stress_warnings(chosen), *memory_warnings(advice)]
        cautions += [accuracy_sentence(option) for option in chosen[:1] if not has_usual_accuracy(option)]
        cautions += doubt_sentences(advice)
        cautions += [note for note in advice.generation.notes if not note.startswith(PROMPTS_ARE_NOT_READ)]
        if assumes_plain_weights(advice):
            cautions.append("That gain assumes unquantised weights that fit the card.")
        if advice.generation.weights == "quantised" and not advice.with_node:
            cautions.append(ignored_flag_sentence(advice))
        cautions += [*untested_sentences(advice, is_brief=True), *memory_need(advice, _LARGE_SHARE_OF_CARD)]
        return list(filter(None, cautions))

    def short_lines(self, edition: Edition) -> list[str]:
        title, answer = one_line(self.title, 300), [*answer_sentences(self.advice), self._step_prediction()]
        steps, before = lead_steps(self.advice, not self.source, edition), self._caveats()
        room = MOST_WORDS - _LAST_LINE_WORDS - word_count([title, *answer, *steps, *self.saved])
        shown = fitted([*before, *self._cautions()], room)
        more = f"{count_text(shown.count(''), 'more caution')}, and" if "" in shown else "the details, and"
        return [
            *["", title, *paragraph([*shown[: len(before)], *answer]), *paragraph(steps)],
            *paragraph([*shown[len(before) :], *self.saved, f"--verbose shows {more} every kernel."]),
        ]

    def _answer(self) -> list[str]:
        return [*self._caveats(), *answer_sentences(self.advice), *doubt_sentences(self.advice)]

    def _details(self) -> list[str]:
        advice = self.advice
        sentences = [*failure_warnings(advice), *stress_warnings(advice.options), self._step_prediction()]
        sentences += [WEIGHTS_CHANGE_IT] if assumes_plain_weights(advice) else []
        sentences += map(accuracy_sentence, recommended(advice)[:1])
        sentences += [*memory_need(advice), *memory_warnings(advice), *untested_sentences(advice)]
        return list(filter(None, sentences))

    def _closing_notes(self) -> list[str]:
        notes = [f"This answer is for {comfyui_text(self.advice.comfyui)}.", *self.advice.generation.notes, *self.notes]
        if shapes := ", ".join(dict.fromkeys(case.shape_text for case in self.advice.interpolated)):
            notes.append(f"Interpolated from that file's other rows, not measured or checked at this shape: {shapes}.")
        return [*notes, *self.saved]

    def verbose_lines(self) -> list[str]:
        advice = self.advice
        remarks = [f"{option.backend}: {'; '.join(option.notes)}" for option in advice.options if option.notes]
        options = [*filter(None, [advice.with_node]), *advice.options]
        if advice.step_gain_is != "expected":
            options = [dataclasses.replace(option, step_gain=None) for option in options]
        return [
            *["", one_line(self.title), *paragraph(self._answer())],
            *paragraph(all_steps(advice, is_installed=not self.source)),
            *paragraph(self._details()),
            *["", *_option_table(options), *paragraph(remarks, "  ")[1:]],
            *_sparse_option_lines(advice.sparse),
            *paragraph(self._closing_notes()),
        ]

    def as_json(self) -> JsonDict:
        advice = self.advice
        return {
            "workload": self.title,
            "comfyui": advice.comfyui.facts(),
            "baseline": advice.baseline.backend,
            "best": advice.best and advice.best.backend,
            "with_node": advice.node_facts(),
            "advice": " ".join(self._answer()),
            "instructions": all_steps(advice, is_installed=not self.source),
            "predicted_step_s": self._step_after(advice.best),
            "step_gain_is": advice.step_gain_is,
            "options": [dataclasses.asdict(option) for option in advice.options + advice.sparse],
            "untested": advice.untested,
            "notes": self._details() + ([SPARSE_CAVEAT] if advice.sparse else []) + self._closing_notes(),
        }


def _option_row(option: Option) -> list[str]:
    step = "-"
    if option.step_gain:
        step = f"{abs(option.step_gain):.1%} {'quicker' if option.step_gain > 0 else 'slower'}"
    time, error = option.status, "-"
    if option.status == "ok":
        time, error = figure(option.attention_s), "not checked" if option.rel_l2 is None else f"{option.rel_l2:.2%}"
    memory = [figure(option.extra_vram_mib), figure(option.predicted_vram_mib)]
    return [kernel_title(option.backend), option.backend, time, step, *memory, error, option.how]


def _option_table(options: Sequence[Option]) -> list[str]:
    header = ["kernel", "key", "attention s", "a step", "MiB", "predicted MiB", "error", "setting"]
    columns = [column for column in zip(header, *map(_option_row, options), strict=True) if set(column[1:]) != {"-"}]
    return text_table(list(zip(*columns, strict=True)), right=range(2, len(columns) - 1))


def _sparse_option_lines(options: Sequence[Option]) -> list[str]:
    if not options:
        return []
    unjudged = [dataclasses.replace(option, rel_l2=None) for option in options]
    heading = f"Sparse kernels, keeping {options[0].density:.0%} of the blocks of every long call"
    return ["", heading, *_option_table(unjudged), *wrapped(SPARSE_CAVEAT, "  ")]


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
        return [*caveats(advice), *failure_warnings(advice), *stress_warnings(advice.options), *memory_warnings(advice)]


def cards_advice_lines(cards: Sequence[CardAdvice], edition: Edition) -> list[str]:
    advices = [card.report.advice for card in cards if card.report]
    notes = [note for advice in advices for note in advice.generation.notes]
    if any(advice.interpolated for advice in advices):
        notes.append("Some times are interpolated from a file's other rows.")
    if any(map(assumes_plain_weights, advices)):
        notes.append(sentences_of(WEIGHTS_CHANGE_IT)[0])
    return [
        *paragraph([advice.generation.title for advice in advices[:1]]),
        *paragraph(dict.fromkeys(line for advice in advices for line in workflow_caveats(advice))),
        "",
        *text_table([["card", "use", "expect", "setting", "from"], *(card.row() for card in cards)]),
        *paragraph(dict.fromkeys(f"{card.card}: {remark}" for card in cards for remark in card.remarks())),
        *turning_on_lines(advices, False, edition),
        *paragraph([*dict.fromkeys(notes), "For one card's whole answer, give its file to --from."]),
    ]
