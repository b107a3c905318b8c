"""Each adapter against a stand-in with the library's signatures."""

import importlib
import shutil
import types

import pytest
import torch

from attnbench.catalogue.case import Case, checked_case
from attnbench.catalogue.comfyui.installation import choose_comfyui
from attnbench.catalogue.kernels.record import card_refusal, refusal
from attnbench.catalogue.kernels.registry import BACKENDS, select_backends
from attnbench.catalogue.machine import Card
from attnbench.catalogue.suites import standard_cases
from attnbench.measure.device import CpuDevice
from attnbench.measure.environment import load_backend
from attnbench.measure.process import row
from attnbench.measure.process.failures import Setbacks
from attnbench.measure.process.runner import record_event
from attnbench.results.cells import FailedCell
from attnbench.results.result import Result, Row
from simulated_gpu import SimulatedGpu, measure_row
from support import ROOT, STAND_INS, made_up_result, on_pretend_card, only_result, run_tool

BLACKWELL, HOPPER = Card("cuda", (12, 0)), Card("cuda", (9, 0))
SAGE2 = [key for key in BACKENDS if key.startswith("sa2")]
SAGE3 = [key for key in BACKENDS if key.startswith("sa3")]
FLASH = ["fa2", "fa3", "fa4"]


def checked(case, keys, comfyui=None):
    loaded = {key: load_backend(BACKENDS[key], HOPPER if key == "fa3" else BLACKWELL)[1] for key in keys}
    return measure_row(None, CpuDevice(None), checked_case(case), loaded, None, comfyui, check_only=True).cells


@pytest.mark.parametrize(
    ("features", "refused"),
    [
        ({}, []),
        ({"layout": "NHD", "kv_len": 77, "merge_heads": True}, []),
        ({"layout": "HND:fused3/fused3/fused3"}, []),
        ({"causal": True}, ["ck_int8"]),
        ({"kv_heads": 2}, SAGE3),
        ({"kv_heads": 2, "layout": "NHD", "merge_heads": True}, SAGE3),
        ({"scale": 0.5}, SAGE3),
        ({"mask": "window"}, [*(key for key in SAGE2 if "triton" not in key), *SAGE3, *FLASH]),
        ({"v_dim": 32}, [*SAGE2, *SAGE3, "ck_int8", "fa2"]),
        ({"backward": True}, [*SAGE2, *SAGE3, "ck_int8", "fa4"]),  # the last, before capability 9.0
    ],
)
def test_each_backend_is_right_or_says_why_not(install, features, refused):
    install("sage2", "sage3", "others", "kitchen")
    keys = [*SAGE2, *SAGE3, "ck_int8", *FLASH, "xformers"]
    cells = checked(Case(1, 4, 130, 64, **features), keys)
    assert {key: cells[key].status for key in keys} == {k: "unsupported" if k in refused else "ok" for k in keys}


def test_packed_lengths(install):
    install("sage2", "others", "kitchen")
    cells = checked(Case(1, 2, 200, 64, lengths=(70, 130), causal=True), ["sa2", "sa2_fp16_triton", "sa2_fp8", *FLASH])
    assert [key for key, cell in cells.items() if cell.status != "ok"] == ["sa2_fp8"]
    assert cells["sa2_fp16_triton"].same_as == "sa2"


@pytest.mark.parametrize(
    ("arch", "twins"),
    [
        ("sm86", ["sa2_fp16_triton"]),
        ("fork86", ["sa2_fp16_cuda"]),
        ("sm89", ["sa2_fp8", "sa2_fp8_fp16"]),
        ("sm120", []),
    ],
)
def test_the_dispatch_is_observed_and_twins_are_measured_once(install, arch, twins):
    install("sage2")
    package = __import__("sageattention")
    package.ARCH, entry = arch, package.sageattn_qk_int8_pv_fp8_cuda
    cells = checked(Case(1, 2, 130, 64), SAGE2)
    assert [key for key, cell in cells.items() if cell.same_as == "sa2"] == twins
    assert cells["sa2"].ran.startswith("sageattn_qk_int8_pv_") and package.sageattn_qk_int8_pv_fp8_cuda is entry


def test_a_kernel_that_quietly_runs_sdpa_gets_no_time(install):
    install("sage3")
    __import__("sageattn3").sageattn3_blackwell = lambda q, k, v, **_: torch._C._nn.scaled_dot_product_attention(
        q, k, v
    )
    cell = checked(Case(1, 2, 130, 64), ["sa3"])["sa3"]
    assert cell.status == "unsupported" and "SDPA instead" in cell.error


@pytest.mark.parametrize(
    ("card", "keys"),
    [
        (Card("cuda", (6, 1)), "sdpa sdpa_efficient sa1 xformers"),
        (Card("cuda", (7, 5)), "sdpa sdpa_efficient sa2 sa2_fp16_triton sa1 ck_int8 ck_sol ck_sla xformers"),
        (Card("hip"), "sdpa sdpa_flash sdpa_efficient sa1 ck_int8 ck_sol ck_sla fa2 xformers"),
        (Card("cpu"), "sdpa sdpa_flash ck_sol ck_sla"),
    ],
)
def test_what_a_card_can_run(card, keys):
    assert [key for key, backend in BACKENDS.items() if not card_refusal(backend, card)] == keys.split()


def test_version_1_is_never_filed_as_version_2(install):
    """Field reports 4 and 14."""
    install("sage1")
    assert load_backend(BACKENDS["sa2"], HOPPER)[0].state == "missing"
    install("sage2")
    assert load_backend(BACKENDS["sa1"], HOPPER)[0].state == "missing"


@pytest.mark.parametrize(("version", "warnings"), [("0.19", ("mutates_input",)), ("0.33", ())])
def test_sage_gets_the_arguments_of_that_comfyui(install, version, warnings):
    """Version 1 smooths the keys in place, unless it is told not to."""
    install("sage1")
    assert checked(Case(1, 2, 130, 64), ["sa1"], choose_comfyui(version))["sa1"].warnings == warnings


def test_sage3_gets_its_own_process_when_it_conflicts(tmp_path):
    where = on_pretend_card(tmp_path, (12, 0), "sage2", "sage3", "others", "kitchen", SAGE3_CONFLICTS="1")
    run_tool("--shape", "1x2x256x64", "--shape", "1x2x64x96", "--backends", "sdpa,sa2,sa3", "--iters", 2, **where)
    first, second = only_result(tmp_path)["configs"]
    assert [first[key]["status"] for key in ("sdpa", "sa2", "sa3")] == ["ok"] * 3
    assert first["sa3"]["kernel_only_ms"] > 0 and {"mutates_input", "low_accuracy"} <= set(first["sa3"]["warnings"])
    assert second["sa3"]["status"] == "unsupported" and first["baseline"] == "xformers"


def test_the_baseline_on_windows_is_comfyuis_order(monkeypatch, tmp_path):
    """Field report 17: without flash, bare SDPA takes the slow kernel, and ComfyUI takes cuDNN."""
    monkeypatch.chdir(tmp_path)
    assert choose_comfyui("0.19", windows=False).sdpa_order == ()
    comfyui = choose_comfyui("0.19", windows=True)
    monkeypatch.setattr(row, "sdpa_choice", lambda case, operands, order=(): order[0] if order else "efficient")
    loaded = {"sdpa": torch.nn.functional.scaled_dot_product_attention}
    for tokens, baseline in ((1024, "sdpa_cudnn"), (1023, "sdpa")):
        result = Result({}, {}, [Row(case := Case(1, 2, tokens, 64))])
        for message in measure_row(monkeypatch, SimulatedGpu(), case, loaded, None, comfyui, check_only=True):
            record_event(result, message)
        assert result.rows[0].defaults.kernel == baseline


def test_choosing_backends():
    specs = ["a=m:f", "b=m:f"]
    assert select_backends(["SA2", "sdpa"], specs) == ["sdpa", "sa2", "a", "b"]
    assert select_backends(["b"], specs) == ["b"]


def test_the_docs_table_lists_every_backend():
    table = (ROOT / "docs" / "backends.md").read_text()
    assert [key for key in BACKENDS if f"| `{key}` |" not in table] == []


def test_a_build_without_the_fp16_kernel_is_broken_only_on_rtx_30(install, tmp_path):
    shutil.copytree(STAND_INS / "sage2", tmp_path / "sage", ignore=shutil.ignore_patterns("_qattn_sm80*"))
    install(tmp_path / "sage")
    states = [load_backend(BACKENDS["sa2_fp16_cuda"], Card("cuda", cc))[0].state for cc in ((8, 6), (8, 9), (12, 0))]
    assert states == ["broken", "unsupported", "unsupported"]


@pytest.mark.parametrize(
    ("version", "ran", "mode"),
    [
        ("2.2.0", "sageattn_qk_int8_pv_fp8_cuda(pv_accum_dtype=fp32+fp16)", "fp8_cuda++"),
        (None, "sageattn_qk_int8_pv_fp8_cuda(pv_accum_dtype=fp32+fp32)", "fp8_cuda"),
        ("2.1.1+cu128torch2.7.0", "", "fp8_cuda"),
    ],
)
def test_the_fp8_setting_is_the_mode_that_was_checked(advise, version, ran, mode):
    result = made_up_result({"sdpa": 100, "sa2_fp8": 300})
    result["backends"]["sa2_fp8"]["version"] = version
    for one in result["configs"]:
        one["sa2_fp8"]["ran"] = ran
    assert advise(result, "wan2.2")[1]["sa2_fp8"]["how"].endswith(mode)


def test_a_mode_that_traps_on_every_row_is_given_up_after_a_few():
    """As SageAttention 2.2's fp32+fp16 does when it was built with a CUDA before 12.8."""
    setbacks, tries = Setbacks(), 0
    for case in standard_cases():
        if setbacks.cell_instead("sa2_fp8", case) is None:
            tries += 1
            setbacks.note("sa2_fp8", case, FailedCell("crashed", "CUDA error: unspecified launch failure"))
    assert tries <= 7


def test_flash_attention_4_has_a_backward_pass_from_capability_9():
    case = Case(1, 4, 130, 64, backward=True)
    assert refusal(BACKENDS["fa4"], case, HOPPER) is None and refusal(BACKENDS["fa4"], case, Card("cuda", (8, 9)))


def test_an_xformers_of_pure_python_is_not_called_a_wrong_build(install, monkeypatch):
    install("others")
    package = importlib.import_module("xformers")
    monkeypatch.setattr(package, "_has_cpp_library", False, raising=False)
    monkeypatch.setattr(package, "_cpp_lib", types.SimpleNamespace(_cpp_library_load_exception=None), raising=False)
    state, _ = load_backend(BACKENDS["xformers"], HOPPER)
    assert state.state == "unsupported" and "pure Python" in state.reason
