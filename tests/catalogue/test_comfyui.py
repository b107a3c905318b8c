"""Which ComfyUI is taken, and what it does on a card."""

import json
import sys

import pytest

from attnbench.base.errors import InputError
from attnbench.catalogue.comfyui.installation import choose_comfyui, comfy_python
from attnbench.catalogue.comfyui.routing import Defaults, default_is_sub_quadratic, setting_for
from attnbench.catalogue.comfyui.settings import comfy_environment, model_dtype
from attnbench.catalogue.kernels.record import CallStyle
from attnbench.catalogue.machine import Card, Environment
from attnbench.catalogue.models.registry import MODELS
from support import environment, only_result, run_tool

FLASH_FIRST = "SDPA_BACKEND_PRIORITY = [\n  SDPBackend.FLASH_ATTENTION,\n  SDPBackend.CUDNN_ATTENTION,\n]"


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def install_comfyui(folder, version="0.25.1", ops=""):
    write(folder / "comfy" / "ops.py", ops)
    write(folder / "comfyui_version.py", f'__version__ = "{version}"')
    return folder


def test_with_no_comfyui_the_newest_known_is_assumed():
    comfyui = choose_comfyui(None, windows=False)
    assert (comfyui.origin, comfyui.rule, comfyui.sdpa_order[0]) == ("assumed", "newer", "flash")
    assert comfyui.checkpoints_may_choose


@pytest.mark.parametrize(
    ("place", "edition"),
    [
        ("ComfyUI", "manual"),
        ("comfy/ComfyUI", "manual"),
        ("Documents/comfy/ComfyUI", "manual"),
        ("Local/Comfy-Desktop/ComfyUI-Installs/mine/ComfyUI", "desktop"),
        ("Local/Programs/ComfyUI/resources/ComfyUI", "old desktop"),
        ("Local/Programs/@comfyorgcomfyui-electron/resources/ComfyUI", "old desktop"),
    ],
)
def test_the_usual_places(home, place, edition):
    install_comfyui(home / place)
    comfyui = choose_comfyui(None)
    assert (comfyui.version, comfyui.origin, comfyui.edition) == ((0, 25, 1), "found", edition)


def test_the_places_that_desktop_and_comfy_cli_name(home):
    listed = write(home / "Roaming" / "Comfy Desktop" / "installations.json", "[cut sho")
    write(home / "Local" / "comfy-cli" / "config.ini", f"[DEFAULT]\ndefault_workspace = {install_comfyui(home / '5%')}")
    assert choose_comfyui(None).version == (0, 25, 1)
    install_comfyui(home / "drive" / "ComfyUI", "0.45.1")
    listed.write_text(json.dumps([{"id": "cloud"}, {"installPath": str(home / "drive")}]))
    assert (choose_comfyui(None).version, choose_comfyui(None).edition) == ((0, 45, 1), "desktop")


@pytest.mark.parametrize(("prefix", "edition"), [("python_embeded", "portable"), ("ComfyUI/venv", "manual")])
def test_the_comfyui_of_this_python_comes_first(home, monkeypatch, prefix, edition):
    install_comfyui(home / "ComfyUI", "0.20.0")
    install_comfyui(home / "drive" / "ComfyUI")
    (home / "drive" / prefix).mkdir()
    monkeypatch.setattr(sys, "prefix", str(home / "drive" / prefix))
    assert (choose_comfyui(None).version, choose_comfyui(None).edition) == ((0, 25, 1), edition)


def test_from_a_node_pack_its_comfyui_and_python_are_found(tmp_path, monkeypatch):
    pack = install_comfyui(tmp_path / "a" / "ComfyUI") / "custom_nodes" / "attnbench"
    pack.mkdir(parents=True)
    python = write(tmp_path / "a" / "python_embeded" / "python.exe")
    monkeypatch.chdir(pack)
    assert (choose_comfyui(None).edition, comfy_python()) == ("portable", python)


def test_the_source_settles_a_checkout_between_releases(tmp_path):
    assert choose_comfyui(str(install_comfyui(tmp_path / "a", "0.29.0"))).rule == "v0.19"
    assert choose_comfyui(str(install_comfyui(tmp_path / "b", "0.29.0", FLASH_FIRST))).rule == "newer"


@pytest.mark.parametrize(
    ("given", "first", "style"),
    [("0.19", "cudnn", (True, False)), ("v0.28.2", "cudnn", (False, True)), ("0.33", "flash", (False, True))],
)
def test_a_version_sets_the_order_and_sages_arguments(given, first, style):
    comfyui = choose_comfyui(given, windows=True)
    assert (comfyui.sdpa_order[0], comfyui.call_style) == (first, CallStyle(*style))
    assert not comfyui.checkpoints_may_choose


@pytest.mark.parametrize("given", ["latest", "33", "no/such/folder"])
def test_neither_a_folder_nor_a_version(given):
    with pytest.raises(InputError, match="or a version such as"):
        choose_comfyui(given)


def test_switches_come_with_their_version():
    old, new, xformers = choose_comfyui("0.19"), choose_comfyui("0.33"), Defaults("xformers")
    assert setting_for("ck_int8", Defaults(), old).kind == "needs_update"
    assert setting_for("ck_int8", Defaults(), new).switch.node.name == "ModelAttentionBackend"
    assert setting_for("sdpa", xformers, old).switch.node is None
    assert setting_for("fa2", xformers, old).switch.flag == "--use-flash-attention --disable-xformers"
    assert setting_for("fa2", xformers, new).switch.flag == "--use-flash-attention"


@pytest.mark.parametrize(
    ("card", "windows", "dtypes"),
    [
        (Card("cuda", (8, 6), name="RTX 3060"), True, "fp16 bf16 bf16"),
        (Card("cuda", (7, 5), name="RTX 2060"), True, "fp16 fp16 fp32"),
        (Card("cuda", (7, 5), name="GTX 1660 Ti"), True, "fp32 fp32 fp32"),
        (Card("cuda", (6, 1), name="GTX 1060 6GB"), True, "fp16 fp16 fp32"),
        (Card("cuda", (6, 1), name="GTX 1060 6GB"), False, "fp32 fp32 fp32"),
        (Card("hip", architecture="gfx1030"), False, "fp16 fp16 fp32"),
        (Card("hip", architecture="gfx1100"), False, "fp16 bf16 bf16"),
    ],
)
def test_each_model_gets_comfyuis_dtype(card, windows, dtypes):
    assert [model_dtype(MODELS[name], card, windows) for name in ("sdxl", "flux1", "qwen-image")] == dtypes.split()


@pytest.mark.parametrize(
    ("own", "torch", "card", "allocator"),
    [
        ("", "2.11.0+cu130", "GeForce GTX 1650", "backend:cudaMallocAsync"),
        ("", "2.8.0+cu128", "GeForce GTX 1650", None),
        ("a:1", "2.8.0+cu128", "GeForce RTX 4090", "a:1,backend:cudaMallocAsync"),
        ("backend:native", "2.11.0+cu130", "GeForce RTX 4090", None),
        ("", "2.9.0+rocm6.4", "", None),
    ],
)
def test_the_variables_that_comfyui_sets(own, torch, card, allocator):
    variables = comfy_environment({"PYTORCH_CUDA_ALLOC_CONF": own}, torch, [card])
    assert variables.get("PYTORCH_CUDA_ALLOC_CONF") == allocator
    assert "PYTORCH_CUDA_ALLOC_CONF" not in comfy_environment({}, torch, [card], has_memory_limit=True)
    assert variables["TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL"] == "1"


@pytest.mark.parametrize(
    ("chip", "rocm", "expected"),
    [("gfx1100", "6.4", False), ("gfx1102", "7.1", True), ("gfx1201", "6.4", True), ("gfx1201", "7.1", False)],
)
def test_amds_default(chip, rocm, expected):
    assert default_is_sub_quadratic(Environment(device="hip", compute_cap=chip, hip=rocm), Defaults()) == expected


def test_a_kernel_runs_with_comfyuis_variables(tmp_path):
    write(
        tmp_path / "needs_variable.py",
        "import os, torch\n"
        "def attend(q, k, v):\n"
        "    assert os.environ['TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL'] == '1'\n"
        "    return torch.nn.functional.scaled_dot_product_attention(q, k, v)\n",
    )
    run_tool("--shape", "1x2x64x64", "--kernel", "mine=needs_variable:attend", cwd=tmp_path, env=environment(tmp_path))
    assert only_result(tmp_path)["configs"][0]["mine"]["status"] == "ok"
