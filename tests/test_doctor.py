"""doctor and --explain. A test's number is that of the field report which it stages."""

import json
import shutil
import sys
import types

import pytest
import torch

from attnbench.backends.record import Card
from attnbench.backends.registry import BACKENDS
from attnbench.backends.user import user_backend
from attnbench.diagnosis.explain import System, explain_backend, explain_cell
from attnbench.measure.device import GpuDevice
from attnbench.measure.environment import load_backend
from attnbench.text import without_personal_details
from attnbench.workloads.case import Case
from simulated_gpu import SimulatedGpu, measure_row
from support import SCRIPT, STAND_INS, environment, kernels, on_pretend_card, run_tool

WINDOWS = System("3.12.10", "2.8.0+cu129", "12.9", "8.9", windows=True)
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


def test_8_black_frames_that_random_inputs_do_not_show(tmp_path):
    where = on_pretend_card(tmp_path, (8, 6), edited_sage(tmp_path, "__init__.py", "ARCH = 'sm86'"))
    out = run_tool("doctor", "--backends", "sa2", **where).stdout
    assert "it runs sageattn_qk_int8_pv_fp16_triton" in out and "fails on large values" in out
    out = run_tool("--suite", "stress", "--backends", "sa2,sdpa", "--max-vram", 1, "--iters", 1, **where).stdout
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
    assert cell.status == "oom" and 8.88 < cell.needs_mib / 1024 < 10.5 and max(lengths) < case.seq
    assert "smaller size" in explain_cell(cell, "", WINDOWS).remedy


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
    ("line", "kinds"),
    [
        ("ModuleNotFoundError: No module named 'triton'", "missing_triton"),
        ("ModuleNotFoundError: No module named 'einops'", "missing_dependency"),
        ("ModuleNotFoundError: No module named 'sageattention'", "not_installed"),
        ("ImportError: cannot import name 'sageattn_qk_int8_pv_fp8_cuda' from 'sageattention'", "sage_version_1"),
        ("ImportError: cannot import name '_fused' from partially initialized module", "missing_extension"),
        ("ImportError: " + DLL + "Die angegebene Prozedur wurde nicht gefunden.", "other_torch"),
        ("ImportError: " + DLL + "找不到指定的程序。", "other_torch"),
        ("ImportError: DLL load failed while importing libtriton: Модуль найти нельзя.", "windows_runtime"),
        ('OSError: [WinError 126] 指定されたモジュール Error loading "C:\\x\\fbgemm.dll"', "windows_runtime"),
        ("ImportError: libcudart.so.12: cannot open shared object file", "other_cuda"),
        ("ImportError: /lib/libstdc++.so.6: version `GLIBCXX_3.4.32' not found", "c_library"),
        ("ImportError: x.so: undefined symbol: _PyThreadState_UncheckedGet", "other_python"),
        ("RuntimeError: Failed to find C compiler. Please specify via CC environment variable.", "compiler"),
        ("main.c:5:10: fatal error: Python.h: Datei oder Verzeichnis nicht gefunden", "python_headers"),
        ("RuntimeError: only supports Blackwell GPUs or newer.", "unsupported_card"),
        ("torch.AcceleratorError: CUDA error: an illegal memory access was encountered", "cuda_fault"),
        ("RuntimeError: CUDA error: out of memory", "out_of_memory"),
        ("Unable to determine the device handle: GPU is lost. Reboot the system to recover this GPU", "gpu_lost"),
        ("RuntimeWarning: invalid value encountered in cast", "black_output"),
        (
            "Error running sage attention: SM89 kernel is not available., using pytorch attention instead.",
            "hidden_extension fallback",
        ),
        (
            "Flash Attention failed, using default SDPA: Mask must not be set for Flash attention",
            "unsupported_input fallback",
        ),
        ("ZorkError: the grue ate it", "unknown"),
        ("Using sage attention. This node does not support batches.", ""),
    ],
)
def test_explain_knows_each_kind(cli, tmp_path, line, kinds):
    (tmp_path / "log.txt").write_text(f"got prompt\n{line}\n{line}\nPrompt executed in 3 seconds\n", "utf-8")
    findings = cli("doctor", "--explain", "log.txt", "--json")["findings"]
    assert [finding["kind"] for finding in findings] == kinds.split()
    assert all(finding["remedy"] and "{" not in finding["remedy"] for finding in findings)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1251"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_explain_reads_logs_as_windows_saves_them(cli, tmp_path, encoding, newline):
    lines = [
        "** Python version: 3.12.10",
        "pytorch version: 2.8.0+cu129",
        f"ImportError: {DLL}Ошибка C:\\Users\\Иван\\a.py",
    ]
    (tmp_path / "log.txt").write_bytes(newline.join(lines).encode(encoding))
    (finding,) = cli("doctor", "--explain", "log.txt", "--json")["findings"]
    assert finding["state"] == "broken" and TAGS in finding["remedy"] and finding["evidence"].endswith(" ~\\a.py")


@pytest.mark.parametrize(
    ("text", "clean"),
    [
        ("at /home/ann/x.py", "at ~/x.py"),
        ("'C:\\\\Users\\\\Ann Lee\\\\x'", "'~\\\\x'"),
        ("d:/users/ann and /mnt/c/Users/ann/x", "~ and ~/x"),
        ("/Users/bob/a, /tmp/torchinductor_bob/b", "~/a, /tmp/torchinductor_<name>/b"),
        ("/usr/lib/homework and the root cause", "/usr/lib/homework and the root cause"),
    ],
)
def test_personal_details_are_removed(text, clean):
    assert without_personal_details(text) == clean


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
    assert "not ComfyUI's" in out and "~/python_embeded/python.exe" in out and str(tmp_path) not in out
    assert "segfaults - crashed" in out and set(tmp_path.iterdir()) == before


@pytest.mark.parametrize(("version", "how"), [("0.33", "--use-ck-attention"), ("0.31", "needs ComfyUI 0.32 or later")])
def test_the_settings_are_those_of_that_comfyui(tmp_path, version, how):
    options = ("--comfyui", version, "--backends", "sdpa,sdpa_flash,ck_int8,xformers", "--json")
    report = json.loads(run_tool("doctor", *options, **on_pretend_card(tmp_path, (8, 9), "others")).stdout)["backends"]
    assert {key: state["how"] for key, state in report.items()} == {
        "xformers": "no flag (ComfyUI's default)",
        "sdpa": "--use-pytorch-cross-attention",
        "sdpa_flash": "ComfyUI has no switch for it",
        "ck_int8": how,
    }
