"""What `advise` prints for several cards."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..policy.version import Edition
from ..text import JsonDict
from .advice_text import AdviceReport
from .answer_lines import advice_cells, turning_on_lines
from .brevity import sentences_of
from .cautions import (
    WEIGHTS_CHANGE_IT,
    assumes_plain_weights,
    caveats,
    failure_warnings,
    memory_warnings,
    stress_warnings,
    workflow_caveats,
)
from .console import paragraph, text_table
from .wording import comfyui_name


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
