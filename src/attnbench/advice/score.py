"""One figure for a card. Nothing here may change, so that a file has the same score in every release."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..catalogue.case import call_key
from ..catalogue.kernels.registry import BACKENDS
from ..catalogue.suites import SCORE_ROWS
from ..results.cells import TimedCell
from ..results.result import Result, Row

# The dense kernels that a flag or a node turns on. SDPA's switch counts apart, since its kernel varies by call.
SCORED_KERNELS = [key for key, backend in BACKENDS.items() if backend.switch and not backend.density and key != "sdpa"]


@dataclass(frozen=True)
class Score:
    tflops: float
    kernel: str
    default_tflops: float | None  # None where the default was not measured, or failed
    default_kernel: str
    is_steady: bool


def _cells_of(rows: Sequence[Row], keys: Sequence[str], failed: set[str]) -> list[TimedCell]:
    """Return nothing unless each row has a time of its key."""
    cells = [cell for row, key in zip(rows, keys, strict=True) if (cell := row.timed().get(key)) and key not in failed]
    return cells if len(cells) == len(rows) else []


def _tflops(cells: Sequence[TimedCell]) -> float:
    return round(sum(case.flops for case in SCORE_ROWS) / sum(cell.card_ms for cell in cells) / 1e9, 2)


def score_of(result: Result) -> Score | None:
    """Divide the work of the five rows by their time, with the one kernel that does them quickest."""
    by_call = {call_key(row.case): row for row in reversed(result.rows)}
    rows = [by_call[call_key(case)] for case in SCORE_ROWS if call_key(case) in by_call]
    if result.is_old or not result.complete or len(rows) < len(SCORE_ROWS):
        return None
    failed = replace(result, rows=[row for row in result.rows if not row.for_answers]).failed_keys
    # ComfyUI picks its default, and the kernel behind its flag for PyTorch, call by call.
    settings = [[row.defaults.kernel for row in rows], [row.defaults.sdpa for row in rows]]
    settings += [[key] * len(rows) for key in SCORED_KERNELS]
    timed = [(keys[-1], cells) for keys in settings if (cells := _cells_of(rows, keys, failed))]
    if not timed:
        return None
    kernel, cells = max(timed, key=lambda pair: _tflops(pair[1]))
    default = _cells_of(rows, settings[0], failed)
    is_steady = all(cell.is_steady for cell in cells)
    return Score(_tflops(cells), kernel, _tflops(default) if default else None, settings[0][-1], is_steady)
