"""Real workers, real faults."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest

from attnbench.base.files import create_file, replace_file
from forked import Forked
from support import ROOT, SCRIPT, environment, kernels, only_result, run_tool, save, wait_for

TWO_ROWS = ("--shape", "1x2x64x32", "--shape", "1x2x96x32", "--iters", "3", "--backends", "sdpa")
BLOCKING = (*TWO_ROWS, *kernels("blocks_on_second_row"))
posix_only = pytest.mark.skipif(sys.platform != "linux", reason="uses signals and /proc")


def is_running(pid):
    try:
        return ") Z " not in Path(f"/proc/{pid}/stat").read_text()
    except OSError:
        return False


def start_until_blocked(folder, *options, is_the_script=False):
    pid_file = folder / "pid"
    pid_file.unlink(missing_ok=True)
    if is_the_script:
        process = subprocess.Popen(
            [sys.executable, SCRIPT, *BLOCKING], cwd=folder, env=environment(), stdout=subprocess.DEVNULL
        )
    else:
        process = Forked([*BLOCKING, *options], folder, environment())
    wait_for(lambda: pid_file.exists() and pid_file.read_text() and "sdpa" in only_result(folder)["configs"][1])
    return process


def stop_while_blocked(folder, signal_number, *options, **how):
    process = start_until_blocked(folder, *options, **how)
    process.send_signal(signal_number)
    status = process.wait(60)
    wait_for(lambda: not is_running((folder / "pid").read_text()))
    return status


@posix_only
def test_every_fault_becomes_a_cell_and_the_run_goes_on(tmp_path):
    expected = {
        "segfaults": "crashed",
        "exits": "crashed",
        "hangs": "timeout",
        "out_of_memory": "oom",
        "raises": "crashed",
        "cuda_fault": "crashed",
        "needs_clean_process": "ok",
        "chatty": "ok",
        "scaled_output": "wrong",
    }
    out = run_tool("--shape", "1x2x128x64", "--timeout", 1.5, *kernels(*expected), cwd=tmp_path).stdout
    result = only_result(tmp_path)
    row = result["configs"][0]
    assert {key: row[key]["status"] for key in expected} == expected and result["complete"]
    assert "SIGSEGV" in row["segfaults"]["error"] and row["cuda_fault"]["cause"] == "cuda_fault"
    assert row["raises"]["error"] == "RuntimeError: odd fault in .../x.py and ...\\y.py"
    assert out.isascii() and "\x1b" not in out and "\r" not in out
    jsonschema.validate(result, json.loads((ROOT / "docs" / "result.schema.json").read_text()))
    run_tool("check", ".", cwd=tmp_path)


@posix_only
@pytest.mark.parametrize(("signal_number", "status"), [(signal.SIGINT, 130), (9, -9)])
def test_resume_after_an_interruption(tmp_path, signal_number, status):
    assert stop_while_blocked(tmp_path, signal_number, is_the_script=signal_number == 9) == status
    before = only_result(tmp_path)
    assert not before["complete"]
    assert "iters is 3, not 4" in run_tool(*BLOCKING, "--iters", 4, "--resume", cwd=tmp_path, status=2).stderr
    assert "Give the same --kernel" in run_tool(*TWO_ROWS, "--resume", cwd=tmp_path, status=2).stderr
    (tmp_path / "go").touch()
    run_tool(*BLOCKING, "--resume", cwd=tmp_path)
    after = only_result(tmp_path)
    assert after["complete"] and after["configs"][0] == before["configs"][0] and "in_flight" not in after
    assert after["configs"][1]["blocks_on_second_row"]["status"] == "ok"
    assert "complete already" in run_tool(*BLOCKING, "--resume", cwd=tmp_path).stdout


@posix_only
def test_resume_gets_past_a_cell_that_takes_the_machine_down(tmp_path):
    """Field report 16."""
    stop_while_blocked(tmp_path, signal.SIGKILL)
    stop_while_blocked(tmp_path, signal.SIGKILL, "--resume")
    run_tool(*BLOCKING, "--resume", cwd=tmp_path)
    result = only_result(tmp_path)
    assert result["complete"] and result["configs"][1]["blocks_on_second_row"]["status"] == "crashed"


@posix_only
@pytest.mark.parametrize("name", ["SIGHUP", "SIGTERM"])
def test_closing_the_terminal_during_a_resume_blames_no_kernel(tmp_path, name):
    stop_while_blocked(tmp_path, signal.SIGKILL)
    assert stop_while_blocked(tmp_path, getattr(signal, name), "--resume") == 130
    (tmp_path / "go").touch()
    run_tool(*BLOCKING, "--resume", cwd=tmp_path)
    assert only_result(tmp_path)["configs"][1]["blocks_on_second_row"]["status"] == "ok"


@posix_only
def test_resume_refuses_a_file_that_is_being_written(tmp_path):
    process = start_until_blocked(tmp_path)
    try:
        before = only_result(tmp_path)
        assert "another run is still writing" in run_tool(*BLOCKING, "--resume", cwd=tmp_path, status=2).stderr
        assert only_result(tmp_path) == before and process.poll() is None
    finally:
        process.kill()
        process.wait()


def test_resume_refuses_another_kernel_under_the_same_name(tmp_path):
    source = "from faulty_kernels import good as f, chunked as g\n"
    (tmp_path / "mine.py").write_text(source)
    run_tool(*TWO_ROWS, "--kernel", "a=mine:f", "--out", "a.json", cwd=tmp_path)
    result = only_result(tmp_path)
    result["complete"] = False
    del result["configs"][1]["a"]
    save(tmp_path / "a.json", result)

    def resume(*options, status=2):
        return run_tool(*TWO_ROWS, *options, "--out", "a.json", "--resume", cwd=tmp_path, status=status).stderr

    assert "--kernel was" in resume("--kernel", "a=mine:g")
    assert "--precision was" in resume("--kernel", "a=mine:f", "--precision", "exact")
    (tmp_path / "mine.py").write_text("from faulty_kernels import chunked as f\n")
    assert "--kernel was" in resume("--kernel", "a=mine:f")
    (tmp_path / "mine.py").write_text(source)
    save(tmp_path / "a.json", {**result, "method": {**result["method"], "elapsed_s": "soon"}})
    assert "elapsed_s" in resume("--kernel", "a=mine:f")
    save(tmp_path / "a.json", result)
    resume("--kernel", "a=mine:f", status=0)
    assert only_result(tmp_path)["complete"]


@posix_only
def test_a_crash_is_explained_by_its_own_words_alone(tmp_path):
    names = ("prints_a_notice", "segfaults", "warns_then_segfaults", "aborts_with_last_words", "forks")
    run_tool("--shape", "1x2x64x32", "--iters", 2, *kernels(*names), cwd=tmp_path)
    row = only_result(tmp_path)["configs"][0]
    assert [row[name]["status"] for name in names] == ["ok", "crashed", "crashed", "crashed", "ok"]
    for name in ("segfaults", "warns_then_segfaults"):
        text = json.dumps(row[name]).lower()
        assert "sigsegv" in text and "numpy" not in text and "triton" not in text
    assert "tile 7 is out of step" in row["aborts_with_last_words"]["error"]


def test_a_kernel_that_never_works_is_given_up_but_keeps_its_cells(tmp_path):
    lengths = (256, 384, 512, 640, 768, 64)
    shapes = [argument for length in lengths for argument in ("--shape", f"1x1x{length}x32")]
    run_tool(*shapes[:-2], "--backends", "sdpa", *kernels("always_exits"), cwd=tmp_path)
    cells = [row["always_exits"] for row in only_result(tmp_path)["configs"]]
    assert [cell["status"] for cell in cells] == ["crashed"] * 5 and (tmp_path / "calls").read_text() == "xxx"
    assert ["not run" in cell["error"] for cell in cells] == [False] * 3 + [True] * 2
    run_tool(*shapes, "--backends", "sdpa", *kernels("fails_from_128_tokens"), "--out", "b", cwd=tmp_path)
    assert only_result(tmp_path / "b")["configs"][-1]["fails_from_128_tokens"]["status"] == "ok"


@pytest.mark.parametrize(("options", "status"), [((), "ok"), (("--precision", "exact"), "wrong")])
def test_precision_sets_the_limits_of_your_own_kernels(tmp_path, options, status):
    run_tool("--shape", "1x2x128x64", *options, *kernels("slightly_scaled"), cwd=tmp_path)
    assert only_result(tmp_path)["configs"][0]["slightly_scaled"]["status"] == status


def test_fixed_counts_say_how_long_and_take_the_classic_kernels_first(tmp_path):
    out = run_tool(*TWO_ROWS, *kernels("good"), cwd=tmp_path).stdout
    marks = ("will take about", "--backends classic times only those", "[1/2]", "[2/2]", "are done, and saved")
    places = [" ".join(out.split()).index(mark) for mark in marks]
    first_pass, second_pass = out[out.index("[1/2]") :].split("The old tool's kernels are done")
    assert places == sorted(places) and "good" not in first_pass and "[2/2]" in second_pass


def test_classic_is_the_old_tools_kernels(tmp_path):
    run_tool("--shape", "1x1x64x32", "--backends", "classic", cwd=tmp_path)
    assert set(only_result(tmp_path)["backends"]) == {"sa1", "sa2", "sa2_fp8", "sa3", "sdpa"}


def test_resume_refuses_another_machine_and_no_result_is_overwritten(tmp_path):
    run_tool(*TWO_ROWS, "--out", "a.json", cwd=tmp_path)
    result = only_result(tmp_path)
    result["complete"], result["env"]["torch"] = False, "1.0"
    (tmp_path / "a.json").write_text(text := json.dumps(result))
    assert "torch was 1.0" in run_tool("--out", "a.json", "--resume", cwd=tmp_path, status=2).stderr
    run_tool(*TWO_ROWS, "--out", "a.json", cwd=tmp_path)
    assert (tmp_path / "a.json").read_text() == text
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.json", "a_2.json"]


def test_the_timeout_is_for_one_call_and_counts_are_exact(tmp_path):
    options = ("--timeout", 1, "--warmup", 4, "--iters", 9)
    run_tool("--shape", "1x1x64x32", *options, *kernels("slow", "counted"), cwd=tmp_path)
    assert len(only_result(tmp_path)["configs"][0]["slow"]["samples_ms"]) == 9
    assert len((tmp_path / "calls").read_text()) == 1 + 4 + 9


def test_profile_once_makes_one_call(tmp_path):
    run_tool("--shape", "1x1x64x32", "--profile-once", *kernels("counted"), cwd=tmp_path)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("calls", "x")]


def test_an_import_that_kills_the_worker_is_a_broken_backend(tmp_path):
    (tmp_path / "fatal.py").write_text("import os; os.abort()")
    run_tool(*TWO_ROWS, "--kernel", "fatal=fatal:f", *kernels("good"), cwd=tmp_path)
    result = only_result(tmp_path)
    assert result["backends"]["fatal"]["state"] == "broken" and result["configs"][1]["good"]["status"] == "ok"


def test_nothing_measured_is_status_1(tmp_path):
    assert "sa3: missing" in run_tool("--backends", "sa3", cwd=tmp_path, status=1).stderr
    run_tool("--shape", "1x2x128x64", *kernels("one_nan"), "--backends", "one_nan", cwd=tmp_path, status=1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--iters 0", "whole number from 1"),
        ("--timeout nan", "not a number"),
        ("--shape 1x2x3", "BxHxSxD"),
        ("--shape 1x0x3x4", "heads must be"),
        ("--shape 1x2x3x4:fp8", "fp16, bf16"),
        ("--models wann2.2", "Did you mean wan2.2?"),
        ("--suite stress --models krea2", "--suite comfyui"),
        ("--backends sage", "unknown backend"),
        ("--suite strss", "Did you mean stress?"),
        ("--kernel nothing", "NAME=MODULE:FUNCTION"),
        ("--kernel label=a:b", "is taken"),
        ("--kernel a=no_such_module:f", "no_such_module"),
        ("--kernel a=json:nothing", "no function nothing"),
        ("--precision exact", "--kernel"),
        ("--precision 2bit --kernel a=b:c", "8bit"),
        ("--device 99", "GPU(s)"),
        ("--out taken/x.json", "cannot write"),
        ("--comfyui nowhere", "comfy/ops.py"),
        ("docter", "Did you mean doctor?"),
    ],
)
def test_a_bad_argument_is_refused_before_measuring(cli, tmp_path, arguments, message):
    (tmp_path / "taken").touch()
    assert message in cli(*arguments.split(), status=2)
    assert [path.name for path in tmp_path.iterdir()] == ["taken"]


def test_saving_waits_for_a_file_that_windows_holds_open(tmp_path, monkeypatch):
    refusals, replace = [PermissionError()] * 2, os.replace

    def reluctant(source, target):
        if refusals:
            raise refusals.pop()
        replace(source, target)

    monkeypatch.setattr(os, "replace", reluctant)
    replace_file(tmp_path / "a.json", b"new")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"new"]


def test_names_are_claimed_without_hard_links(tmp_path, monkeypatch):
    def unsupported(source, target):
        raise OSError("exFAT")

    monkeypatch.setattr(os, "link", unsupported)
    paths = [create_file(tmp_path / "a.json", data) for data in (b"1", b"2")]
    assert [(path.name, path.read_bytes()) for path in paths] == [("a.json", b"1"), ("a_2.json", b"2")]


def unfinish(path):
    document = json.loads(path.read_text())
    del document["configs"][0]["sdpa"]
    save(path, document | {"complete": False})


def test_resume_takes_the_file_of_this_command(tmp_path):
    def run(shape, *options):
        return run_tool(
            "--shape", shape, "--iters", 2, "--backends", "sdpa", "--out", "a.json", *options, cwd=tmp_path
        ).stdout

    run("1x1x64x32")
    assert "so this is a new run" in run("1x1x96x32", "--resume")
    assert "a.json is complete already" in run("1x1x64x32", "--resume")
    for name in ("a.json", "a_2.json"):
        unfinish(tmp_path / name)
    assert "Resuming a.json" in run("1x1x64x32", "--resume") and "Resuming a_2.json" in run("1x1x96x32", "--resume")
    assert len(list(tmp_path.glob("*.json"))) == 2


def test_an_import_that_hangs_obeys_the_timeout_and_shows_life(tmp_path):
    (tmp_path / "stuck.py").write_text("import time\ntime.sleep(600)\n")
    done = run_tool(*TWO_ROWS, "--kernel", "mine=stuck.py:attend", "--timeout", 1, cwd=tmp_path)
    state = only_result(tmp_path)["backends"]["mine"]
    assert "Still importing mine. It gets 1 s" in done.stderr
    assert state["state"] == "broken" and "within 1 s" in state["reason"] and "raise --timeout" in state["remedy"]
