import dataclasses
import itertools
from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

from attnbench.catalogue.case import Case
from attnbench.catalogue.kernels.user import user_backend
from attnbench.catalogue.machine import Environment
from attnbench.catalogue.suites import SCORE_ROWS
from attnbench.measure.method import Budget, Method
from attnbench.measure.pace import clock_has_dips
from attnbench.measure.process.messages import Disturbed, Finished
from attnbench.measure.process.whole_seconds import cells_for_whole_seconds, whole_second_events
from attnbench.results.cells import FailedCell, TimedCell
from attnbench.results.result import Result, Row
from simulated_gpu import SimulatedGpu, measure_row, use_virtual_clock

CASE = Case(1, 1, 64, 32, dtype="fp32")


def on_a_power_cap(gpu, rested_ms, dip=7 / 6):
    """Unbroken, it takes a tenth longer from 80 ms, and dips for the last quarter of each second."""
    began_ms, ended_ms = 0.0, -1.0
    while True:
        now_ms = max(gpu.host_ms, gpu.stream_ms)
        began_ms = now_ms if now_ms - ended_ms > 0.5 * rested_ms else began_ms
        loaded_ms = now_ms - began_ms
        call_ms = rested_ms * (1.1 if loaded_ms >= 80 else 1) * (dip if loaded_ms % 1000 >= 750 else 1)
        ended_ms = now_ms + call_ms
        yield call_ms


@pytest.mark.parametrize("rested_below", [0, 1e12], ids=["large row", "small row"])
@pytest.mark.parametrize("rested_ms", [0.5, 2, 12, 30])
def test_a_capped_and_a_steady_kernel_get_their_unbroken_ratio(monkeypatch, rested_ms, rested_below):
    gpu = SimulatedGpu()
    times = {"capped": on_a_power_cap(gpu, rested_ms), "steady": itertools.repeat(rested_ms)}

    def kernel_named(name):
        return lambda q, k, v: (gpu.work(next(times[name]), 0.05), sdpa(q, k, v))[1]

    kernels, backends = {name: kernel_named(name) for name in times}, {n: user_backend(f"{n}=m:f") for n in times}
    budget = Budget(rested_below_flops=rested_below)
    cells = measure_row(monkeypatch, gpu, CASE, kernels, backends, whole_second=True, budget=budget).cells
    assert cells["capped"].rank_ms / cells["steady"].rank_ms == pytest.approx(1.1 / (0.75 + 0.25 * 6 / 7), rel=0.01)
    assert [(cell.turns, cell.warnings) for cell in cells.values()] == [(1, ())] * 2


@pytest.mark.parametrize("product_ms", [0.2, 4, 70])
@pytest.mark.parametrize("dip", [1, 1.15])
def test_a_second_of_matrix_products_shows_whether_the_clock_has_dips(monkeypatch, product_ms, dip):
    gpu = SimulatedGpu()
    times = on_a_power_cap(gpu, product_ms, dip)
    use_virtual_clock(monkeypatch, gpu)
    monkeypatch.setattr(torch, "randn", lambda *shape, **options: torch.zeros(2, 1, 1))
    monkeypatch.setattr(torch, "mm", lambda *matrices, out: gpu.work(next(times), 0.01))
    assert clock_has_dips(gpu, Budget()) == (dip > 1) and 1250 < gpu.host_ms < 1700


def cell(ms, **fields):
    return TimedCell(ms, rank_ms=ms, gpu_ms=ms, **{"launch_ms": 0.05, **fields})


def result_of(*rows):
    return Result(Environment(), {}, list(rows))


@pytest.mark.parametrize(
    ("case", "cells", "keys"),
    [
        (CASE, {"a": cell(1), "twin": cell(1, same_as="a"), "b": cell(1.25), "c": cell(1.4)}, ["a", "b"]),
        (CASE, {"a": cell(1), "twin": cell(1, same_as="a"), "sparse": cell(1, density=0.1)}, None),
        (CASE, {"sdpa_cudnn": cell(1), "sdpa": cell(2), "sa2": cell(2.2)}, ["sdpa_cudnn", "sdpa", "sa2"]),
        (SCORE_ROWS[0], {"a": cell(1), "c": cell(1.4)}, ["a"]),
        (CASE, {"a": cell(1, whole_second=True), "b": cell(1)}, ["b"]),
        (CASE, {"a": cell(1), "slow to launch": cell(1, launch_ms=2)}, ["a"]),
        (CASE, {"a": cell(1, stopped="minor"), "b": cell(1, stopped="minor")}, None),
        (CASE, {"a": cell(50), "b": cell(50)}, None),
        (CASE, {"a": FailedCell("oom", "no room")}, None),
    ],
)
def test_which_cells_get_a_whole_second(case, cells, keys):
    assert cells_for_whole_seconds(result_of(Row(case, cells=cells))).get(0) == keys


OLD = cell(1, samples_ms=(1, 1), warnings=("noisy", "throttled", "mutates_input"))
NEW = cell(1.04, samples_ms=(9,), turns=1, clock_mhz=1700)
WRONG = FailedCell("wrong", "wrong output")
MERGED = dataclasses.replace(OLD, rank_ms=1.04, turns=1, whole_second=True, clock_mhz=1700, warnings=("mutates_input",))


@pytest.mark.parametrize(
    ("new", "late", "kept"),
    [
        (NEW, [], MERGED),
        (WRONG, [], WRONG),
        (FailedCell("oom", "no room"), [], OLD),
        (dataclasses.replace(NEW, warnings=("gpu_busy",)), [], OLD),
        (NEW, [Disturbed(0, "a")], OLD),
    ],
)
def test_a_whole_second_replaces_the_ranking_of_a_cell_and_its_twin_unless_it_was_disturbed(new, late, kept):
    row = Row(CASE, cells={"a": OLD, "twin": dataclasses.replace(OLD, same_as="a")})
    monitor = SimpleNamespace(late_warnings=lambda waits: late)
    supervisor = SimpleNamespace(measure=lambda *arguments: [Finished(0, "a", new)], monitor=monitor)
    list(whole_second_events(result_of(row), {0: ["a"]}, Method(), supervisor))
    assert row.cells == {"a": kept, "twin": dataclasses.replace(kept, same_as="a")}
