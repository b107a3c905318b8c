"""Results side by side, and the gate for a kernel author's build. The first result is the reference."""

import collections
import dataclasses
import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

from ..base.text import JsonDict
from ..catalogue.case import call_key
from ..catalogue.kernels.registry import BACKENDS
from ..catalogue.suites import shown_label
from ..results.cells import UNSTEADY_WARNINGS, Cell, TimedCell
from ..results.result import Result, Row
from .answers import Answer
from .chooser import Chooser
from .winner import Candidate, Ties

CellVerdict = Literal["faster", "slower", "same", "unclear"]
BEST_OF_EACH = "best"
# The first time that both cells have is compared. Between two runs it moves by more than its own samples show.
_SAME_WITHIN = {"rank_ms": 0.03, "gpu_ms": 0.04, "median_ms": 0.07}
_HOST_JITTER_MS = 0.15
_LASTING_LOAD_COSTS = 0.15  # a kernel's time can rise by this much from a short load to a lasting one
_COMPARED_ENV = (
    "gpu vram_gb driver power_limit_w torch cuda_rt cudnn triton sageattention sageattn3 python platform cpu"
)


@dataclass(slots=True)
class Change:
    speedup: float
    basis: str
    verdict: CellVerdict


def compare_cells(reference: Cell | None, cell: Cell | None) -> Change | None:
    if not (isinstance(reference, TimedCell) and isinstance(cell, TimedCell)):
        return None
    if reference.kernel_only != cell.kernel_only:
        return None
    basis = next(name for name in _SAME_WITHIN if getattr(reference, name) and getattr(cell, name))
    speedup = getattr(reference, basis) / getattr(cell, basis)
    if basis == "rank_ms":
        doubt = reference.error_share + cell.error_share
    else:
        # A single sample says nothing of its noise; assume plenty.
        doubt = 2 * math.hypot(*(0.1 if one.noise is None else one.noise for one in (reference, cell)))
    if basis == "median_ms":
        doubt += min(0.4, _HOST_JITTER_MS / min(reference.median_ms, cell.median_ms))
    elif bool(reference.turns) != bool(cell.turns):
        doubt += _LASTING_LOAD_COSTS
    if "gpu_busy" in reference.warnings + cell.warnings:
        doubt = math.inf
    gap, margin = abs(math.log(speedup)), _SAME_WITHIN[basis]
    if gap <= margin + doubt:
        return Change(speedup, basis, "same" if gap <= margin else "unclear")
    return Change(speedup, basis, "faster" if speedup > 1 else "slower")


def differ_in_load(first: Result, second: Result) -> bool:
    """Whether only one of two runs on a GPU timed its kernels under lasting load."""
    cells = [next((cell for row in run.rows for cell in row.timed().values()), None) for run in (first, second)]
    return {bool(cell.turns) for cell in cells if cell and cell.gpu_ms} == {False, True}


def _keyed_rows(result: Result) -> Iterator[tuple[tuple[object, int], Row]]:
    """A row's key is its call, and which repeat of that call it is in its file."""
    repeats: collections.Counter[object] = collections.Counter()
    for row in result.rows:
        call = call_key(row.case)
        repeats[call] += 1
        yield (call, repeats[call]), row


def paired_rows(reference: Result, run: Result) -> Iterator[tuple[Row | None, Row]]:
    by_key = dict(_keyed_rows(reference))
    return ((by_key.get(key), row) for key, row in _keyed_rows(run))


def cell_changes(reference: Result, run: Result) -> Iterator[tuple[Row, str, Cell | None, Change | None]]:
    """Yield each cell of `run` as its row, its backend, the reference's cell and the change."""
    for before, row in paired_rows(reference, run):
        for key, cell in row.cells.items():
            old = before.cells.get(key) if before and run is not reference else None
            yield row, key, old, compare_cells(old, cell)


def _fastest_cells(*rows: Row) -> list[Cell | None]:
    """Pick each row's fastest cell by the clock that will compare them."""
    dense = [{key: cell for key, cell in row.timed().items() if not cell.density} for row in rows]
    clock = next(name for name in _SAME_WITHIN if all(getattr(cell, name) for own in dense for cell in own.values()))
    return [own.get(Ties().winner(Candidate(key, getattr(cell, clock)) for key, cell in own.items())) for own in dense]


def _ratio_entries(reference: Result, run: Result) -> Iterator[tuple[bool, JsonDict]]:
    """Yield each entry, and whether it compares the cards' fastest cells rather than one backend."""
    changes: dict[tuple[str | None, str | None], list[Change]] = {}
    for before, row in paired_rows(reference, run):
        if before is None:
            continue
        pairs: dict[str | None, Sequence[Cell | None]] = {None: _fastest_cells(before, row)}
        pairs |= {key: (before.cells.get(key), cell) for key, cell in row.cells.items()}
        for key, (old, new) in pairs.items():
            if change := compare_cells(old, new):
                for model in (None, before.group):
                    changes.setdefault((model, key), []).append(change)
    for (model, key), group in changes.items():
        entry: JsonDict = {
            "file": run.name,
            **({} if model is None else {"model": model}),
            "backend": key or BEST_OF_EACH,
        }
        entry.update(rows=len(group), speedup=statistics.geometric_mean([change.speedup for change in group]))
        if model is None:
            entry["verdicts"] = {v: sum(c.verdict == v for c in group) for v in get_args(CellVerdict)}
        yield key is None, entry


def _software_versions(result: Result) -> dict[str, object]:
    packages = {key: BACKENDS[key].package for key in result.backends if key in BACKENDS}
    own_keys = (key for key in result.backends if key not in packages or not packages[key].version_is_in_env)
    return {f"{key} version": result.backends[key].version for key in own_keys}


def environment_differences(reference: Result, run: Result) -> dict[str, list[object]]:
    before, after = (
        {name: getattr(side.env, name) or None for name in _COMPARED_ENV.split()} | _software_versions(side)
        for side in (reference, run)
    )
    pairs = {name: [before.get(name), after.get(name)] for name in before | after}
    return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}


def _best_entry(answer: Answer) -> JsonDict | None:
    if answer.advice is None or answer.advice.best is None:
        return None
    before, after = answer.advice.baseline.attention_s, answer.advice.best.attention_s
    gain = before / after if before and after else None
    return {"backend": answer.advice.best.backend, "gain": gain, "rows": len(answer.rows)}


def compare_results(choosers: Sequence[Chooser], answers: Sequence[Sequence[Answer]]) -> JsonDict:
    """`answers` holds each chooser's."""
    reference = choosers[0].result
    comparison: JsonDict = {"reference": reference.name}
    comparison.update({name: [] for name in ("summary", "models", "best_against_best", "files")})
    for number, (chooser, own_answers) in enumerate(zip(choosers, answers, strict=True)):
        run = chooser.result
        for is_best, entry in _ratio_entries(reference, run) if number else ():
            comparison["best_against_best" if is_best else "models" if "model" in entry else "summary"].append(entry)
        file: JsonDict = {
            "file": run.name,
            "card": run.env.card_title,
            "complete": run.complete,
            "unchecked": run.is_old,
        }
        score = chooser.score
        file |= {"score": score and score.tflops, "score_kernel": score and score.kernel}
        file["default_score"] = score and score.default_tflops
        file["comfyui"] = chooser.comfyui.facts()
        file["differences"] = environment_differences(reference, run)
        best = {answer.group: _best_entry(answer) for answer in own_answers}
        file["best"] = {row.group: best.get(row.group) for row in run.rows}
        comparison["files"].append(file)
    return comparison


class Gated(NamedTuple):
    label: str
    key: str
    fault: str  # empty where it passes


def _at_its_quickest(cell: TimedCell) -> TimedCell:
    """Another program on the card excuses some slowness, but not any."""
    if "gpu_busy" not in cell.warnings:
        return cell
    share = 1 - UNSTEADY_WARNINGS["gpu_busy"]
    rank_ms, gpu_ms = (ms and share * ms for ms in (cell.rank_ms, cell.gpu_ms))
    return dataclasses.replace(cell, rank_ms=rank_ms, gpu_ms=gpu_ms, median_ms=share * cell.median_ms, warnings=())


def _fault(old: TimedCell, new: Cell) -> str:
    if not isinstance(new, TimedCell):
        return f"was ok, is {new.status}"
    change = compare_cells(dataclasses.replace(old, warnings=()), _at_its_quickest(new))
    if change is None or change.verdict != "slower":
        return ""
    return f"takes {new.card_ms / old.card_ms:.2f} times as long"


def gated_cells(old: Result, new: Result) -> Iterator[Gated]:
    """Judge each cell that was ok, among the rows and kernels that both runs were asked to measure."""
    for before, row in paired_rows(old, new):
        for key, cell in before.timed().items() if before and not row.skip else ():
            if new_cell := row.cells.get(key):
                if new_cell.status != "skipped":  # a skipped kernel is judged on the like rows where it was timed
                    yield Gated(shown_label(row.case), key, _fault(cell, new_cell))
            elif state := new.backends.get(key):
                now = "not measured" if key in new.working else state.state
                yield Gated(shown_label(row.case), key, f"was ok, is {now}")
