"""One answer from every command, and what it must say."""

import dataclasses
import itertools
import json
import re

import pytest

from attnbench.advice.chooser import Chooser
from attnbench.advice.score import score_of
from attnbench.catalogue.case import Case
from attnbench.catalogue.models.generation import model_cases
from attnbench.catalogue.models.registry import MODELS
from attnbench.catalogue.suites import standard_cases, true_calls
from attnbench.cli.views.answer_lines import page_answers
from attnbench.cli.views.run_summary import summary_lines
from attnbench.results.reader import read_result
from attnbench.results.serial import result_from_json
from support import (
    H100,
    RELEASED,
    ROOT,
    SHARED,
    kernels,
    made_up_card,
    made_up_result,
    needs_shared,
    on_pretend_card,
    only_result,
    ranked,
    run_tool,
    save,
)

H200 = RELEASED / "results" / "h200-141.json"
ALL_BACKENDS = RELEASED / "results" / "h200-141_all-backends.json"
OLD_5060_TI = SHARED / "old-results" / "5060-ti-16_Ref.json"
WAN_720P = ("wan2.2", "--size", "1280x720", "--frames", 81)
TINY_FLUX = ("flux1", "--size", "64x64", "--text-tokens", 64)


def everything_said(answer):
    return " ".join([answer["advice"], *answer["instructions"], *answer["notes"]])


def test_qwen_image_takes_sage_on_todays_comfyui(advise):
    question = (ALL_BACKENDS, "qwen-image", "--size", "1664x928")
    today, _ = advise(*question, "--comfyui", "0.33")
    assert today["best"] == "sa2" and "for ComfyUI 0.33 (as given)" in everything_said(today)
    on_h100, options = advise(ROOT / "results" / "h100-80gb-hbm3-80.json", *question[1:])
    assert on_h100["best"] == "sa2" and options["sa2"]["step_gain"] == pytest.approx(0.103, abs=0.03)  # as measured
    as_measured, _ = advise(*question)
    assert as_measured["best"] == "sdpa" and as_measured["note_codes"][0] == "older_comfyui"


@pytest.mark.parametrize("file", sorted((RELEASED / "results").glob("*.json")), ids=lambda file: file.name)
@pytest.mark.parametrize("comfyui", [(), ("--comfyui", "0.33")])
def test_compare_gives_the_answers_of_advise(cli, advise, file, comfyui):
    entries = cli("compare", file, *comfyui, "--format", "json")["answers"]
    assert bool(entries) == (not file.stem.endswith(("kernels", "backward", "stress")))
    for entry in entries:
        answer, options = advise(file, entry["model"], *comfyui)
        assert (entry["backend"], entry["how"]) == (answer["best"], answer["best"] and options[answer["best"]]["how"])


def test_only_what_can_be_turned_on_is_recommended(cli, advise):
    answer, _ = advise(ALL_BACKENDS, "flux1")
    assert (answer["options"][0]["backend"], answer["options"][0]["selectable"]) == ("fa4", False)
    comparison = cli("compare", ALL_BACKENDS, "--format", "json")
    assert {best["backend"] for best in comparison["files"][0]["best"].values()} <= {"sdpa", "xformers", "sa2"}
    rates = {"sdpa_flash": 100, "ck_int8": 200}
    assert advise(made_up_card(rates), "flux1")[0]["best"] == "ck_int8"
    answer, options = advise(made_up_card(rates), "flux1", "--comfyui", "0.31")
    assert (answer["best"], options["ck_int8"]["setting"]) == ("sdpa_flash", "needs_update")


@pytest.mark.parametrize(
    ("rates", "best"),
    [
        ({"sa2": 200, "sa2_fp8": 201}, "sa2"),
        ({"sa2": 201, "ck_int8": 200}, "ck_int8"),
        ({"sa2": 101}, "sdpa_flash"),
        ({"sa2": 200, "sa2_fp8": 260}, "sa2_fp8"),
    ],
)
def test_the_simpler_setting_wins_a_tie(advise, rates, best):
    assert advise(made_up_card({"sdpa_flash": 100, **rates}), "wan2.2")[0]["best"] == best


def test_a_gain_is_given_as_a_share_of_the_step(advise):
    answer, options = advise(made_up_card({"sdpa_flash": 100, "sa2": 540}), "flux1")
    # By arithmetic, attention is a fifth of Flux.1; the rest takes a little longer than its matrix products.
    assert 0.11 < options["sa2"]["step_gain"] < 0.16 and options["sdpa_flash"]["step_gain"] == 0
    assert f"expect about {options['sa2']['step_gain']:.0%} quicker" in answer["advice"]
    assert "plain_weights" in answer["note_codes"]


def test_launch_time_counts_only_where_the_host_sets_the_pace(advise, cli):
    result = made_up_card({"sdpa_flash": 300, "sa2": 600}, pace=(700, 0.02), launch_ms={"sdpa_flash": 0.02, "sa2": 0.4})
    answer, options = advise(result, "sdxl")
    assert answer["best"] == "sdpa_flash" and "SageAttention 2 is slower" in answer["advice"]
    assert options["sa2"]["step_gain"] < 0 and options["sa2"]["card_s"] < options["sdpa_flash"]["card_s"]
    assert "host_paced" in answer["note_codes"]
    assert re.search(r"SDXL-1.0 +the default +slower with SageAttention 2", cli("compare", "card.json"))
    answer, options = advise(result, "wan2.2")
    assert answer["best"] == "sa2" and options["sa2"]["attention_s"] == pytest.approx(options["sa2"]["card_s"])


def test_the_instructions_name_the_place_the_install_and_the_usual_error(advise):
    said = everything_said(advise(made_up_card({"sdpa_flash": 100, "sa2": 200}), "wan2.2")[0])
    for words in ("Use SageAttention 2", "run_nvidia_gpu.bat", "Desktop", "main.py --use-sage", "First install"):
        assert words in said
    assert "1.0%, which is usual for 8-bit" in said


def test_the_core_node_and_a_checkpoints_own_kernel(advise):
    result = made_up_card({"sdpa_flash": 100, "ck_int8": 200})
    answer, _ = advise(result, "wan2.2")
    assert '"ModelAttentionBackend" (built into ComfyUI)' in everything_said(answer)
    assert "checkpoint_may_ignore" not in answer["note_codes"]
    assert "checkpoint_may_ignore" in advise(result, "wan2.2", "--comfyui", "0.45")[0]["note_codes"]


@pytest.mark.parametrize(("state", "code"), [("missing", "not_installed"), ("broken", "broken")])
def test_without_sage_the_answer_says_what_was_not_tested(advise, state, code):
    result = made_up_card({"sdpa_flash": 100})
    result["backends"]["sa2"] = {"state": state, "version": None, "reason": "x"}
    answer, _ = advise(result, "wan2.2")
    assert code in answer["note_codes"] and "sa2" in answer["untested"] and "sa3" not in answer["untested"]
    assert "no other setting was tested" in answer["advice"] and "no difference" not in answer["advice"]


def test_an_unfinished_file_says_so(advise):
    result = made_up_card({"sdpa_flash": 100, "sa2": 200}) | {"complete": False}
    for row in result["configs"]:
        del row["sa2"]
    answer, _ = advise(result, "wan2.2")
    assert {"unfinished", "not_reached"} <= set(answer["note_codes"])


@pytest.mark.parametrize(("rate", "best"), [(200, "sa2"), (90, None)])
def test_a_stand_in_for_the_default_is_named_and_never_recommended(advise, rate, best):
    answer, _ = advise(made_up_card({"sdpa": 100, "sa2": rate}), "wan2.2")
    assert (answer["baseline"], answer["best"]) == ("sdpa", best)
    assert "sdpa_flash (PyTorch's flash kernel), was not measured. Gains are over sdpa" in answer["advice"]


def test_an_amd_chip_whose_default_is_not_sdpa(advise):
    result = made_up_card({"sdpa_flash": 100})
    result["env"].update(device="hip", compute_cap="gfx1030", hip="6.4")
    answer, options = advise(result, "wan2.2")
    assert "sub_quadratic" in answer["note_codes"] and options[answer["best"]]["how"] == "--use-pytorch-cross-attention"


def test_max_vram_applies_to_a_file(advise):
    answer, options = advise(H200, *WAN_720P, "--max-vram", 4)
    assert (answer["best"], options["sa2"]["fits"]) == ("sdpa", False)
    assert "Warning: with SageAttention 2, attention alone needs about 5." in everything_said(answer)


@pytest.mark.parametrize(
    "option", [("--device", "cpu"), ("--iters", 5), ("--backends", "sa2"), ("--from", ALL_BACKENDS)]
)
def test_what_a_file_cannot_follow_is_refused(cli, option):
    assert option[0] in cli("advise", "flux1", "--from", H200, *option, status=2)


def test_dtype_picks_the_rows(advise):
    wan = MODELS["wan2.2"]
    in_fp32 = [dataclasses.replace(case, dtype="fp32") for case in model_cases(wan, wan.default)]
    result = made_up_card({"sdpa_flash": 100})
    result["configs"] += made_up_card({"sdpa_flash": 25}, in_fp32)["configs"]
    usual, forced = (advise(result, "wan2.2", *dtype)[1]["sdpa_flash"] for dtype in ((), ("--dtype", "fp32")))
    assert forced["attention_s"] == pytest.approx(4 * usual["attention_s"])


@pytest.mark.parametrize(
    ("edit", "fault"),
    [
        (lambda r: r["configs"][41]["sa2"].update(queued_ms=0.001), "queued_ms is 0.001"),
        (lambda r: r["configs"][41]["sa2"].update(gpu_ms=0.001), "gpu_ms is 0.001"),
        (lambda r: r["configs"][41].update(sa2=None), "sa2"),
        (lambda r: r["configs"][41]["sa2"].update(rel_l2=-1), "rel_l2"),
        (lambda r: r["env"].update(gpu=None), "gpu"),
        (lambda r: r["env"].update(vram_gb=-3), "vram_gb"),
    ],
)
def test_a_damaged_file_is_a_fault_and_gives_no_advice(cli, tmp_path, edit, fault):
    result = json.loads(H200.read_text())
    edit(result)
    file = save(tmp_path / "edited.json", result)
    assert fault in cli("check", file, status=1) and "damaged" in cli("advise", "wan2.2", "--from", file, status=2)
    save(tmp_path / "good.json", made_up_result({"sdpa": 100}, standard_cases()))
    assert {entry["file"] for entry in cli("compare", tmp_path, "--format", "json")["answers"]} == {"good.json"}


@needs_shared
def test_an_old_files_answers(advise):
    answer, options = advise(OLD_5060_TI, "wan2.2")
    assert answer["note_codes"][0] == "old_tool" and " s a generation" not in answer["advice"]
    assert answer["best"] == "sa2" and options["sdpa"]["setting"] == "unmeasured_default"
    assert options["sa3"]["status"] == "untested" and options["sa3"]["note_codes"] == ["kernel_only"]
    answer, _ = advise(OLD_5060_TI, "ace-step-1.5")
    assert answer["best"] == "sdpa" and "refuses low precision" in answer["advice"]
    assert advise(OLD_5060_TI, "sdxl")[0]["best"] == "sa2"


@needs_shared
def test_sage_does_not_fit_a_4_gb_laptop_at_720p(advise):
    answer, options = advise(SHARED / "old-results" / "3050-laptop-4.json", *WAN_720P)
    assert answer["best"] == "sdpa" and "SageAttention 2 does not fit the card" in answer["advice"]
    assert options["sa2"]["needs_mib"] == pytest.approx(5.5 * 1024, rel=0.05)


def test_measured_advice_is_for_the_newest_comfyui_and_its_file_repeats_it(tmp_path, advise):
    card = on_pretend_card(tmp_path, (8, 9))
    answer = json.loads(run_tool("advise", *TINY_FLUX, "--json", "--out", ".", **card).stdout)
    assert answer["comfyui"] == {"rule": "newer", "version": None, "origin": "assumed"}
    assert "not_installed" in answer["note_codes"]
    assert only_result(tmp_path)["answers"]["models"][0]["backend"] == answer["best"]
    assert advise(next(tmp_path.glob("*.json")), *TINY_FLUX)[0]["best"] == answer["best"]


def test_a_finished_run_saves_the_answers_that_its_file_gives(tmp_path):
    run_tool("--shape", "1x2x64x64", **on_pretend_card(tmp_path, (8, 9)))
    saved = only_result(tmp_path)["answers"]
    assert "unfinished" not in str(saved)
    assert saved == json.loads(json.dumps(page_answers(Chooser(read_result(next(tmp_path.glob("*.json")))))))


def test_a_run_that_leaves_the_default_out_says_so(tmp_path):
    out = run_tool("--shape", "1x2x64x64", "--backends", "slow", *kernels("slow"), cwd=tmp_path)
    assert "left out ComfyUI's default here, sdpa. There are no speed-ups without it" in " ".join(out.stdout.split())


def test_a_slow_host_does_not_hide_sages_gain_on_qwen_image(advise):
    """An H100's times and its server CPU's. Whole passes there were 10% quicker with Sage, and 5% with kitchen."""
    qwen = MODELS["qwen-image"]
    cases = model_cases(qwen, dataclasses.replace(qwen.default, width=1664, height=928))
    launches = {"sdpa_flash": 0.114, "sa2": 0.438, "ck_int8": 0.166}
    result = made_up_card({"sdpa_flash": 345, "sa2": 513, "ck_int8": 373}, cases, (708, 0.0233), launches)
    answer, options = advise(result, "qwen-image", "--size", "1664x928")
    assert answer["best"] == "sa2" and options["sa2"]["step_gain"] == pytest.approx(0.10, abs=0.02)


def test_a_kernel_without_a_time_for_one_call_is_not_ranked(advise):
    answer, options = advise(made_up_card({"sdpa_flash": 100, "ck_int8": 200}, standard_cases()), "ace-step-1.5")
    assert (answer["best"], options["ck_int8"]["status"]) == ("sdpa_flash", "untested")
    assert "not_ranked" in answer["note_codes"] and options["ck_int8"]["note_codes"] == ["no_time_for_call"]


def test_a_run_ends_with_a_line_for_each_model_and_its_conditions(tmp_path):
    result = read_result(save(tmp_path / "card.json", made_up_card({"sdpa_flash": 100, "sa2": 200})))
    lines = summary_lines(Chooser(result), "manual", verbose=False)
    assert {sum(line.startswith(f"  {model.name}  ") for line in lines) for model in MODELS.values()} == {1}
    said = " ".join(" ".join(lines).split())
    assert "To turn on SageAttention 2" in said and "offloaded or GGUF weights" in said


def test_where_nothing_fits_nothing_is_recommended(advise):
    answer, _ = advise(H200, *WAN_720P, "--max-vram", 2, "--comfyui", "0.19")
    assert answer["best"] is None and answer["verdict"] == "too_large"
    assert "attention alone needs about 2.9 GiB" in everything_said(answer)


@pytest.mark.parametrize(("blocks", "best"), [(3, "sa2"), (1, "sdpa")])
def test_a_lead_within_the_errors_is_a_tie(advise, tmp_path, blocks, best):
    """Sage leads by 10%: clear from three blocks each, and a tie from one."""
    wan = MODELS["wan2.2"]
    for cases in (model_cases(wan, wan.default), [Case(1, 8, 4096, 64)]):
        result = made_up_result({"sdpa": 100, "sa2": 110}, cases)
        for row, key in itertools.product(result["configs"], ("sdpa", "sa2")):
            ranked(row[key], *[row[key]["gpu_ms"]] * blocks)
        if cases[0].model:
            assert advise(result, "wan2.2")[0]["best"] == best
    chooser = Chooser(read_result(save(tmp_path / "a.json", result)))
    (line,) = [text for text in summary_lines(chooser, "manual", verbose=False) if "4096" in text]
    assert line.split()[-7 if blocks == 1 else -4] == best and ("ties with sa2" in line) == (blocks == 1)


FP16_CUDA = "sageattn_qk_int8_pv_fp16_cuda(pv_accum_dtype=fp32)"


def test_a_known_fault_rules_a_dispatcher_out_within_its_bounds_and_nowhere_else(advise):
    """On RTX 30, a fork of SageAttention takes its fp16 CUDA kernel, which gives NaN under 64 keys."""
    card = made_up_card({"sdpa_flash": 100, "sa2": 200}, [*standard_cases(), *true_calls([MODELS["z-image"]])])
    for row in card["configs"]:
        row["sa2"]["ran"], row["for_answers"] = FP16_CUDA, "model" in row
    card["configs"][52]["sa2"] = {"status": "wrong", "error": "NaN", "cause": "black_output", "ran": FP16_CUDA}
    assert advise(card, "z-image")[1]["sa2"]["status"] == "wrong"
    assert advise(card, "z-image", "--text-tokens", 96)[0]["best"] == advise(card, "wan2.1")[0]["best"] == "sa2"
    assert advise(card, "krea2", "--text-tokens", 20)[1]["sa2"]["note_codes"] == ["known_fault"]
    assert score_of(result_from_json(card)).kernel == "sa2"


@pytest.mark.parametrize(("ran", "with_node"), [(FP16_CUDA, None), ("sageattn_qk_int8_pv_fp16_triton()", "sa2_fp8")])
def test_the_node_is_promised_no_mode_that_it_would_not_try(advise, ran, with_node):
    card = made_up_card({"sdpa_flash": 100, "sa2": 200, "sa2_fp8": 400}, true_calls([MODELS["ernie-image"]]))
    card["configs"][0]["sa2"]["ran"] = ran  # this model ignores the patch node that would select that mode
    assert (advise(card, "ernie-image")[0]["with_node"] or {}).get("backend") == with_node


@pytest.mark.parametrize("size", ["512x512", "512x768", "640x832", "768x1152"])
def test_a_models_own_small_rows_do_not_hide_the_larger_ones(advise, size):
    answer, options = advise(H100, "sd15", "--size", size)
    assert answer["best"] and options["sdpa_flash"]["status"] == options["sa2"]["status"] == "ok"


def test_a_fault_on_a_models_own_rows_counts_at_a_size_that_larger_rows_answer(advise):
    card = made_up_card({"sdpa_flash": 100, "sa2": 200}, [*standard_cases(), true_calls([MODELS["sd15"]])[0]])
    assert advise(card, "sd15", "--size", "768x1152")[1]["sa2"]["status"] == "ok"
    card["configs"][52]["sa2"] = {"status": "wrong", "error": "noise"}
    assert advise(card, "sd15", "--size", "768x1152")[1]["sa2"]["status"] == "wrong"
