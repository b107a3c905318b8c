"""Which kernels need not be timed on a row, since this card has shown them far behind on rows like it."""

import math
from collections.abc import Collection, Sequence

from ...catalogue.case import Case
from ...catalogue.kernels.record import is_trusted_with, refusal
from ...catalogue.kernels.registry import BACKENDS, CLASSIC_KEYS
from ...catalogue.suites import is_minor_call, is_score_call
from ...results.cells import FAILED_STATUSES, FailedCell, TimedCell
from ...results.result import Row
from ..memory import features_of

_SURELY_BEHIND = 1.2  # with both times at the ends of their intervals that favour the slower kernel
_ROWS_ASKED = 2
_ALIKE_WITHIN = 2.0
_LONG_TOKENS = 8192  # from here on, quantising and launching hardly count, and kernels keep their order


def _is_alike(case: Case, other: Case, half_dtypes: Collection[str]) -> bool:
    """`half_dtypes` are those that the card runs at one speed."""
    (dtype, *features), (other_dtype, *other_features) = features_of(case), features_of(other)
    shorter, longer = sorted(min(one.seq, one.key_len, _LONG_TOKENS) for one in (case, other))
    has_like_dtype = dtype == other_dtype or (dtype in half_dtypes and other_dtype in half_dtypes)
    return has_like_dtype and features == other_features and longer <= _ALIKE_WITHIN * shorter


def _is_always_timed(key: str, row: Row, defaults: Collection[str]) -> bool:
    if key not in BACKENDS or key in CLASSIC_KEYS or key in defaults:
        return True
    backend = BACKENDS[key]
    if refusal(backend, row.case) or not is_trusted_with(backend, row.case):
        return True  # its cell has more to say than that it is slow
    # An answer weighs every flag, and the score every setting.
    return backend.switch is not None and (is_score_call(row.case) or (row.for_answers and bool(backend.switch.flag)))


def _can_replace(rival: str, key: str, row: Row) -> bool:
    """A kernel is out only if ComfyUI's user has a quicker one that is as exact."""
    if rival not in BACKENDS or BACKENDS[rival].density or BACKENDS[rival].coarseness > BACKENDS[key].coarseness:
        return False
    has_switch = rival == row.defaults.sdpa if rival.startswith("sdpa") else BACKENDS[rival].switch is not None
    return has_switch or BACKENDS[key].switch is None


def _least_lead(rival: TimedCell | None, cell: TimedCell) -> float:
    """A rival that is slow to launch can lose in a model whose card waits for the host."""
    if rival is None:
        return 0.0
    return cell.card_ms * (1 - cell.doubt) / (max(rival.card_ms, rival.host_ms) * (1 + rival.doubt))


def _skipped_cell(key: str, alike: Sequence[Row]) -> FailedCell | None:
    """`alike` begins with the nearest row."""
    with_a_time = [other for other in alike if isinstance(other.cells.get(key), TimedCell)]
    seen = [(other, other.timed()) for other in with_a_time[:_ROWS_ASKED]]
    has_failed = any(other.cells[key].status in FAILED_STATUSES for other in alike if key in other.cells)
    if not seen or has_failed or any(timed[key].same_as for _, timed in seen):  # a twin costs nothing
        return None
    nearest, nearest_timed = seen[0]
    leads = {
        rival: min(_least_lead(timed.get(rival), timed[key]) for _, timed in seen)
        for rival in nearest_timed
        if _can_replace(rival, key, nearest)
    }
    rival = max(leads, key=leads.__getitem__, default="")
    if leads.get(rival, 0.0) < _SURELY_BEHIND:
        return None
    ratio = nearest_timed[key].card_ms / nearest_timed[rival].card_ms
    error = (
        f"not timed: it took {ratio:.1f} times as long as {rival} on {nearest.case.shape_text}. --backends all times it"
    )
    return FailedCell("skipped", error, "far_behind", behind=rival, times_as_long=round(ratio, 3))


def is_minor_row(row: Row) -> bool:
    return row.for_answers and is_minor_call(row.case)


def far_behind(
    rows: Sequence[Row], row: Row, keys: Sequence[str], half_dtypes: Collection[str]
) -> dict[str, FailedCell]:
    """Return the cells for those of `keys` that may be skipped. Each holds only if its rival gets a time on `row`."""
    case, done = row.case, [other for other in rows if other.cells]
    if is_minor_row(row):  # it cannot make up for what a kernel loses on the model's main calls
        alike = [other for other in done if other.case.model == case.model and not is_minor_row(other)]
    else:
        alike = [other for other in done if _is_alike(case, other.case, half_dtypes)]
    alike.sort(key=lambda other: abs(math.log(other.case.flops / case.flops)))
    defaults = {key for other in (row, *alike) for key in (other.defaults.kernel, other.defaults.sdpa)}
    cells = {key: _skipped_cell(key, alike) for key in keys if not _is_always_timed(key, row, defaults)}
    return {key: cell for key, cell in cells.items() if cell}
