"""Figures that cannot all be true. No advice is given from a file that has any."""

from collections.abc import Iterator

from ..measure.limits import ACCURACY_LIMITS, LIMIT_SLACK
from ..results.cells import TimedCell
from ..results.result import Result

_LOOSEST_REL_L2 = ACCURACY_LIMITS["4-bit"].rel_l2 * max(LIMIT_SLACK.values())


def _cell_damage(cell: TimedCell) -> Iterator[str]:
    # A wall time adds the launch and the wait to the card's time; these bounds are far outside that.
    shortest, longest = (cell.median_ms - 1) / 4, 4 * cell.median_ms + 1
    far = f"far from the {cell.median_ms:g} ms of its samples"
    if cell.queued_ms is not None and cell.queued_ms < shortest:
        yield f"queued_ms is {cell.queued_ms:g}, {far}"
    for name, card_ms in (("gpu_ms", cell.gpu_ms), ("rank_ms", cell.rank_ms)):
        if card_ms and (card_ms > longest or (card_ms < shortest and "host_bound" not in cell.warnings)):
            yield f"{name} is {card_ms:g}, {far}"
    if (cell.launch_ms or 0) > longest:
        yield f"launch_ms is {cell.launch_ms:g}, {far}"
    if cell.rel_l2 is None or cell.cosine is None or cell.rel_l2 > _LOOSEST_REL_L2 or not 0.8 <= cell.cosine <= 1:
        yield "it is ok, but its accuracy is missing or past every limit"


def damage_in(result: Result) -> Iterator[str]:
    for row in [] if result.is_old else result.rows:
        for key, cell in row.timed().items():
            yield from (f"{row.case.label}, {key}: {fault}" for fault in _cell_damage(cell))
