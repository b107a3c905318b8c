"""`fast` spends `max_error` on the layers where sparse attention costs least, and says what it spent."""

import dataclasses
import itertools
import random
import re
import types

import pytest
import torch

from attnbench.catalogue.kernels.registry import BACKENDS
from attnbench.nodes.auto import call_site
from attnbench.nodes.auto.budget import Degree, ErrorBudget, LayerCosts
from attnbench.nodes.auto.call_site import quality_allows
from attnbench.nodes.auto.pass_inputs import PassInputs
from attnbench.nodes.auto.survey import pass_error
from attnbench.nodes.auto.tuning import PassTimes, Tuning, Work
from auto_world import STEPS, raising, where, with_nan
from stand_in_comfyui import Patcher
from video_model import SHAPE, VideoModel, add_sparse, with_noise

GATES = (0.05, 0.8, 0.05, 0.1, 0.8, 0.05)
QUIET = {2, 3, 5}  # the first layer stays dense


@pytest.fixture
def world(world, monkeypatch):
    monkeypatch.setattr(call_site, "can_be_sparse", lambda case: True)
    world.add("sage", 4)
    add_sparse(world)
    return world


def sparse_layers(world):
    return {layer for _, layer in world.calls["sol"]}


def sparse_steps(world):
    return sorted({step for step, _ in world.calls["sol"]})


def tune(world, **sampling):
    world.generate("fast", **sampling)
    world.restart()
    return world.generate("fast", **sampling)


@pytest.mark.parametrize(("before", "after"), [(0, 0), (21, 0), (0, 21)])
def test_layers_that_err_alike_are_told_apart_by_what_reaches_the_output(world, before, after):
    VideoModel(world, GATES, before, after)
    tune(world, max_error=4)
    assert sparse_layers(world) == QUIET
    assert f"3 of 6 layers are sparse, in {len(sparse_steps(world))} steps" in world.text and world.forwards == STEPS


def test_a_larger_budget_is_quicker_and_no_step_passes_it(world):
    model, seconds = VideoModel(world, GATES), []
    for max_error in (1, 3, 8, 14, 30):
        world.generate("fast", max_error=max_error)
        world.generate("fast", max_error=max_error)
        said = float(re.search(r"off by ([\d.]+)% from an exact one", world.text)[1])
        assert said == pytest.approx(100 * max(model.errors[5], model.errors[18]), rel=0.15, abs=0.1)
        assert 100 * max(model.errors.values()) <= max_error and f"max_error is {max_error}%" in world.text
        seconds.append(world.seconds)
    assert seconds == sorted(set(seconds), reverse=True)


def test_the_seconds_that_it_says_are_those_saved(world):
    VideoModel(world, GATES)
    tune(world)
    saved = float(re.search(r"and ([\d.]+) s were saved", world.text)[1])
    assert saved == pytest.approx(world.without_the_node()[1] - world.seconds, rel=0.01)


@pytest.mark.parametrize("steps", [3, 4, 8, 20])
def test_tuning_makes_at_most_three_more_passes_and_is_kept(world, steps):
    model = VideoModel(world, GATES)
    world.add("sage", 40)  # with long passes, none is made again for its time
    world.default_ms = 500
    world.generate("fast", steps=steps)
    assert steps < world.forwards <= steps + 3 and max(model.errors.values()) < 0.06
    world.restart()
    second = world.generate("fast", steps=steps)
    assert world.forwards == steps and sparse_steps(world) == [s for s in range(steps - 1) if s >= steps / 4]
    assert torch.equal(second, world.generate("fast", steps=steps))


@pytest.mark.parametrize("steps", [3, 4, 8, 12])
@pytest.mark.parametrize(("absent", "max_error", "kernel"), [("sage", 6, "sol"), ("", 6, "sol"), ("", 0.4, "sage")])
def test_short_passes_add_no_more_than_three_either(world, steps, absent, max_error, kernel):
    VideoModel(world, GATES)
    world.backends.pop(absent, None)
    world.generate("fast", steps=steps, max_error=max_error)
    assert world.forwards <= steps + 3
    for _ in range(2):
        world.generate("fast", steps=steps, max_error=max_error)
        assert world.forwards == steps and world.calls[kernel] and world.said_gain


@pytest.mark.parametrize("max_error", [0, 1, 3, 4.5, 5.5, 7])
@pytest.mark.parametrize("shape", [SHAPE, (1, 384, 128)])
def test_8_bit_kernels_are_held_to_the_budget_too(world, max_error, shape):
    model = VideoModel(world, (0.6,) * 6)
    world.add("cudnn", 6, "exact")
    world.faults["sage"], forward = lambda out, *place: with_noise(out, 0.03), world.forward
    world.forward = lambda x, options: forward(x.view(SHAPE), options).view(x.shape)
    world.generate("fast", max_error=max_error, shape=shape)
    assert world.forwards <= STEPS + 3
    world.restart()
    world.generate("fast", max_error=max_error, shape=shape)
    assert 100 * max(model.errors.values()) <= 1.2 * max_error + 1e-3 and world.said_gain
    is_exact = "It works as quality exact does" in world.text
    assert is_exact == (max_error < 5) == bool(world.calls["cudnn"]) == (not world.calls["sage"])


def test_the_users_own_8_bit_kernel_is_held_to_the_budget_too(world):
    model = VideoModel(world, (0.6,) * 6)
    world.server.module.optimized_attention = world.comfy_function("attention_sage", 3)
    world.faults["attention_sage"] = world.faults["sage"] = lambda out, *place: with_noise(out, 0.03)
    for _ in range(2):
        world.generate("fast", max_error=1)
        assert "8-bit kernels alone put one pass off by" in world.text and "quality exact does not allow" in world.text
        assert "keeps your own setting" not in world.text and model.errors[STEPS - 1] < 1e-4
    assert not world.calls["attention_sage"]


def test_the_last_check_retreats_far_enough_where_a_milder_degree_does_not_help():
    degrees = [Degree("mild", 7, 0.1), Degree("hard", 10, 0.15)]
    budget = ErrorBudget([LayerCosts(layer, 0.06, degrees) for layer in range(4)])
    budget.settle(0.15, lambda choice: 0.033 * len(choice), 0.25)
    assert len(budget.choice_for(budget.spend)) == 3 and budget.error == pytest.approx(0.099)


def test_the_doubt_in_a_gain_is_in_points_of_the_time_before():
    def doubt(sparse_s):
        seconds = {"before": [1.0] * 5, "sparse": [sparse_s + 0.02 * turn for turn in range(5)]}
        return Tuning(times=[PassTimes(Work(1, 1.0, 0), seconds)]).doubt_in("sparse")

    assert doubt(0.3) == pytest.approx(doubt(0.9), rel=0.1)


def test_a_plan_that_is_over_in_a_whole_pass_is_tightened(world):
    """With a flat latent, nothing is known of the layers but their errors."""
    model = VideoModel(world, (0.8,) * 6)
    forward = world.forward
    world.forward = lambda x, options: forward(x.view(1, 32, 4, 16, 24), options).view(x.shape)
    world.generate("fast", max_error=12, shape=(1, 384, 128))
    assert world.forwards >= STEPS + 3
    world.generate("fast", max_error=12, shape=(1, 384, 128))
    assert 0 < len(sparse_layers(world)) < 6 and max(model.errors.values()) <= 0.12


def test_a_harder_prompt_skips_less_and_changes_no_other_generation(world):
    model = VideoModel(world, (0.12,) * 6)
    usual, calls = tune(world), len(world.calls["sol"])
    world.hardness = lambda step, layer: 2.0
    world.generate("fast")
    assert max(model.errors.values()) <= 0.06 and world.forwards == STEPS + 1
    assert len(world.calls["sol"]) < calls and "skipped less" in world.text and "At least" in world.text
    world.hardness = lambda step, layer: 1.0
    assert torch.equal(world.generate("fast"), usual)


@pytest.mark.parametrize("first", [1.0, 1.3, 1.5, 1.7])
def test_layers_errors_that_grow_are_caught_between_the_usual_checks(world, first):
    model = VideoModel(world, (0.12,) * 6)

    def on_one_latent(apply, x, *arguments):
        model.run_step(apply, x, *arguments)
        return x

    tune(world, run_step=on_one_latent)
    world.hardness = lambda step, layer: first * 1.12 ** min(step - 5, 7)
    world.generate("fast", run_step=on_one_latent)
    assert max(model.errors.values()) <= 1.2 * 0.06


def with_gates(model, gate_at):
    """The layers err alike in all steps, and only the share of that which reaches the output changes."""

    def run_step(apply, x, *arguments):
        model.gates = (gate_at(arguments[-1]["step"]),) * 6
        model.run_step(apply, x, *arguments)
        return x

    return run_step


@pytest.mark.parametrize("growth", [0.5, 1.0, 2.0, 3.0])
def test_a_model_that_grows_more_or_less_sensitive_stays_within_its_budget(world, growth):
    model = VideoModel(world, ())
    run_step = with_gates(model, lambda step: 0.15 * growth ** ((step - 5) / 13))
    world.generate("fast", run_step=run_step)
    assert growth > 2 or max(model.errors.values()) <= 1.2 * 0.06
    world.generate("fast", run_step=run_step)
    steps = sparse_steps(world)
    assert max(model.errors.values()) <= 1.05 * 0.06 and world.forwards == STEPS
    assert f"in {len(steps)} steps" in world.text
    assert steps == list(range(5, steps[-1] + 1)) and (steps[-1] == 18) == (growth <= 1)


def test_a_model_whose_latent_shrinks_stays_within_a_fifth_of_its_budget(world):
    model = VideoModel(world, (0.12,) * 6)
    for _ in range(2):
        world.generate("fast")
        assert world.calls["sol"] and max(model.errors.values()) <= 1.2 * 0.06


def test_a_plan_that_had_no_late_check_ends_where_its_error_could_have_grown_too_large():
    budget = ErrorBudget([LayerCosts(layer, 0.1, [Degree("mild", 1, 0.1)]) for layer in range(10)])
    errors = iter([0.11, 0.08])
    budget.settle(0.1, lambda choice: next(errors), 0.25)
    assert budget.error == 0.08 and budget.reach == pytest.approx(0.53, abs=0.01)


def test_a_sampling_whose_steps_are_all_past_the_plans_reach_says_so(world):
    VideoModel(world, (0.15,) * 6)
    world.hardness = lambda step, layer: 2.5 if step == 18 else 1.0
    tune(world)
    world.generate("fast", steps=5)
    assert not world.calls["sol"] and "it would pass the max_error of 6% at this sampling's steps" in world.text


def test_a_degree_that_is_far_slower_than_dense_is_tried_in_one_layer_alone(world):
    VideoModel(world, GATES)
    add_sparse(world, "slow", {"grouped": (40.0, 0.01)})
    world.generate("fast")
    assert {layer for _, layer in world.calls["slow"]} == {1} and world.calls["sol"]


def test_a_pass_that_is_made_again_is_taken_off_the_seconds_saved(world):
    VideoModel(world, (0.12,) * 6)
    tune(world)
    world.hardness = lambda step, layer: 2.5 if step >= 9 else 1.0
    world.generate("fast")
    saved = float(re.search(r"and ([\d.]+) s were saved", world.text)[1])
    assert world.forwards == STEPS + 1 and 0.95 <= saved / (world.without_the_node()[1] - world.seconds) <= 1.001


def test_a_stored_plan_is_not_used_once_a_node_wraps_the_passes(world):
    VideoModel(world, GATES)
    tune(world)
    patcher = Patcher()
    patcher.model_options["model_function_wrapper"] = print
    tune(world, model=patcher)
    assert not world.calls["sol"] and "a ControlNet or a patch node" in world.text


@pytest.mark.parametrize("spoil", [with_nan, torch.neg, torch.zeros_like])
def test_a_sparse_layer_that_breaks_goes_dense_and_the_sampling_starts_again(world, spoil):
    VideoModel(world, GATES)
    tune(world, max_error=4)
    world.faults["sol"] = where(lambda step, layer: layer == 2, spoil)
    assert world.generate("fast", max_error=4).isfinite().all() and "1 layer stays dense" in world.text
    world.generate("fast", max_error=4)
    assert sparse_layers(world) == QUIET - {2} and "2 of 6 layers" in world.text


def test_a_layer_that_errs_much_more_but_hardly_reaches_the_output_starts_nothing_again(world):
    VideoModel(world, (*GATES[:5], 0.005))
    tune(world)
    world.hardness = lambda step, layer: 2.75 if layer == 5 else 1.0
    world.generate("fast")
    assert world.forwards == STEPS and 5 in sparse_layers(world) and "started again" not in world.text


def test_a_plan_whose_kernel_raised_in_its_check_is_not_taken_for_measured(world):
    VideoModel(world, GATES)
    world.faults["sol"] = where(lambda step, layer: world.forwards > 10, raising(RuntimeError("busy")))
    world.generate("fast")
    assert "No layer is sparse" in world.text and "The next generation tries it again" in world.text
    world.faults.clear()
    tune(world)
    assert sparse_layers(world) >= QUIET


def test_a_degree_that_raises_is_left_out_and_one_that_the_build_lacks_is_not_named(world):
    VideoModel(world, GATES)
    add_sparse(world, named=("mild", "hard", "newer"))
    world.backends["sol"].bind().at_degree["hard"] = lambda *_: raising(RuntimeError("no kernel image"))(None)
    tune(world)
    assert "Left out sparse attention (hard): RuntimeError: no kernel image" in world.text and "newer" not in world.text
    assert "tokens: sparse attention (mild)" in world.text


@pytest.mark.parametrize(
    ("change", "sampling", "words"),
    [
        (lambda world: add_sparse(world, degrees={"slow": (3.9, 0.01)}), {}, "both right and quicker"),
        (lambda world: None, {"max_error": 0.4}, "none fits safely within a max_error of 0.4%"),
        (lambda world: None, {"steps": 2}, "this sampling has no others"),
        (lambda world: world.backends.pop("sol"), {}, "needs a current comfy-kitchen"),
        (lambda world: setattr(world.patcher, "control", {}), {}, "a ControlNet or a patch node"),
    ],
)
def test_where_sparse_attention_does_not_pay_fast_is_balanced_and_says_why(world, change, sampling, words):
    VideoModel(world, GATES)
    world.patcher = Patcher()
    change(world)
    outcomes = []
    for quality in ("balanced", "fast"):
        latents = [world.generate(quality, world.patcher, **sampling) for _ in range(3)]
        outcomes.append((latents[-1], world.seconds))
    assert torch.equal(outcomes[0][0], outcomes[1][0]) and outcomes[1][1] == pytest.approx(outcomes[0][1])
    assert "No layer is sparse: " in world.text and words in world.text


def test_a_plan_that_wins_single_calls_and_loses_whole_passes_is_not_used(world):
    VideoModel(world, GATES)
    forward = world.forward

    def slow_after_sparse_calls(x, options):
        before, out = len(world.calls["sol"]), forward(x, options)
        world.now += 0.005 * (len(world.calls["sol"]) - before)
        return out

    world.forward = slow_after_sparse_calls
    tune(world)
    assert not world.calls["sol"] and "it saved no time here" in world.text


def test_a_longer_sampling_plans_what_a_short_one_could_not(world):
    VideoModel(world, GATES)
    world.generate("fast", steps=2)
    tune(world, max_error=6)
    assert sparse_layers(world) >= QUIET


def test_a_4_bit_kernel_is_paid_from_the_budget_too(world):
    model = VideoModel(world, GATES)
    del world.backends["sol"]
    world.add("fp4", 1, "4-bit")
    world.faults["fp4"] = lambda out, step, layer: with_noise(out, 0.1)
    tune(world, max_error=4)
    assert {layer for _, layer in world.calls["fp4"]} == QUIET and "3 of 6 layers are 4-bit" in world.text
    assert max(model.errors.values()) <= 0.04


@pytest.mark.parametrize(
    ("steps", "part", "expected"),
    [(4, slice(0, 3), [1]), (4, slice(2, 5), [0]), (20, slice(0, 11), [5, 6, 7, 8, 9]), (8, slice(1, 6), [1, 2, 3])],
)
def test_samplers_that_share_a_generation_keep_only_its_start_and_end_dense(world, steps, part, expected):
    VideoModel(world, GATES)
    for _ in range(3):
        world.generate("fast", steps=steps, part=part)
    assert sparse_steps(world) == expected and world.said_gain


def test_other_weights_get_their_own_plan_and_a_lora_does_not(world):
    VideoModel(world, GATES)

    def model_with(bias, lora=0.0):
        patcher = Patcher()
        patcher.model.named_parameters = lambda: [("bias", torch.full((8,), bias + lora))]
        patcher.backup = {"bias": types.SimpleNamespace(weight=torch.full((8,), bias))} if lora else {}
        return patcher

    said = []
    for patcher in (model_with(1.0), model_with(1.0, lora=0.5), model_with(2.0)):
        world.generate("fast", patcher)
        said.append("Tuned" in world.text)
    assert said == [True, False, True]


def test_a_full_card_surveys_in_groups_of_heads(world, monkeypatch):
    monkeypatch.setattr(call_site, "_SMALL_BYTES", 0)
    monkeypatch.setattr(Patcher, "free_bytes", 2**20)
    world.add("sage", 4, memory_in_outputs=4.5)
    world.backends["sol"], heads = dataclasses.replace(world.backends["sol"], memory_in_outputs=3.0), set()
    VideoModel(world, GATES, heads=2)
    world.faults["sol"] = lambda out, *place: heads.add(out.shape[1]) or out
    tune(world, max_error=30)
    assert heads == {1} and world.calls["sol"] and "1 head at a time" in world.text


def test_only_fast_is_sparse_and_never_by_sla(world):
    VideoModel(world, GATES)
    world.generate("balanced", max_error=30)
    assert not world.calls["sol"] and "sparse" not in world.text
    assert [key for key in BACKENDS if BACKENDS[key].density and quality_allows("fast", BACKENDS[key])] == ["ck_sol"]


def test_sound_counts_by_itself_in_a_pass():
    latent, shapes = torch.ones(1, 1, 1010), [(1, 10, 1, 10, 10), (1, 2, 5)]
    inputs, output = PassInputs(latent, None, None, {}, {"latent_shapes": shapes}), torch.zeros(1, 1, 1010)
    output[..., 1000:] = 0.5
    assert pass_error(inputs, 0 * latent, output) == pytest.approx(0.5)


@pytest.mark.parametrize("seed", range(20))
def test_a_choice_keeps_its_spend_and_is_within_one_layer_of_the_best(seed):
    draw = random.Random(seed).uniform
    layers = [
        LayerCosts(layer, draw(0.01, 1), [Degree(key, draw(1, 10), draw(0.02, 0.4)) for key in "abc"])
        for layer in range(5)
    ]

    def cost_and_saving(degrees):
        pairs = [(costs.weight, degree) for costs, degree in zip(layers, degrees, strict=True) if degree]
        return sum(weight * degree.error**2 for weight, degree in pairs), sum(degree.saved_ms for _, degree in pairs)

    spend = draw(0.001, 0.1)
    plans = map(cost_and_saving, itertools.product(*([None, *costs.degrees] for costs in layers)))
    cost, saving = cost_and_saving(map(ErrorBudget(layers).choice_for(spend).get, range(5)))
    assert cost <= spend and saving >= max(saved for cost, saved in plans if cost <= spend) - 10
