"""The whole benchmark, advise and doctor on the machines of card_profiles.py: what each owner is told."""

import json
import sys

import pytest

from card_profiles import PROFILES, install_machine
from support import environment, only_result, run_tool

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the stand-in for nvidia-smi is a shell script")
WHEEL = "sageattention-2.2.0+cu130torch2.10.0andhigher.post6-cp310-abi3-win_amd64.whl"


@pytest.fixture
def machine(tmp_path):
    def tool_on(name):
        env = install_machine(name, tmp_path / "site")
        return lambda *arguments, status=0: run_tool(*arguments, cwd=tmp_path, env=env, status=status).stdout

    return tool_on


def cells_of(result, key=None):
    return [
        row[name] for row in result["configs"] for name in result["backends"] if name in row and key in (None, name)
    ]


def whole_run(tool, folder):
    """Returns its output, its file, and each model's setting."""
    out, result = tool(), only_result(folder)
    assert len(result["configs"]) == 94 and tool("check", ".").startswith("ok")
    assert {cell["status"] for cell in cells_of(result)} <= {"ok", "oom", "unsupported", "skipped"}
    assert not {"gpu_busy", "throttled"} & {
        warning for cell in cells_of(result) for warning in cell.get("warnings", ())
    }
    assert "TFLOPS with" in out and "(attention only)" in tool("share", ".")
    answers = json.loads(tool("compare", ".", "--format", "json"))["answers"]
    return out, result, {answer["model"]: answer["how"] for answer in answers if answer["backend"]}


def test_an_rtx_2060_with_only_what_comfyui_brings(machine, tmp_path):
    tool = machine("2060")
    out, result, settings = whole_run(tool, tmp_path)
    assert (tmp_path / "2060-6.json").exists() and result["env"]["vram_monitor"] == "nvidia-smi"
    assert settings["wan2.2"] == settings["sdxl"] == "--use-ck-attention"
    assert {row["dtype"] for row in result["configs"] if row.get("model") == "ltx-2.3"} == {"fp32"}
    assert settings["ltx-2.3"] == "--use-ck-attention" and "No advice for" not in out
    assert out.count("Not tested, but this card could run SageAttention 2") == 1
    assert cells_of(result, "ck_int8")[44]["status"] == "oom"
    answer = tool("advise", "flux1")
    assert "fp16, on NVIDIA GeForce RTX 2060" in answer and "Use Comfy Kitchen int8: --use-ck-attention" in answer
    assert "ck_sol" not in answer and "Sparse kernels, keeping 10%" in tool("advise", "wan2.2", "--verbose")
    assert "fp32, on NVIDIA GeForce RTX 2060" in tool("advise", "ltx-2.3")
    too_long = tool("advise", "wan2.2", "--size", "1280x720", "--frames", 161, "--from", "2060-6.json")
    assert "too large for the card" in too_long
    top = tool("doctor").split("This machine")[0]
    assert "Works: PyTorch, comfy-kitchen.\nWorth installing on this card: SageAttention 2." in top
    assert '-m pip install "triton-windows==3.2.*"\n' in top and f"{WHEEL}\n" in top
    assert "stops ComfyUI from starting" in top and "do not add --use-sage-attention" in top


def test_an_rtx_4060_laptop_with_a_busy_desktop(machine, tmp_path):
    tool = machine("4060")
    out, result, settings = whole_run(tool, tmp_path)
    assert "Another program" not in out and result["method"]["idle_load_percent"] == 0
    assert {row["baseline"] for row in result["configs"][:52]} == {"sdpa_cudnn"}
    assert settings["wan2.2"] == settings["flux1"] == "--use-sage-attention"
    assert f"{(8188 - 1900 - 600) / 1024:.2f} GiB is free" in cells_of(result, "sa2")[44]["error"]
    answer = tool("advise", "wan2.2", "--size", "832x480")
    assert "Use SageAttention 2: --use-sage-attention" in answer and "run_nvidia_gpu.bat" in answer
    assert "Worth installing on this card: nothing more.\nNext step: Time the kernels" in tool("doctor")


def test_an_rtx_5090_with_sage_3(machine, tmp_path):
    tool = machine("5090")
    out, result, settings = whole_run(tool, tmp_path)
    assert settings["wan2.2"] == 'node "Patch Sage Attention KJ", sage_attention = sageattn3_per_block_mean'
    assert "compare a picture with and without it" in out
    assert {cell["status"] for cell in cells_of(result, "sa2_fp16_cuda")} == {"unsupported"}
    assert [cells_of(result, key)[44]["status"] for key in ("sa3", "sa3_global_mean", "sa2")] == ["oom", "ok", "ok"]
    answer = tool("advise", "wan2.2")
    assert "Use SageAttention 3" in answer and "sa3 failed the large-value stress input: it was inaccurate" in answer
    report = json.loads(tool("doctor", "--json"))
    assert report["summary"]["faulty"] == [] and report["backends"]["sa2_fp16_cuda"]["state"] == "unsupported"
    assert "black" not in report["backends"]["sa3"]["warning"]


def test_an_rx_7800_xt_with_a_fork_of_sage_2(machine, tmp_path):
    tool = machine("7800")
    out, result, settings = whole_run(tool, tmp_path)
    states = {key: state["state"] for key, state in result["backends"].items() if key.startswith("sa2")}
    assert [key for key, state in states.items() if state != "unsupported"] == ["sa2", "sa2_fp16_triton"]
    assert settings["wan2.2"] == 'node "Patch Sage Attention KJ", sage_attention = auto'  # the flag passes sm_scale
    assert "sub-quadratic" not in out and "ROCm 7.2" in out and result["env"]["vram_monitor"] is None
    answer = tool("advise", "flux1")
    assert "Use SageAttention 2: node" in answer and "--use-sage-attention" not in answer


def test_an_amd_chip_whose_default_is_sub_quadratic(machine):
    tool = machine("7600")
    for arguments in (("--shape", "1x8x4096x64"), ("advise", "sdxl"), ("doctor",)):
        out = tool(*arguments)
        assert "(sub-quadratic), which was not measured" in out and "over ComfyUI's default" not in out
    assert "sageattention==1.0.6" in out and "win_amd64" not in out


def test_a_spill_gets_no_time(machine, tmp_path):
    out = machine("4060 full")("--shape", "1x8x4096x64", "--backends", "sdpa", status=1)
    assert cells_of(only_result(tmp_path))[0]["cause"] == "spilled" and "Close ComfyUI and other programs" in out


@pytest.mark.parametrize("name", ["2060 torch 2.4", "4060 torch 2.4"])
def test_the_monitor_needs_no_uuid(machine, tmp_path, name):
    machine(name)("--shape", "1x8x4096x64", "--backends", "sdpa")
    result = only_result(tmp_path)
    assert result["env"]["vram_monitor"] == PROFILES[name].sensor and cells_of(result)[0]["clock_mhz"]


@pytest.mark.parametrize(
    ("maker", "pretence"),
    [("Intel", "torch.__version__ = '2.9.0+xpu'"), ("Apple", "torch.backends.mps.is_available = lambda: True")],
)
def test_intel_and_apple_gpus_are_said_not_to_be_measured(tmp_path, maker, pretence):
    (tmp_path / "sitecustomize.py").write_text(f"import torch\n{pretence}")
    for arguments in (("doctor",), ("--shape", "1x1x64x32", "--iters", 1)):
        out = run_tool(*arguments, cwd=tmp_path, env=environment(tmp_path)).stdout
        assert f"{maker} GPUs are not measured" in out and "No GPU was found" not in out
        assert not any(
            words in out for words in ("CUDA build", "GPU build", "CUDA version", "pip install", "pytorch.org")
        )
