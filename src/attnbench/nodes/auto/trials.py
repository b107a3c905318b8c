"""Trying each kernel on the real tensors of one call. It holds one output at a time, as serving does."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

from ...advice.contest import CALL_TIES
from ...advice.winner import Candidate
from ...diagnosis.rules import is_out_of_memory
from ...measure.device import GpuDevice
from ...measure.environment import brief_error
from ...measure.spot_check import SpotChecks
from ..describe import AttentionCall
from ..host import raise_if_cancelled
from .call_site import Site
from .tuning import COMFY_EXACT, COMFY_FLAG, LeftAlone

if TYPE_CHECKING:
    from torch import Tensor

_HEAD_START_MS = 2.0  # the card waits this long, so that the launch stays out of its time
_MOST_CALLS = 5
_ENOUGH_MS = 50.0
_FAR_BEHIND = 1.3
_HARD_LAYER = 2.0  # within this many times its limit, an approximate kernel loses only this layer, and not the others


class KindTrials:
    """Whole passes have the last word, and count the host's time. So the card's time for a few calls will do here."""

    def __init__(self, site: Site, call: AttentionCall) -> None:
        self._site, self._call = site, call.unpacked(empties_containers=False)
        self._checks: SpotChecks[str] = SpotChecks(site.machine.torch_device)
        self._times_ms: dict[str, float] = {}
        self.was_short_of_memory = False

    def run(self) -> LeftAlone | None:
        """Fill in the site's kind of call, or say why that cannot be done."""
        site, kind = self._site, self._site.kind
        self._try(COMFY_EXACT)
        if COMFY_EXACT not in self._times_ms:
            return LeftAlone("unchecked", kind.left_out[COMFY_EXACT])
        for key in list(site.backends)[1:]:
            self._try(key)
        dense = [key for key in self._times_ms if not site.backends[key].density]
        exact = self._choose([key for key in dense if site.backends[key].precision == "exact"])
        best = self._choose(dense)
        kind.call_ms = self._times_ms[best]
        kind.before = [COMFY_FLAG] if COMFY_FLAG in self._times_ms else []
        kind.exact = [] if exact == COMFY_EXACT else [exact]
        kind.dense = [] if site.backends[best].precision == "exact" else [best]
        sparse = [key for key in self._times_ms if key not in dense and self._choose([key, best]) == key]
        kind.sparse = sorted(sparse, key=self._times_ms.__getitem__)
        return None

    def _coarseness(self, key: str) -> tuple[int, ...]:
        backend = self._site.backends[key]
        return bool(backend.density), backend.coarseness, key not in self._site.functions

    def _choose(self, keys: list[str]) -> str:
        return CALL_TIES.winner(Candidate(key, self._times_ms[key], effort=self._coarseness(key)) for key in keys)

    def _try(self, key: str) -> None:
        raise_if_cancelled()
        try:
            reason = self._measure(key)
        except Exception as error:
            self._site.machine.raise_if_fatal(error, [key])
            reason = brief_error(error)
            if is_out_of_memory(reason):
                reason, self.was_short_of_memory = "the card had too little free memory to try it", True
        if reason:
            self._site.kind.left_out[key] = reason

    def _timed_call(self, key: str) -> tuple[Tensor, float, float]:
        """Return the output, the card's time and the host's."""
        device = self._site.machine.device
        if isinstance(device, GpuDevice):
            device.spin(_HEAD_START_MS)
            start = device.event()
        began = time.perf_counter()
        output = self._site.attend(key, self._call, is_trial=True)
        returned = self._call.as_returned(output)  # for some kernels that is a copy
        host_ms = 1000 * (time.perf_counter() - began)
        if not isinstance(device, GpuDevice):
            return self._call.by_heads(returned), host_ms, host_ms
        end = device.event()
        end.synchronize()
        return self._call.by_heads(returned), start.elapsed_time(end), host_ms

    def _measure(self, key: str) -> str:
        """Return its fault, if it has one. A sparse kernel's error differs by layer, so serving judges it."""
        site, backend = self._site, self._site.backends[key]
        output, first_ms, host_ms = self._timed_call(key)
        if backend.density:
            self._checks.scan(key, output)
        else:
            self._checks.compare(key, backend.precision, site.case, self._call.operands(), output, site.check_groups, 0)
        del output
        fault = self._checks.judge()[-1][1].fault
        if fault and not (backend.precision != "exact" and fault.value < _HARD_LAYER * fault.limit):
            return fault.text
        samples = [first_ms] if host_ms < 0.05 * first_ms else []  # a slow launch may have compiled something
        rivals = [ms for rival, ms in self._times_ms.items() if self._coarseness(rival) <= self._coarseness(key)]
        to_beat_ms = _FAR_BEHIND * min(rivals, default=first_ms)
        while not samples or (len(samples) < _MOST_CALLS and sum(samples) < _ENOUGH_MS and min(samples) < to_beat_ms):
            samples.append(self._timed_call(key)[1])
        self._times_ms[key] = sum(samples) / len(samples)
        return ""
