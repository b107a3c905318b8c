"""Times for calls that a saved result never made, from the calls that it did."""

import dataclasses
import math
import statistics
from collections.abc import Callable, Sequence

from ..errors import InputError
from ..results.cells import FAILED_STATUSES
from ..workloads.case import Case, call_key
from .runs import Run, SlimCell, SlimRow

MAX_EXTRAPOLATION = 2.0  # in work, beyond the largest or the smallest row
_MINOR_SHARE = 0.02  # calls that make up less of the work may be guessed roughly
_TOKEN_WEIGHTS = (0, 64, 128, 256, 512, 1024, 2048)
_Point = tuple[Case, SlimCell]


def _is_comparable(known: Case, case: Case) -> bool:
    plain = known.inputs == "normal" and not (known.causal or known.backward or known.lengths or known.v_dim)
    return plain and bool(known.mask) == bool(case.mask) and (known.dtype == "fp32") == (case.dtype == "fp32")


def _work(case: Case, token_weight: int) -> float:
    return float((case.pairs + token_weight * case.tokens) * case.head_dim)


def _token_weight(points: Sequence[_Point]) -> int:
    """Quantising costs time for each token, attending for each pair. Find the mix that these rows show."""
    long_calls = [(case, cell) for case, cell in points if cell.paid_ms > 0.5 and "host_bound" not in cell.warnings]
    if len(long_calls) < 4:
        return 0
    return min(
        _TOKEN_WEIGHTS,
        key=lambda weight: statistics.pstdev(math.log(c.paid_ms / _work(case, weight)) for case, c in long_calls),
    )


def _interpolate(points: Sequence[tuple[float, float]], x: float) -> float:
    """Straight on log axes between the neighbours; in proportion above the last point, flat below the first."""
    below = max((point for point in points if point[0] <= x), default=None)
    above = min((point for point in points if point[0] > x), default=None)
    if below is None or above is None:
        return below[1] * x / below[0] if below else min(points)[1]
    share = math.log(x / below[0]) / math.log(above[0] / below[0])
    return float(below[1] * (above[1] / below[1]) ** share)


def _measure_of(
    points: Sequence[_Point], x: Callable[[Case], float], y: Callable[[SlimCell], float | None], case: Case
) -> float | None:
    known = [(x(other), value) for other, cell in points if (value := y(cell)) and value > 0]
    return _interpolate(known, x(case)) if known else None


def _estimate_cell(known: list[_Point], case: Case, is_minor: bool) -> SlimCell | None:
    if failed := next((cell for _, cell in known if cell.status in FAILED_STATUSES), None):
        return dataclasses.replace(failed, error=f"on a like row of that file: {failed.error}")
    if too_big := next((cell for other, cell in known if cell.status == "oom" and other.tokens <= case.tokens), None):
        return too_big
    points = [(other, cell) for other, cell in known if cell.is_ranked]
    if not points:
        return known[0][1] if known else None
    weight = _token_weight(points)
    works, work = [_work(other, weight) for other, _ in points], _work(case, weight)
    if not is_minor and not min(works) / MAX_EXTRAPOLATION <= work <= max(works) * MAX_EXTRAPOLATION:
        return None
    time_ms = _measure_of(points, lambda c: _work(c, weight), lambda cell: cell.paid_ms, case)
    # Memory depends on the copies that a layout causes, and rounding on the dtype.
    same_copies = [p for p in points if (p[0].layout, bool(p[0].kv_len)) == (case.layout, bool(case.kv_len))]
    memory = _measure_of(same_copies or points, lambda c: c.tokens * c.head_dim, lambda cell: cell.extra_vram_mib, case)
    nearest = min(points, key=lambda p: (p[0].dtype != case.dtype, abs(math.log(_work(p[0], weight) / work))))[1]
    return dataclasses.replace(nearest, median_ms=time_ms or 0.0, queued_ms=time_ms, extra_vram_mib=memory)


def estimate_rows(run: Run, cases: Sequence[Case]) -> tuple[list[SlimRow], list[Case]]:
    """A row for each case, and the cases that had to be interpolated."""
    measured = {call_key(row.case): row for row in run.rows if row.cells}
    total_flops = sum(case.flops * case.calls for case in cases)
    rows, interpolated = [], []
    for case in cases:
        if exact := measured.get(call_key(case)):
            rows.append(dataclasses.replace(exact, case=case))
            continue
        is_minor = case.flops * case.calls < _MINOR_SHARE * total_flops
        comparable = [row for row in measured.values() if _is_comparable(row.case, case)]
        alike = [row for row in comparable if row.case.head_dim == case.head_dim] or (comparable if is_minor else [])
        estimates = {
            key: _estimate_cell([(row.case, row.cells[key]) for row in alike if key in row.cells], case, is_minor)
            for key in run.backend_keys
        }
        cells = {key: cell for key, cell in estimates.items() if cell}
        if not any(cell.is_ranked for cell in cells.values()):
            raise InputError(
                f"{run.name} has no {'masked ' * bool(case.mask)}row near {case.shape_text} ({case.label}), and "
                f"advise does not extrapolate beyond {MAX_EXTRAPOLATION:g} times the work. Choose a size closer to "
                "that file's rows, use a file from --suite comfyui, or run advise on that card."
            )
        nearest = min(alike, key=lambda row: abs(math.log(row.case.flops / case.flops)))
        rows.append(dataclasses.replace(nearest, case=case, cells=cells))
        interpolated.append(case)
    return rows, interpolated
