"""A trial on a caller's own tensors, with no worker around it."""

import pytest
import torch

import faulty_kernels
from attnbench.catalogue.case import Case
from attnbench.catalogue.kernels.record import Operands
from attnbench.measure.device import CpuDevice
from attnbench.measure.inputs import BorrowedTensors
from attnbench.measure.method import Budget, Method
from attnbench.measure.pace import measure_pace
from attnbench.measure.timing import Timer
from attnbench.measure.trial import run_trial
from simulated_gpu import SimulatedGpu, own_kernel, use_virtual_clock

CASE = Case(1, 2, 96, 32, dtype="fp32")


def trial_on_views(function, device):
    fused = torch.randn(1, 96, 3, 2, 32, generator=torch.Generator().manual_seed(0))
    tensors = BorrowedTensors(CASE, Operands(*(part.transpose(1, 2) for part in fused.unbind(2))))
    return run_trial(own_kernel(function), tensors, Timer(device, CASE.flops, Method(iters=3)))


@pytest.mark.parametrize(
    ("function", "status"),
    [
        (faulty_kernels.good, "ok"),
        (lambda q, k, v: v, "wrong"),
        (faulty_kernels.raises, "crashed"),
    ],
)
def test_it_gives_a_cell(function, status):
    assert trial_on_views(function, CpuDevice(None)).status == status


def test_it_keeps_the_strides_and_claims_no_memory(monkeypatch):
    gpu, strides = SimulatedGpu(), set()
    use_virtual_clock(monkeypatch, gpu)
    gpu.claim_memory = None

    def kernel(q, k, v):
        gpu.work(2, 0.25)
        strides.add(k.stride()[1:])
        return faulty_kernels.good(q, k, v)

    cell = trial_on_views(kernel, gpu)
    assert (cell.card_ms, cell.host_ms, strides) == (2, 0.25, {(32, 192, 1)})


def test_the_pace_is_the_rate_of_queued_products(monkeypatch):
    gpu = SimulatedGpu()
    use_virtual_clock(monkeypatch, gpu)
    monkeypatch.setattr(torch, "randn", lambda *shape, **like: torch.empty(1, 1))
    monkeypatch.setattr(torch, "mm", lambda left, right, out: gpu.work(1.0, 0.01))
    monkeypatch.setattr(torch.nn.Sequential, "forward", lambda layers, x: gpu.work(0.001, 0.06))
    pace = measure_pace(gpu, ["bf16"], Budget())
    assert (pace.matmul_tflops["bf16"], pace.layer_ms) == pytest.approx((2 * 4096**3 / 1e9, 0.02), rel=1e-3)
