"""What release 1.0 documented keeps working. Add to this file; never loosen it.

The files in data/release-1.0 are that release's own output, unedited.
"""

import csv
import importlib.util
import io
import json
import shutil

import pytest

import attnbench
from support import RELEASED, ROOT, kernels, only_result, run_tool

RESULTS = sorted((RELEASED / "results").glob("*.json"))
STANDARD, SAGE1 = RELEASED / "results" / "h200-141.json", RELEASED / "results" / "h200-141_sage1.json"
SCRIPTS = ("bench_linux.py", "bench_windows.py")
DEVICE_FLAGS = "--backends --kernel --device --timeout --max-vram --comfyui"
MEASURING_FLAGS = f"{DEVICE_FLAGS} --warmup --iters --replay --out"
WORKLOAD_FLAGS = "--size --frames --seconds --text-tokens --json"
FLAGS = {
    "run": f"{MEASURING_FLAGS} --version --models --shape --suite --cases --seed --backward --profile-once --resume "
    "--dry-run",
    "doctor": f"{DEVICE_FLAGS} --explain --json",
    "shapes": WORKLOAD_FLAGS,
    "advise": f"{WORKLOAD_FLAGS} {MEASURING_FLAGS} --steps --cfg --step-seconds --from",
    "compare": "--format --cells",
    "report": "-o --output --out",
    "check": "",
}
BACKEND_KEYS = (
    "sdpa sdpa_flash sdpa_cudnn sdpa_efficient sa2 sa2_fp8 sa2_fp16_cuda sa2_fp16_triton sa2_fp8_fp32 sa2_fp8_fp16 "
    "sa1 sa3 sa3_per_block_mean sa3_global_mean ck_int8 fa2 fa3 fa4 xformers"
)
MODEL_IDS = (
    "sdxl sd35-large flux1 flux2 flux2-klein-9b flux2-klein-4b z-image qwen-image qwen-image-edit ernie-image ltx-2.3 "
    "wan2.2 wan2.2-5b hunyuanvideo-1.5 ace-step-1.5 ace-step-1.5-xl minimax-h3 qwen-image-2.1 krea2 flux3-klein"
)


def assert_has(record, names):
    assert not set(names.split()) - set(record)


def assert_is_advice(answer):
    assert_has(answer, "workload baseline best advice predicted_step_s options notes")
    for option in answer["options"]:
        assert_has(option, "backend how status attention_s saved_s extra_vram_mib predicted_vram_mib rel_l2")
        assert_has(option, "selectable large_values notes")
    assert answer["best"] in [option["backend"] for option in answer["options"]]


def load_script(name):
    spec = importlib.util.spec_from_file_location("released_script", ROOT / name)
    script = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(script)
    return script


@pytest.mark.parametrize("script", [None, *SCRIPTS])
def test_the_two_functions(script, tmp_path):
    module = load_script(script) if script else attnbench
    assert module.result_file_name(gpu_name="NVIDIA GeForce RTX 4090", total_mib=24564) == "4090-24.json"
    for path in (*RESULTS, RELEASED / "unfinished.json"):
        assert module.load_results(path=str(path)) == json.loads(path.read_text())
    with pytest.raises(ValueError, match=r"absent\.json"):
        module.load_results(tmp_path / "absent.json")


@pytest.mark.parametrize("script", SCRIPTS)
def test_the_scripts_rows_and_node(script):
    module = load_script(script)
    rows = json.loads(STANDARD.read_text())["configs"]
    columns = ("batch", "heads", "seq", "head_dim", "label", "dtype")
    assert [tuple(map(row.get, columns)) for row in rows] == module.CONFIGS
    inputs = module.NODE_CLASS_MAPPINGS["AttentionCapture"].INPUT_TYPES()
    assert list(inputs["required"]) == ["model"]
    assert_has(inputs["optional"], "name save_tensors max_tensor_mib")


@pytest.mark.parametrize("command", FLAGS)
def test_every_flag_is_offered(cli, command):
    assert_has(cli(command, "--help").replace(",", " ").split(), FLAGS[command])


def test_a_run_writes_every_key(tmp_path):
    (tmp_path / "cases.csv").write_text("label,batch,heads,seq,head_dim,dtype,kv_heads,causal\ng,2,4,96,32,bf16,2,yes")
    options = "--shape 1x2x128x64:bf16 --cases cases.csv --warmup 1 --iters 2 --seed 3 --device cpu --timeout 60"
    run_tool(*options.split(), "--max-vram", 2, "--out", "runs/", *kernels("one_nan"), cwd=tmp_path)
    result, released = only_result(tmp_path / "runs"), json.loads(STANDARD.read_text())
    assert_has(result, " ".join(released))
    for section in ("tool", "method", "env"):
        assert_has(result[section], " ".join(set(released[section]) - {"rested_below_flops"}))  # never documented
    assert result["method"]["comfyui"] in ("v0.19", "newer") and result["format"] == 1
    assert_has(result["backends"], BACKEND_KEYS)
    assert_has(result["backends"]["sa2"], "state version reason remedy")
    first, second = result["configs"]
    assert_has(first, "label batch heads seq head_dim dtype baseline")
    assert_has(first["sdpa"], " ".join(released["configs"][0]["sdpa"]))
    assert (first["one_nan"]["status"], len(first["sdpa"]["samples_ms"])) == ("wrong", 2)
    assert "error" in first["one_nan"] and "median_ms" not in first["one_nan"]
    assert (second["kv_heads"], second["causal"]) == (2, True)


@pytest.mark.parametrize("suite", ["standard", "comfyui", "stress", "kernels"])
def test_every_suite_can_be_planned(cli, monkeypatch, suite):
    monkeypatch.setattr("attnbench.measure.process.supervisor.torch_is_installed", lambda: False)
    assert "Plan: " in cli("--suite", suite, "--dry-run")


def test_doctor(cli, tmp_path):
    report = cli("doctor", "--json", "--backends", "sdpa,sa2")
    assert_has(report, "env python notices backends")
    assert [report["backends"][key]["state"] for key in ("sdpa", "sa2")] == ["ok", "missing"]
    assert_has(report["backends"]["sa2"], "state reason remedy")
    (tmp_path / "comfyui.log").write_text("ModuleNotFoundError: No module named 'sageattention'")
    (finding,) = cli("doctor", "--explain", "comfyui.log", "--json")["findings"]
    assert_has(finding, "kind state reason remedy evidence")


def test_shapes(cli):
    models = cli("shapes", "--json")
    assert_has([model["id"] for model in models], MODEL_IDS)
    assert_has(models[0], "id name default text_tokens steps cfg dtype known_from")
    call = cli("shapes", "wan2.2", "--size", "1280x720", "--frames", 81, "--text-tokens", 512, "--json")[0]
    assert_has(call, "role heads kv_heads q_len kv_len head_dim masked layout calls")
    assert call["q_len"] == 75600


@pytest.mark.parametrize("name", ["h200-141.json", "h200-141_comfyui.json"])
def test_advise_from_a_released_file(cli, name):
    options = "wan2.2 --size 1280x720 --frames 81 --steps 20 --cfg 3.5 --step-seconds 30 --json"
    answer = cli("advise", *options.split(), "--from", RELEASED / "results" / name)
    assert_is_advice(answer)
    assert answer["best"] == "sa2" and 24 < answer["predicted_step_s"] < 26


def test_compare(cli):
    comparison = cli("compare", STANDARD, SAGE1, "--format", "json")
    assert_has(comparison, "reference summary models best_against_best files cells")
    assert_has(comparison["summary"][0], "file backend rows speedup verdicts")
    assert_has(comparison["models"][0], "file model backend rows speedup")
    assert_has(comparison["cells"][0], "file label backend speedup basis verdict")
    assert_has(comparison["files"][0], "file card complete unchecked differences best")
    assert_has(comparison["files"][0]["best"]["Wan2.2"], "backend gain rows")
    assert comparison["summary"][0]["speedup"] == pytest.approx(1.000245)
    assert comparison["best_against_best"][0]["backend"] == "best"
    header, *lines = csv.reader(io.StringIO(cli("compare", STANDARD, SAGE1, "--format", "csv")))
    assert ",".join(header).startswith(
        "file,gpu,label,batch,heads,seq,head_dim,dtype,backend,status,median_ms,gpu_ms,queued_ms,tflops,"
        "extra_vram_mib,rel_l2,speedup,verdict,kv_len,layout,warnings,error"
    )
    assert len(lines) == 52 * 3 + 12 * 2
    assert "|---|" in cli("compare", STANDARD, SAGE1, "--format", "md", "--cells")


def test_released_results_pass_check_and_make_a_page(cli, tmp_path):
    assert cli("check", RELEASED / "results").count("ok ") == len(RESULTS) == 8
    assert "not complete" in cli("check", RELEASED / "unfinished.json", status=1)
    cli("report", RELEASED / "results", RELEASED / "unfinished.json", "-o", "report.html")
    assert all(path.name in (tmp_path / "report.html").read_text("utf-8") for path in RESULTS)


def test_released_captures_replay(cli, tmp_path):
    assert_is_advice(cli("advise", "--replay", RELEASED / "capture.json", "--iters", 1, "--out", "a", "--json"))
    assert [row["calls"] for row in only_result(tmp_path / "a")["configs"]] == [8, 12, 8, 12]
    for path in RELEASED.glob("capture-tensors.*"):
        shutil.copy(path, tmp_path)
    cli("--replay", "capture-tensors.json", "--iters", 1, "--out", "b")
    assert only_result(tmp_path / "b")["configs"][0]["sdpa"]["accuracy_on"] == "captured"
