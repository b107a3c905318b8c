"""A GPU on a virtual clock: tensors live on the CPU, and a kernel says how long it takes to launch and to run."""

import types

from attnbench.backends.record import Card
from attnbench.backends.registry import BACKENDS
from attnbench.measure import row, timing
from attnbench.measure.device import CpuDevice, GpuDevice
from attnbench.measure.memory import MemoryPredictor
from attnbench.measure.stopping import Method


class SimulatedGpu(GpuDevice):
    name = "cpu"

    def __init__(self, card=None, budget=2**34):
        self.card, self.budget = card or Card("cuda", (9, 0)), budget
        self.host_ms = self.stream_ms = self.last_load = 0.0

    def work(self, device_ms, launch_ms=0.0):
        self.host_ms += launch_ms
        self.stream_ms = max(self.stream_ms, self.host_ms) + device_ms

    def synchronize(self):
        self.host_ms = max(self.host_ms, self.stream_ms)

    def event(self):
        at = max(self.stream_ms, self.host_ms)
        return types.SimpleNamespace(at=at, query=lambda: self.host_ms >= at, elapsed_time=lambda end: end.at - at)

    def spin(self, milliseconds):
        self.work(milliseconds)

    def rest(self, milliseconds):
        self.work(0)

    def claim_memory(self):
        return self.budget

    def used_mib(self):
        return 1234

    def peak_of(self, function, needed=True):
        return CpuDevice(None).peak_of(function)

    def poison_free_memory(self, output_bytes):
        CpuDevice(None).poison_free_memory(output_bytes)


class Messages(list):
    def send(self, kind, **content):
        self.append({"kind": kind, **content})

    def doing(self, row, key, expected_s=0.0):
        if key:
            self.send("doing", key=key)

    @property
    def cells(self):
        return {message["key"]: message["cell"] for message in self if message["kind"] == "cell"}


def measure_row(monkeypatch, device, case, loaded, backends=None, sdpa_order=(), **method):
    """`loaded` maps each key to what its backend's load returned."""
    if isinstance(device, SimulatedGpu):
        monkeypatch.setattr(timing, "time", types.SimpleNamespace(perf_counter=lambda: device.host_ms / 1000))
    messages = Messages()
    predictor = MemoryPredictor(device, lambda key: None)
    bench = row.Bench(device, messages, {**BACKENDS, **(backends or {})}, sdpa_order, predictor, loaded)
    row.RowRun(bench, 0, case, list(loaded), Method(**method)).run()
    return messages
