"""A GPU on a virtual clock: tensors live on the CPU, and a kernel says how long it takes to launch and to run."""

import traceback
import types

from attnbench.catalogue.comfyui.version import ComfyUI
from attnbench.catalogue.kernels.record import CallStyle, LoadedKernel
from attnbench.catalogue.kernels.registry import BACKENDS
from attnbench.catalogue.kernels.user import user_backend
from attnbench.catalogue.machine import Card
from attnbench.measure import stopwatch
from attnbench.measure.device import CpuDevice, GpuDevice
from attnbench.measure.memory import MemoryPredictor
from attnbench.measure.method import Method
from attnbench.measure.process import row
from attnbench.measure.process.messages import Doing, Finished, Job, decode_message, encode_message


class SimulatedGpu(GpuDevice):
    name = "cpu"

    def __init__(self, card=None, budget=2**34):
        self.card, self.budget = card or Card("cuda", (9, 0)), budget
        self.host_ms = self.stream_ms = 0.0
        self.last_load, self.loaded_by = -1.0, None

    def work(self, device_ms, launch_ms=0.0):
        self.host_ms += launch_ms
        self.stream_ms = max(self.stream_ms, self.host_ms) + device_ms

    def synchronize(self):
        self.host_ms = max(self.host_ms, self.stream_ms)

    def event(self):
        at = max(self.stream_ms, self.host_ms)
        event = types.SimpleNamespace(at=at, query=lambda: self.host_ms >= at, elapsed_time=lambda end: end.at - at)
        event.synchronize = lambda: setattr(self, "host_ms", max(self.host_ms, at))
        return event

    def spin(self, milliseconds):
        self.work(milliseconds)

    def rest(self, milliseconds):
        self.work(max(0.0, milliseconds - (self.host_ms - 1000 * self.last_load)))

    def claim_memory(self):
        return self.budget

    def used_mib(self):
        return 1234

    def peak_of(self, function, needed=True):
        return CpuDevice(None).peak_of(function)

    def poison_free_memory(self, output_bytes):
        CpuDevice(None).poison_free_memory(output_bytes)


class Messages(list):
    def send(self, reply):
        self.append(decode_message(encode_message(reply)))

    def doing(self, row, key, expected_s=0.0):
        if key:
            self.send(Doing(row, key))

    @property
    def cells(self):
        return {message.key: message.outcome for message in self if isinstance(message, Finished)}


def own_kernel(function, name="a"):
    return LoadedKernel(user_backend(f"{name}=m:f"), function, CallStyle())


def only_loads_the_card():
    """A kernel may ask whether this call is one of those between a turn's timed ones."""
    return any(frame.f_code.co_name == "_repeat" for frame, _ in traceback.walk_stack(None))


def use_virtual_clock(monkeypatch, gpu):
    monkeypatch.setattr(stopwatch, "time", types.SimpleNamespace(perf_counter=lambda: gpu.host_ms / 1000))


def measure_row(monkeypatch, device, case, loaded, backends=None, comfyui=None, following_inputs=(), **method):
    """`loaded` maps each key to what its backend's load returned."""
    if isinstance(device, SimulatedGpu):
        use_virtual_clock(monkeypatch, device)
    messages, comfyui, backends = Messages(), comfyui or ComfyUI(), {**BACKENDS, **(backends or {})}
    kernels = {key: LoadedKernel(backends[key], module, comfyui.call_style) for key, module in loaded.items()}
    bench = row.Bench(
        device, messages, comfyui, MemoryPredictor(device, lambda key: None), kernels, set(following_inputs)
    )
    row.RowMeasurement(bench, Job(0, case, tuple(loaded)), Method(**method)).run()
    return messages
