import gc
import types
import weakref

import pytest
import torch

import faulty_kernels
from attnbench.catalogue.case import Case
from attnbench.catalogue.kernels.record import CallStyle, LoadedKernel
from attnbench.catalogue.kernels.registry import BACKENDS
from attnbench.catalogue.kernels.user import user_backend
from attnbench.measure.calls import KernelCall
from attnbench.measure.device import CpuDevice, GpuDevice
from attnbench.measure.inputs import Inputs
from attnbench.measure.memory import MemoryPredictor, fit_growth, shrunk_case
from simulated_gpu import SimulatedGpu, measure_row, own_kernel
from support import kernels, only_result, run_tool

LENGTHS = (1024, 1536, 2048, 2560)


@pytest.mark.parametrize("size", [lambda n: 5000 + 300 * n, lambda n: 5000 + 300 * n + 8 * n * n, lambda n: 4096])
def test_the_fit_knows_linear_from_quadratic(size):
    growth = fit_growth([(n, size(n)) for n in LENGTHS])
    assert growth.bytes_at(25_600) == pytest.approx(size(25_600), abs=40_000)


def test_an_uneven_workspace_is_not_taken_for_quadratic_growth():
    growth = fit_growth([(n, 1000 * n + bump) for n, bump in zip(LENGTHS, (9e5, 1e5, 0, 8e5), strict=True)])
    assert growth.bytes_at(256_000) == pytest.approx(256e6, rel=0.01)


def test_a_probe_keeps_the_text_length_and_the_padding():
    probe = shrunk_case(Case(1, 40, 75_600, 128, kv_len=512), 2048, 1024)
    assert (probe.seq, probe.key_len) == (2056, 512)


@pytest.mark.parametrize("device", [CpuDevice(None), SimulatedGpu()], ids=["cpu", "gpu"])
def test_prediction_at_a_length_that_was_never_run(device):
    predictor, case = MemoryPredictor(device, lambda key: None), Case(1, 2, 60_000, 16, dtype="fp32")
    with torch.no_grad():
        quadratic = predictor.predict(own_kernel(faulty_kernels.quadratic), case, 2**33)
        linear = predictor.predict(own_kernel(faulty_kernels.good, "b"), case, 2**33)
    assert quadratic == pytest.approx(2 * 4 * case.pairs, rel=0.05)  # the scores and their softmax
    assert linear < 64 * 2**20


def test_a_row_too_big_for_one_kernel_runs_on_the_others(tmp_path):
    shapes = ("--shape", "1x1x12000x16:fp32", "--shape", "64x64x900000x128")
    run_tool(*shapes, "--max-vram", 0.7, "--iters", 1, *kernels("quadratic", "chunked"), cwd=tmp_path)
    long_row, huge_row = only_result(tmp_path)["configs"]
    assert [long_row[key]["status"] for key in ("sdpa", "chunked", "quadratic")] == ["ok", "ok", "oom"]
    assert long_row["quadratic"]["needs_mib"] == pytest.approx(8 * 12000**2 / 2**20, rel=0.1)
    assert "out of memory: needs about" in huge_row["sdpa"]["error"]


def test_garbage_freed_during_a_call_does_not_hide_its_memory(monkeypatch):
    counter = {"current": 0, "peak": 0}

    def allocate(size):
        counter["current"] += size
        counter["peak"] = max(counter["peak"], counter["current"])

    class Garbage:
        def __del__(self):
            allocate(-1000)

    def kernel():
        garbage.clear()
        _enough_objects_for_a_collection = [[] for _ in range(300_000)]
        allocate(3000)

    gc.collect()
    garbage = [Garbage()]
    garbage[0].itself = garbage[0]
    allocate(1000)
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda: None)
    monkeypatch.setattr(torch.cuda, "memory_stats_as_nested_dict", lambda: {"requested_bytes": {"all": counter}})
    assert GpuDevice.peak_of(None, kernel)[1] == 3000


def test_no_probe_still_holds_memory_when_the_row_is_measured(monkeypatch):
    probes, alive = weakref.WeakSet(), []

    def kernel(q, k, v):
        if q.shape[2] < 3000:
            probes.add(q)
        else:
            alive.append(len(probes))
        return faulty_kernels.good(q, k, v)

    case, backends = Case(1, 1, 3000, 16, dtype="fp32", merge_heads=True), {"a": user_backend("a=m:f")}
    measure_row(monkeypatch, SimulatedGpu(budget=2**27), case, {"a": kernel}, backends, check_only=True)
    assert alive == [0]


def test_dry_run_predicts_and_writes_nothing(tmp_path):
    out = run_tool("--dry-run", "--shape", "1x2x200000x16", *kernels("quadratic"), cwd=tmp_path).stdout
    assert "MiB (does not fit)" in out.split("quadratic")[-1] and out.count("does not fit") == 1
    assert not list(tmp_path.iterdir())


def allocates_as_sage_3(q, k, v, is_causal=False, per_block_mean=True):
    """The tensors that sageattn3's api.py holds at each step, never filled."""
    batch, heads, tokens, dim = q.shape
    padded = -(-tokens // 128) * 128
    if padded > tokens:
        q, _k, _v = (q.new_empty(batch, heads, padded, dim) for _ in range(3))
    q = torch.empty_like(q)
    half = q.new_empty(batch, heads, padded // 128, padded)
    delta_s = torch.empty_like(half, dtype=torch.float32)
    del half
    packed = [torch.empty(q.numel() * 9 // 16, dtype=torch.uint8) for _ in range(3)]
    out = torch.empty_like(q)
    assert packed and delta_s is not None
    return out if padded == tokens else out.new_empty(batch, heads, tokens, dim)


@pytest.mark.parametrize("tokens", [20_480, 75_600, 111_677, 128_000])
def test_sage_3s_peak_is_predicted_where_its_correction_outgrows_the_rest(tokens):
    package, case = types.SimpleNamespace(sageattn3_blackwell=allocates_as_sage_3), Case(1, 1, tokens, 128)
    kernel, gpu = LoadedKernel(BACKENDS["sa3"], package, CallStyle()), SimulatedGpu()
    predicted = MemoryPredictor(gpu, lambda key: None).predict(kernel, case, 2**34)
    assert predicted == pytest.approx(gpu.peak_of(KernelCall(kernel, Inputs(case, "cpu", 0)).run)[1], rel=0.05)
