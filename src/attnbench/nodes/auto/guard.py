"""Checking the calls of one sampling. Most checks are read later, so that the host need not wait for the card."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, Any, NamedTuple

from ...catalogue.kernels.record import Backend
from ...measure.judge import Fault
from ...measure.spot_check import SpotChecks
from ..describe import AttentionCall
from ..host import outside_memory_plan
from .call_site import Site

if TYPE_CHECKING:
    from torch import Tensor

_COMPARED_EVERY = 7  # passes; an odd number reaches the positive and the negative prompt's
_READ_EVERY_S = 2.0


class CallPlace(NamedTuple):
    pass_number: int
    layer: int
    key: str


class LateFault(NamedTuple):
    place: CallPlace
    fault: Fault


class LateFaultError(Exception):
    """The model has gone on with a bad output, and may have cached it. So the sampling must start again."""

    def __init__(self, found: LateFault) -> None:
        super().__init__(found.fault.text)
        self.found = found


class Guard:
    def __init__(self, device: Any, suspect: LateFault | None) -> None:
        """With a `suspect` from an earlier attempt, each call is judged before the model sees it."""
        with outside_memory_plan():
            self._checks: SpotChecks[tuple[CallPlace, Site]] = SpotChecks(device)
        self._suspect, self._read_at = suspect, time.perf_counter()
        self._late: LateFault | None = None
        self.largest_errors: dict[tuple[Site, str], float] = {}
        self._compared: set[tuple[Site, str]] = set()

    def fault_in(
        self, place: CallPlace, site: Site, call: AttentionCall, output: Tensor, turn: int, is_thorough: bool
    ) -> Fault | None:
        """Check one call. Its fault is returned only where it is judged at once."""
        if self._suspect and self._suspect.place == place:
            return self._suspect.fault
        backend, is_first = site.backends[place.key], (site, place.key) not in self._compared
        if is_thorough or is_first or backend.density or (turn + place.layer) % _COMPARED_EVERY == 0:
            self._compared.add((site, place.key))
            with outside_memory_plan():
                operands, groups = call.operands(), site.check_groups
                self._checks.compare((place, site), backend.precision, site.case, operands, output, groups, turn)
        elif backend.precision != "exact":
            self._checks.scan((place, site), output)
        else:
            return None
        return self._read(place) if self.waits_for(backend, is_thorough) else None

    def waits_for(self, backend: Backend, is_thorough: bool) -> bool:
        """Waiting keeps ComfyUI from fetching the next weights, so it is only for calls that may well fail."""
        return bool(is_thorough or self._suspect or backend.density)

    def _read(self, current: CallPlace | None) -> Fault | None:
        """Return the fault of the current call, which can still be made again."""
        self._read_at = time.perf_counter()
        for (place, site), judgement in self._checks.judge():
            if judgement.fault and place == current:
                return judgement.fault
            if judgement.fault:
                self._late = self._late or LateFault(place, judgement.fault)
            elif judgement.rel_l2 is not None:
                name = (site, place.key)
                self.largest_errors[name] = max(judgement.rel_l2, self.largest_errors.get(name, 0.0))
        return None

    def raise_late_fault(self, must_read: bool) -> None:
        """Call this between passes: inside one, another node might catch the error and go on."""
        if must_read or time.perf_counter() - self._read_at >= _READ_EVERY_S:
            self._read(None)
        if self._late:
            raise LateFaultError(self._late)
