"""How quickly this machine does the work that a model has besides attention, and how steadily."""

import functools
import itertools
import math
import statistics
import time
from collections.abc import Callable, Sequence

from ..results.result import Pace
from .device import Device, GpuDevice
from .inputs import torch_dtype
from .method import Budget
from .stopwatch import timed_call

_SLICE_MS = 50.0
_DIP = 1.05


def _repeat(run: Callable[[], object], count: int) -> None:
    for _ in range(count):
        run()


def _matmul_tflops(device: Device, dtype: str, budget: Budget) -> float:
    """The load is sustained and the values are random, since the power limit sets the rate."""
    import torch

    side, load_ms = (4096, budget.pace_ms) if device.is_gpu else (256, 10.0)
    left, right, out = (torch.randn(side, side, dtype=torch_dtype(dtype), device=device.name) for _ in range(3))
    product = functools.partial(torch.mm, left, right.T, out=out)
    count = math.ceil(load_ms / min(timed_call(device, product, False)[1].wall_ms for _ in range(3)))
    if isinstance(device, GpuDevice):
        device.rest(load_ms)  # or else the second dtype would meet the dip that follows a second of load
    products = functools.partial(_repeat, product, count)
    _, total_ms = (timed_call(device, products, False)[1].wall_ms for _ in range(2))
    if isinstance(device, GpuDevice):
        device.last_load = time.perf_counter()
    return float(f"{2 * side**3 * count / total_ms / 1e9:.4g}")


def _layer_ms(device: Device) -> float:
    """These layers are so small that only their launch counts."""
    import torch

    layers = torch.nn.Sequential(torch.nn.LayerNorm(64), torch.nn.Linear(64, 64), torch.nn.GELU()).to(device.name)
    block = functools.partial(_repeat, functools.partial(layers, torch.ones(1, 8, 64, device=device.name)), 30)
    block_ms = statistics.median(timed_call(device, block, False)[1].launch_ms for _ in range(21))
    return float(f"{block_ms / 30 / len(layers):.4g}")


def clock_has_dips(gpu: GpuDevice, budget: Budget) -> bool:
    """Whether a second of matrix products from rest makes the clock drop again, after it has settled."""
    import torch

    left, out = torch.randn(2, 4096, 4096, dtype=torch.float16, device=gpu.name)
    product = functools.partial(torch.mm, left, left.T, out=out)
    count = math.ceil(_SLICE_MS / min(timed_call(gpu, product, False)[1].wall_ms for _ in range(3)))
    gpu.spin(budget.rest_for_second_ms)
    marks = [gpu.event()]
    while len(marks) < 3 or marks[0].elapsed_time(marks[-2]) < budget.settle_ms + budget.whole_second_ms:
        _repeat(product, count)
        marks.append(gpu.event())
        marks[-2].synchronize()
    gpu.synchronize()
    gpu.last_load = time.perf_counter()
    slices_ms: list[float] = [one.elapsed_time(other) for one, other in itertools.pairwise(marks)]
    return max(slices_ms[len(slices_ms) // 2 :]) > _DIP * statistics.median(slices_ms)


def measure_pace(device: Device, dtypes: Sequence[str], budget: Budget) -> Pace:
    return Pace({dtype: _matmul_tflops(device, dtype, budget) for dtype in dtypes}, _layer_ms(device))
