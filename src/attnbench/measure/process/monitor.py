"""Watching the card during a run. It lives in the supervisor, so it never takes the worker's interpreter lock."""

import contextlib
import dataclasses
import itertools
import statistics
import threading
import time
from collections.abc import Iterator, Sequence

from ...base.text import JsonDict
from ...results.cells import TimedCell
from .messages import Disturbed, Finished
from .sensors import BUSY_PERCENT, NvmlSensor, Reading, SmiSensor

THROTTLE_REASONS = {
    0x4: "power_cap",
    0x8: "hardware_slowdown",
    0x20: "software_thermal",
    0x40: "hardware_thermal",
    0x80: "power_brake",
}
_HEAT_AND_BRAKE = 0x8 | 0x20 | 0x40 | 0x80
_CAPPED_CLOCK_SHARE = 0.7
_HOT_CLOCK_SHARE = 0.9
_SHARING_LAG_S = 1.3  # NVML showed another program about 1.1 s after it began


class Monitor:
    def __init__(self, uuid: str | None, card_name: str = "") -> None:
        """torch gives no UUID before 2.5."""
        self.readings: list[Reading] = []
        self.own_pids: set[int] = set()
        self.idle_load: float | None = None
        self._stop, self._has_reading = threading.Event(), threading.Event()
        self._sensor: NvmlSensor | SmiSensor | None = None
        self._top_clock = 0.0
        self._shared_at: list[float] = []
        self._can_see_sharing = False
        self._unsettled: list[Finished] = []
        for sensor_type in (NvmlSensor, SmiSensor):
            if (uuid or card_name) and not self._sensor:
                with contextlib.suppress(Exception):  # the run goes on without it
                    self._sensor = sensor_type(uuid, card_name, self.own_pids)
        if self._sensor:
            threading.Thread(target=self._watch, args=(self._sensor,), daemon=True).start()

    def _watch(self, sensor: NvmlSensor | SmiSensor) -> None:
        for reading in sensor.readings(self._stop):
            self.readings.append(reading)
            self._top_clock = max(self._top_clock, reading.clock_mhz or 0)
            self._can_see_sharing |= reading.shared is not None
            if reading.shared:
                self._shared_at.append(reading.time)
            self._has_reading.set()

    def constants(self) -> JsonDict:
        if self._sensor is None:
            return {"driver": None, "power_limit_w": None, "vram_monitor": None}
        return {**self._sensor.constants(), "vram_monitor": self._sensor.name}

    def note_idle_load(self) -> None:
        """Call before any kernel has run: whatever load there is belongs to another program."""
        if self._sensor and self._has_reading.wait(2):
            loads = [0 if r.is_resting else r.load_percent for r in self.readings if r.load_percent is not None]
            self.idle_load = statistics.median(loads) if loads else None

    @property
    def was_busy_at_start(self) -> bool:
        return (self.idle_load or 0) >= BUSY_PERCENT

    def _since(self, start: float) -> list[Reading]:
        """Begin a little earlier, since a short cell may have no reading of its own."""
        return list(itertools.takewhile(lambda reading: reading.time >= start - 0.5, reversed(self.readings)))

    def _during(self, windows: Sequence[Sequence[float]]) -> list[Reading]:
        recent = self._since(windows[0][0])
        inside = [r for r in recent if any(start <= r.time <= end for start, end in windows)]
        return inside or sorted(recent, key=lambda reading: abs(reading.time - windows[-1][1]))[:1]

    def _was_throttled(self, reasons: Sequence[str], clock_mhz: int | None, start: float) -> bool:
        """Every card meets its power cap, and may flag heat for a moment. Neither matters at full clock."""
        share = clock_mhz / self._top_clock if clock_mhz else 1.0
        if not set(reasons) - {"power_cap"}:
            return bool(reasons) and share < _CAPPED_CLOCK_SHARE
        # A card that was hot from the start has never shown its full clock.
        hot = [bool((reading.reasons or 0) & _HEAT_AND_BRAKE) for reading in self._since(start)]
        return share < _HOT_CLOCK_SHARE or sum(hot) > max(1, len(hot) / 2)

    def _was_shared(self, finished: Finished) -> bool:
        return any(start <= at <= end + _SHARING_LAG_S for start, end in finished.windows for at in self._shared_at)

    def late_warnings(self, waits: bool = False) -> Iterator[Disturbed]:
        """Mark the cells that `annotate` passed before the driver could tell. Give `waits` after the last cell."""
        while self._unsettled:
            finished = self._unsettled[0]
            wait_s = finished.windows[-1][1] + _SHARING_LAG_S - time.time()
            if wait_s > 0 and not (waits and self._can_see_sharing):
                return
            time.sleep(max(wait_s, 0))
            del self._unsettled[0]
            if self._was_shared(finished):
                yield Disturbed(finished.row, finished.key)

    def forget_cells(self) -> None:
        self._unsettled.clear()

    def annotate(self, finished: Finished) -> TimedCell:
        """Add to its cell what the card did while it was timed."""
        cell, readings = finished.outcome, self._during(finished.windows)
        assert isinstance(cell, TimedCell)

        def values(name: str) -> list[float]:
            return [value for reading in readings if (value := getattr(reading, name)) is not None]

        def median(name: str) -> int | None:
            return round(statistics.median(values(name))) if values(name) else None

        reasons = [name for bit, name in THROTTLE_REASONS.items() if any(int(r) & bit for r in values("reasons"))]
        clock_mhz, warnings = median("clock_mhz"), cell.warnings
        if self._was_throttled(reasons, clock_mhz, finished.windows[0][0]):
            warnings += ("throttled",)
        if self.was_busy_at_start or self._was_shared(finished):
            warnings += ("gpu_busy",)
        else:
            self._unsettled.append(finished)
        return dataclasses.replace(
            cell,
            peak_vram_mib=round(max(values("used_mib"))) if values("used_mib") else cell.peak_vram_mib,
            clock_mhz=clock_mhz,
            power_w=median("power_w"),
            temperature_c=median("temperature_c"),
            throttle_reasons=tuple(reasons) if values("reasons") else None,
            warnings=warnings,
        )

    def close(self) -> None:
        self._stop.set()
        if self._sensor:
            self._sensor.close()
