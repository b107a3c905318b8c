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
from .call_site import Site, is_rough, split_key
from .tuning import COMFY_EXACT, COMFY_FLAG, LeftAlone

if TYPE_CHECKING:
    from torch import Tensor

_HEAD_START_MS = 2.0  # the card waits this long, so that the launch stays out of its time
_MOST_CALLS = 5
_ENOUGH_MS = 50.0
_FAR_BEHIND = 1.3
_HARD_LAYER = 2.0  # within this many times its limit, an approximate kernel loses only this layer, and not the others


def leave_out(site: Site, key: str, error: Exception) -> bool:
    """Note why a kernel's trial raised, unless the generation cannot go on. Return whether memory was short."""
    site.machine.raise_if_fatal(error, [split_key(key)[0]])
    reason = brief_error(error)
    is_short = is_out_of_memory(reason)
    site.kind.left_out[key] = "the card had too little free memory to try it" if is_short else reason
    return is_short


def timed_attend(
    site: Site, key: str, call: AttentionCall, head_start_ms: float = _HEAD_START_MS
) -> tuple[Tensor, float, float]:
    """Return the output, the card's time and the host's."""
    device = site.machine.device
    if isinstance(device, GpuDevice):
        device.spin(head_start_ms)
        start = device.event()
    began = time.perf_counter()
    returned = call.as_returned(site.attend(key, call, is_trial=True))  # for some kernels that is a copy
    host_ms = 1000 * (time.perf_counter() - began)
    if not isinstance(device, GpuDevice):
        return call.by_heads(returned), host_ms, host_ms
    end = device.event()
    end.synchronize()
    return call.by_heads(returned), start.elapsed_time(end), host_ms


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
        for key, backend in list(site.backends.items())[1:]:
            if key == COMFY_FLAG or not is_rough(backend):
                self._try(key)
        dense = [key for key in self._times_ms if not is_rough(site.backends[key])]
        exact = self._choose([key for key in dense if site.backends[key].precision == "exact"])
        kind.call_ms = self._times_ms[self._choose(dense)]
        kind.before = [COMFY_FLAG] if COMFY_FLAG in self._times_ms else []
        kind.exact = [] if exact == COMFY_EXACT else [exact]
        kind.has_rough = bool(site.rough)
        while site.backends[quickest := self._choose(dense)].precision != "exact":
            kind.dense.append(quickest)
            dense.remove(quickest)
        return None

    def _coarseness(self, key: str) -> tuple[int, ...]:
        return self._site.backends[key].coarseness, key not in self._site.functions

    def _choose(self, keys: list[str]) -> str:
        return CALL_TIES.winner(Candidate(key, self._times_ms[key], effort=self._coarseness(key)) for key in keys)

    def _try(self, key: str) -> None:
        raise_if_cancelled()
        try:
            if reason := self._measure(key):
                self._site.kind.left_out[key] = reason
        except Exception as error:
            self.was_short_of_memory |= leave_out(self._site, key, error)

    def _measure(self, key: str) -> str:
        """Return its fault, if it has one."""
        site, backend = self._site, self._site.backends[key]
        output, first_ms, host_ms = timed_attend(site, key, self._call)
        self._checks.compare(key, site.limits_of(key), site.comparison, self._call.operands(), output, 0)
        del output
        fault = self._checks.judge()[-1][1].fault
        if fault and not (backend.precision != "exact" and fault.value < _HARD_LAYER * fault.limit):
            return fault.text
        samples = [first_ms] if host_ms < 0.05 * first_ms else []  # a slow launch may have compiled something
        rivals = [ms for rival, ms in self._times_ms.items() if self._coarseness(rival) <= self._coarseness(key)]
        to_beat_ms = _FAR_BEHIND * min(rivals, default=first_ms)
        while not samples or (len(samples) < _MOST_CALLS and sum(samples) < _ENOUGH_MS and min(samples) < to_beat_ms):
            samples.append(timed_attend(site, key, self._call)[1])
        self._times_ms[key] = sum(samples) / len(samples)
        return ""
