"""Reading a card's state, through NVML or nvidia-smi. What cannot be read is None."""

import dataclasses
import importlib
import os
import shutil
import subprocess
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from ...base.text import JsonDict
from ...base.units import MIB
from .child import kill_child, start_child

BUSY_PERCENT = 20
_RESTING_FROM_STATE = 5  # P0 is the quickest
_UNKNOWN_STATE = 32
_IDLE_REASON = 0x1


@dataclass(frozen=True)
class Reading:
    time: float
    used_mib: float | None = None
    clock_mhz: float | None = None
    power_w: float | None = None
    temperature_c: float | None = None
    load_percent: float | None = None
    reasons: int | None = None
    shared: bool | None = None  # another process is running work on the card
    state: float | None = None

    @property
    def is_resting(self) -> bool:
        """At its idle clocks a card that only draws the desktop shows a load of 30% or more."""
        return (self.state or 0) >= _RESTING_FROM_STATE or bool((self.reasons or 0) & _IDLE_REASON)


def _uuid_forms(uuid: str) -> list[str]:
    bare = uuid.removeprefix("GPU-").removeprefix("MIG-")
    return [f"GPU-{bare}", f"MIG-{bare}"]


class NvmlSensor:
    """Finds the card by UUID, or by a name that only it has. NVML ignores CUDA_VISIBLE_DEVICES, so never by index."""

    name = "pynvml"

    def __init__(self, uuid: str | None, card_name: str, own_pids: set[int]) -> None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            self._nvml = importlib.import_module("pynvml")
        self._nvml.nvmlInit()
        if uuid:
            handles = (self._ask("nvmlDeviceGetHandleByUUID", form) for form in _uuid_forms(uuid))
            self._handle = next(handle for handle in handles if handle is not None)
        else:
            cards = map(self._nvml.nvmlDeviceGetHandleByIndex, range(self._nvml.nvmlDeviceGetCount()))
            (self._handle,) = (c for c in cards if self._ask("nvmlDeviceGetName", c, then=os.fsdecode) == card_name)
        self._own_pids = own_pids

    def _ask(self, function: str, *args: Any, then: Callable[[Any], Any] = lambda value: value) -> Any:
        try:
            return then(getattr(self._nvml, function)(*args))
        except Exception:  # it is not supported or not allowed, NVML is older, or the card is lost
            return None

    def constants(self) -> JsonDict:
        return {
            "driver": self._ask("nvmlSystemGetDriverVersion", then=os.fsdecode),
            "power_limit_w": self._ask("nvmlDeviceGetEnforcedPowerLimit", self._handle, then=lambda mw: mw / 1000),
        }

    def _is_shared(self, since: float) -> bool | None:
        loads = self._ask("nvmlDeviceGetProcessUtilization", self._handle, int(since * 1e6))
        if loads is None:
            return None
        others = {load.pid for load in loads if BUSY_PERCENT <= load.smUtil <= 100} - self._own_pids
        listed = {process.pid for process in self._ask("nvmlDeviceGetComputeRunningProcesses", self._handle) or ()}
        # In a container NVML gives the host's process ids, so one unknown busy process may be our worker.
        return len(others) > (0 if listed & self._own_pids else 1)

    def readings(self, stop: threading.Event) -> Iterator[Reading]:
        card, shared, shared_at, rested_at = self._handle, None, 0.0, 0.0
        while not stop.is_set():
            reasons = self._ask("nvmlDeviceGetCurrentClocksEventReasons", card)
            reading = Reading(
                time.time(),
                self._ask("nvmlDeviceGetMemoryInfo", card, then=lambda memory: memory.used / MIB),
                self._ask("nvmlDeviceGetClockInfo", card, 1),  # the multiprocessors' clock
                self._ask("nvmlDeviceGetPowerUsage", card, then=lambda milliwatts: milliwatts / 1000),
                self._ask("nvmlDeviceGetTemperature", card, 0),
                self._ask("nvmlDeviceGetUtilizationRates", card, then=lambda rates: rates.gpu),
                self._ask("nvmlDeviceGetCurrentClocksThrottleReasons", card) if reasons is None else reasons,
                state=self._ask("nvmlDeviceGetPerformanceState", card, then=lambda state: state % _UNKNOWN_STATE),
            )
            if reading.is_resting:
                shared, rested_at = None, reading.time
            elif reading.time - shared_at > 0.25:
                shared, shared_at = self._is_shared(max(rested_at, reading.time - 1)), reading.time
            yield dataclasses.replace(reading, shared=shared)
            stop.wait(0.05)

    def close(self) -> None:
        """NVML holds nothing that outlives this process."""


def _smi_number(text: str) -> float | None:
    try:
        return int(text, 16) if text.startswith("0x") else float(text.removeprefix("P"))
    except ValueError:  # [N/A], [Not Supported]
        return None


def ask_nvidia_smi(fields: str, *options: str) -> list[list[str]]:
    """Return a list of values for each card, or nothing if nvidia-smi is absent or refuses."""
    program = shutil.which("nvidia-smi")
    try:
        command = [program or "nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader,nounits", *options]
        answer = subprocess.run(command, capture_output=True, timeout=10, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    lines = [[value.strip() for value in line.split(",")] for line in answer.decode("utf-8", "replace").splitlines()]
    return [values for values in lines if len(values) == len(fields.split(","))]


class SmiSensor:
    """Reads one nvidia-smi that keeps printing, since starting one for each reading would disturb the timing."""

    name = "nvidia-smi"
    _FIELDS = "memory.used,clocks.sm,power.draw,temperature.gpu,utilization.gpu"

    def __init__(self, uuid: str | None, card_name: str, own_pids: set[int]) -> None:
        (known,) = [uuid] if uuid else [found for found, name in ask_nvidia_smi("uuid,name") if name == card_name]
        self._card = ("-i", _uuid_forms(known)[0])
        self._driver, self._power_limit = ask_nvidia_smi("driver_version,enforced.power.limit", *self._card)[0]
        spellings = ("clocks_event_reasons.active", "clocks_throttle_reasons.active")
        reasons = next((field for field in spellings if ask_nvidia_smi(field, *self._card)), "name")  # reads as None
        fields = f"{self._FIELDS},{reasons},pstate"
        query = [f"--query-gpu={fields}", "--format=csv,noheader,nounits", *self._card, "-lms", "200"]
        self._process = start_child(
            [shutil.which("nvidia-smi") or "nvidia-smi", *query],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )

    def constants(self) -> JsonDict:
        return {"driver": self._driver, "power_limit_w": _smi_number(self._power_limit)}

    def readings(self, stop: threading.Event) -> Iterator[Reading]:
        assert self._process.stdout
        with self._process.stdout as lines:
            for line in lines:
                values = [_smi_number(value.strip()) for value in line.decode("utf-8", "replace").split(",")]
                used, clock, power, temperature, load, reasons, state = (values + [None] * 7)[:7]
                bits = None if reasons is None else int(reasons)
                yield Reading(time.time(), used, clock, power, temperature, load, bits, state=state)

    def close(self) -> None:
        kill_child(self._process)
