"""The ways to serve a generation: which one wins, and which measured cells leave that in doubt."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..catalogue.comfyui.routing import Route
from ..results.cells import TimedCell
from ..results.result import Row
from .options import Option
from .winner import Candidate, Ties

_SMALL_PART = 0.1  # of the doubt in an option's time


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
        """Those from which most of the doubt in its time comes. A cell that both use moves both alike."""
        for row, route, others in zip(self.rows, way.routes, other.routes, strict=True):
            cell = row.cells[route.backend]
            if route.backend == others.backend or not isinstance(cell, TimedCell):
                continue
            if row.case.calls * cell.card_ms * cell.doubt / 1000 >= _SMALL_PART * way.option.doubt_s:
                yield from ((source, route.backend) for source in row.sources[route.backend])

    def doubtful_cells(self) -> list[tuple[Row, str]]:
        """The measured cells whose intervals could change the answer."""
        pairs = [pair for own, rival in self._close_pairs() for pair in ((own, rival), (rival, own))]
        return [cell for pair in pairs for cell in self._cells_behind(*pair)]
