"""The command with no options, on a stand-in card: its order, its terminal, and its ways of ending early."""

import csv
import json
import os
import re
import subprocess
import sys

import pytest

from attnbench.catalogue.case import call_key
from attnbench.catalogue.models.registry import popular_models
from attnbench.catalogue.suites import ROW_REMARKS, shown_label, standard_cases
from attnbench.measure.process.plan import Selection, make_plan
from card_profiles import install_machine
from support import SHARED, needs_shared, only_result, run_tool

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the stand-in for nvidia-smi is a shell script")
# The first of CONFIGS, and the longest.
FEW_ROWS = "from attnbench.catalogue.configs import CONFIGS\nCONFIGS[1:] = [row for row in CONFIGS if row[2] == 253037]"
FEW_MODELS = """
from attnbench.catalogue.models.registry import MODELS
for name in set(MODELS) - {"minimax-h3", "wan2.2", "z-image"}:
    del MODELS[name]
"""


@pytest.fixture
def laptop(tmp_path):
    return {"cwd": tmp_path, "env": install_machine("4060", tmp_path / "site", FEW_ROWS + FEW_MODELS)}


def statuses(result):
    return {row[key]["status"] for row in result["configs"] for key in result["backends"] if key in row}


def test_the_plan_has_configs_in_their_places_and_each_popular_call_once():
    plan = make_plan(Selection())
    calls = [call_key(plan.cases[number]) for number in plan.answer_rows]
    assert plan.cases[:52] == standard_cases() and len(set(calls)) == len(calls) == len(plan.cases) - 52
    assert {"minimax-h3", "qwen-image-2.1", "ltx-2.5", "sd15"} <= {model.id for model in popular_models()}
    assert make_plan(Selection(suite="standard")).cases == standard_cases()
    assert [case.model for case in make_plan(Selection(models=["ernie-image", "h3"])).cases] == ["", "", "minimax-h3"]


def test_the_21_rows_that_are_not_what_their_labels_say_are_shown_as_they_are():
    shown = [shown_label(case) for case in standard_cases() if case.label in ROW_REMARKS]
    assert len(shown) == len(ROW_REMARKS) == 21 and "[Wan2.2] 832x480   fp16 (17 frames only)" in shown


@needs_shared
def test_the_stored_labels_are_the_old_tools():
    with (SHARED / "standard-rows.csv").open() as rows:
        assert [row["label"] for row in csv.DictReader(rows)] == [case.label for case in standard_cases()]


def test_a_log_has_plain_lines_with_the_answers_before_the_standard_rows(laptop):
    out = run_tool(**laptop).stdout
    marks = ["[MiniMax H3] joint", "What to use", "Ctrl-C stops here", "[SDXL-1.0] main-attn", "Done in"]
    assert [out.index(mark) for mark in marks] == sorted(map(out.index, marks)) and out.count("What to use") == 1
    assert re.search(r"setting\n  MiniMax H3 +SageAttention 2 ", out) and not re.search("[\r\x1b]", out)
    result = only_result(laptop["cwd"])
    assert "skipped" in statuses(result) and result["method"]["raced"]
    for row in result["configs"]:
        assert "skipped" not in {row[key]["status"] for key in ("sdpa", "sa2", "sa2_fp8", row["baseline"])}
    assert not any(answer["interpolated"] for answer in result["answers"]["models"] if answer["model"])


def test_backends_all_measures_every_cell(laptop):
    run_tool("--backends", "all", **laptop)
    result = only_result(laptop["cwd"])
    assert statuses(result) == {"ok", "oom"} and "ck_sol" not in result["backends"]


def test_fixed_counts_are_exact_and_the_classic_kernels_come_first(laptop):
    out = run_tool("--warmup", 2, "--iters", 7, **laptop).stdout
    classic, others = out[out.index("[1/") :].split("The old tool's kernels are done")
    assert "[SDXL-1.0]" in classic and "ck_int8" not in classic.replace("Next: ", "") and "What to use" in others
    cells = [row[key] for row in only_result(laptop["cwd"])["configs"] for key in ("sdpa", "sa2", "ck_int8")]
    assert {len(cell["samples_ms"]) for cell in cells if cell["status"] == "ok"} == {7}


def test_a_model_that_does_not_fit_gets_that_as_its_answer(laptop):
    out = run_tool("--max-vram", 3.6, **laptop).stdout
    assert re.search(r"Wan2.2 +no answer +too large for this card", out) and re.search("Z-Image.* SageAttention", out)


def test_a_terminal_gets_one_line_of_progress_and_keeps_the_answers_in_view(laptop):
    screen, terminal = os.openpty()
    laptop["env"]["COLUMNS"] = "70"
    with subprocess.Popen([sys.executable, "-m", "attnbench"], stdout=terminal, **laptop):
        os.close(terminal)
        shown = b""
        with pytest.raises(OSError, match="Input/output"):
            while True:
                shown += os.read(screen, 65536)
    os.close(screen)
    lines = [line.split("\r") for line in shown.decode().split("\r\n")]
    redrawn, kept = [text for line in lines for text in line[:-1]], [line[-1] for line in lines]
    assert any(re.match(r"\d+ of \d+ done", text) for text in redrawn) and max(map(len, redrawn)) < 70
    first = next(number for number, line in enumerate(kept) if line.startswith("What to use"))
    assert not any(line.startswith("[") for line in kept) and len(kept) - first < 24


def test_a_run_that_is_stopped_after_its_answers_has_saved_them_and_resumes(laptop):
    stopping = "\nfrom attnbench.cli.commands import passes\nimport os, signal\nshow = passes.Run._show_answers\n"
    stopping += (
        "passes.Run._show_answers = lambda run: (show(run), run.is_resumed or os.kill(os.getpid(), signal.SIGINT))\n"
    )
    with (laptop["cwd"] / "site" / "sitecustomize.py").open("a") as site:
        site.write(stopping)
    assert "What to use" in run_tool(**laptop, status=130).stdout
    (path,) = laptop["cwd"].glob("*.json")
    stopped = json.loads(path.read_text())
    assert not stopped["complete"] and stopped["answers"]["models"][0]["backend"] == "sa2"
    assert "Use SageAttention 2" in run_tool("advise", "wan2.2", "--from", path, **laptop).stdout
    assert "What to use" in run_tool("--resume", **laptop).stdout
    resumed = only_result(laptop["cwd"])
    assert resumed["complete"] and resumed["configs"][2:] == stopped["configs"][2:]
    assert resumed["configs"][0]["sa2"]["turns"] == 1


WITH_DIPS = (
    "\nimport dataclasses\ncard_profiles.PROFILES['4060'] = dataclasses.replace(card_profiles.LAPTOP, has_dips=True)"
)


def whole_second_cells(result):
    cells = ((row, key) for row in result["configs"] for key in result["backends"] if key in row)
    return [(row["label"], key) for row, key in cells if row[key].get("whole_second")]


@pytest.mark.parametrize("counts", [(), ("--warmup", 2, "--iters", 7)])
def test_a_card_whose_clock_dips_ends_with_whole_seconds(tmp_path, counts):
    env = install_machine("4060", tmp_path / "site", FEW_ROWS + FEW_MODELS + WITH_DIPS)
    out = run_tool(*counts, cwd=tmp_path, env=env).stdout
    assert out.index("What to use") < out.index("This card slows down") < out.index("Done in")
    result, (path,) = only_result(tmp_path), tmp_path.glob("*.json")
    assert ("[SDXL-1.0] main-attn 1024x1024 fp16", "sa2") in whole_second_cells(result) and result["complete"]
    assert not counts or len(result["configs"][0]["sa2"]["samples_ms"]) == 7
    assert "damaged" not in run_tool("check", path, cwd=tmp_path, env=env).stdout
    assert "This card slows down" in run_tool("advise", "z-image", cwd=tmp_path, env=env).stderr


def test_a_run_that_is_stopped_in_its_whole_seconds_keeps_them_and_resumes(tmp_path):
    stopping = """
import os, signal
from attnbench.cli.commands import passes
save = passes.Run._save
def save_and_stop(run, row=None):
    save(run, row)
    if row is not None and any(cell.whole_second for cell in run.result.rows[row].timed().values()):
        os.path.exists("stopped") or (open("stopped", "w"), os.kill(os.getpid(), signal.SIGINT))
passes.Run._save = save_and_stop
"""
    laptop = {"cwd": tmp_path, "env": install_machine("4060", tmp_path / "site", FEW_ROWS + FEW_MODELS + WITH_DIPS)}
    with (tmp_path / "site" / "sitecustomize.py").open("a") as site:
        site.write(stopping)
    assert "--resume" in run_tool(**laptop, status=130).stderr
    stopped = only_result(tmp_path)
    run_tool("--resume", **laptop)
    resumed = only_result(tmp_path)
    assert set() < set(whole_second_cells(stopped)) < set(whole_second_cells(resumed))
    assert (stopped["complete"], resumed["complete"]) == (False, True)


def test_a_card_with_a_steady_clock_spends_no_whole_second(laptop):
    assert "This card slows down" not in run_tool(**laptop).stdout
    assert not whole_second_cells(only_result(laptop["cwd"]))


def test_verbose_ends_with_every_detail_and_the_models_without_rows_of_their_own(tmp_path):
    twins = FEW_MODELS.replace('"minimax-h3", "wan2.2", "z-image"', '"ltx-2.3", "ltx-2.5"')
    out = run_tool("--verbose", cwd=tmp_path, env=install_machine("4060", tmp_path / "site", FEW_ROWS + twins)).stdout
    ending = out.split("Ctrl-C stops here")[1]
    assert "far behind on like rows" in ending and "sa2: oom on" in ending and "  LTX-2.5 " in ending
