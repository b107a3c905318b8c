import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import scaled_dot_product_attention as sdpa

import faulty_kernels
from attnbench.backends.user import user_backend
from attnbench.measure.messages import Doing
from attnbench.measure.method import Budget
from attnbench.measure.stopping import StoppingRule, relative_noise, rule_for
from attnbench.workloads.case import Case
from simulated_gpu import SimulatedGpu, measure_row

CASE = Case(1, 1, 64, 32, dtype="fp32")


def timed(monkeypatch, device_ms, launch_ms, names=("a",), waits=False, compile_ms=0, **method):
    gpu, calls = SimulatedGpu(), []

    def kernel(q, k, v):
        gpu.work(device_ms, launch_ms + (0 if calls else compile_ms))
        calls.append(1)
        if waits:
            gpu.synchronize()
        return sdpa(q, k, v)

    backends = {name: user_backend(f"{name}=m:f") for name in names}
    messages = measure_row(monkeypatch, gpu, CASE, dict.fromkeys(names, kernel), backends, **method)
    return messages.cells[names[0]], len(calls), messages


def test_three_times_of_a_host_bound_call(monkeypatch):
    cell, _, _ = timed(monkeypatch, device_ms=0.04, launch_ms=0.5)
    assert (cell.gpu_ms, cell.median_ms) == (0.04, 0.54)
    assert cell.queued_ms == pytest.approx(0.5, rel=0.01)
    assert cell.warnings == ("host_bound",) and cell.launch_ms == cell.host_ms == 0.5


@pytest.mark.parametrize("rested_below", [0, 1e12])
def test_launch_time_hides_behind_a_longer_call(monkeypatch, rested_below):
    cell, _, _ = timed(monkeypatch, device_ms=3, launch_ms=0.5, budget=Budget(rested_below_flops=rested_below))
    assert (cell.gpu_ms, cell.queued_ms, cell.median_ms, cell.warnings) == (3, 3, 3.5, ())


def test_a_kernel_that_waits_for_the_device_ends_with_a_warning(monkeypatch):
    cell, _, _ = timed(monkeypatch, device_ms=1, launch_ms=0.5, waits=True)
    assert cell.status == "ok" and "host_bound" in cell.warnings


@pytest.mark.parametrize(("compile_ms", "calls"), [(0, 2), (200, 3)])
def test_a_long_first_call_counts_unless_it_compiled(monkeypatch, compile_ms, calls):
    cell, made, _ = timed(monkeypatch, device_ms=1000, launch_ms=0, compile_ms=compile_ms)
    assert (cell.samples_ms, made) == ((1000, 1000), calls)


@pytest.mark.parametrize("device_ms", [1, 60, 500])
@pytest.mark.parametrize(("warmup", "iters"), [(0, 1), (1, 2), (4, 37)])
def test_exact_counts(monkeypatch, device_ms, warmup, iters):
    cell, made, _ = timed(monkeypatch, device_ms, 0.1, warmup=warmup, iters=iters)
    assert len(cell.samples_ms) == iters
    assert made == 1 + warmup + iters if device_ms == 500 else made > warmup + iters


def test_backends_take_turns(monkeypatch):
    _, _, messages = timed(monkeypatch, 200, 0, names=("a", "b"))
    assert "".join(m.key for m in messages if isinstance(m, Doing)) == "ababab"


def test_a_kernel_that_reshapes_its_inputs_can_be_queued(monkeypatch):
    gpu = SimulatedGpu()

    def kernel(q, k, v):
        gpu.work(3, 0.1)
        return faulty_kernels.mutates(q, k, v)

    cell = measure_row(monkeypatch, gpu, Case(1, 2, 64, 32), {"a": kernel}, {"a": user_backend("a=m:f")}).cells["a"]
    assert (cell.gpu_ms, cell.warnings) == (3, ("mutates_input",))


def test_stopping_rule():
    rule = StoppingRule(min_samples=3, min_ms=10, noise_target=0.01, wall_limit_ms=100)
    assert rule.stop_reason([1, 1], 1000) is None
    assert rule.stop_reason([1, 1, 1], 5) is None
    assert rule.stop_reason([1, 1, 1], 10) == "steady"
    assert rule.stop_reason([1, 2, 3], 99) is None
    assert rule.stop_reason([1, 2, 3], 100) == "time_limit"
    assert rule_for(30_000, Budget()).min_samples == 2


@settings(derandomize=True, max_examples=50, database=None)
@given(st.lists(st.floats(0.01, 1e4), min_size=2, max_size=30), st.floats(0.1, 100))
def test_noise_does_not_depend_on_the_unit(samples, factor):
    assert relative_noise([s * factor for s in samples]) == pytest.approx(relative_noise(samples), abs=1e-9)
