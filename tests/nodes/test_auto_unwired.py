"""Attention Auto with no node, and what its result says about why a step is slow."""

import json
import re
import types

import pytest
import torch

from attnbench.diagnosis.install import old_torch_remedy
from attnbench.diagnosis.system import System
from attnbench.measure.device import GpuDevice
from attnbench.nodes.auto import unwired
from attnbench.nodes.auto.circumstances import circumstances_of
from auto_world import LAYERS, STEPS, raising, where
from small_workflows import PROMPT, api_workflow, node, wan_wrapper
from stand_in_comfyui import Patcher


@pytest.fixture
def queue(world, monkeypatch):
    """It sends a prompt, as the server does, and generates from a model that has no node."""
    monkeypatch.delenv("ATTNBENCH_AUTO", raising=False)
    unwired._hook_samplings.cache_clear()
    world.add("sage", 3)

    def send(prompt=None, quality=None):
        unwired.watch_prompts()
        request = {"prompt": prompt or api_workflow(), "extra_data": {"extra_pnginfo": {"workflow": {"nodes": []}}}}
        sent = json.dumps(request)
        (handler,) = world.server.handlers
        assert json.dumps(handler(request)) == sent
        return world.generate(quality)

    return send


def save_setting(world, text):
    (world.folder / "user" / "default").mkdir(parents=True, exist_ok=True)
    (world.folder / "user" / "default" / "comfy.settings.json").write_text(text)


@pytest.mark.parametrize("settings", [None, "", "[]", "{}", '{"attnbench.auto": "off"}', '{"attnbench.auto": [1]}'])
def test_it_is_off_until_it_is_turned_on(world, queue, settings):
    if settings is not None:
        save_setting(world, settings)
    queue()
    assert list(world.calls) == ["attention_pytorch"] and not world.server.shown


def test_the_setting_holds_from_the_next_prompt(world, queue):
    save_setting(world, '{"attnbench.auto": "balanced"}')
    queue()
    latent = queue()
    assert len(world.calls["sage"]) == STEPS * LAYERS and "quicker" in world.server.shown[None]
    save_setting(world, '{"attnbench.auto": "off"}')
    assert torch.allclose(latent, queue(), atol=0.02) and "sage" not in world.calls


@pytest.mark.parametrize("value", ["balanced", '"Balanced" '])
def test_the_variable_serves_without_a_browser(world, queue, monkeypatch, value):
    monkeypatch.setenv("ATTNBENCH_AUTO", value)
    queue()
    assert world.calls["sage"]


def test_a_wrong_value_is_named_and_changes_nothing(world, queue, monkeypatch, caplog):
    monkeypatch.setenv("ATTNBENCH_AUTO", "1")
    queue()
    assert "sage" not in world.calls and "ATTNBENCH_AUTO=1 is ignored. Set it to exact, balanced or fast" in caplog.text


def test_a_wired_node_wins(world, queue, monkeypatch):
    monkeypatch.setenv("ATTNBENCH_AUTO", "balanced")
    queue(quality="exact")
    assert "sage" not in world.calls and "(exact)" in world.text and None not in world.server.shown


@pytest.mark.parametrize("part", ["out_of_reach_lines", "unwired_quality", "AutoHooks", "KernelChoice"])
def test_a_failure_of_ours_leaves_the_prompt_as_it_was_sent(world, queue, monkeypatch, part):
    plain = queue()
    monkeypatch.setenv("ATTNBENCH_AUTO", "exact")
    monkeypatch.setattr(unwired, part, lambda *_: 1 / 0)
    assert torch.equal(queue(), plain)


@pytest.mark.parametrize(
    ("prompt", "words"),
    [
        (wan_wrapper(), "Its widget attention_mode decides, and is set to sdpa."),
        (wan_wrapper(PROMPT), "Its widget attention_mode decides. "),
        (api_workflow(model=node("NunchakuFluxDiTLoader", attention="nunchaku-fp16")), "Its widget attention decides"),
        (api_workflow(model=node("DiffusionModelLoaderKJ", sage_attention="auto")), ""),
    ],
)
def test_a_model_that_is_out_of_reach_is_named(world, queue, monkeypatch, prompt, words):
    monkeypatch.setenv("ATTNBENCH_AUTO", "balanced")
    queue(prompt)
    text = world.server.shown["attnbench.reach"]
    assert words in text and bool(words) == bool(text) and PROMPT not in text


def test_the_share_of_attention_is_measured(world):
    """A layer takes 5 ms, and its attention 3 ms where it took 8."""
    world.add("sage", 3)
    world.generate()
    world.generate()
    assert "Attention takes 38% of a step (62% before), so 38% is the most that any other" in world.text


def test_the_markdown_has_no_error_and_no_folder(world):
    world.add("sage", 3)
    world.add("broken", 1)
    world.faults["broken"] = where(lambda *place: True, raising(RuntimeError(f"cannot open {world.folder}")))
    world.generate()
    block = world.server.markdown["9"]
    assert "cannot open" in world.text and "cannot open" not in block and world.folder.name not in block
    assert re.findall(r"^- (\w+):", block, re.MULTILINE) == ["Card", "Model", "Size", "Kernels", "Result"]


@pytest.mark.parametrize(
    ("cuda", "quantised", "on_card", "causes"),
    [("12.8", True, 1.0, (True, False)), ("12.8", False, 0.95, (False, False)), ("13.0", True, 0.5, (False, True))],
)
def test_larger_causes(world, monkeypatch, cuda, quantised, on_card, causes):
    card = GpuDevice.__new__(GpuDevice)
    card.card = types.SimpleNamespace(kind="cuda", capability=(8, 9))
    card.properties = types.SimpleNamespace(name="RTX 4060", total_memory=2**33)
    layer, model = types.SimpleNamespace(quant_format="int8_tensorwise"), Patcher()
    model.model = types.SimpleNamespace(
        model_config=types.SimpleNamespace(quant_config=quantised), modules=lambda: [layer]
    )
    model.model_size, model.loaded_size = lambda: 2**33, lambda: on_card * 2**33
    monkeypatch.setattr(torch.version, "cuda", cuda)
    around = circumstances_of(types.SimpleNamespace(device=card), model, (1, 16, 128, 128), 8)
    assert ("cu130" in around.old_torch, "4.0 GiB of the model's 8.0 GiB" in around.streaming) == causes
    assert ("int8_tensorwise" in around.model) == quantised


@pytest.mark.parametrize(("arch", "maker"), [("6.1", "NVIDIA"), ("11.0", "AMD")])
def test_a_card_that_no_newer_torch_would_help_is_not_sent_to_one(arch, maker):
    assert not old_torch_remedy(System(cuda="12.6", arch=arch, maker=maker))
