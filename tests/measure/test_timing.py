import collections
import dataclasses
import itertools
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import scaled_dot_product_attention as sdpa

import faulty_kernels
from attnbench.catalogue.case import Case
from attnbench.catalogue.comfyui.version import ComfyUI
from attnbench.catalogue.kernels.user import user_backend
from attnbench.catalogue.machine import Environment
from attnbench.measure.device import RecentLoad
from attnbench.measure.memory import MemoryPredictor
from attnbench.measure.method import (
    STANDARD_BUDGET,
    Budget,
    Method,
    Standing,
    relative_noise,
    standings_of,
    stop_reason,
)
from attnbench.measure.process.forecast import Forecast
from attnbench.measure.process.messages import Doing, Job
from attnbench.measure.process.row import Bench, RowMeasurement
from attnbench.results.cells import Ranking, ranking_of
from attnbench.results.result import Result, Row
from simulated_gpu import Messages, SimulatedGpu, measure_row, only_loads_the_card, own_kernel, use_virtual_clock

CASE = Case(1, 1, 64, 32, dtype="fp32")


def race(monkeypatch, times_ms, launch_ms=0.0, waits=False, compile_ms=0, following_inputs=(), gpu=None, **method):
    """`times_ms` holds each kernel's time, or an iterator of them. Returns the messages and each one's calls."""
    gpu, calls = gpu or SimulatedGpu(), dict.fromkeys(times_ms, 0)

    def kernel_named(name):
        times = times_ms[name] if hasattr(times_ms[name], "__next__") else itertools.repeat(times_ms[name])

        def kernel(q, k, v):
            gpu.work(next(times), launch_ms + (0 if calls[name] else compile_ms))
            calls[name] += 1
            if waits:
                gpu.synchronize()
            return sdpa(q, k, v)

        return kernel

    backends = {name: user_backend(f"{name}=m:f") for name in times_ms}
    loaded = {name: kernel_named(name) for name in times_ms}
    return measure_row(monkeypatch, gpu, CASE, loaded, backends, following_inputs=following_inputs, **method), calls


def timed(monkeypatch, device_ms, launch_ms, **options):
    messages, calls = race(monkeypatch, {"a": device_ms}, launch_ms, **options)
    return messages.cells["a"], calls["a"]


def test_three_times_of_a_host_bound_call(monkeypatch):
    cell, _ = timed(monkeypatch, device_ms=0.04, launch_ms=0.5)
    assert (cell.rank_ms, cell.gpu_ms, cell.median_ms) == (0.04, 0.04, 0.54)
    assert cell.queued_ms == pytest.approx(0.5, rel=0.01)
    assert cell.warnings == ("host_bound",) and cell.launch_ms == cell.host_ms == 0.5


@pytest.mark.parametrize("rested_below", [0, 1e12])
def test_launch_time_hides_behind_a_longer_call(monkeypatch, rested_below):
    cell, _ = timed(monkeypatch, device_ms=3, launch_ms=0.5, budget=Budget(rested_below_flops=rested_below))
    assert (cell.gpu_ms, cell.queued_ms, cell.median_ms, cell.warnings) == (3, 3, 3.5, ())


def test_a_kernel_that_waits_for_the_device_ends_with_a_warning(monkeypatch):
    cell, _ = timed(monkeypatch, device_ms=1, launch_ms=0.5, waits=True)
    assert cell.status == "ok" and "host_bound" in cell.warnings


@pytest.mark.parametrize(("compile_ms", "calls"), [(0, 2), (200, 3)])
def test_a_long_first_call_counts_unless_it_compiled(monkeypatch, compile_ms, calls):
    cell, made = timed(monkeypatch, device_ms=1000, launch_ms=0, compile_ms=compile_ms)
    assert (cell.samples_ms, made) == ((1000, 1000), calls)


@pytest.mark.parametrize("device_ms", [1, 60, 500])
@pytest.mark.parametrize(("warmup", "iters"), [(0, 1), (1, 2), (4, 37)])
def test_exact_counts(monkeypatch, device_ms, warmup, iters):
    cell, made = timed(monkeypatch, device_ms, 0.1, warmup=warmup, iters=iters)
    assert len(cell.samples_ms) == iters
    assert made == max(1, warmup) + iters if device_ms > 1 else made > warmup + iters


def test_a_first_call_that_compiles_is_a_warm_up_and_no_sample(monkeypatch):
    cell, made = timed(monkeypatch, 500, 0, compile_ms=900, warmup=4, iters=5)
    assert (made, cell.samples_ms) == (9, (500,) * 5)


@pytest.mark.parametrize("device_ms", [1, 10])
@pytest.mark.parametrize("iters", [None, 5])
def test_queued_calls_count_as_warm_ups_and_the_rest_precede_the_first_sample(monkeypatch, device_ms, iters):
    def times():
        return itertools.chain([device_ms * 1.5] * 130, itertools.repeat(device_ms))

    cell, made = timed(monkeypatch, times(), 0, warmup=130, iters=iters)
    assert set(cell.samples_ms) == {device_ms}
    _, made_without = timed(monkeypatch, device_ms, 0, warmup=1, iters=iters)
    assert timed(monkeypatch, device_ms, 0, warmup=6, iters=iters)[1] == made_without < made


@pytest.mark.parametrize("device_ms", [1, 10, 200])
def test_leaders_take_turns(monkeypatch, device_ms):
    messages, _ = race(monkeypatch, {"a": device_ms, "b": device_ms * 1.1})
    order = "".join(key for key, _ in itertools.groupby(m.key for m in messages if isinstance(m, Doing)))
    assert "ababa" in order and [len(cell.rank_samples_ms) for cell in messages.cells.values()] == [3, 3]


def test_a_far_behind_kernel_gets_fewer_calls_and_a_wider_error(monkeypatch):
    messages, calls = race(monkeypatch, {"slow": 3000, "quick": 1000}, following_inputs={"slow", "quick"})
    slow, quick = messages.cells["slow"], messages.cells["quick"]
    assert calls == {"slow": 1, "quick": 2} and (slow.stopped, quick.stopped) == ("far_behind", "steady")
    assert (slow.rank_ms, slow.rank_error, quick.rank_ms, quick.rank_error) == (3000, 0.08, 1000, 0.0177)


@pytest.mark.parametrize("counts", [{}, {"warmup": 2, "iters": 5}])
def test_the_time_left_follows_the_calls_that_each_kernel_gets(monkeypatch, counts):
    times_ms = {"quick": 1000, "slow": 3000}
    messages, calls = race(monkeypatch, times_ms, following_inputs=tuple(times_ms), **counts)
    forecast = Forecast(Result(Environment(), {}, [Row(CASE)]), Method(**counts))
    for key, ms in times_ms.items():
        forecast.learn(CASE, key, messages.cells[key])
        cell_s = forecast.seconds_for({0: [key]}) - forecast.seconds_for({0: []})
        assert cell_s == pytest.approx(calls[key] * ms / 1000, rel=0.1)


def test_no_kernel_is_left_with_one_call_before_it_has_followed_new_inputs(monkeypatch):
    assert race(monkeypatch, {"slow": 3000, "quick": 1000})[1] == {"slow": 2, "quick": 2}


def test_a_leader_whose_blocks_differ_gets_more_and_is_marked(monkeypatch):
    messages, _ = race(monkeypatch, {"shaky": itertools.cycle([45, 45, 45, 45, 62, 62, 62]), "even": 50})
    shaky, even = messages.cells["shaky"], messages.cells["even"]
    assert len(shaky.rank_samples_ms) > len(even.rank_samples_ms)
    assert shaky.rank_error > 0.1 and shaky.ranking.ties_with(even.ranking)


def test_a_block_does_not_pay_for_the_kernel_before_it(monkeypatch):
    """The card's clock follows its power late, so the first 50 ms run at the last kernel's clock."""
    last = {"name": None, "since_ms": 0.0}

    def lagging(name, own_ms):
        while True:
            if last["name"] != name:
                last.update(name=name, since_ms=0.0)
            call_ms = own_ms * (1.15 if last["since_ms"] < 50 else 1)
            last["since_ms"] += call_ms
            yield call_ms

    cells = race(monkeypatch, {"a": lagging("a", 10), "b": lagging("b", 11)})[0].cells
    assert (cells["a"].rank_ms, cells["b"].rank_ms) == (10, 11)


def on_a_power_cap(gpu, rested_ms, lasting_ms, history):
    """As on an H100: the clock drops after 80 ms of unbroken calls; from rest it drops too far, until 200 ms."""
    began_ms, ended_ms, from_rest = 0.0, -1.0, True
    while True:
        now_ms = max(gpu.host_ms, gpu.stream_ms)
        if now_ms - ended_ms > 0.2 * rested_ms + 0.5:
            began_ms, from_rest = now_ms, now_ms - max(history, default=-1e9) > 20
        loaded_ms = now_ms - began_ms
        call_ms = rested_ms if loaded_ms < 80 else 1.04 * lasting_ms if from_rest and loaded_ms < 190 else lasting_ms
        ended_ms = now_ms + call_ms
        history += [ended_ms] if loaded_ms >= 80 else []
        yield call_ms


@pytest.mark.parametrize("budget", [Budget(), STANDARD_BUDGET], ids=["three turns", "one"])
@pytest.mark.parametrize("rested_ms", [1.5, 10, 30, 60])
def test_leaders_are_ranked_by_their_time_under_lasting_load(monkeypatch, rested_ms, budget):
    gpu, history, lasting_ms = SimulatedGpu(), [], {"hungry": 1.12 * rested_ms, "frugal": 1.05 * rested_ms}
    times = {name: on_a_power_cap(gpu, rested_ms, ms, history) for name, ms in lasting_ms.items()}
    large_row = dataclasses.replace(budget, rested_below_flops=0)
    cells = race(monkeypatch, times, 0.05, gpu=gpu, budget=large_row)[0].cells
    assert {name: cell.rank_ms for name, cell in cells.items()} == pytest.approx(lasting_ms, rel=0.002)
    assert {cell.turns for cell in cells.values()} == {3 // budget.blocks_per_turn}


def test_the_blocks_of_one_turn_get_a_wider_error_than_those_of_three():
    assert [ranking_of([1, 1, 1], turns).error for turns in (1, 3, None)] == pytest.approx([0.025, 0.0144, 0.01], 0.01)


def test_only_a_kernel_that_lowers_the_clock_goes_on_settling_it(monkeypatch):
    gpu, calls = SimulatedGpu(), collections.Counter()
    times = {"hungry": on_a_power_cap(gpu, 1, 1.1, []), "frugal": itertools.repeat(1.05)}

    def kernel_named(name):
        return lambda q, k, v: (gpu.work(next(times[name]), 0.05), calls.update([name]), sdpa(q, k, v))[2]

    use_virtual_clock(monkeypatch, gpu)
    kernels = {name: own_kernel(kernel_named(name), name) for name in times}
    bench = Bench(gpu, Messages(), ComfyUI(), MemoryPredictor(gpu, lambda key: None), kernels)
    made = []
    for seq in (64, 72, 128):
        calls.clear()
        RowMeasurement(
            bench, Job(0, dataclasses.replace(CASE, seq=seq), tuple(times)), Method(budget=STANDARD_BUDGET)
        ).run()
        made.append({name: count > 100 for name, count in calls.items()})
    assert [one["frugal"] for one in made] == [True, False, True] and all(one["hungry"] for one in made)


def test_a_minor_row_gets_a_few_calls_of_each_kernel(monkeypatch):
    messages, calls = race(monkeypatch, {"a": 1, "b": 1.1}, 0.05, is_brief=True)
    assert max(calls.values()) < 15 and {cell.stopped for cell in messages.cells.values()} == {"minor"}


def test_a_spell_of_slow_launches_is_measured_again(monkeypatch):
    gpu, numbers = SimulatedGpu(), itertools.count()

    def kernel(q, k, v):
        gpu.work(0.03, 3.0 if 9 <= next(numbers) < 15 else 0.3)
        return sdpa(q, k, v)

    cell = measure_row(monkeypatch, gpu, CASE, {"a": kernel}, {"a": user_backend("a=m:f")}, is_brief=True).cells["a"]
    assert (cell.launch_ms, cell.max_ms) == (0.3, 0.33) and next(numbers) > 15


def race_on_a_card_that_dips(monkeypatch, times_ms, busy_share):
    """A call takes a fifth longer once the card has been busy for 0.85 s of the last second."""
    gpu, spans_ms = SimulatedGpu(), []

    def dipping(own_ms):
        while True:
            now_ms = max(gpu.host_ms, gpu.stream_ms)
            busy_ms = sum(max(0, end - max(start, now_ms - 1000)) for start, end in spans_ms)
            call_ms = own_ms * (1.2 if busy_ms > 850 else 1)
            spans_ms.append((now_ms, now_ms + call_ms))
            yield call_ms

    times = {name: dipping(own_ms) for name, own_ms in times_ms.items()}
    cells = race(monkeypatch, times, gpu=gpu, budget=Budget(busy_share=busy_share))[0].cells
    return {name: set(cell.rank_samples_ms) for name, cell in cells.items()}


@pytest.mark.parametrize("all_ms", [(10, 11, 12, 20, 25, 30), (60, 65, 100, 140)])
def test_rests_keep_every_block_out_of_the_clocks_dips(monkeypatch, all_ms):
    times_ms = dict(zip("abcdef", all_ms, strict=False))
    own_times = {name: {own_ms} for name, own_ms in times_ms.items()}
    assert race_on_a_card_that_dips(monkeypatch, times_ms, Budget().busy_share) == own_times
    assert race_on_a_card_that_dips(monkeypatch, times_ms, 1.0) != own_times


@pytest.mark.parametrize(
    ("spans_s", "rest_ms"),
    [
        ([], 0),
        ([(9.3, 10)], 0),
        ([(5, 10)], 200),
        ([(5, 9.95)], 150),
        ([(5, 9)], 0),
        ([(9, 9.5), (9.55, 10)], 150),
        ([(9, 9.2), (9.25, 10)], 200),
    ],
)
def test_the_rest_before_a_turn_is_as_short_as_it_can_be(spans_s, rest_ms):
    load = RecentLoad()
    for span in spans_s:
        load.add(*span)
    assert load.rest_ms(10, turn_ms=100, busy_share=0.8) == pytest.approx(rest_ms)
    assert load.rest_ms(10, turn_ms=100, busy_share=1.0) == 0


def test_a_kernel_that_reshapes_its_inputs_can_be_queued(monkeypatch):
    gpu = SimulatedGpu()

    def kernel(q, k, v):
        gpu.work(3, 0.1)
        return faulty_kernels.mutates(q, k, v)

    cell = measure_row(monkeypatch, gpu, Case(1, 2, 64, 32), {"a": kernel}, {"a": user_backend("a=m:f")}).cells["a"]
    assert (cell.gpu_ms, cell.warnings) == (3, ("mutates_input",))


@pytest.mark.parametrize(
    ("blocks_ms", "spent_ms", "standing", "reason"),
    [
        ([1], 0, Standing(is_leader=False), "far_behind"),
        ([1, 1], 9999, Standing(), None),
        ([1, 1, 1], 0, Standing(), "steady"),
        ([900, 900], 1800, Standing(), "steady"),
        ([1, 2, 3], 100, Standing(), None),
        ([1, 1.015, 1.03], 9999, Standing(), "time_limit"),
        ([1, 1.015, 1.03], 9999, Standing(is_close=True), None),
        ([1, 2, 3], 9999, Standing(), None),
        ([0.01, 0.0105, 0.011], 0, Standing(), "steady"),
        ([1, 2] * 5, 0, Standing(), "time_limit"),
    ],
)
def test_stopping_rule(blocks_ms, spent_ms, standing, reason):
    assert stop_reason(blocks_ms, spent_ms, standing, Budget()) == reason


def test_a_kernel_without_a_switch_puts_no_setting_far_behind():
    times = {"no_switch": Ranking(1, 0.01), "flag": Ranking(2, 0.01), "slow": Ranking(3, 0.01)}
    standings = standings_of(times, {"flag", "slow"}, Budget())
    assert [standing.is_leader for standing in standings.values()] == [True, True, False]


def test_only_a_tie_between_two_settings_earns_more_blocks():
    times = dict.fromkeys(("no_switch", "flag", "node"), Ranking(1, 0.01))
    assert [one.is_close for one in standings_of(times, {"flag"}, Budget()).values()] == [False] * 3
    assert [one.is_close for one in standings_of(times, {"flag", "node"}, Budget()).values()] == [False, True, True]


@pytest.mark.parametrize("count", [2, 3, 5, 6, 10])
def test_the_error_bar_holds_the_true_time(count):
    draw = random.Random(count)
    rankings = [ranking_of([draw.gauss(10, 0.5) for _ in range(count)]) for _ in range(1000)]
    assert 0.90 < sum(abs(time.ms - 10) <= time.ms * time.error for time in rankings) / 1000 < 0.99


def test_one_hiccup_among_five_blocks_moves_nothing():
    assert ranking_of([1, 1, 9, 1, 1]) == (1, 0.01)


@settings(derandomize=True, max_examples=50, database=None)
@given(st.lists(st.floats(0.01, 1e4), min_size=2, max_size=30), st.floats(0.1, 100))
def test_noise_does_not_depend_on_the_unit(samples, factor):
    assert relative_noise([s * factor for s in samples]) == pytest.approx(relative_noise(samples), abs=1e-9)


@pytest.mark.parametrize("device_ms", [1, 20, 60])
def test_a_fault_in_any_one_timed_call_is_seen(monkeypatch, device_ms):
    def status_with_fault_in(faulty_call):
        gpu, numbers = SimulatedGpu(), itertools.count()
        gpu.peak_of = lambda function, needed: (function(), 0)

        def kernel(q, k, v):
            gpu.work(device_ms, 0.1)
            return sdpa(q, k, v) * (2 if not only_loads_the_card() and next(numbers) == faulty_call else 1)

        messages = measure_row(monkeypatch, gpu, CASE, {"a": kernel}, {"a": user_backend("a=m:f")})
        return messages.cells["a"].status, next(numbers)

    status, calls = status_with_fault_in(None)
    assert status == "ok" and {status_with_fault_in(number)[0] for number in range(calls)} == {"wrong"}
