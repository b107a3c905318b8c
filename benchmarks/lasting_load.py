"""Whether a result ranks its kernels as they do when each runs unbroken for 3 s. Needs the card that made the file."""

import argparse
import itertools
import math
from pathlib import Path

import torch

from common import show
from attnbench.catalogue.kernels.record import LoadedKernel
from attnbench.catalogue.kernels.registry import BACKENDS
from attnbench.measure.calls import KernelCall
from attnbench.measure.device import GpuDevice
from attnbench.measure.environment import load_backend
from attnbench.measure.inputs import Inputs
from attnbench.results.reader import read_result

UNBROKEN_MS = 3000
LEADERS_WITHIN = 1.25
TARGET = 0.03
# The models' main calls from Flux.1 to Wan, then standard rows of every size.
SHAPES = """
1x24x4352x128 1x24x4416x128 1x24x4608x128 1x30x4128x128 1x32x4608x128 1x48x4352x128 1x48x4608x128 1x24x8412x128
1x32x14080x128 1x56x15655x128 1x40x33600x128
1x38x4250x64 1x38x5338x64 1x32x4097x128 1x32x4356x128 1x30x5632x128 1x24x6032x128 1x30x6432x128 1x24x6912x128
1x24x6978x128 1x40x7800x128 1x32x8160x128 1x32x8793x128 1x24x14489x128 1x16x111677x128
"""


def unbroken_ms(device, kernel, inputs, guess_ms):
    call, count = KernelCall(kernel, inputs), math.ceil(UNBROKEN_MS / guess_ms)
    call.run()
    device.synchronize()
    start = device.event()
    for _ in range(count):
        call.run()
    end = device.event()
    device.synchronize()
    return start.elapsed_time(end) / count


def compared_keys(row):
    """The leaders, then cuDNN. A loop of calls that are slower to launch than to run would time the host."""
    cells = {key: cell for key, cell in row.timed().items() if not cell.same_as and cell.launch_ms < cell.rank_ms}
    fastest_ms = min(cell.rank_ms for cell in cells.values())
    leaders = [key for key, cell in cells.items() if cell.rank_ms <= LEADERS_WITHIN * fastest_ms]
    return leaders, [key for key, cell in cells.items() if cell.ran == "sdpa_cudnn" and key not in leaders]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("result", type=Path)
    parser.add_argument("--shapes", default=SHAPES, help="of the rows, with spaces between them")
    args = parser.parse_args()
    result, device, gaps = read_result(args.result), GpuDevice(0, None), []
    torch.set_grad_enabled(False)
    rows = {row.case.shape_text: row for row in result.rows}  # a model's own call wins over a standard row
    for row in map(rows.get, args.shapes.split()):
        inputs, shares, figures = Inputs(row.case, device.name, 0), {}, []
        leaders, others = compared_keys(row)
        for key in leaders + others:
            module, cell = load_backend(BACKENDS[key], device.card)[1], row.cells[key]
            kernel = LoadedKernel(BACKENDS[key], module, result.comfyui.call_style)
            shares[key] = cell.rank_ms / unbroken_ms(device, kernel, inputs, cell.rank_ms)
            notes = " (no leader)" if key in others else "" if cell.whole_second else " (a short turn)"
            figures.append(f"{cell.ran if key == 'sdpa' else key} {shares[key]:.3f}{notes}")
        own = [max(pair) / min(pair) - 1 for pair in itertools.combinations(map(shares.get, leaders), 2)]
        is_met = max(own) <= TARGET if own else None
        show(f"{row.case.shape_text}: rank_ms over the unbroken time", ", ".join(figures), is_met)
        gaps += own
    within = sum(gap <= TARGET for gap in gaps)
    show(
        "pairs of leaders within 3%, and the largest gap",
        f"{within} of {len(gaps)}, {max(gaps):.1%}",
        within == len(gaps),
    )


if __name__ == "__main__":
    main()
