"""The worker process: it loads kernels and answers the supervisor's requests."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import io
import os
import signal
import sys

from ...base.errors import InputError
from ...catalogue.case import Case
from ...catalogue.comfyui.settings import TORCH_SWITCHES
from ...catalogue.kernels.record import Backend, LoadedKernel, refusal
from ...catalogue.kernels.registry import BACKENDS, with_user_kernels
from ...results.cells import FailedCell
from ..calls import KernelCall
from ..device import GpuDevice, open_device
from ..environment import describe_environment, error_text, load_backend, source_of
from ..inputs import Inputs
from ..memory import MemoryPredictor
from ..pace import clock_has_dips, measure_pace
from ..stopwatch import timed_call
from ..trial import failure_cell
from .channel import Channel
from .messages import (
    AskDips,
    AskPace,
    AskSpeed,
    Dips,
    Done,
    Finished,
    Job,
    Load,
    Loaded,
    Measure,
    Predict,
    Prediction,
    Quit,
    Ready,
    Request,
    Setup,
    Speed,
    StartFailed,
)
from .row import Bench, RowMeasurement, WorkerPoisonedError, raise_if_poisoned

_PR_SET_PDEATHSIG = 1
_NO_WINDOWS_ERROR_BOXES = 0x0003


def _guard_process() -> None:
    if sys.platform == "win32":
        ctypes.windll.kernel32.SetErrorMode(_NO_WINDOWS_ERROR_BOXES)
    else:
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        # The channel's listener cannot end a worker whose kernel holds the interpreter's lock.
        with contextlib.suppress(AttributeError, OSError):
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _open_bench(channel: Channel, setup: Setup) -> Bench:
    import torch

    torch.set_grad_enabled(False)
    for name in TORCH_SWITCHES:
        if hasattr(torch.backends.cuda, name):
            getattr(torch.backends.cuda, name)(True)
    device = open_device(setup.device, setup.max_vram)
    uuid = getattr(device.properties, "uuid", None) if isinstance(device, GpuDevice) else None
    channel.send(Ready(describe_environment(device), uuid and str(uuid), os.getpid()))
    return Bench(device, channel, setup.comfyui, MemoryPredictor(device, channel.doing_in_this_row))


def _collect_and_freeze() -> None:
    """Free the last row's tensors. Freezing keeps torch's own objects out of every later collection."""
    gc.collect()
    gc.freeze()


def _serve_load(bench: Bench, backend: Backend) -> None:
    bench.channel.doing(None, backend.key)
    state, module = load_backend(backend, bench.device.card)
    bench.kernels[backend.key] = LoadedKernel(backend, module, bench.comfyui.call_style)
    bench.channel.send(Loaded(backend.key, state, source_of(module) if state.state == "ok" else ""))


def _predict(bench: Bench, kernel: LoadedKernel, case: Case, free_bytes: int) -> Prediction | FailedCell:
    if reason := refusal(kernel.backend, case, bench.device.card):
        return FailedCell("unsupported", reason)
    try:
        return Prediction(bench.predictor.predict(kernel, case, free_bytes), free_bytes)
    except (Exception, SystemExit) as error:
        return failure_cell(error)


def _serve_predict(bench: Bench, job: Job) -> None:
    _collect_and_freeze()
    free_bytes = bench.device.claim_memory()
    for key in job.keys:
        bench.channel.doing(job.row, None)
        outcome = _predict(bench, bench.kernels[key], job.case, free_bytes)
        bench.channel.send(Finished(job.row, key, outcome))
        raise_if_poisoned(bench.device, outcome.error if isinstance(outcome, FailedCell) else "")


def _serve_speed(bench: Bench, request: AskSpeed) -> None:
    """Measure SDPA's rate, from which the supervisor picks the rows that a CPU has time for."""
    sdpa = LoadedKernel(BACKENDS["sdpa"], BACKENDS["sdpa"].load(bench.device.card), bench.comfyui.call_style)
    heads, tokens = (2, 512) if request.backward else (4, 768)
    for dtype in request.dtypes:
        case = Case(1, heads, tokens, 128, dtype=dtype, backward=request.backward)
        call = KernelCall(sdpa, Inputs(case, bench.device.name, 0))
        fastest_ms = min(timed_call(bench.device, call.run, False)[1].wall_ms for _ in range(3))
        bench.channel.send(Speed(dtype, case.flops / fastest_ms * 1000))


def _serve(bench: Bench, backends: dict[str, Backend], request: Request) -> None:
    if isinstance(request, Load):
        for key in request.keys:
            _serve_load(bench, backends[key])
    elif isinstance(request, Measure):
        _collect_and_freeze()
        RowMeasurement(bench, request.job, request.method).run()
    elif isinstance(request, Predict):
        _serve_predict(bench, request.job)
    elif isinstance(request, AskSpeed):
        _serve_speed(bench, request)
    elif isinstance(request, AskPace):
        _collect_and_freeze()
        bench.device.claim_memory()
        bench.channel.send(measure_pace(bench.device, request.dtypes, request.budget))
    elif isinstance(request, AskDips):
        _collect_and_freeze()
        bench.device.claim_memory()
        bench.channel.send(Dips(isinstance(bench.device, GpuDevice) and clock_has_dips(bench.device, request.budget)))


def worker_main() -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # the supervisor reads UTF-8, whatever the code page
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    channel = Channel()
    _guard_process()
    setup = channel.receive()
    assert isinstance(setup, Setup)
    try:
        bench, backends = _open_bench(channel, setup), with_user_kernels(setup.kernels, setup.precision)
    except Exception as error:
        is_input = isinstance(error, InputError)
        channel.send(StartFailed(str(error) if is_input else error_text(error), is_input))
        return 1
    channel.send(Done())
    while not isinstance(request := channel.receive(), Quit):
        try:
            _serve(bench, backends, request)
        except WorkerPoisonedError:
            channel.send(Done(is_poisoned=True))
            return 1
        channel.send(Done())
    return 0
