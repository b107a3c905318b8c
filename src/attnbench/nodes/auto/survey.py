"""One pass that measures each layer's rough kernels, and how much of a layer's error reaches the model's output.

Most of an error stays in its own row. So each layer passes its rough output on in rows that no other layer uses, and
the model's error at their places in the latent is that layer's. Rows that no layer uses show what is common to all.
"""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from ...catalogue.kernels.record import UnsupportedError
from ...measure.judge import limits_for
from ...measure.spot_check import ALL_ROWS, SpotChecks
from ..describe import AttentionCall
from ..host import outside_memory_plan, raise_if_cancelled
from .budget import Degree, ErrorBudget, LayerCosts
from .call_site import Site
from .pass_inputs import PassInputs
from .row_layout import rows_of_latent
from .trials import leave_out, timed_attend

if TYPE_CHECKING:
    from torch import Tensor

_SURVEYED_ROWS = 256
_SPARE_PLACES = 4
_SURVEY_HEAD_START_MS = 0.5
_LEAST_SAVING = 0.1  # of the dense kernel's time
_HOPELESS = 2.0  # times the dense kernel's time; such a degree is not tried in the other layers
_USUAL_WEIGHTS = 0.25  # their sum, where rows cannot be found in the latent; the check of a whole pass corrects it
_LEAST_OVER_FLOOR = 0.05  # less than this share of the common error cannot be told from none


def pass_error(inputs: PassInputs, exact: Tensor, output: Tensor) -> float:
    """ComfyUI returns the latent less the model's scaled output. Sound is a small part of that, so it counts alone."""
    streams = zip(inputs.streams(output - exact), inputs.streams(inputs.latent - exact), strict=True)
    return max(float(wrong.norm() / (size.norm() + 1e-12)) for wrong, size in streams)


class Survey:
    def __init__(self, sites: Mapping[int, Site], inputs: PassInputs) -> None:
        """`sites` has the layers that a rough kernel may serve."""
        self._sites, self._inputs, self._places = sites, inputs, {layer: at for at, layer in enumerate(sites)}
        shape = inputs.stream_shapes()[0]
        rows = math.prod({rows_of_latent(shape, site.layout.patch) for site in sites.values() if site.layout.patch})
        self._period = next(n for n in itertools.count(len(sites) + _SPARE_PLACES) if math.gcd(n, rows) == 1)
        with outside_memory_plan():
            self._checks: SpotChecks[str] = SpotChecks(inputs.latent.device)
        self._degrees: dict[int, list[Degree]] = {}  # the first one's rows were passed on
        self._warm: set[tuple[Site, str]] = set()
        self._failed: set[tuple[Site, str]] = set()
        self.was_short_of_memory = False

    def around(self, layer: int, site: Site, call: AttentionCall, serve: Callable[[], Any]) -> Any:
        """It holds one output at a time, as serving does."""
        if self._sites.get(layer) is not site:
            return serve()
        first = site.layout.first_rows
        rows = slice(first + self._places[layer], first + site.picture_rows, self._period)
        with outside_memory_plan():
            kept = self._try_degrees(layer, site, call.unpacked(empties_containers=False), rows)
        if site.tightness:
            site.machine.give_memory_back()
        returned = serve()
        if kept is not None:
            call.by_heads(returned)[:, :, rows] = kept
        return returned

    def _try_degrees(self, layer: int, site: Site, call: AttentionCall, rows: slice) -> Tensor | None:
        degrees, kept = self._degrees.setdefault(layer, []), None
        dense_ms = site.kind.call_ms * (site.case.seq / site.kind.seq) ** 2
        for key in site.rough:
            raise_if_cancelled()
            if (site, key) not in self._failed and (found := self._measure(site, key, call, rows)):
                ms, error, own_rows = found
                if ms <= (1 - _LEAST_SAVING) * dense_ms:
                    degrees.append(Degree(key, dense_ms - ms, error))
                    kept = own_rows if kept is None else kept
                elif ms > _HOPELESS * dense_ms:
                    self._failed.add((site, key))
        return kept

    def _measure(self, site: Site, key: str, call: AttentionCall, rows: slice) -> tuple[float, float, Tensor] | None:
        try:
            if (site, key) not in self._warm:
                self._warm.add((site, key))
                site.attend(key, call, is_trial=True)
            output, ms, _ = timed_attend(site, key, call, _SURVEY_HEAD_START_MS)
            how = site.comparison._replace(rows=_SURVEYED_ROWS)
            # A group gets no slack here, so that later generations stay well clear of its limit.
            limits = site.limits_of(key, math.inf)._replace(row_rel_l2=limits_for(site.backends[key].precision).rel_l2)
            self._checks.compare(key, limits, how, call.operands(), output, 0)
            spot = self._checks.judge()[-1][1]
            return None if spot.fault else (ms, spot.errors[ALL_ROWS], output[:, :, rows].clone())
        except UnsupportedError:
            pass
        except Exception as error:
            self.was_short_of_memory |= leave_out(site, key, error)
        self._failed.add((site, key))
        return None

    def budget(self, exact: Tensor, output: Tensor) -> ErrorBudget:
        """Take the outputs of an exact pass, and of the one that was surveyed."""
        size, wrong = (self._inputs.streams(exact - other)[0].square() for other in (self._inputs.latent, output))
        squares = wrong.mean((0, 1)) / (size.mean() + 1e-12)
        mapped = {site for site in self._sites.values() if site.layout.patch and site.picture_rows >= self._period}
        by_site = {site: self._by_place(site, squares) for site in mapped}
        floor = min((statistics.mean(own[len(self._sites) :]) for own in by_site.values()), default=0.0)
        layers = []
        for layer, degrees in self._degrees.items():
            if degrees and (own := by_site.get(self._sites[layer])):
                caused = max(own[self._places[layer]] - floor, _LEAST_OVER_FLOOR * floor)
                layers.append(LayerCosts(layer, caused / (degrees[0].error ** 2 + 1e-12), degrees))
            elif degrees:
                layers.append(LayerCosts(layer, _USUAL_WEIGHTS / len(self._sites), degrees))
        return ErrorBudget(layers, math.sqrt(floor), pass_error(self._inputs, exact, output))

    def _by_place(self, site: Site, squares: Tensor) -> list[float]:
        """Give the mean square at each place in the period. Where unnamed rows lie shows in the spare places."""
        import torch

        marked, period = site.picture_rows, self._period
        frames = squares.reshape(-1, *squares.shape[-2:])
        by_row = torch.nn.functional.avg_pool2d(frames, site.layout.patch, ceil_mode=True).flatten().cpu()
        readings = [
            [float(by_row[start + place : start + marked : period].mean()) for place in range(period)]
            for start in (0, len(by_row) - marked)
        ]
        return min(readings, key=lambda means: sum(means[len(self._sites) :]))
