"""Checking the calls of one sampling. Most checks are read later, so that the host need not wait for the card."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from ...measure.judge import Fault
from ...measure.spot_check import ALL_ROWS, SpotChecks
from ..describe import AttentionCall
from ..host import outside_memory_plan
from .call_site import Site

if TYPE_CHECKING:
    from torch import Tensor

_COMPARED_EVERY = 7  # passes; an odd number reaches the positive and the negative prompt's
_READ_EVERY_S = 2.0
# Judging a call at once keeps ComfyUI from fetching the next weights, so that is only for calls that may well fail.
Care = Literal["usual", "compared", "at_once"]


class CallPlace(NamedTuple):
    pass_number: int
    layer: int
    key: str


class ComparedCall(NamedTuple):
    place: CallPlace
    site: Site
    errors: dict[str, float]  # by group of rows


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
        self.findings: dict[int, ComparedCall] = {}  # by layer: its last comparison that passed
        self._compared: set[tuple[Site, str]] = set()

    def fault_in(
        self,
        place: CallPlace,
        site: Site,
        call: AttentionCall,
        output: Tensor,
        turn: int,
        care: Care,
        surveyed_error: float,
    ) -> Fault | None:
        """Check one call. Its fault is returned only where it is judged at once."""
        if self._suspect and self._suspect.place == place:
            return self._suspect.fault
        if care != "usual" or (site, place.key) not in self._compared or (turn + place.layer) % _COMPARED_EVERY == 0:
            self._compared.add((site, place.key))
            limits = site.limits_of(place.key, surveyed_error)
            with outside_memory_plan():
                self._checks.compare((place, site), limits, site.comparison, call.operands(), output, turn)
        elif site.backends[place.key].precision != "exact":
            self._checks.scan((place, site), output)
        else:
            return None
        return self._read(place) if self.waits_for(care) else None

    def waits_for(self, care: Care) -> bool:
        return care == "at_once" or bool(self._suspect)

    def _read(self, current: CallPlace | None) -> Fault | None:
        """Return the fault of the current call, which can still be made again."""
        self._read_at = time.perf_counter()
        for (place, site), (fault, errors) in self._checks.judge():
            if fault and place == current:
                return fault
            if fault:
                self._late = self._late or LateFault(place, fault)
            elif errors:
                self.findings[place.layer], name = ComparedCall(place, site, errors), (site, place.key)
                self.largest_errors[name] = max(errors[ALL_ROWS], self.largest_errors.get(name, 0.0))
        return None

    def findings_in(self, pass_number: int) -> list[ComparedCall]:
        return [finding for finding in self.findings.values() if finding.place.pass_number == pass_number]

    def raise_late_fault(self, must_read: bool) -> None:
        """Call this between passes: inside one, another node might catch the error and go on."""
        if must_read or time.perf_counter() - self._read_at >= _READ_EVERY_S:
            self._read(None)
        if self._late:
            raise LateFaultError(self._late)
