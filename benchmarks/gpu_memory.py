"""The tool's own GPU memory, its predictions, and a run as a small card. Needs a GPU with 24 GB or more."""

import argparse
import collections
import gc
import tempfile
from pathlib import Path

import pynvml
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from common import SCRIPT, show, timed_python
from attnbench import load_results
from attnbench.base.units import MIB
from attnbench.catalogue.case import Case
from attnbench.catalogue.kernels.record import CallStyle, LoadedKernel
from attnbench.catalogue.kernels.registry import BACKENDS
from attnbench.catalogue.kernels.user import user_backend
from attnbench.catalogue.layout import input_bytes, output_bytes
from attnbench.catalogue.suites import standard_cases
from attnbench.measure.calls import KernelCall
from attnbench.measure.device import GpuDevice
from attnbench.measure.environment import load_backend
from attnbench.measure.inputs import Inputs
from attnbench.measure.judge import Judge
from attnbench.measure.memory import LONG_PROBE, PROBE_BASE, PROBE_STEPS, MemoryPredictor
from attnbench.measure.method import Method, Standing
from attnbench.measure.timing import Timer
from attnbench.measure.trial import Trial
from attnbench.results.serial import row_cells

SMALL_GIB = 2  # every popular model's calls fit in 4


def sdpa_math(q, k, v):
    with sdpa_kernel(SDPBackend.MATH):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v)


def show_own_memory(device):
    """A whole trial, less its inputs and its one output, on the rows with the most pairs and the most inputs."""
    sdpa = LoadedKernel(BACKENDS["sdpa"], BACKENDS["sdpa"].load(device.card), CallStyle())
    for case in {max(standard_cases(), key=size) for size in (lambda case: case.pairs, input_bytes)}:
        torch.cuda.reset_peak_memory_stats()
        inputs = Inputs(case, device.name, 0)
        judge = Judge(inputs)
        before_calls = torch.cuda.max_memory_allocated() - input_bytes(case)
        trial = Trial(sdpa, inputs, judge, Timer(device, case.flops, Method(iters=10)))
        trial.check()
        inputs.redraw()
        judge.renew()
        while (phase := trial.next_phase(Standing())) is not None:
            trial.take_turn(phase)
        in_all = torch.cuda.max_memory_allocated() - input_bytes(case) - output_bytes(case)
        figures, met = f"{before_calls / MIB:.0f}, {in_all / MIB:.0f} MiB", max(before_calls, in_all) < 256 * MIB
        show(f"own memory on {case.shape_text}: the reference, the calls (target 256 MiB)", figures, met)
        del inputs, judge, trial
        gc.collect()


def show_predictions(device):
    """At ten times the longest probe: linear kernels get a longer one than quadratic kernels do."""
    linear = [(BACKENDS[key], load_backend(BACKENDS[key], device.card)[1], 24, LONG_PROBE) for key in ("sdpa", "sa2")]
    quadratic = (user_backend("sdpa_math=none:none"), sdpa_math, 2, PROBE_BASE * PROBE_STEPS[-1])
    for backend, loaded, heads, probe_length in [*linear, quadratic]:
        if loaded is None:
            continue
        case, kernel = Case(1, heads, 10 * probe_length, 128), LoadedKernel(backend, loaded, CallStyle())
        predicted = MemoryPredictor(device, lambda key: None).predict(kernel, case, device.claim_memory())
        call = KernelCall(kernel, Inputs(case, device.name, 0))
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call.run()
        measured = torch.cuda.max_memory_allocated() - before
        met = abs(predicted - measured) <= max(0.1 * measured, 64 * MIB)
        figures = f"{predicted / MIB:.0f}, {measured / MIB:.0f} MiB"
        show(f"{backend.key} at {case.shape_text}: predicted, measured (target 10% or 64 MiB)", figures, met)


def show_small_card(path):
    pynvml.nvmlInit()
    idle = pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByIndex(0)).used // MIB
    _, output = timed_python(SCRIPT, "--max-vram", SMALL_GIB, "--out", path)
    result = load_results(path)
    cells = [cell for row in result["configs"] for _, cell in row_cells(row)]
    statuses = collections.Counter(cell["status"] for cell in cells)
    is_sound = result["complete"] and "oom" in statuses and not {"crashed", "timeout"} & set(statuses)
    show(f"as a card of {SMALL_GIB} GiB: cells", dict(statuses), is_sound)
    peak = max(cell["peak_vram_mib"] for cell in cells if cell["status"] == "ok")
    show(
        "  the card's peak, less what the driver holds when idle",
        f"{peak - idle} MiB",
        peak - idle <= 1024 * SMALL_GIB,
    )
    print(output[output.index("What to use") : output.index("Ctrl-C stops")])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--skip-small-card", action="store_true")
    if not parser.parse_args().skip_small_card:
        show_small_card(Path(tempfile.mkdtemp()) / "small.json")  # first, while this process holds no GPU memory
    torch.set_grad_enabled(False)
    device = GpuDevice(0, None)
    show_own_memory(device)
    show_predictions(device)


if __name__ == "__main__":
    main()
