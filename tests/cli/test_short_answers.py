"""An answer is short, and says no more than is known."""

import json
import re

import pytest

from attnbench.advice.chooser import Chooser
from attnbench.catalogue.models.registry import MODELS
from attnbench.catalogue.suites import SUITES, standard_cases
from attnbench.cli.views.advice_text import MOST_WORDS, fitted
from attnbench.cli.views.run_summary import summary_lines
from attnbench.results.reader import read_result
from support import FAULTS, H100, RELEASED, ROOT, SHARED, made_up_card, made_up_result, needs_shared, old_result, save

OLD_5060_TI = SHARED / "old-results" / "5060-ti-16_Ref.json"


def gguf_workflow(folder, **changes):
    text = (FAULTS / "gguf.json").read_text()
    for old, new in changes.items():
        text = text.replace(old, new)
    return save(folder / "flow.json", json.loads(text))


def test_the_readme_shows_what_the_command_prints(cli, monkeypatch):
    command, shown = re.search(
        r"`(advise [^`]*--from[^`]*)`.*?```text\n(.*?)```", (ROOT / "README.md").read_text(), re.S
    ).groups()
    monkeypatch.chdir(ROOT)
    assert cli(*command.split()).strip() == shown.strip()


@pytest.mark.parametrize("file", [H100, RELEASED / "results" / "h200-141_all-backends.json", None])
@pytest.mark.parametrize("options", [(), ("--max-vram", 2, "--step-seconds", 0.001)])
def test_no_answer_passes_the_limit(cli, tmp_path, file, options):
    if file is None:  # all that can go wrong in one file
        document = made_up_card({"sdpa_flash": 100, "sdpa_cudnn": 130, "sa2": 200, "ck_int8": 195, "fa2": 90})
        document |= {"complete": False}
        for row in document["configs"]:
            row["ck_int8"]["warnings"], row["fa2"] = ["gpu_busy"], {"status": "wrong", "error": "noise " * 90}
        file = save(tmp_path / "card.json", document)
    models = [model for model in MODELS if model != "sd15"]
    assert max(len(cli("advise", model, "--from", file, *options).split()) for model in models) <= MOST_WORDS


def test_the_rest_is_behind_verbose_and_json_keeps_its_keys(cli):
    question = ("advise", "wan2.1", "--from", H100)
    short, verbose = cli(*question), cli(*question, "--verbose")
    for words in ("sa2_fp8", "Interpolated", "Not tested", "Portable:", "Desktop:"):
        assert words in verbose and words not in short
    assert "python main.py --use-sage-attention" in short
    keys = "workload comfyui baseline best advice instructions predicted_step_s options untested notes with_node"
    assert cli(*question, "--json").keys() >= set(keys.split())


def test_the_launcher_is_that_of_this_machine(cli, tmp_path):
    (tmp_path / "python_embeded").mkdir()
    (tmp_path / "ComfyUI" / "comfy").mkdir(parents=True)
    (tmp_path / "ComfyUI" / "comfy" / "ops.py").touch()
    out = cli("advise", "wan2.2", "--from", H100)
    assert "run_nvidia_gpu.bat" in out and "Command line" not in out


def test_first_sentences_come_before_any_second_one():
    cautions = ["One two. Three four five.", "Six seven. Eight.", "Nine ten eleven twelve thirteen."]
    assert fitted(cautions, 5) == ["One two.", "Six seven. Eight.", ""]


def test_gguf_weights_get_a_bound_and_quantised_ones_no_percentage(cli, tmp_path):
    out = cli("advise", gguf_workflow(tmp_path), "--from", H100)
    assert re.search(r"at most 3\d% quicker", out) and "expect about" not in out and "--step-seconds" in out
    assert "s/it to become" in cli("advise", gguf_workflow(tmp_path), "--from", H100, "--step-seconds", 9)
    out = cli("advise", gguf_workflow(tmp_path, **{".gguf": "_fp8.safetensors"}), "--from", H100)
    assert re.search(r"a step about [\d.]+ s quicker", out) and "%" not in out


def test_weights_that_do_not_fit_the_card_get_no_percentage(cli):
    out = cli("advise", "wan2.2", "--from", H100, "--max-vram", 8)
    assert "does not fit the card in 16 bits" in out and "%" not in out


def test_a_run_without_the_default_gives_its_times_and_one_line(tmp_path):
    document = made_up_card({"sdpa": 100}, standard_cases())
    lines = summary_lines(Chooser(read_result(save(tmp_path / "a.json", document))), "manual", verbose=False)
    (hint,) = [line for line in lines if "Run again without --backends" in line]
    assert hint.startswith("No advice for 13 models") and sum(" sdpa " in line for line in lines) >= 52
    assert not re.search("no answer|What to use", "\n".join(lines))


def test_a_run_on_a_cpu_speaks_of_a_cpu(cli, monkeypatch):
    monkeypatch.setitem(SUITES, "standard", lambda: standard_cases()[1:2])
    out = cli("--models", "sdxl", "--device", "cpu", "--iters", 1, "--warmup", 0)
    assert "times are the CPU's" in out and "run this on a graphics card" in out
    assert not re.search("card's ms|n/a|What to use|Add my card|ComfyUI's default", out)
    assert "| use |" not in cli("share", ".") and "What to use" not in cli("compare", ".")


def test_an_old_file_is_shared_with_its_numbers(cli, tmp_path):
    assert "attention alone 50% quicker than the old tool's SDPA" in cli(
        "share", save(tmp_path / "a.json", old_result())
    )


@needs_shared
def test_a_step_that_an_old_file_cannot_explain_gets_the_true_reason(cli):
    out = cli("advise", "wan2.2", "--from", OLD_5060_TI, "--step-seconds", 40)
    assert "with the old tool's SDPA, attention alone takes" in out and "Give --step-seconds" not in out


@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("Wan 2.2", "wan2.2"),
        ("Wan2.2-I2V-A14B", "wan2.2"),
        ("Wan2.2-TI2V-5B", "wan2.2-5b"),
        ("Wan2.1-T2V-1.3B", "wan2.1-1.3b"),
        ("FLUX.1 [dev]", "flux1"),
        ("FLUX.1 Kontext [dev]", "flux1"),
        ("FLUX.2 [klein] 4B", "flux2-klein-4b"),
        *((model.name, model.id) for model in MODELS.values()),
    ],
)
def test_official_names_are_understood(cli, name, model):
    assert cli("shapes", name).lstrip().startswith(f"{model},")


def test_models_takes_names_with_spaces_and_hints_at_no_other_version(cli):
    plan = cli("--dry-run", "--backends", "sdpa", "--models", "Wan 2.2, FLUX.1 [dev]", "--models", "sdxl z-image")
    assert plan.startswith("Plan: 16 rows")
    assert "Did you mean" not in cli("shapes", "Wan 2.7", status=2) and "sdxl?" in cli("shapes", "sdxll", status=2)


@pytest.mark.parametrize("name", ["queued_ms", "kernel_only_ms", "launch_ms", "gpu_ms"])
def test_check_finds_a_time_a_thousand_times_too_long(cli, tmp_path, name):
    document = made_up_result({"sdpa": 100})
    document["configs"][40]["sdpa"][name] = 1000 * document["configs"][40]["sdpa"]["median_ms"]
    assert f"{name} is" in cli("check", save(tmp_path / "a.json", document), status=1)
