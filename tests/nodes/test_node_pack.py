"""The nodes as ComfyUI loads them, and Attention Auto with real workers."""

import dataclasses
import functools
import json
import re
import sys
import time

import pytest

from attnbench import __version__
from attnbench.catalogue.case import Case
from attnbench.catalogue.comfyui.version import ComfyUI
from attnbench.catalogue.kernels.user import user_backend
from attnbench.measure.process import child
from attnbench.measure.process.messages import Setup
from attnbench.nodes.auto import machine
from attnbench.nodes.auto.crashes import LastCall
from attnbench.nodes.auto.node import with_attention_auto
from attnbench.nodes.auto.screening import screen_kernels
from attnbench.nodes.pack import NODE_CLASS_MAPPINGS
from stand_in_comfyui import InterruptProcessingException, Patcher, comfy_function, install_comfyui, plain, wrapped
from support import ROOT, SCRIPT, run_tool

LOAD = """
import importlib.util, json, pathlib, sys, types
sys.modules["folder_paths"] = types.SimpleNamespace(get_user_directory=lambda: "user")
nodes = sys.modules["nodes"] = types.SimpleNamespace(EXTENSION_WEB_DIRS={})
spec = importlib.util.spec_from_file_location(sys.argv[1].replace(".", "_x_"), sys.argv[1])
module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(module)
web = pathlib.Path(*nodes.EXTENSION_WEB_DIRS.values())
inputs = {name: node.INPUT_TYPES()["required"] for name, node in module.NODE_CLASS_MAPPINGS.items()}
script = (web / "attnbench.js").read_text()
print(json.dumps([inputs, module.NODE_DISPLAY_NAME_MAPPINGS, script, "torch" in sys.modules]))
"""

GENERATE = """
import pathlib, sys, time
from attnbench.nodes.auto.machine import KernelChoice
from attnbench.nodes.auto.node import with_attention_auto
from stand_in_comfyui import Patcher, comfy_function, install_comfyui

slow = comfy_function("slow", lambda out: time.sleep(0.03) or out)
server = install_comfyui(sys.modules.__setitem__, pathlib.Path.cwd(), slow)
choice = KernelChoice(tuple(sys.argv[1:]), tuple(f"{name}=faulty_kernels:{name}" for name in sys.argv[1:]))
model = with_attention_auto(Patcher(), "balanced", "9", choice)
assert model.sample(lambda x, options: server.module.optimized_attention(x, x, x, 2), 12).isfinite().all()
print(server.shown["9"])
"""


def test_the_clone_and_the_single_script_give_the_same_nodes_without_torch(tmp_path):
    options = {"cwd": tmp_path, "program": (sys.executable, "-B", "-c", LOAD.replace('"user"', repr(str(tmp_path))))}
    pack, script = (json.loads(run_tool(entry, **options).stdout) for entry in (ROOT / "__init__.py", SCRIPT))
    inputs, names, _, has_torch = pack
    assert pack == script and not has_torch and names["AttentionAuto"] == "Attention Auto"
    qualities, details = inputs["AttentionAuto"]["quality"]
    assert (qualities, details["default"]) == (["exact", "balanced", "fast"], "balanced")


@pytest.mark.parametrize("name", NODE_CLASS_MAPPINGS)
def test_each_node_has_help_and_is_found_by_search(name):
    assert "Wire it" in (ROOT / "web" / "docs" / f"{name}.md").read_text()
    assert {"attnbench", "benchmark"} <= set(NODE_CLASS_MAPPINGS[name].SEARCH_ALIASES)


def test_the_example_wires_the_node_into_the_sampler():
    workflow = json.loads((ROOT / "example_workflows" / "Attention Auto.json").read_text())
    types = {node["id"]: node["type"] for node in workflow["nodes"]}
    wires = {(types[link[1]], types[link[3]]) for link in workflow["links"]}
    assert {("CheckpointLoaderSimple", "AttentionAuto"), ("AttentionAuto", "KSampler")} <= wires


def test_the_registry_gets_the_programs_version():
    assert re.search(r'^version = "(.+)"', (ROOT / "pyproject.toml").read_text(), re.MULTILINE)[1] == __version__


def test_kernels_that_fail_in_the_worker_never_run_in_comfyui(tmp_path):
    text = run_tool("segfaults", "scaled_output", "good", cwd=tmp_path, program=(sys.executable, "-c", GENERATE)).stdout
    assert "of 80 tokens: good" in text and "Measured when" in text
    assert re.search("Failed the test.*: segfaults, scaled_output", text)


def test_a_kernel_that_kills_comfyui_in_two_trials_is_not_used_again(tmp_path):
    options = {"cwd": tmp_path, "program": (sys.executable, "-c", GENERATE)}
    for _ in range(2):
        run_tool("kills_comfyui", "good", status=-6, **options)
    text = run_tool("kills_comfyui", "good", **options).stdout
    assert "of 80 tokens: good" in text and "Left out kills_comfyui: it crashed ComfyUI" in text
    assert not list(tmp_path.rglob("running-*"))


@pytest.mark.parametrize("is_healthy", [True, False])
def test_the_kernel_that_ran_when_comfyui_ended_is_tested_again_on_that_call(tmp_path, monkeypatch, is_healthy):
    slow = comfy_function("slow", lambda out: time.sleep(0.03) or out)
    server = install_comfyui(functools.partial(monkeypatch.setitem, sys.modules), tmp_path, slow)
    (tmp_path / "mine.py").write_text(
        "import os, torch\n"
        "def attend(q, k, v):\n"
        f"    {'pass' if is_healthy else 'q.shape[2] == 96 and os.abort()'}\n"
        "    return torch.nn.functional.scaled_dot_product_attention(q, k, v)\n"
    )
    choice = machine.KernelChoice(("mine",), (f"mine={tmp_path / 'mine.py'}:attend",))
    model, folder = with_attention_auto(Patcher(), "balanced", "9", choice), tmp_path / "user" / "attnbench"
    for window_was_closed in (False, True, True):
        if window_was_closed:
            (folder / "running-1").write_bytes(LastCall("mine", Case(1, 2, 96, 64, dtype="fp32"), False).as_note())
        model.sample(lambda x, options: server.module.optimized_attention(x, x, x, 2))
    assert ("tokens: mine" in server.shown["9"]) == is_healthy == ("Failed the test" not in server.shown["9"])


@pytest.mark.parametrize(("dispatcher", "tries_the_mode"), [("good", False), ("scaled_output", True)])
def test_a_dispatchers_modes_are_screened_only_where_it_fails(dispatcher, tries_the_mode):
    specs = (f"first=faulty_kernels:{dispatcher}", "mode=faulty_kernels:good")
    backends = [user_backend(specs[0]), dataclasses.replace(user_backend(specs[1]), mode_of="first")]
    screenings = screen_kernels(Setup(ComfyUI(), "cpu", specs), backends, "fp32", {}, lambda: None)
    assert bool(screenings["mode"].passed) == tries_the_mode != bool(screenings["first"].passed)


def test_cancel_ends_the_screening_and_its_worker(tmp_path, monkeypatch):
    server = install_comfyui(functools.partial(monkeypatch.setitem, sys.modules), tmp_path, wrapped(plain))
    children, start = [], child.start_child

    def start_and_cancel(*args, **kwargs):
        children.append(start(*args, **kwargs))
        server.is_cancelled = True
        return children[-1]

    monkeypatch.setattr(child, "start_child", start_and_cancel)
    with pytest.raises(InterruptProcessingException):
        with_attention_auto(Patcher(), "exact", "9", machine.KernelChoice(("sdpa_flash",))).sample(print)
    assert "stopped early" in server.shown["9"]
    assert [one.poll() is not None for one in children] == [True]
