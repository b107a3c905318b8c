import dataclasses
import json

import pytest

from attnbench.catalogue.models.generation import model_cases
from attnbench.catalogue.models.registry import MODELS
from attnbench.catalogue.suites import SUITES, large_value_case
from support import RELEASED, kernels, made_up_result, old_result, run_tool, save

WAN = ("wan2.2", "--size", "1280x720", "--frames", 81)
WAN_FLOPS = 40 * 40 * 4 * 40 * 128 * 75600 * (75600 + 512)  # passes x blocks x self and cross


def test_calls_add_up_over_blocks_steps_and_cfg(advise):
    result = made_up_result({"sdpa": 100, "sa2": 250, "fa4": 900})
    answer, options = advise(result, *WAN)
    assert (answer["baseline"], answer["best"], options["sa2"]["how"]) == ("sdpa", "sa2", "--use-sage-attention")
    assert options["sdpa"]["attention_s"] == pytest.approx(WAN_FLOPS / 100e12, rel=0.005)
    assert options["sa2"]["saved_s"] == pytest.approx(WAN_FLOPS / 100e12 * 0.6, rel=0.01)
    assert "interpolated" in answer["note_codes"]
    short = advise(result, *WAN, "--steps", 4, "--cfg", 1)[1]
    assert short["sdpa"]["attention_s"] == pytest.approx(options["sdpa"]["attention_s"] / 10)


def test_calls_that_the_file_holds_add_up_exactly(advise):
    wan = MODELS["wan2.2"]
    cases = model_cases(wan, dataclasses.replace(wan.default, width=1280, height=720))
    result = made_up_result({"sdpa": 100, "sa2": 250}, cases)
    _, options = advise(result, *WAN)
    assert options["sdpa"]["attention_s"] == pytest.approx(WAN_FLOPS / 100e12)
    assert options["sa2"]["saved_s"] == pytest.approx(WAN_FLOPS / 100e12 * 0.6)
    assert advise(result, *WAN, "--steps", 4, "--cfg", 1)[1]["sdpa"]["attention_s"] == pytest.approx(WAN_FLOPS / 1e15)


def test_a_kernels_gain_is_not_the_steps(advise, cli):
    answer, options = advise(made_up_result({"sdpa": 100, "sa2": 200}), *WAN, "--step-seconds", 150)
    assert answer["predicted_step_s"] == pytest.approx(150 - options["sa2"]["saved_s"] / 20)
    assert "only part of a step" in cli("advise", *WAN, "--from", "card.json")
    assert "not it/s" in cli("advise", *WAN, "--from", "card.json", "--step-seconds", 2)


@pytest.mark.parametrize(("rate", "verdict"), [(102, "makes no difference"), (60, "is slower")])
def test_why_the_default_is_kept(advise, rate, verdict):
    answer, _ = advise(made_up_result({"sdpa": 100, "sa2": rate}), "flux1")
    assert answer["best"] == "sdpa" and f"SageAttention 2 {verdict}" in answer["advice"]


def test_a_tie_promises_no_change(advise, cli):
    answer, _ = advise(made_up_result({"sdpa": 100, "sa2": 102}), "flux1", "--step-seconds", 30)
    assert answer["predicted_step_s"] == 30 and "With the default, expect 30.0 s/it." in answer["notes"]
    assert "| the default | no tested setting does better |" in cli("share", "card.json")


@pytest.mark.parametrize("status", ["wrong", "crashed", "timeout", "oom"])
def test_a_kernel_that_failed_is_never_recommended(advise, status):
    result = made_up_result({"sdpa": 100, "sa2": 900, "ck_int8": 150})
    result["configs"][41]["sa2"] = {"status": status, "error": "x"}
    answer, options = advise(result, *WAN)
    assert (answer["best"], options["sa2"]["status"], options["sa2"]["attention_s"]) == ("ck_int8", status, None)


def test_comfyuis_own_fall_backs(advise):
    rates = {"sdpa": 100, "sa2": 300, "sa2_fp16_cuda": 400, "sa3": 800, "fa2": 200}
    result = made_up_result(rates, SUITES["comfyui"]())
    for row in result["configs"]:
        if row.get("mask"):
            row.update({key: {"status": "unsupported", "error": "mask"} for key in ("sa2", "fa2")})
    answer, options = advise(result, "ernie-image")
    assert answer["best"] == "sa2" and options["sa2_fp16_cuda"]["saved_s"] == 0
    assert "interpolated" not in answer["note_codes"]

    answer, options = advise(result, "ace-step-1.5")
    ace = MODELS["ace-step-1.5"]
    unmasked = sum(case.flops * case.calls for case in model_cases(ace, ace.default, 8) if not case.mask)
    assert answer["best"] == "fa2" and options["sa2"]["saved_s"] == 0
    assert options["fa2"]["saved_s"] == pytest.approx(unmasked / 200e12)


@pytest.mark.parametrize(
    ("version", "flash"), [("0.19", "--use-flash-attention --disable-xformers"), ("0.33", "--use-flash-attention")]
)
def test_with_xformers_the_default_is_xformers(advise, version, flash):
    result = made_up_result({"sdpa": 200, "xformers": 100, "fa2": 110}, baseline="xformers")
    result["method"].update(comfyui="v0.19" if version == "0.19" else "newer", comfyui_version=version)
    answer, options = advise(result, "flux1")
    assert (answer["baseline"], answer["best"]) == ("xformers", "sdpa")
    assert (options["sdpa"]["how"], options["fa2"]["how"]) == ("--use-pytorch-cross-attention", flash)


def test_the_large_value_warning(advise):
    result = made_up_result({"sdpa": 100, "sa2": 200}, [*SUITES["standard"](), large_value_case("fp16")])
    result["configs"][-1]["sa2"] = {"status": "wrong", "error": "NaN"}
    answer, _ = advise(result, "flux1")
    assert answer["best"] == "sa2" and "fails_large_values" in answer["note_codes"]


@pytest.mark.parametrize("name", ["h200-141.json", "h200-141_comfyui.json"])
def test_interpolation_comes_close_to_a_measured_answer(cli, name):
    """On that H200, advise measured 331 s and 738 MiB for sdpa, and 234 to 240 s and 3330 MiB for sa2."""
    answer = cli("advise", *WAN, "--from", RELEASED / "results" / name, "--json")
    found = {o["backend"]: (o["attention_s"], o["extra_vram_mib"]) for o in answer["options"]}
    assert (found["sdpa"], found["sa2"]) == (pytest.approx((331, 738), rel=0.05), pytest.approx((237, 3330), rel=0.05))


def test_far_extrapolation_is_refused(cli, tmp_path):
    save(tmp_path / "card.json", made_up_result({"sdpa": 100}, SUITES["standard"]()[:12]))
    assert "does not extrapolate" in cli("advise", *WAN, "--from", "card.json", status=2)


def test_an_old_file_is_marked_and_its_sa3_is_not_ranked(advise):
    answer, options = advise(old_result(), "flux1")
    assert answer["best"] == "sa2" and "old_tool" in answer["note_codes"] and options["sa3"]["attention_s"] is None


def test_measured_advice(tmp_path):
    options = kernels("slow", "scaled_output", "clips_large_values")
    out = run_tool(
        "advise", "flux1", "--size", "64x64", "--text-tokens", 64, "--json", "--out", ".", *options, cwd=tmp_path
    )
    answer, (saved,) = json.loads(out.stdout), tmp_path.glob("*.json")
    by_key = {option["backend"]: option for option in answer["options"]}
    rows = json.loads(saved.read_text())["configs"]
    assert [(row.get("layout", "HND"), row["calls"]) for row in rows] == [
        ("HND", 380),
        ("HND:hnd/hnd/fused7", 760),
    ]
    assert by_key["sdpa"]["attention_s"] == pytest.approx(sum(r["calls"] * r["sdpa"]["rank_ms"] for r in rows) / 1000)
    assert by_key["slow"]["saved_s"] < -100 and by_key["scaled_output"]["status"] == "wrong"
    assert by_key["clips_large_values"]["large_values"] == "wrong" and by_key["sdpa"]["predicted_vram_mib"] > 0


def test_a_video_on_the_cpu_is_refused(tmp_path):
    assert "--from" in run_tool("advise", "hunyuanvideo-1.5", "--size", "3840x2160", cwd=tmp_path, status=1).stderr
