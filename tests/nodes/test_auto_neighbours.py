"""Attention Auto beside flags, other nodes and packs, and what a model asks for."""

import concurrent.futures
import types

import pytest
import torch

from attnbench.nodes.auto.node import AttentionAuto
from attnbench.nodes.capture import AttentionCapture
from attnbench.workflows.captures import read_replay
from auto_world import LAYERS, STEPS, where, with_nan
from stand_in_comfyui import OVERRIDE, Container, Patcher, plain, wrapped


def test_masks_scales_grouped_heads_and_containers_are_kept(world):
    world.add("sage", 3)
    left_full = []

    def attend(x, options):
        function, keys = world.server.module.optimized_attention, x[:, :50, :64].contiguous()
        mask = (torch.arange(50) < 20).expand(1, 80, 50)
        x = function(x, keys, keys.flip(2), 2, mask=mask, scale=0.9, enable_gqa=True)
        containers = [Container(x.view(1, 80, 2, 64).transpose(1, 2)) for _ in range(3)]
        x = function(*containers, 2, skip_reshape=True, skip_output_reshape=True, transformer_options=options)
        left_full.extend(container for container in containers if container.tensor is not None)
        return x.transpose(1, 2).flatten(2)

    world.attend = attend
    world.generate()
    world.assert_right(world.generate())
    assert len(world.calls["sage"]) == 2 * STEPS * LAYERS and not left_full


@pytest.mark.parametrize(
    ("arguments", "served_by", "words"),
    [
        ({"low_precision_attention": False}, "cudnn", ""),
        ({"attn_precision": torch.float32}, "cudnn", ""),
        ({"is_causal": False}, "attention_pytorch", "unusual"),
        ({"preferred_attention": types.SimpleNamespace(function=None)}, "sage", ""),
        ({"preferred_attention": types.SimpleNamespace(function=plain)}, None, "the checkpoint names their kernel"),
    ],
)
def test_what_a_model_asks_for_holds(world, arguments, served_by, words):
    world.add("cudnn", 6, "exact")
    world.add("sage", 3)
    world.attend = lambda x, options: world.server.module.optimized_attention(x, x, x, 2, **arguments)
    world.generate()
    world.generate()
    assert next(iter(world.calls), None) == served_by and len(world.calls) <= 1 and words in world.text


def test_another_nodes_override_still_runs(world):
    world.add("sage", 3)
    model = Patcher()
    options = model.model_options["transformer_options"]
    options[OVERRIDE] = lambda function, *args, **kwargs: 0.5 * function(*args, **kwargs)
    world.generate(model=model)
    latent = world.generate(model=model)
    assert list(world.calls) == ["sage"] and torch.allclose(latent, world.generate(None, model), atol=0.02)
    options[OVERRIDE] = lambda function, *args, **kwargs: plain(*args, **kwargs)
    world.generate(model=model, tokens=160)
    assert not world.calls and "another node chooses" in world.text


@pytest.mark.parametrize("quality", ["exact", "balanced"])
def test_the_kernel_of_a_startup_flag_is_watched_and_bound_by_quality(world, quality):
    world.server.module.optimized_attention = world.comfy_function("attention_sage", 3)
    world.faults["attention_sage"] = where(lambda step, layer: layer == 2 and step > 5, with_nan)
    world.assert_right(world.generate(quality))
    world.assert_right(world.generate(quality))
    if quality == "exact":
        assert not world.calls["attention_sage"] and "quality exact does not allow" in world.text
    else:
        assert (19, 3) in world.calls["attention_sage"] and "1 layer stays exact" in world.text


def test_comfyuis_own_backend_node_is_served(world):
    world.add("sage", 3)
    world.server.module.optimized_attention = world.comfy_function("attention_xformers")
    model = Patcher()
    model.set_model_optimized_attention(world.default)
    world.generate(model=model)
    assert world.calls["attention_pytorch"] and not world.calls["attention_xformers"]
    world.assert_right(world.generate(model=model), model=model)
    assert list(world.calls) == ["sage"]


@pytest.mark.parametrize("disguise", [lambda function: function, wrapped], ids=["bare", "in ComfyUI's wrapper"])
def test_another_packs_function_is_left_alone_and_named(world, disguise):
    world.add("sage", 3)
    world.generate()

    def attention_pytorch(*args, **kwargs):
        return world.spend("the pack's", 8, plain(*args, **kwargs))

    world.server.module.optimized_attention = disguise(attention_pytorch)
    for _ in ("tuning", "later"):
        world.generate()
        assert list(world.calls) == ["the pack's"] and "another node pack has replaced" in world.text


def test_with_several_cards_the_main_one_is_served_from_its_own_thread(world):
    world.add("sage", 3)
    forward, others = world.forward, []
    world.forward = lambda x, options: others.append(x) if x.is_meta else forward(x, options)

    def on_both_cards(apply, x, *arguments):
        with concurrent.futures.ThreadPoolExecutor(2) as pool:
            pool.submit(apply, x.to("meta"), *arguments)
            return pool.submit(torch.inference_mode()(apply), x, *arguments).result()

    world.generate(run_step=on_both_cards)
    world.generate(run_step=on_both_cards)
    assert list(world.calls) == ["sage"] and len(others) == 2 * STEPS
    assert "main card" in world.text and world.said_gain is None  # the other card may set the pace


@pytest.mark.parametrize("capture_first", [True, False])
def test_capture_and_two_auto_nodes_work_together_in_any_order(world, capture_first):
    world.add("sage", 3)
    model = AttentionAuto().apply(Patcher(), "exact")[0]
    nodes = [lambda m: AttentionCapture().capture(m)[0], lambda m: AttentionAuto().apply(m, "balanced", "9")[0]]
    for add in nodes if capture_first else reversed(nodes):
        model = add(model)
    world.generate(None, model)
    generation, _ = read_replay(list(world.folder.rglob("capture-*")))
    assert generation.cases[0].calls == STEPS * LAYERS and generation.seen.attention == "other"
    assert "of 80 tokens: sage" in world.text and world.server.module.optimized_attention is world.default


def test_a_capture_counts_a_sampling_that_was_started_again_once(world):
    world.add("sage", 3)
    model = AttentionCapture().capture(Patcher(), node_id="8")[0]
    world.generate(model=model)
    world.server.last_prompt_id = "second"
    world.faults["sage"] = where(lambda step, layer: step == 2, with_nan)
    world.generate(model=model)
    assert "started again" in world.text and f"saved {STEPS * LAYERS} calls." in world.server.shown["8"]


def test_a_compiled_model_and_one_without_attention_are_left_alone(world):
    world.add("sage", 3)
    model = Patcher()
    model.add_wrapper_with_key("apply_model", "torch.compile", lambda executor, *args: executor(*args))
    world.generate(model=model)
    assert "compiled" in world.text and not world.screened
    world.attend = lambda x, options: x
    world.generate()
    assert "saw no attention call" in world.text
