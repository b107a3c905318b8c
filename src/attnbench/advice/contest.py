"""The ways to serve a generation, Attention Auto among them: which one wins, and which cells leave that in doubt."""

import collections
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..catalogue.case import Case
from ..catalogue.comfyui.routing import Route, Setting
from ..catalogue.kernels.record import is_trusted_with
from ..catalogue.kernels.registry import BACKENDS, makes_modes_needless
from ..catalogue.limits import TINY_FLOPS
from ..results.cells import TimedCell
from ..results.result import Row
from .options import Option, StageLoad, add_up, needed_mib
from .winner import Candidate, Ties

_SMALL_PART = 0.1  # a cell with less than this share of an option's doubt does not count
ROUTING_MS = 0.04  # the host's time to hand a call to a kernel of ours
CALL_TIES = Ties(0.03)
_NODE_EFFORT = (5, 0)  # more than any setting of ComfyUI's own


@dataclass(frozen=True)
class Way:
    option: Option
    routes: Sequence[Route]  # one for each row
    candidate: Candidate


@dataclass(frozen=True)
class Contest:
    rows: Sequence[Row]
    settings: Sequence[Way]  # those that work, and that ComfyUI offers
    node: Way | None  # Attention Auto
    ties: Ties

    @functools.cached_property
    def best(self) -> Way | None:
        """The best way without our node."""
        ways = {way.candidate.name: way for way in self.settings}
        return ways.get(self.ties.winner(way.candidate for way in self.settings))

    @functools.cached_property
    def leading_node(self) -> Way | None:
        best = self.best
        return self.node if self.node and best and self.ties.beats(self.node.candidate, best.candidate) else None

    def _close_pairs(self) -> Iterator[tuple[Way, Way]]:
        best, node = self.best, self.leading_node
        pairs: list[tuple[Way | None, Way | None]] = [(best, rival) for rival in self.settings]
        pairs += [(node, rival) for rival in self.settings] if node else [(best, self.node)]
        for own, rival in pairs:
            if own and rival and self.ties.could_replace(rival.candidate, own.candidate):
                yield own, rival

    def _cells_behind(self, way: Way, other: Way) -> Iterator[tuple[Row, str]]:
        """Yield the cells that most of the doubt in its time comes from. A cell that both use moves both alike."""
        for row, route, others in zip(self.rows, way.routes, other.routes, strict=True):
            cell = row.cells[route.backend]
            if route.backend == others.backend or not isinstance(cell, TimedCell):
                continue
            if row.case.calls * cell.card_ms * cell.doubt / 1000 >= _SMALL_PART * way.option.doubt_s:
                yield from ((source, route.backend) for source in row.sources[route.backend])

    def doubtful_cells(self) -> list[tuple[Row, str]]:
        """Name the measured cells whose intervals could change the answer, and the skipped ones that it rests on."""
        pairs = [pair for own, rival in self._close_pairs() for pair in ((own, rival), (rival, own))]
        doubtful = [cell for pair in pairs for cell in self._cells_behind(*pair)]
        return doubtful + [(row.sources[key][0], key) for row, key in self.skipped_cells()]

    def skipped_cells(self) -> list[tuple[Row, str]]:
        """The answer uses these kernels on these rows, though the run neither timed nor checked them there."""
        return [
            (row, route.backend)
            for way in filter(None, (self.best, self.leading_node))
            for row, route in zip(self.rows, way.routes, strict=True)
            if isinstance(cell := row.cells[route.backend], TimedCell) and cell.was_skipped
        ]


@functools.lru_cache(maxsize=1024)  # every file is asked about the same calls
def _coarseness_of_kernels(case: Case) -> dict[str, int]:
    """Rate the kernels that the node would try: 1 if exact, 2 if 8-bit. It holds SDPA to one kernel."""
    levels = {"exact": 1, "8-bit": 2} if case.low_precision else {"exact": 1}
    return {
        key: levels[backend.precision]
        for key, backend in BACKENDS.items()
        if backend.precision in levels and key != "sdpa" and not backend.density and is_trusted_with(backend, case)
    }


def _kernels_for(row: Row, room_mib: float | None) -> tuple[str, str]:
    """Return the best of the exact kernels, and the best of all. The node goes by the card's time alone."""
    timed, default = row.timed(), row.defaults.kernel
    coarseness = _coarseness_of_kernels(row.case) if row.case.flops >= TINY_FLOPS else {}
    candidates = [Candidate(default, timed[default].card_ms, effort=(0,))]
    for key in filter(coarseness.__contains__, timed):
        cell, dispatcher = timed[key], timed.get(BACKENDS[key].mode_of)
        is_tried = not (dispatcher and makes_modes_needless(dispatcher.ran))
        if is_tried and (room_mib is None or needed_mib(key, row, cell) <= room_mib):
            candidates.append(Candidate(key, cell.card_ms, effort=(coarseness[key],)))
    return CALL_TIES.winner(one for one in candidates if one.effort < (2,)), CALL_TIES.winner(candidates)


def _plan(loads: Sequence[StageLoad], keys: Sequence[str], room_mib: float | None) -> Way:
    work: dict[str, float] = collections.defaultdict(float)
    for row, key in zip((row for load in loads for row in load.rows), keys, strict=True):
        work[key] += row.case.flops * row.case.calls
    routes = list(map(Route, keys))
    option = add_up(max(work, key=work.__getitem__), Setting("auto"), loads, routes, room_mib)
    return Way(option, routes, option.as_candidate(_NODE_EFFORT))


def node_plan(loads: Sequence[StageLoad], room_mib: float | None, rest_s: float) -> Way:
    """The option's backend is the kernel that does most of the work. The default must have a time on every row.

    As in the node, 8-bit kernels must beat the best exact ones.
    """
    routed = [dataclasses.replace(load, routing_ms=ROUTING_MS) for load in loads]
    exact_keys, mixed_keys = zip(*(_kernels_for(row, room_mib) for load in loads for row in load.rows), strict=True)
    exact = _plan(routed, exact_keys, room_mib)
    if mixed_keys == exact_keys:
        return exact
    mixed = _plan(routed, mixed_keys, room_mib)
    return mixed if Ties(0.01, rest_s).beats(mixed.candidate, exact.candidate) else exact
