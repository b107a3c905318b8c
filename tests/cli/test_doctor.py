"""doctor. A test's number is that of the field report which it stages."""

import json
import shutil
import sys
import types

import pytest
import torch

from attnbench.catalogue.case import Case
from attnbench.catalogue.kernels.registry import BACKENDS
from attnbench.catalogue.kernels.user import user_backend
from attnbench.catalogue.machine import Card
from attnbench.diagnosis.install import sage_remedy, triton_remedy
from attnbench.diagnosis.system import System
from attnbench.measure.device import GpuDevice
from attnbench.measure.environment import load_backend
from attnbench.measure.process.failures import explain_backend, explain_cell
from simulated_gpu import SimulatedGpu, measure_row
from support import SCRIPT, STAND_INS, environment, kernels, on_pretend_card, run_tool

WINDOWS = System("3.12.10", "2.8.0+cu129", "12.9", "8.9", windows=True, maker="NVIDIA")
TAGS = "torch 2.8.0+cu129, CUDA 12.9 (cu129) and Python 3.12 (cp312)"
DLL = "DLL load failed while importing _fused: "


def edited_sage(folder, name, text):
    shutil.copytree(STAND_INS / "sage2", folder / "sage")
    with (folder / "sage" / "sageattention" / name).open("a") as file:
        file.write(f"\n{text}\n")
    return folder / "sage"


@pytest.mark.parametrize(
    ("module", "error"),
    [
        pytest.param("__init__.py", DLL + "A dynamic link library (DLL) initialization routine failed.", id="1"),
        pytest.param("_qattn_sm89.py", "DLL load failed while importing _qattn_sm89: Not found.", id="2"),
        pytest.param("__init__.py", "/home/ann/_fused.cpython-311.so: undefined symbol: _ZN3c106detail23torch", id="3"),
    ],
)
@pytest.mark.parametrize("card", [Card("cuda", (8, 9)), Card("cpu")], ids=["gpu", "cpu"])
def test_an_import_that_fails_is_broken_on_any_device(install, tmp_path, module, error, card):
    install(edited_sage(tmp_path, module, f"raise ImportError({error!r})"))
    state = explain_backend("sa2", load_backend(BACKENDS["sa2"], card)[0], WINDOWS)
    assert state.state == "broken" and "another torch" in state.reason and "ann/" not in state.reason
    assert TAGS in state.remedy


def test_4_version_1_from_pypi(install):
    install("sage1")
    state = explain_backend("sa2_fp8", load_backend(BACKENDS["sa2_fp8"], Card("cuda", (8, 9)))[0], WINDOWS)
    assert state.state == "missing" and "version 1" in state.reason and TAGS in state.remedy


COMPILER_FAULT = """
import subprocess, sys
def sageattn(*args, **kwargs):
    print("main.c:5: error: include file 'Python.h' not found", file=sys.stderr)
    raise subprocess.CalledProcessError(1, ["C:/Users/ann/tcc.exe", "main.c"])
"""
NO_CODE = """
def sageattn(*args, **kwargs):
    raise RuntimeError("CUDA error: no kernel image is available for execution on the device")
"""


@pytest.mark.parametrize(
    ("code", "state", "remedy"),
    [
        pytest.param(COMPILER_FAULT, "broken", "include and libs", id="5"),
        pytest.param(NO_CODE, "broken", "TORCH_CUDA_ARCH_LIST", id="6"),
        pytest.param("def sageattn(q, *a, **k): return q * float('nan')", "wrong", "fp16 CUDA", id="8"),
        pytest.param("def sageattn(q, *a, **k): return q.flip(-1)", "wrong", "rebuild it from current source", id="9"),
        pytest.param(NO_CODE.replace("no kernel image is", "unspecified launch failure"), "crashed", "12.8", id="10"),
        pytest.param("ARCH = 'sm100'", "unsupported", "will not help", id="unknown-card"),
        pytest.param("def sageattn(*a, **k): raise KeyError('zork')", "crashed", "unknown", id="unknown-error"),
    ],
)
def test_an_install_that_imports_but_fails_a_real_call(tmp_path, code, state, remedy):
    where = on_pretend_card(tmp_path, (8, 9), edited_sage(tmp_path, "__init__.py", code))
    out = run_tool("doctor", "--json", "--backends", "sa2,sa2_fp16_cuda", **where).stdout
    backends = json.loads(out)["backends"]
    assert (backends["sa2"]["state"], backends["sa2_fp16_cuda"]["state"]) == (state, "ok")
    assert remedy in backends["sa2"]["remedy"] and "/ann" not in out


def test_7_sage3_on_a_b200(install):
    install("sage3")
    state = explain_backend("sa3", load_backend(BACKENDS["sa3"], Card("cuda", (10, 0)))[0], WINDOWS)
    assert state.state == "unsupported" and "will not help" in state.remedy


SHORT_STRESS_ROWS = """
import dataclasses
from attnbench.catalogue.suites import SUITES

rows = [dataclasses.replace(row, heads=1, seq=row.seq // 4) if row.seq < 9999 else row for row in SUITES["stress"]()]
SUITES["stress"] = lambda: rows
"""


def test_8_black_frames_that_random_inputs_do_not_show(tmp_path):
    sage = edited_sage(tmp_path, "__init__.py", "ARCH = 'sm86'")
    where = on_pretend_card(tmp_path, (8, 6), sage, setup=SHORT_STRESS_ROWS)
    out = run_tool("doctor", "--backends", "sa2", **where).stdout
    assert "it runs sageattn_qk_int8_pv_fp16_triton" in out and "fails on large values" in out and "black frames" in out
    out = run_tool("--suite", "stress", "--backends", "sa2,sdpa", "--max-vram", 1, **where).stdout
    assert "sa2: survives 6 of 10; wrong on large values in V fp16" in out and "sdpa: survives 8 of 10; oom" in out


def test_11_and_12_a_fault_in_one_layout_or_length_marks_only_that_row(monkeypatch):
    def wraps_offsets(q, k, v):
        out = torch.nn.functional.scaled_dot_product_attention(q, k, v)
        out[:, :, 100_000 // q.stride(2) :] = out[:, :, :1]
        return out

    statuses = [
        measure_row(
            monkeypatch, SimulatedGpu(), case, {"a": wraps_offsets}, {"a": user_backend("a=m:f")}, check_only=True
        )
        .cells["a"]
        .status
        for layout, tokens in (("HND", 270), ("HND:fused3/fused3/fused3", 250), ("HND:fused3/fused3/fused3", 270))
        for case in [Case(1, 2, tokens, 64, layout=layout)]
    ]
    assert statuses == ["ok", "ok", "wrong"]


def test_13_and_15_a_buffer_that_would_spill_is_counted_beforehand(monkeypatch):
    lengths = []

    def with_delta_s(q, k, v):
        lengths.append(tokens := q.shape[2])
        delta_s = torch.empty(q.shape[1], -(-tokens // 128), tokens)
        return q.clone() + delta_s.numel() * 0

    gpu, case = SimulatedGpu(budget=6 * 2**30), Case(1, 56, 73_774, 16)
    cell = measure_row(monkeypatch, gpu, case, {"a": with_delta_s}, {"a": user_backend("a=m:f")}).cells["a"]
    assert cell.cause == "out_of_memory" and 8.88 < cell.needs_mib / 1024 < 10.5 and max(lengths) < case.seq
    assert "smaller size" in explain_cell(cell, str, WINDOWS).remedy


def pretend_gpu(monkeypatch, hip=None, integrated=False):
    fractions = []
    properties = types.SimpleNamespace(major=12, minor=0, is_integrated=integrated)
    functions = {
        "set_device": lambda index: None,
        "get_device_properties": lambda index: properties,
        "get_per_process_memory_fraction": lambda: 1.0,
        "set_per_process_memory_fraction": fractions.append,
        "mem_get_info": lambda: (12 * 2**30, 16 * 2**30),
        "memory_reserved": lambda: 0,
    }
    for name, function in functions.items():
        monkeypatch.setattr(torch.cuda, name, function)
    monkeypatch.setattr(torch.version, "hip", hip)
    return GpuDevice(0, None), fractions


@pytest.mark.parametrize(
    ("integrated", "gib"), [pytest.param(False, 11.875, id="15"), pytest.param(True, 10.4, id="20")]
)
def test_the_allocator_is_capped_at_what_is_really_free(monkeypatch, integrated, gib):
    device, fractions = pretend_gpu(monkeypatch, integrated=integrated)
    assert device.claim_memory() / 2**30 == pytest.approx(gib) and fractions == [pytest.approx(gib / 16)]


def test_23_an_amd_card_that_looks_like_an_rtx_50(monkeypatch, install):
    install("sage2", "sage3")
    card = pretend_gpu(monkeypatch, hip="6.4")[0].card
    states = {key: load_backend(BACKENDS[key], card)[0].state for key in ("sdpa", "sa2_fp8", "sa3", "sdpa_cudnn")}
    assert states == {"sdpa": "ok", "sa2_fp8": "unsupported", "sa3": "unsupported", "sdpa_cudnn": "unsupported"}


@pytest.mark.parametrize(
    ("python", "torch", "cuda", "arch", "triton", "wheel"),
    [
        ("3.13.9", "2.14.0+cu130", "13.0", "8.9", "3.8", "post6/sageattention-2.2.0+cu130torch2.10.0andhigher.post6-"),
        ("3.13.9", "2.13.0+cu130", "13.0", "12.0", "3.7", "post6/sageattention-2.2.0+cu130torch2.10.0andhigher.post6-"),
        ("3.14.2", "2.11.0+cu128", "12.8", "8.6", "3.6", "post6/sageattention-2.2.0+cu128torch2.10.0andhigher.post6-"),
        ("3.13.9", "2.9.1+cu130", "13.0", "8.9", "3.5", "post6/sageattention-2.2.0+cu130torch2.9.1.post6-cp310-"),
        ("3.12.10", "2.8.0+cu129", "12.9", "8.9", "3.4", "post3/sageattention-2.2.0+cu128torch2.8.0.post3-cp39-"),
        ("3.12.10", "2.7.1+cu128", "12.8", "7.5", "3.2", "post3/sageattention-2.2.0+cu128torch2.7.1.post3-cp39-"),
    ],
)
def test_the_commands_fit_the_machine(python, torch, cuda, arch, triton, wheel):
    remedy = sage_remedy(System(python, torch, cuda, arch, True, "NVIDIA", "py.exe"))
    first, second = remedy.split("`")[1::2]
    assert first == f'py.exe -m pip install "triton-windows=={triton}.*"' and "include and libs" in remedy
    assert second.startswith("py.exe -m pip install --force-reinstall --no-deps https://") and wheel in second


@pytest.mark.parametrize(
    ("system", "words"),
    [
        (System("3.13.9", "2.17.0+cu140", "14.0", "8.9", True), "have no entry for torch 2.17.0+cu140"),
        (System("3.12.1", "2.3.1+cu118", "11.8", "8.6", True), "see https://github.com/"),
        (System("3.14.2", "2.13.0+cu130", "13.0", "7.5", True), "not built for Python 3.14"),
        (System("3.13.9", "2.8.0+cu126", "12.6", "6.1", True), "needs a GTX 16 or RTX 20"),
        (System("3.13.9", "2.9.0+xpu", "", "", True, "Intel"), "not made for Intel"),
    ],
)
def test_past_the_tables_no_command_is_guessed(system, words):
    for remedy in (sage_remedy(system), triton_remedy(system)):
        assert words in remedy and "`" not in remedy


def test_an_unknown_later_torch_gets_the_open_ended_wheel_and_no_guessed_triton():
    remedy = sage_remedy(System("3.13.9", "2.16.0+cu130", "13.0", "8.9", True))
    assert "cu130torch2.10.0andhigher" in remedy and "triton-windows==" not in remedy


def test_doctor_says_when_torch_is_too_old_for_quantised_weights(tmp_path):
    setup = "doctor.System.from_env = lambda env: doctor.System(cuda='12.8', arch='8.9', maker='NVIDIA')"
    place = on_pretend_card(tmp_path, (8, 9), setup=setup)
    out = " ".join(run_tool("doctor", "--backends", "sdpa", **place).stdout.split())
    assert "built for CUDA 12.8, so ComfyUI turns off its quick kernels for quantised weights" in out


def test_linux_builds_from_source():
    remedy = sage_remedy(System("3.12.3", "2.11.0+cu130", "13.0", "9.0", False, "NVIDIA"))
    assert "CUDA toolkit 13.0" in remedy and "git+https://github.com/thu-ml/" in remedy and "triton" not in remedy


def test_doctors_commands_run_and_name_no_user(tmp_path, home):
    (home / "venv").symlink_to(sys.prefix)
    program = (home / "venv" / "bin" / "python", shutil.copy(SCRIPT, home))
    faulty = edited_sage(tmp_path, "__init__.py", f"raise ImportError({DLL!r})")
    out = run_tool("doctor", "--backends", "sdpa,sa2", cwd=home, program=program, env=environment(faulty)).stdout
    assert "Installed, but does not work: SageAttention 2" in out and str(home) not in out
    assert "\n    ./venv/bin/python -m pip install " in out


@pytest.mark.skipif(sys.platform == "win32" or torch.version.cuda is not None, reason="needs a CPU-only torch and sh")
def test_doctor_notices_the_wrong_torch_and_the_wrong_python(tmp_path):
    (tmp_path / "python_embeded").mkdir()
    (tmp_path / "python_embeded" / "python.exe").touch()
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho NVIDIA GeForce RTX 4090\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    program, env = (sys.executable, shutil.copy(SCRIPT, tmp_path)), environment(PATH=str(tmp_path), HOME=str(tmp_path))
    before = set(tmp_path.iterdir())
    out = run_tool("doctor", *kernels("segfaults"), cwd=tmp_path, program=program, env=env).stdout
    assert "CPU-only build, but this machine has an NVIDIA GeForce RTX 4090" in out
    assert (
        "not ComfyUI's" in out and "./python_embeded/python.exe -s ./bench_linux.py" in out and str(tmp_path) not in out
    )
    assert "segfaults - crashed" in out and set(tmp_path.iterdir()) == before


@pytest.mark.parametrize(("version", "how"), [("0.33", "--use-ck-attention"), ("0.31", "needs ComfyUI 0.32 or later")])
def test_the_settings_are_those_of_that_comfyui(tmp_path, version, how):
    options = ("--comfyui", version, "--backends", "sdpa,sdpa_flash,ck_int8,xformers", "--json")
    report = json.loads(run_tool("doctor", *options, **on_pretend_card(tmp_path, (8, 9), "others", "kitchen")).stdout)[
        "backends"
    ]
    assert {key: state["how"] for key, state in report.items()} == {
        "xformers": "no flag (ComfyUI's default)",
        "sdpa": "--use-pytorch-cross-attention",
        "sdpa_flash": "ComfyUI has no switch for it",
        "ck_int8": how,
    }
