"""Times for calls that a result never made, from the calls that it did."""

import dataclasses
import math
import statistics
from collections.abc import Sequence

from ..backends.record import refusal
from ..backends.registry import BACKENDS
from ..errors import InputError
from ..policy.attention import DEFAULT_CANDIDATES
from ..results.cells import FAILED_STATUSES, Cell, FailedCell, TimedCell
from ..results.result import Row
from ..workloads.case import Case, call_key

_MOST_WORK = 2.0  # times that of the largest row
_LEAST_WORK = 1 / 8  # of the smallest row's
_MINOR_SHARE = 0.10  # calls that make up less of the work may be guessed roughly
# Attending costs time for each pair. Reading a token, or quantising it too, costs about as much as this many pairs.
_PAIRS_PER_TOKEN = {"exact": 128, "8-bit": 512, "4-bit": 512}
_Point = tuple[Case, TimedCell]


class NoAnswerError(InputError):
    """A result cannot answer that question."""


def _work(case: Case, key: str) -> float:
    per_token = _PAIRS_PER_TOKEN[BACKENDS[key].precision if key in BACKENDS else "exact"]
    return float((case.pairs + per_token * case.tokens) * case.head_dim)


def _interpolate(points: Sequence[tuple[float, float]], x: float, power_below: float) -> float:
    """Straight on log axes between the neighbours, and in proportion above the last point."""
    below = max((point for point in points if point[0] <= x), default=None)
    above = min((point for point in points if point[0] > x), default=None)
    if below is None:
        return float(min(points)[1] * (x / min(points)[0]) ** power_below)
    if above is None:
        return below[1] * x / below[0]
    share = math.log(x / below[0]) / math.log(above[0] / below[0])
    return float(below[1] * (above[1] / below[1]) ** share)


def _extra_mib(points: Sequence[_Point], case: Case) -> float | None:
    # Memory depends on the copies that a layout causes.
    same_copies = [p for p in points if (p[0].layout, bool(p[0].kv_len)) == (case.layout, bool(case.kv_len))]
    known = [(c.tokens * c.head_dim, cell.extra_vram_mib) for c, cell in same_copies or points if cell.extra_vram_mib]
    return _interpolate(known, case.tokens * case.head_dim, 1.0) if known else None


def _estimate_cell(key: str, rows: Sequence[Row], case: Case, is_minor: bool) -> Cell | None:
    known = [(row.case, row.cells[key]) for row in rows if key in row.cells]
    for other, cell in known:
        if isinstance(cell, FailedCell) and cell.status in FAILED_STATUSES:
            return dataclasses.replace(cell, error=f"on a like row of that file: {cell.error}")
        if cell.status == "oom" and other.tokens <= case.tokens:
            return cell
    points = [(other, cell) for other, cell in known if isinstance(cell, TimedCell) and not cell.kernel_only]
    if not points:
        return next((cell for _, cell in known if cell.status == "unsupported"), None)
    times, work = [(_work(other, key), cell.card_ms) for other, cell in points], _work(case, key)
    if not is_minor and not min(times)[0] * _LEAST_WORK <= work <= max(times)[0] * _MOST_WORK:
        return None
    card_ms = _interpolate(times, work, 0.5)  # a small call leaves part of the card idle
    # Rounding depends on the dtype; launching costs about the same at every size.
    nearest = min(points, key=lambda p: (p[0].dtype != case.dtype, abs(math.log(_work(p[0], key) / work))))[1]
    launches = [cell.host_ms for _, cell in points if cell.host_ms]
    return dataclasses.replace(
        nearest,
        median_ms=card_ms,
        gpu_ms=nearest.gpu_ms and card_ms,
        launch_ms=statistics.median(launches) if launches else 0.0,
        extra_vram_mib=_extra_mib(points, case),
    )


class Estimator:
    def __init__(self, name: str, rows: Sequence[Row], half_dtypes: Sequence[str]) -> None:
        """`half_dtypes` are those that the card runs at one speed."""
        self._name, self._half_dtypes = name, set(half_dtypes)
        self._measured = {call_key(row.case): row for row in rows if row.cells}
        self._keys = list(dict.fromkeys(key for row in rows for key in row.cells))

    def has_measured(self, case: Case) -> bool:
        return call_key(case) in self._measured

    def rows_for(self, cases: Sequence[Case]) -> list[Row]:
        total_flops = sum(case.flops * case.calls for case in cases)
        return [
            dataclasses.replace(self._measured[call_key(case)], case=case)
            if self.has_measured(case)
            else self._estimate_row(case, case.flops * case.calls < _MINOR_SHARE * total_flops)
            for case in cases
        ]

    def _like_rows(self, case: Case, masked: bool, is_minor: bool) -> list[Row]:
        def is_like(known: Case) -> bool:
            is_plain = known.inputs == "normal" and not (known.causal or known.backward or known.lengths or known.v_dim)
            same_speed = known.dtype == case.dtype or {known.dtype, case.dtype} <= self._half_dtypes
            return is_plain and same_speed and bool(known.mask) == masked

        rows = [row for row in self._measured.values() if is_like(row.case)]
        return [row for row in rows if row.case.head_dim == case.head_dim] or (rows if is_minor else [])

    def _estimate_row(self, case: Case, is_minor: bool) -> Row:
        rows, keys = self._like_rows(case, bool(case.mask), is_minor), self._keys
        if case.mask and not rows:
            # Whether another kernel applies a mask can only be tried. The defaults do, at roughly their usual speed.
            rows, keys = self._like_rows(case, False, is_minor), [key for key in keys if key in DEFAULT_CANDIDATES]
        cells: dict[str, Cell] = {}
        for key in self._keys:
            if key in BACKENDS and (reason := refusal(BACKENDS[key], case)):
                cells[key] = FailedCell("unsupported", reason)
            elif key in keys and (cell := _estimate_cell(key, rows, case, is_minor)):
                cells[key] = cell
        if not any(cell.status in ("ok", "oom") for cell in cells.values()):
            raise NoAnswerError(
                f"{self._name} has no {case.dtype} row near {case.shape_text} ({case.label}), and advise does not "
                "extrapolate that far. Choose a size closer to that file's rows, use a file from --suite comfyui, "
                "or run advise on that card."
            )
        nearest = min(rows, key=lambda row: abs(math.log(row.case.flops / case.flops)))
        return Row(case, nearest.defaults, cells=cells)
