"""A comparison in one sentence."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

from ...advice.answers import runs_by_card
from ...advice.chooser import Chooser
from ...advice.compare import Gated, differ_in_load, paired_rows
from ...base.text import JsonDict
from ...base.units import count_text, figure
from ...catalogue.kernels.registry import kernel_title
from ...results.cells import FAILED_STATUSES
from ...results.result import Result
from .wording import score_sentence

_SAME_SPEED = 0.03
_NAMED_AT_MOST = 3
_FAULTS_LISTED = 20
_SOFTWARE = ("sageattention", "torch", "triton", "cudnn", "driver")
_SHORT_LOAD_CAVEAT = (
    " Take care: attnbench before 1.2 timed a shorter load, which makes the same kernel on the same card look up to "
    "15% quicker. Run again there to compare exactly."
)


class FileVerdict(NamedTuple):
    code: Literal["changed", "unchanged", "unclear", "cards_compared", "one_file", "none"]
    text: str


def _listed(texts: Sequence[str]) -> str:
    more = [f"and {len(texts) - _NAMED_AT_MOST} more changes below"] if len(texts) > _NAMED_AT_MOST else []
    return "; ".join([*texts[:_NAMED_AT_MOST], *more])


def _speed_change(speedup: float) -> str:
    ratio, direction = (speedup, "quicker") if speedup > 1 else (1 / speedup, "slower")
    if ratio < 2:
        return f"{ratio - 1:.0%} {direction}"
    return f"{ratio:.1f} times as {'quick' if speedup > 1 else 'slow'}"


def _status_changes(reference: Result, run: Result) -> list[str]:
    broken: dict[str, int] = {}
    mended: dict[str, int] = {}
    for before, row in paired_rows(reference, run):
        for key, cell in row.cells.items():
            old = before.cells.get(key) if before else None
            if old and old.status == "ok" and cell.status in (*FAILED_STATUSES, "oom"):
                broken[key] = broken.get(key, 0) + 1
            elif old and old.status in FAILED_STATUSES and cell.status == "ok":
                mended[key] = mended.get(key, 0) + 1
    lost = [key for key in reference.working if key in run.backends and key not in run.working]
    gained = [key for key in run.working if key in reference.backends and key not in reference.working]
    return [
        *(f"{kernel_title(key)} now fails on {count_text(count, 'row')}" for key, count in broken.items()),
        *(f"{kernel_title(key)} is no longer available" for key in lost),
        *(f"{kernel_title(key)} now passes on {count_text(count, 'more row')}" for key, count in mended.items()),
        *(f"{kernel_title(key)} is now available" for key in gained),
    ]


def _same_card_verdict(
    reference: Result, run: Result, summary: Sequence[JsonDict], differences: JsonDict
) -> FileVerdict:
    changes, doubtful, odd_cells = _status_changes(reference, run), False, 0
    for entry in sorted(summary, key=lambda entry: -abs(math.log(entry["speedup"]))):
        verdicts = entry["verdicts"]
        if abs(math.log(entry["speedup"])) <= _SAME_SPEED:
            odd_cells += verdicts["faster"] + verdicts["slower"]
        elif 3 * verdicts["faster" if entry["speedup"] > 1 else "slower"] >= entry["rows"]:
            changes.append(f"{kernel_title(entry['backend'])} is {_speed_change(entry['speedup'])}")
        else:
            doubtful = True
    software = [
        f"{name} ({values[0]}, then {values[1]})"
        for name, values in differences.items()
        if (name in _SOFTWARE or name.endswith(" version")) and all(value not in (None, "n/a") for value in values)
    ]
    # What else differs is not known, so no difference is named as the cause.
    differ = f" The files differ in {', '.join(software[:_NAMED_AT_MOST])}." if software else ""
    if changes:
        return FileVerdict("changed", f"In {run.name}, {_listed(changes)}.{differ}")
    if not summary:
        return FileVerdict("none", f"No verdict: no row has a time in both {reference.name} and {run.name}.")
    if doubtful:
        cause = "the method explains" if differ_in_load(reference, run) else "their noise"
        text = f"No clear change: some times moved, but on few rows or by no more than {cause}.{differ}"
        return FileVerdict("unclear", text)
    return FileVerdict(
        "unchanged",
        "No change" + (f", apart from {count_text(odd_cells, 'single result')}." if odd_cells else ".") + differ,
    )


def _card_verdict(reference: Chooser, other: Chooser, fastest: JsonDict | None) -> FileVerdict:
    cards = other.result.env.card_title, reference.result.env.card_title
    if reference.score and other.score:
        ratio = other.score.tflops / reference.score.tflops
        basis = f"scores of {figure(other.score.tflops)} and {figure(reference.score.tflops)} TFLOPS"
    elif fastest:
        ratio, basis = fastest["speedup"], f"each one's fastest kernel on {count_text(fastest['rows'], 'common row')}"
    else:
        return FileVerdict("none", f"No verdict: no row has a time on both {cards[0]} and {cards[1]}.")
    if abs(math.log(ratio)) <= _SAME_SPEED:
        return FileVerdict("cards_compared", f"{cards[0]} is as quick at attention as {cards[1]} ({basis}).")
    quicker, slower = cards if ratio > 1 else cards[::-1]
    times = max(ratio, 1 / ratio)
    text = f"{quicker} is {times:.{2 if times < 1.5 else 1}f} times as quick at attention as {slower} ({basis})."
    return FileVerdict("cards_compared", text)


def _load_caveat(choosers: Sequence[Chooser]) -> str:
    differ = any(differ_in_load(choosers[0].result, other.result) for other in choosers[1:])
    return _SHORT_LOAD_CAVEAT if differ else ""


def _verdict_on(reference: Chooser, other: Chooser, file: JsonDict, comparison: JsonDict) -> FileVerdict:
    if damaged := next((chooser for chooser in (reference, other) if chooser.damage), None):
        return FileVerdict("none", f"No verdict: {damaged.result.name} was edited or damaged.")
    if other.result.env.card_title == reference.result.env.card_title:
        summary = [entry for entry in comparison["summary"] if entry["file"] == file["file"]]
        verdict = _same_card_verdict(reference.result, other.result, summary, file["differences"])
    else:
        own = (entry for entry in comparison["best_against_best"] if entry["file"] == file["file"])
        verdict = _card_verdict(reference, other, next((entry for entry in own if "model" not in entry), None))
    is_unchecked = reference.result.is_old or other.result.is_old
    caveat = " Take care: the old tool checked no output." if is_unchecked else ""
    return verdict._replace(text=verdict.text + caveat + _load_caveat([reference, other]))


def file_verdicts(choosers: Sequence[Chooser], comparison: JsonDict) -> list[FileVerdict]:
    """One for each file but the reference."""
    pairs = zip(choosers[1:], comparison["files"][1:], strict=True)
    return [_verdict_on(choosers[0], other, file, comparison) for other, file in pairs]


def overall_verdict(choosers: Sequence[Chooser], verdicts: Sequence[FileVerdict]) -> FileVerdict:
    if len(choosers) == 1:
        card = choosers[0].result.env.card_title
        return FileVerdict("one_file", f"{card}. {score_sentence(choosers[0])} Give a second file to compare.")
    if len(set(verdicts)) == 1:
        return verdicts[0]
    cards = {card: runs[0] for card, runs in runs_by_card(choosers).items()}
    scored = sorted(((chooser.score.tflops, card) for card, chooser in cards.items() if chooser.score), reverse=True)
    caveat = _load_caveat([cards[card] for _, card in scored])
    if len(scored) == 2:
        verdict = _card_verdict(cards[scored[1][1]], cards[scored[0][1]], None)
        return verdict._replace(text=verdict.text + caveat)
    if len(scored) > 2:
        (most, quickest), (least, slowest) = scored[0], scored[-1]
        return FileVerdict(
            "cards_compared",
            f"Of {len(scored)} cards with a score, {quickest} is the quickest at attention ({figure(most)} TFLOPS): "
            f"{most / least:.1f} times as quick as the slowest, {slowest}.{caveat}",
        )
    changed = [verdict.text for verdict in verdicts if verdict.code in ("changed", "cards_compared")]
    if changed:
        differ = "differs" if len(changed) == 1 else "differ"
        return FileVerdict(
            "changed", f"Of {len(verdicts)} files, {len(changed)} {differ} from {choosers[0].result.name}. {changed[0]}"
        )
    return FileVerdict(
        "unclear", f"No clear change from {choosers[0].result.name} in any of the {len(verdicts)} other files."
    )


def gate_lines(name: str, cells: Sequence[Gated]) -> list[str]:
    faults = [f"  {cell.key} on {cell.label}: {cell.fault}" for cell in cells if cell.fault]
    if not faults:
        judged = f"{count_text(len(cells), 'cell')} of {', '.join(dict.fromkeys(cell.key for cell in cells))}"
        return [f"Gate passed: in {name}, nothing fails or is surely slower ({judged})."]
    more = [f"  and {len(faults) - _FAULTS_LISTED} more"] if len(faults) > _FAULTS_LISTED else []
    return [
        f"Gate failed: {len(faults)} of {count_text(len(cells), 'cell')} in {name}.",
        *faults[:_FAULTS_LISTED],
        *more,
    ]
