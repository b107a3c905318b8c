"""What Attention Auto would do at its default quality: a kernel for each kind of call, with or without a switch."""

import collections
import dataclasses
import functools
from collections.abc import Sequence

from ..catalogue.case import Case
from ..catalogue.comfyui.routing import Route, Setting
from ..catalogue.kernels.record import is_trusted_with
from ..catalogue.kernels.registry import BACKENDS
from ..results.result import Row
from .contest import Way
from .options import StageLoad, add_up, needed_mib
from .winner import Candidate, Ties

ROUTING_MS = 0.04  # the host's time to hand a call to a kernel of ours
CALL_TIES = Ties(0.03)
_NODE_EFFORT = (5, 0)  # more than any setting of ComfyUI's own


@functools.lru_cache(maxsize=1024)  # every file is asked about the same calls
def _coarseness_of_kernels(case: Case) -> dict[str, int]:
    """Those that the node would try: 1 if exact, 2 if 8-bit. It holds SDPA to one kernel, and takes no user's own."""
    levels = {"exact": 1, "8-bit": 2} if case.low_precision else {"exact": 1}
    return {
        key: levels[backend.precision]
        for key, backend in BACKENDS.items()
        if backend.precision in levels and key != "sdpa" and not backend.density and is_trusted_with(backend, case)
    }


def _kernels_for(row: Row, room_mib: float | None) -> tuple[str, str]:
    """Return the best of the exact kernels, and the best of all."""
    timed, default = row.timed(), row.defaults.kernel
    coarseness, default_ms = _coarseness_of_kernels(row.case), timed[default].card_ms
    candidates = [Candidate(default, max(default_ms, timed[default].host_ms), effort=(0,))]
    for key, cell in timed.items():
        is_quicker = key in coarseness and cell.card_ms < default_ms
        if is_quicker and (room_mib is None or needed_mib(key, row, cell) <= room_mib):
            candidates.append(Candidate(key, max(cell.card_ms, cell.host_ms + ROUTING_MS), effort=(coarseness[key],)))
    return CALL_TIES.winner(one for one in candidates if one.effort < (2,)), CALL_TIES.winner(candidates)


def _plan(loads: Sequence[StageLoad], keys: Sequence[str], room_mib: float | None) -> Way:
    work: dict[str, float] = collections.defaultdict(float)
    for row, key in zip((row for load in loads for row in load.rows), keys, strict=True):
        work[key] += row.case.flops * row.case.calls
    routes = list(map(Route, keys))
    option = add_up(max(work, key=work.__getitem__), Setting("auto"), loads, routes, room_mib)
    return Way(option, routes, option.as_candidate(_NODE_EFFORT))


def node_plan(loads: Sequence[StageLoad], room_mib: float | None, rest_s: float) -> Way:
    """Its option's backend is the kernel that does most of the work. The default must have a time on every row.

    As in the node, 8-bit kernels must beat the best exact ones.
    """
    routed = [dataclasses.replace(load, routing_ms=ROUTING_MS) for load in loads]
    exact_keys, mixed_keys = zip(*(_kernels_for(row, room_mib) for load in loads for row in load.rows), strict=True)
    exact = _plan(routed, exact_keys, room_mib)
    if mixed_keys == exact_keys:
        return exact
    mixed = _plan(routed, mixed_keys, room_mib)
    return mixed if Ties(0.01, rest_s).beats(mixed.candidate, exact.candidate) else exact
