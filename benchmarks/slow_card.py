"""How long a default run takes on a slow card: the real measuring code on a virtual clock, with an old file's times.

Counted: the kernels' calls, the spins and rests, the fp64 reference, and the check's passes over memory.
Not counted: starting Python, compiling, and the host's other work.
"""

import argparse
import dataclasses
import random
import sys
from pathlib import Path
from unittest import mock

import pytest
from torch.nn.functional import scaled_dot_product_attention as sdpa

from common import ROOT, show
from attnbench.catalogue.case import Case
from attnbench.catalogue.comfyui.version import ComfyUI
from attnbench.catalogue.layout import output_bytes
from attnbench.measure import calls, judge
from attnbench.measure.memory import MemoryPredictor
from attnbench.measure.method import Method
from attnbench.measure.process import row
from attnbench.measure.process.messages import Job
from attnbench.results.reader import read_result

sys.path.insert(0, str(ROOT / "tests" / "helpers"))
from simulated_gpu import Messages, SimulatedGpu, own_kernel, use_virtual_clock

LAUNCH_MS = 0.15
CALL_JITTER = 0.02
FP64_FLOPS_PER_MS = 0.37e9  # an RTX 5060 Ti's
BYTES_PER_MS = 448e6
REFERENCE_ROWS = 128


def simulate(old_file, seed):
    """Returns the run's seconds, and its calls by kernel."""
    gpu, draw, old = SimulatedGpu(), random.Random(seed), read_result(old_file)
    use_virtual_clock(pytest.MonkeyPatch(), gpu)
    gpu.rest = lambda ms: gpu.work(max(0, ms - gpu.host_ms + 1000 * gpu.last_load))
    gpu.peak_of = lambda function, needed=True: (function(), 0)
    made = dict.fromkeys(old.backend_keys, 0)

    def costing(function, milliseconds):
        return lambda *arguments: (gpu.work(milliseconds), function(*arguments))[1]

    def kernel_of(key, milliseconds):
        def kernel(q, k, v):
            made[key] += 1
            gpu.work(milliseconds * draw.lognormvariate(0, CALL_JITTER), LAUNCH_MS)
            return sdpa(q, k, v)

        return own_kernel(kernel, f"old_{key}")

    bench = row.Bench(gpu, Messages(), ComfyUI(), mock.create_autospec(MemoryPredictor, instance=True))
    for number, old_row in enumerate(old.rows):
        real, cells = old_row.case, {key: cell for key, cell in old_row.cells.items() if cell.status == "ok"}
        bench.kernels = {f"old_{key}": kernel_of(key, cell.median_ms) for key, cell in cells.items()}
        reference_ms = real.flops * min(1, REFERENCE_ROWS / real.seq) / FP64_FLOPS_PER_MS
        check_ms = 3 * output_bytes(real) / BYTES_PER_MS
        with (
            mock.patch.object(Case, "flops", real.flops),
            mock.patch.object(judge, "expected_output", costing(judge.expected_output, reference_ms)),
            mock.patch.object(calls.KernelCall, "results", costing(calls.KernelCall.results, check_ms)),
        ):
            row.RowMeasurement(bench, Job(number, Case(1, 1, 64, 32), tuple(bench.kernels)), Method()).run()
        assert all(bench.channel.cells[key].status == "ok" for key in bench.kernels), dataclasses.asdict(real)
    gpu.synchronize()
    return gpu.host_ms / 1000, made


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("old_file", type=Path, help="a result of the old tool")
    args = parser.parse_args()
    for seed in range(3):
        seconds, made = simulate(args.old_file, seed)
        show(f"seed {seed}: the run, and its calls", f"{seconds:.0f} s, {made}")


if __name__ == "__main__":
    main()
