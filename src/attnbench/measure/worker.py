"""The worker process: it loads kernels and answers the supervisor's requests."""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import gc
import os
import signal
import sys
from collections.abc import Callable

from ..backends.record import refusal
from ..backends.registry import with_user_kernels
from ..errors import InputError
from ..text import JsonDict
from ..workloads.case import Case, case_from_row
from .calls import KernelCall
from .channel import Channel
from .device import GpuDevice, open_device
from .environment import describe_environment, error_text, load_backend
from .inputs import Inputs
from .memory import MemoryPredictor
from .row import Bench, RowRun, WorkerPoisonedError, failure_cell, raise_if_poisoned
from .stopping import Method
from .timing import timed_call

_PR_SET_PDEATHSIG = 1
_NO_WINDOWS_ERROR_BOXES = 0x0003


def _guard_process() -> None:
    faulthandler.enable()
    if sys.platform == "win32":
        ctypes.windll.kernel32.SetErrorMode(_NO_WINDOWS_ERROR_BOXES)
    else:
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        # The channel's listener cannot end a worker whose kernel holds the interpreter's lock.
        with contextlib.suppress(AttributeError, OSError):
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _open_bench(channel: Channel, setup: JsonDict) -> Bench:
    import torch

    torch.set_grad_enabled(False)
    device = open_device(setup["device"], setup["max_vram"])
    uuid = getattr(device.properties, "uuid", None) if isinstance(device, GpuDevice) else None
    channel.send("ready", env=describe_environment(device), uuid=uuid and str(uuid), pid=os.getpid())
    predictor = MemoryPredictor(device, channel.doing_in_this_row)
    return Bench(device, channel, with_user_kernels(setup["kernels"]), tuple(setup["sdpa_order"]), predictor)


def _collect_and_freeze() -> None:
    """Free the last row's tensors. Freezing keeps torch's own objects out of every later collection."""
    gc.collect()
    gc.freeze()


def _serve_load(bench: Bench, request: JsonDict) -> None:
    for key in request["keys"]:
        bench.channel.doing(None, key)
        state, bench.loaded[key] = load_backend(bench.backends[key], bench.device.card)
        bench.channel.send("backend", key=key, state=state)


def _serve_measure(bench: Bench, request: JsonDict) -> None:
    method = Method(**request["method"])
    for job in request["jobs"]:
        _collect_and_freeze()
        RowRun(bench, job["row"], case_from_row(job["case"]), job["keys"], method).run()


def _serve_predict(bench: Bench, request: JsonDict) -> None:
    _collect_and_freeze()
    budget = bench.device.claim_memory()
    for job in request["jobs"]:
        _collect_and_freeze()
        case = case_from_row(job["case"])
        for key in job["keys"]:
            bench.channel.doing(job["row"], None)
            backend = bench.backends[key]
            cell: JsonDict = {"status": "unsupported", "error": refusal(backend, case)}
            try:
                if not cell["error"]:
                    needed = bench.predictor.predict(backend, bench.loaded[key], case, budget)
                    cell = {"status": "ok", "extra_bytes": needed, "free_bytes": budget}
            except (Exception, SystemExit) as error:
                cell = failure_cell(error)
            bench.channel.send("cell", row=job["row"], key=key, cell=cell)
            raise_if_poisoned(bench.device, cell.get("error", ""))


def _serve_speed(bench: Bench, request: JsonDict) -> None:
    """SDPA's rate here, from which the supervisor picks the rows that a CPU has time for."""
    sdpa = bench.backends["sdpa"]
    for dtype in request["dtypes"]:
        case = (
            Case(1, 2, 512, 128, dtype=dtype, backward=True)
            if request["backward"]
            else Case(1, 4, 768, 128, dtype=dtype)
        )
        call = KernelCall(sdpa, sdpa.load(bench.device.card), Inputs(case, bench.device.name, 0))
        fastest_ms = min(timed_call(bench.device, call.run, False)[1].wall_ms for _ in range(3))
        bench.channel.send("speed", dtype=dtype, flops_per_s=case.flops / fastest_ms * 1000)


_SERVICES: dict[str, Callable[[Bench, JsonDict], None]] = {
    "load": _serve_load,
    "measure": _serve_measure,
    "predict": _serve_predict,
    "speed": _serve_speed,
}


def worker_main() -> int:
    channel = Channel()
    _guard_process()
    try:
        bench = _open_bench(channel, channel.receive())
    except Exception as error:
        is_input = isinstance(error, InputError)
        channel.send("failed", error=str(error) if is_input else error_text(error), is_input=is_input)
        return 1
    channel.send("done")
    while (request := channel.receive())["kind"] != "quit":
        try:
            _SERVICES[request["kind"]](bench, request)
        except WorkerPoisonedError:
            channel.send("poisoned")
            return 1
        channel.send("done")
    return 0
