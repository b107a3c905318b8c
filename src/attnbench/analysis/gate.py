"""What fails a kernel author's build: a kernel that was right and no longer is, or that is surely slower."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

from ..results.cells import UNSTEADY_WARNINGS, Cell, TimedCell
from ..results.result import Result
from .compare import compare_cells, paired_rows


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
    """Each cell that was ok, of the rows and the kernels that both runs were asked to measure."""
    for before, row in paired_rows(old, new):
        for key, cell in before.timed().items() if before and not row.skip else ():
            if key in row.cells:
                yield Gated(row.case.label, key, _fault(cell, row.cells[key]))
            elif state := new.backends.get(key):
                yield Gated(row.case.label, key, f"was ok, is {'not measured' if key in new.working else state.state}")
