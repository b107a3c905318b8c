"""What Attention Auto chooses, what it remembers, and what it says that it saves."""

import random
import shutil

import pytest
import torch

from attnbench.base.errors import CannotMeasureError
from attnbench.nodes.auto import machine
from attnbench.nodes.auto.node import AttentionAuto
from attnbench.nodes.auto.tuning import CallKind, PassTimes, Tuning, Work
from auto_world import LAYERS, STEPS, where, with_nan
from stand_in_comfyui import OVERRIDE, InterruptProcessingException, Patcher, plain


@pytest.mark.parametrize(("quality", "winner"), [("exact", "cudnn"), ("balanced", "sage")])
def test_the_quickest_kernel_that_quality_allows_serves_later_generations(world, quality, winner):
    kernels = {"cudnn": (6, "exact"), "sage": (3, "8-bit"), "slow": (9, "8-bit"), "fp4": (1, "4-bit")}
    for key, (ms, precision) in kernels.items():
        world.add(key, ms, precision)
    world.assert_right(world.generate(quality))
    after = LAYERS * (5 + kernels[winner][0]) / 1000
    assert f"0.0520 s as it was, and {after:.4f} s with" in world.text
    assert f"of 80 tokens: {winner}" in world.text and "may differ slightly" in world.text
    assert "fp4" not in world.screened
    world.restart()
    world.screened.clear()
    second = world.generate(quality)
    assert list(world.calls) == [winner] and world.forwards == STEPS and not world.screened
    assert torch.equal(second, world.generate(quality)) and "may differ" not in world.text


def test_the_more_exact_kernel_wins_a_tie(world):
    world.add("cudnn", 4.05, "exact")
    world.add("sage", 4)
    world.generate()
    assert "of 80 tokens: cudnn" in world.text


def test_it_steps_aside_where_single_calls_win_and_whole_passes_lose(world):
    world.add("sage", 3)
    attend = world.attend

    def costly_after_sage(x, options):
        before = len(world.calls["sage"])
        out = attend(x, options)
        world.now += 0.009 * (len(world.calls["sage"]) > before)
        return out

    world.attend = costly_after_sage
    world.generate()
    assert "steps aside" in world.text
    latent, seconds = world.generate(), world.seconds
    assert not world.calls["sage"] and torch.equal(latent, world.generate(None))
    assert seconds == pytest.approx(world.seconds)


def test_stepping_aside_installs_no_hook_and_writes_no_file(world):
    world.add("sage", 9)
    world.generate()
    attend, stamps = world.attend, {path: path.stat().st_mtime_ns for path in world.folder.rglob("*")}

    def unhooked(x, options):
        assert world.server.module.optimized_attention is world.default
        return attend(x, options)

    world.attend = unhooked
    world.generate()
    assert "steps aside" in world.text and {path: path.stat().st_mtime_ns for path in world.folder.rglob("*")} == stamps


@pytest.mark.parametrize(
    ("exact", "winner"),
    [([402, 364, 362, 397, 300, 306, 301], "exact"), ([480, 590, 380, 560, 430, 350, 400], "before")],
)
def test_a_lead_is_told_from_a_drifting_pace(exact, winner):
    seconds = {"before": [531, 537, 423, 595, 411, 388, 393], "exact": exact}
    assert Tuning(kinds=[CallKind(exact=["cudnn"])], times=[PassTimes(Work(1, 1, 0), seconds)]).leader() == winner


@pytest.mark.parametrize("steps", [1, 2, 4])
@pytest.mark.parametrize("scale", [1, 200], ids=["short calls", "long calls"])
def test_a_short_sampling_has_its_choice_by_the_second_generation(world, steps, scale):
    world.default_ms = 8 * scale
    world.add("cudnn", 6 * scale, "exact")
    world.add("sage", 3 * scale)
    world.generate(steps=steps)
    assert world.seconds <= world.without_the_node(steps=steps)[1] + 3 + 0.04 * scale
    second = world.generate(steps=steps)
    assert world.forwards == steps and list(world.calls) == ["sage"] and "may differ" not in world.text
    assert (world.said_gain is None) == (steps == 1 and scale > 1)  # there, no pass could be timed
    assert torch.equal(second, world.generate(steps=steps))


@pytest.mark.parametrize("steps", [1, 2])
def test_a_loss_is_found_where_no_pass_can_be_repeated(world, steps):
    world.add("sage", 3)
    attend, model = world.attend, Patcher()
    model.control = {}

    def costly_after_sage(x, options):
        before, out = len(world.calls["sage"]), attend(x, options)
        world.now += 0.009 * (len(world.calls["sage"]) > before)
        return out

    world.attend = costly_after_sage
    for _ in range(3):
        world.generate(model=model, steps=steps)
        assert world.said_gain is None and world.forwards == steps
    assert not world.calls["sage"]


def test_a_sampling_too_short_to_compare_does_not_decide_for_longer_ones(world):
    world.add("sage", 3)
    model = Patcher()
    model.control = {}
    for _ in ("tuning", "later"):
        world.generate(model=model, steps=1)
        assert "too short to compare" in world.text
    world.generate(model=model)
    world.generate(model=model)
    assert list(world.calls) == ["sage"] and world.said_gain


def twice(apply, *arguments):
    return (apply(*arguments) + apply(*arguments)) / 2


@pytest.mark.parametrize("sampling", [{}, {"steps": 4}, {"run_step": twice}], ids=["alike", "fewer steps", "heun"])
def test_the_gain_is_that_of_the_whole_sampling(world, sampling):
    world.add("sage", 3)
    model = Patcher()

    def loading(executor, *args):
        world.now += 0.5
        return executor(*args)

    model.add_wrapper_with_key("outer_sample", "loading", loading)
    world.generate(model=model)
    assert world.said_gain is None
    world.generate(model=model, **sampling)
    gain = 1 - world.seconds / world.without_the_node(model=model, **sampling)[1]
    assert world.said_gain == pytest.approx(gain, abs=0.005) and "0.0520 s as it was, and 0.0320 s" in world.text


def test_a_gain_from_unsteady_passes_says_how_far_it_may_be_off(world):
    world.add("sage", 3)
    forward, jitter = world.forward, random.Random(0)

    def unsteady(x, options):
        world.now += jitter.uniform(0, 0.01)
        return forward(x, options)

    world.generate()
    world.generate()
    assert "may be off" not in world.text
    world.forward = unsteady
    for _ in ("tuning", "later"):
        world.generate(tokens=160)
    assert world.said_gain and "may be off by" in world.text


def test_a_near_size_needs_no_tuning_and_claims_no_gain_that_was_not_measured(world):
    world.add("sage", 3)
    world.generate()
    world.generate(tokens=96)
    assert list(world.calls) == ["sage"] and len(world.calls["sage"]) == STEPS * LAYERS
    assert world.said_gain is None and "has not been measured" in world.text
    world.generate(tokens=160)
    assert "Tuned" in world.text


def test_a_new_prompt_needs_no_tuning(world):
    world.add("sage", 3)
    for tokens in (16, 400):
        text = torch.randn(1, tokens, 128, generator=torch.Generator().manual_seed(0))
        world.attend = lambda x, options, text=text: world.server.module.optimized_attention(x, text, text, 2)
        world.generate()
    assert list(world.calls) == ["sage"] and len(world.calls["sage"]) == STEPS * LAYERS


def merge_tokens(*arguments):
    """A patch, as TomePatchModel adds one."""


@pytest.mark.parametrize("change", ["a patch", "reference pictures", "a ControlNet", "a replaced module"])
def test_another_set_of_calls_never_spoils_a_choice(world, change):
    world.add("sage", 3)
    world.generate()
    latent, text = world.generate(), world.text
    model, more = Patcher(), {}
    if change == "a patch":
        model.model_options["transformer_options"]["patches"] = {"attn1_patch": [merge_tokens]}
    elif change == "a ControlNet":
        model.control = {}
    elif change == "a replaced module":
        model.object_patches["diffusion_model.blocks.0.forward"] = merge_tokens
    else:
        more["ref_latents"] = [torch.zeros(1, 16, 32, 32)]
    world.default_ms = 1
    world.generate(model=model, **more)
    assert "steps aside" in world.text
    world.default_ms = 8
    world.restart()
    assert torch.equal(world.generate(), latent) and world.text.splitlines()[2:] == text.splitlines()[2:]
    assert world.text.splitlines()[0] == text.splitlines()[0]


def test_plans_are_compared_on_like_steps(world):
    """A sparse node takes most calls from the third step on, which makes any plan look quick there."""
    world.add("sage", 3)
    model = Patcher()

    def sparse_node(function, *args, **kwargs):
        step, layer = world.place
        return plain(*args, **kwargs) if step >= 2 and layer else function(*args, **kwargs)

    model.model_options["transformer_options"][OVERRIDE] = sparse_node
    world.generate(model=model)
    world.generate(model=model)
    assert "0.0280 s as it was, and 0.0230 s" in world.text and "At least" in world.text
    assert world.said_gain <= 1 - world.seconds / world.without_the_node(model=model)[1]


def test_each_sampler_of_a_generation_has_its_own_text(world):
    world.add("sage", 3)
    model = AttentionAuto().apply(Patcher(), "balanced", "9")[0]
    for world.server.last_node_id, tokens in (("3", 80), ("4", 160)):
        model.sample(world.forward, tokens=tokens)
    first, second = world.server.shown["9"].split("\n\n")
    assert first.startswith("Sampler #3") and "of 80 tokens" in first
    assert second.startswith("Sampler #4") and "of 160 tokens" in second
    world.server.last_prompt_id = "second"
    model.sample(world.forward)
    assert "160" not in world.server.shown["9"].partition("\n")[2]


def test_another_dtype_needs_no_second_screening(world):
    world.add("sage", 3)
    world.generate()
    model = Patcher()
    model.model.get_dtype_inference = lambda: torch.bfloat16
    world.generate(model=model, tokens=160)
    assert world.screened == ["sage"] and "of 160 tokens: sage" in world.text


def test_deleting_the_folder_starts_afresh_without_a_restart(world):
    world.add("sage", 3)
    world.generate()
    shutil.rmtree(world.folder / "user")
    world.generate()
    assert world.screened == ["sage", "sage"] and "Tuned" in world.text


def test_long_passes_are_tuned_within_three_passes(world):
    world.default_ms = 800
    world.add("cudnn", 600, "exact")
    world.add("sage", 400)
    world.generate()
    tuning_s = world.seconds
    world.generate()
    assert tuning_s - world.seconds <= 3 * LAYERS * 0.805


def test_a_screening_that_could_not_be_made_is_tried_again_after_a_restart(world, monkeypatch):
    def fail(*arguments):
        world.screened.append("attempt")
        raise CannotMeasureError("torch could not start.")

    world.add("sage", 3)
    monkeypatch.setattr(machine, "screen_kernels", fail)
    world.generate()
    world.generate()
    assert world.screened == ["attempt"] and not world.calls["sage"] and "torch could not start" in world.text
    monkeypatch.setattr(machine, "screen_kernels", world.screen)
    world.restart()
    world.generate()
    assert "of 80 tokens: sage" in world.text


@pytest.mark.parametrize(
    "damage", [lambda data: data[:50], lambda data: data.replace(b"sage", b"sagf"), lambda data: b"[]"]
)
def test_a_damaged_cache_costs_a_new_tuning(world, damage):
    world.add("sage", 3)
    world.generate()
    (path,) = world.folder.rglob("tunings-*")
    path.write_bytes(damage(path.read_bytes()))
    world.restart()
    world.assert_right(world.generate())
    assert "Tuned" in world.text and "of 80 tokens: sage" in world.text


def test_a_folder_that_cannot_be_written_is_named(world):
    world.add("sage", 3)
    (world.folder / "user").write_text("")
    world.assert_right(world.generate())
    assert "could not be saved" in world.text and "of 80 tokens: sage" in world.text


def test_a_gain_that_was_measured_before_layers_failed_is_not_claimed(world):
    world.add("sage", 3)
    world.generate()
    world.faults["sage"] = where(lambda step, layer: layer > 0, with_nan)
    world.generate()
    world.generate()
    assert "0.0520 s as it was, and 0.0470 s" in world.text


def test_cancel_is_obeyed_between_trials_and_costs_no_kernel(world):
    world.add("cudnn", 6, "exact")
    world.add("sage", 3)
    world.faults["cudnn"] = lambda out, step, layer: setattr(world.server, "is_cancelled", True) or out
    with pytest.raises(InterruptProcessingException):
        world.generate()
    assert "stopped early" in world.server.shown["9"]
    assert not world.calls["sage"] and world.server.module.optimized_attention is world.default
    world.server.is_cancelled, world.faults = False, {}
    world.generate()
    assert "of 80 tokens: sage" in world.text and "Left out" not in world.text
