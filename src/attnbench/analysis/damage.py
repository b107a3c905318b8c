"""Figures that cannot all be true. No advice is given from a file that has any."""

from collections.abc import Iterator

from ..measure.limits import ACCURACY_LIMITS, LIMIT_SLACK
from ..results.cells import TimedCell
from ..results.result import Result

_LOOSEST_REL_L2 = ACCURACY_LIMITS["4-bit"].rel_l2 * max(LIMIT_SLACK.values())


def _cell_damage(cell: TimedCell, total_mib: float) -> Iterator[str]:
    # A wall time adds the launch and the wait to the card's time; these bounds are far outside that.
    shortest, longest = (cell.median_ms - 1) / 4, 4 * cell.median_ms + 1
    far = f"far from the {cell.median_ms:g} ms of its samples"
    if cell.queued_ms is not None and not shortest <= cell.queued_ms <= longest:
        yield f"queued_ms is {cell.queued_ms:g}, {far}"
    for name, card_ms in (("gpu_ms", cell.gpu_ms), ("rank_ms", cell.rank_ms)):
        if card_ms and (card_ms > longest or (card_ms < shortest and "host_bound" not in cell.warnings)):
            yield f"{name} is {card_ms:g}, {far}"
    for name, part_ms in (("launch_ms", cell.launch_ms), ("kernel_only_ms", cell.kernel_only_ms)):
        if part_ms and part_ms > longest:
            yield f"{name} is {part_ms:g}, {far}"
    if (cell.extra_vram_mib or 0) > total_mib:
        yield f"extra_vram_mib is {cell.extra_vram_mib:g}, more than the card has"
    if cell.rel_l2 is None or cell.cosine is None or cell.rel_l2 > _LOOSEST_REL_L2 or not 0.8 <= cell.cosine <= 1:
        yield "it is ok, but its accuracy is missing or past every limit"


def damage_in(result: Result) -> Iterator[str]:
    for row in [] if result.is_old else result.rows:
        for key, cell in row.timed().items():
            yield from (f"{row.case.label}, {key}: {fault}" for fault in _cell_damage(cell, result.env["total_mib"]))
