"""What Attention Auto would do at its default quality: a kernel for each kind of call, with or without a switch."""

import collections
import dataclasses
from collections.abc import Sequence

from ..backends.record import is_trusted_with
from ..backends.registry import BACKENDS
from ..policy.attention import Route
from ..results.result import Row
from .contest import Way
from .options import Option, StageLoad, add_up, needed_mib
from .ties import Ties

AUTO_SETTING = 'node "Attention Auto"'
ROUTING_MS = 0.04  # the host's time to hand a call to a kernel of ours
TIE_OF_CALL = 0.03
_NODE_EFFORT = (5, 0)  # more than any setting of ComfyUI's own


def _may_serve(key: str, row: Row, exact_only: bool) -> bool:
    """The node holds SDPA to one kernel, and takes none of the user's own."""
    backend = BACKENDS.get(key)
    if backend is None or key == "sdpa" or backend.density or not is_trusted_with(backend, row.case):
        return False
    return backend.precision == "exact" or (backend.precision == "8-bit" and row.case.low_precision and not exact_only)


def _kernel_for(row: Row, exact_only: bool, room_mib: float | None) -> str:
    timed, default = row.timed(), row.defaults.kernel
    costs_ms = {default: max(timed[default].card_ms, timed[default].host_ms)}
    for key, cell in timed.items():
        fits = room_mib is None or needed_mib(key, row, cell) <= room_mib
        if fits and cell.card_ms < timed[default].card_ms and _may_serve(key, row, exact_only):
            costs_ms[key] = max(cell.card_ms, cell.host_ms + ROUTING_MS)

    def coarseness(option: Option) -> tuple[int, ...]:
        return option.backend != default, option.backend != default and BACKENDS[option.backend].precision != "exact"

    options = [Option(key, "", "ok", cost_ms) for key, cost_ms in costs_ms.items()]
    return Ties(TIE_OF_CALL).simplest_of_quickest(options, coarseness).backend


def _plan(loads: Sequence[StageLoad], exact_only: bool, room_mib: float | None) -> Way:
    rows = [row for load in loads for row in load.rows]
    routes = [Route(_kernel_for(row, exact_only, room_mib)) for row in rows]
    work: dict[str, float] = collections.defaultdict(float)
    for row, route in zip(rows, routes, strict=True):
        work[route.backend] += row.case.flops * row.case.calls
    routed = [dataclasses.replace(load, routing_ms=ROUTING_MS) for load in loads]
    return Way(add_up(max(work, key=work.__getitem__), AUTO_SETTING, routed, routes, room_mib), routes, _NODE_EFFORT)


def node_plan(loads: Sequence[StageLoad], room_mib: float | None, rest_s: float) -> Way:
    """Its option's backend is the kernel that does most of the work. The default must have a time on every row.

    As in the node, 8-bit kernels must beat the best exact ones.
    """
    exact, mixed = (_plan(loads, exact_only, room_mib) for exact_only in (True, False))
    return mixed if Ties(0.0, rest_s).beats(mixed.option, exact.option) else exact
