"""The rows that an answer rests on: their defaults, and times for the calls that a result never made."""

import bisect
import dataclasses
import functools
import math
import operator
import statistics
from collections.abc import Sequence

from ..base.errors import InputError
from ..catalogue.case import Case, call_key
from ..catalogue.comfyui.routing import DEFAULT_CANDIDATES, Defaults, sdpa_order_for
from ..catalogue.comfyui.version import ComfyUI
from ..catalogue.kernels.record import is_trusted_with, refusal
from ..catalogue.kernels.registry import BACKENDS, known_fault_of
from ..catalogue.suites import MINOR_SHARE
from ..results.cells import FAILED_STATUSES, Cell, CellWarning, FailedCell, TimedCell
from ..results.result import Result, Row

_MOST_WORK = 2.0  # a call may have this many times the work of the largest row
_LEAST_WORK = 1 / 8  # and this share of the work of the smallest
_SKIPPED_ERROR = 0.10  # a kernel's lag changes by about this share among like rows
_SQUARE_WITHIN = 2  # queries and keys that differ by no more than this factor count as self-attention
# Attending costs time for each pair. Reading a token, or quantising it too, costs about as much as this many pairs.
_PAIRS_PER_TOKEN = {"exact": 128, "8-bit": 512, "4-bit": 512}


def _is_ruled_out(key: str, result: Result, row: Row) -> bool:
    state, cell = result.backends.get(key), row.cells.get(key)
    if (state and state.state == "unsupported") or (cell and cell.status == "unsupported"):
        return True
    if row.case.dtype == "fp32":
        return key != "sdpa_efficient"
    return not BACKENDS[key].runs_on(result.env.card) or (key == "sdpa_flash" and bool(row.case.mask))


def _ordered_sdpa(result: Result, row: Row, comfyui: ComfyUI) -> str:
    """The first kernel in ComfyUI's order that the file does not rule out."""
    bare = row.cells.get("sdpa")
    for name in sdpa_order_for(comfyui, result.env.card, row.case):
        key = f"sdpa_{name}"
        if key not in BACKENDS or (bare and bare.ran == key):
            break
        if not _is_ruled_out(key, result, row):
            return key
    return "sdpa"


def rows_under(result: Result, comfyui: ComfyUI) -> list[Row]:
    """Give its rows that ComfyUI's defaults. The old tool's files do not say which kernel SDPA took."""
    if result.is_old or comfyui.sdpa_order == result.comfyui.sdpa_order:
        return result.rows
    return [
        dataclasses.replace(row, defaults=row.defaults.with_sdpa(_ordered_sdpa(result, row, comfyui)))
        for row in result.rows
    ]


def measured_defaults(row: Row) -> Defaults:
    """Where a default has no cell, the nearest exact kernel that has one stands in."""

    def measured(key: str) -> str:
        return next((other for other in (key, row.defaults.sdpa, *DEFAULT_CANDIDATES) if other in row.cells), key)

    return Defaults(measured(row.defaults.kernel), measured(row.defaults.sdpa))


class NoAnswerError(InputError):
    """A result cannot answer that question."""


def _work(case: Case, key: str) -> float:
    per_token = _PAIRS_PER_TOKEN[BACKENDS[key].precision if key in BACKENDS else "exact"]
    return float((case.pairs + per_token * case.tokens) * case.head_dim)


def _interpolate(points: Sequence[tuple[float, float]], x: float, power_below: float) -> float:
    """Follow a straight line on log axes between neighbours, and scale above the last point. `points` is sorted."""
    index = bisect.bisect(points, (x, math.inf))
    if index == 0:
        return float(points[0][1] * (x / points[0][0]) ** power_below)
    below = points[index - 1]
    if index == len(points):
        return below[1] * x / below[0]
    above = points[index]
    share = _weights([below, above], x)[1]
    return float(below[1] * (above[1] / below[1]) ** share)


def _weights(points: Sequence[tuple[float, float]], x: float) -> list[float]:
    """How much each of one or two neighbours counts in `_interpolate`."""
    if len(points) == 1:
        return [1.0]
    share = math.log(x / points[0][0]) / math.log(points[1][0] / points[0][0])
    return [1 - share, share]


def _copies_of(case: Case) -> tuple[str, bool]:
    """Memory depends on the copies that a layout causes."""
    return case.layout, bool(case.kv_len)


@functools.lru_cache(maxsize=4096)
def _known_fault_cell(key: str, ran: str, case: Case) -> FailedCell | None:
    fault = known_fault_of(key, ran, case)
    return FailedCell(fault.status, fault.reason, cause="known_fault") if fault else None


@functools.lru_cache(maxsize=1024)  # every file is asked about the same calls
def _known_cells(case: Case) -> dict[str, FailedCell | None]:
    """For these kernels, other rows say nothing about this call. None means that it would have to be tried."""
    cells: dict[str, FailedCell | None] = {}
    for key, backend in BACKENDS.items():
        if reason := refusal(backend, case):
            cells[key] = FailedCell("unsupported", reason)
        elif fault := _known_fault_cell(key, "", case):
            cells[key] = fault
        elif not (is_trusted_with(backend, case) or key in DEFAULT_CANDIDATES):
            cells[key] = None
    return cells


def _padded_dim(case: Case) -> int:
    """Kernels work on heads of 64 or 128, and pad a narrower one, such as SD 1.5's 40 and 80."""
    return next((dim for dim in (64, 128) if dim / 2 < case.head_dim <= dim), case.head_dim)


def _is_plain(case: Case) -> bool:
    return case.inputs == "normal" and not (case.causal or case.backward or case.lengths or case.v_dim)


def _aspect(case: Case) -> int:
    """Few queries leave most of the card idle, and few keys leave only the copying."""
    return (case.seq > _SQUARE_WITHIN * case.key_len) - (case.key_len > _SQUARE_WITHIN * case.seq)


def _with_skipped_estimated(row: Row, rows: Sequence[Row]) -> Row:
    """A skipped kernel may still be the best that a user can have, so it gets its rival's time and its known lag."""
    cells = dict(row.cells)
    for key, cell in row.cells.items():
        if isinstance(cell, FailedCell) and cell.status == "skipped":
            rival, timed = row.cells.get(cell.behind), (other.cells.get(key) for other in reversed(rows))
            own = next((one for one in timed if isinstance(one, TimedCell)), None)
            if own and cell.times_as_long and isinstance(rival, TimedCell):
                card_ms = rival.card_ms * cell.times_as_long
                cells[key] = TimedCell(
                    card_ms,
                    card_ms,
                    _SKIPPED_ERROR,
                    gpu_ms=card_ms,
                    stopped="skipped",
                    ran=own.ran,
                    launch_ms=own.launch_ms,
                    rel_l2=own.rel_l2,
                )
            else:
                del cells[key]
    return Row(row.case, row.defaults, row.skip, cells, {key: [row] for key in cells})


class _Curve:
    """One kernel's cells on rows that are alike but for their size."""

    def __init__(self, key: str, rows: Sequence[Row], dtype: str) -> None:
        self._key = key
        failed = ((row.case, cell) for row in rows if isinstance(cell := row.cells.get(key), FailedCell))
        # A known fault has known bounds, and says nothing of other calls.
        self._failed = [
            (case, cell) for case, cell in failed if cell.status == "oom" or not known_fault_of(key, cell.ran, case)
        ]
        found = ((row, row.cells.get(key)) for row in rows)
        known = [(row, cell) for row, cell in found if isinstance(cell, TimedCell) and not cell.kernel_only]
        self._points = sorted(known, key=lambda point: _work(point[0].case, key))
        self._times = [(_work(row.case, key), cell.card_ms) for row, cell in self._points]
        timed = [(row.case, cell) for row, cell in known]
        # Rounding depends on the dtype; launching costs about the same at every size.
        same_dtype = [(case, cell) for case, cell in timed if case.dtype == dtype] or timed
        self._cells = sorted(((_work(case, key), cell) for case, cell in same_dtype), key=operator.itemgetter(0))
        self._launch_ms = statistics.median([cell.host_ms for _, cell in timed if cell.host_ms] or [0.0])
        self._memory: dict[tuple[str, bool] | None, list[tuple[float, float]]] = {}
        for case, cell in timed:
            if cell.extra_vram_mib:
                point = case.tokens * case.head_dim, cell.extra_vram_mib
                bisect.insort(self._memory.setdefault(_copies_of(case), []), point)
                bisect.insort(self._memory.setdefault(None, []), point)  # these serve a layout that no row has

    def _around(self, work: float) -> slice:
        """The one or two points that give that work its time."""
        index = bisect.bisect(self._times, (work, math.inf))
        return slice(max(0, index - 1), index + 1)

    def rows_behind(self, case: Case) -> list[Row]:
        return [row.sources[self._key][0] for row, _ in self._points[self._around(_work(case, self._key))]]

    @functools.cached_property
    def fault(self) -> FailedCell | None:
        cell = next((cell for _, cell in self._failed if cell.status in FAILED_STATUSES), None)
        return cell and dataclasses.replace(cell, error=f"on a like row of that file: {cell.error}")

    def cell_for(self, case: Case, is_minor: bool) -> Cell | None:
        if self.fault:
            return self.fault
        for other, cell in self._failed:
            if cell.status == "oom" and other.tokens <= case.tokens:
                return cell
        if not self._times:
            return next((cell for _, cell in self._failed if cell.status == "unsupported"), None)
        work = _work(case, self._key)
        if not is_minor and not self._times[0][0] * _LEAST_WORK <= work <= self._times[-1][0] * _MOST_WORK:
            return None
        card_ms = _interpolate(self._times, work, 0.5)  # a small call leaves part of the card idle
        index = bisect.bisect(self._cells, work, key=operator.itemgetter(0))
        _, nearest = min(self._cells[max(0, index - 1) : index + 1], key=lambda point: abs(math.log(point[0] / work)))
        around = self._around(work)
        error, warnings = 0.0, set[CellWarning]()
        for weight, (_, source) in zip(_weights(self._times[around], work), self._points[around], strict=True):
            error += weight * source.error_share
            warnings.update(source.warnings if weight > MINOR_SHARE else ())
        memory = self._memory.get(_copies_of(case)) or self._memory.get(None)
        return TimedCell(
            median_ms=card_ms,
            rank_error=error,
            gpu_ms=nearest.gpu_ms and card_ms,
            launch_ms=self._launch_ms,
            noise=nearest.noise,
            rel_l2=nearest.rel_l2,
            warnings=tuple(sorted(warnings)),
            ran=nearest.ran,
            extra_vram_mib=_interpolate(memory, case.tokens * case.head_dim, 1.0) if memory else None,
        )


class Estimator:
    def __init__(self, name: str, rows: Sequence[Row], half_dtypes: Sequence[str]) -> None:
        """`half_dtypes` are those that the card runs at one speed."""
        self._name, self._half_dtypes = name, set(half_dtypes)
        self._measured = {call_key(row.case): _with_skipped_estimated(row, rows) for row in rows if row.cells}
        self._plain: dict[tuple[str, bool], dict[tuple[int, int], list[Row]]] = {}
        for row in self._measured.values():
            if _is_plain(case := row.case):
                sets = self._plain.setdefault((self._speed_of(case.dtype), bool(case.mask)), {})
                sets.setdefault((case.head_dim, _aspect(case)), []).append(row)
        self._keys = list(dict.fromkeys(key for row in rows for key in row.cells))
        # Most models meet the same rows, and some make the same calls.
        self._curves: dict[tuple[object, ...], dict[str, _Curve]] = {}
        self._estimated: dict[tuple[object, ...], Row] = {}

    def forget(self) -> None:
        self._curves.clear()
        self._estimated.clear()

    def has_measured(self, case: Case) -> bool:
        return call_key(case) in self._measured

    def rows_for(self, cases: Sequence[Case]) -> list[Row]:
        total_flops = sum(case.flops * case.calls for case in cases)
        return [self._row_for(case, case.flops * case.calls < MINOR_SHARE * total_flops) for case in cases]

    def _row_for(self, case: Case, is_minor: bool) -> Row:
        call = call_key(case)
        if row := self._measured.get(call):
            return dataclasses.replace(row, case=case)
        if (call, is_minor) not in self._estimated:
            self._estimated[call, is_minor] = self._estimate_row(case, is_minor)
        return dataclasses.replace(self._estimated[call, is_minor], case=case)

    def _like_rows(self, case: Case, masked: bool, is_minor: bool) -> list[list[Row]]:
        """List the sets of rows that may stand for a call, the most alike first."""
        sets = self._plain.get((self._speed_of(case.dtype), masked), {})
        dims = sorted({dim for dim, _ in sets if case.head_dim <= dim <= _padded_dim(case)})
        like = [sets.get((dim, aspect)) for aspect in dict.fromkeys((_aspect(case), 0)) for dim in dims]
        return list(filter(None, [*like, [row for rows in sets.values() for row in rows] if is_minor else None]))

    def _speed_of(self, dtype: str) -> str:
        return "half" if dtype in self._half_dtypes else dtype

    def _curves_through(self, rows: list[Row], keys: list[str], dtype: str) -> dict[str, _Curve]:
        name = (dtype, *keys, *map(id, rows))
        if name not in self._curves:
            self._curves[name] = {key: _Curve(key, rows, dtype) for key in keys}
        return self._curves[name]

    def _estimate_row(self, case: Case, is_minor: bool) -> Row:
        like, keys = self._like_rows(case, bool(case.mask), is_minor), self._keys
        if case.mask and not like:
            # Whether another kernel applies a mask can only be tried. The defaults do, at roughly their usual speed.
            like = self._like_rows(case, False, is_minor)
            keys = [key for key in keys if key in DEFAULT_CANDIDATES]
        near = []
        for row in filter(None, (self._row_from(rows, like[0], keys, case, is_minor) for rows in like)):
            if all(key in row.cells for key in keys):
                return row
            near.append(row)  # at the edge of their range, rows are near enough for some kernels only
        if near:
            return max(near, key=lambda row: len(row.cells))
        raise NoAnswerError(
            f"{self._name} has no {case.dtype} row near {case.shape_text} ({case.label}), and advise does not "
            "extrapolate that far. Run advise on that card without --from, or choose a size closer to its rows."
        )

    def _row_from(self, rows: list[Row], likest: list[Row], keys: list[str], case: Case, is_minor: bool) -> Row | None:
        """Return None if `rows` are too far from the call. A fault on the `likest` counts, however far those are."""
        curves, likest_curves = (self._curves_through(some, keys, case.dtype) for some in (rows, likest))
        cells: dict[str, Cell] = {}
        known, is_near = _known_cells(case), False
        is_padded = all(row.case.head_dim == _padded_dim(case) for row in rows)
        sized = dataclasses.replace(case, head_dim=_padded_dim(case)) if is_padded else case
        for key in self._keys:
            cell = (likest_curves[key].fault or curves[key].cell_for(sized, is_minor)) if key in curves else None
            is_near |= cell is not None and cell.status in ("ok", "oom")
            if cell := known.get(key, cell and (_known_fault_cell(key, cell.ran, case) or cell)):
                cells[key] = cell
        if not is_near:
            return None
        nearest = min(rows, key=lambda row: abs(math.log(row.case.flops / case.flops)))
        sources = {key: curve.rows_behind(sized) for key, curve in curves.items()}
        return Row(case, nearest.defaults, cells=cells, sources=sources)
