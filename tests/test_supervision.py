"""Real workers, real faults."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest

from attnbench.results import store
from support import ROOT, SCRIPT, environment, kernels, only_result, run_tool, wait_for

TWO_ROWS = ("--shape", "1x2x64x32", "--shape", "1x2x96x32", "--iters", "3", "--backends", "sdpa")
BLOCKING = (*TWO_ROWS, *kernels("blocks_on_second_row"))
posix_only = pytest.mark.skipif(sys.platform != "linux", reason="uses signals and /proc")


def is_running(pid):
    try:
        return ") Z " not in Path(f"/proc/{pid}/stat").read_text()
    except OSError:
        return False


def stop_while_blocked(folder, signal_number, *options):
    pid_file = folder / "pid"
    pid_file.unlink(missing_ok=True)
    process = subprocess.Popen(
        [sys.executable, SCRIPT, *BLOCKING, *options],
        cwd=folder,
        env=environment(),
        stdout=subprocess.DEVNULL,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits "ignore"
    )
    wait_for(lambda: pid_file.exists() and pid_file.read_text() and "sdpa" in only_result(folder)["configs"][1])
    process.send_signal(signal_number)
    status = process.wait(60)
    wait_for(lambda: not is_running(pid_file.read_text()))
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
    out = run_tool("--shape", "1x2x128x64", "--timeout", 3, *kernels(*expected), cwd=tmp_path).stdout
    result = only_result(tmp_path)
    row = result["configs"][0]
    assert {key: row[key]["status"] for key in expected} == expected and result["complete"]
    assert "SIGSEGV" in row["segfaults"]["error"] and row["cuda_fault"]["cause"] == "cuda_fault"
    assert row["raises"]["error"] == "RuntimeError: odd fault in ~/x.py and ~\\y.py"
    assert out.isascii() and "\x1b" not in out and "\r" not in out
    jsonschema.validate(result, json.loads((ROOT / "docs" / "result.schema.json").read_text()))
    run_tool("check", ".", cwd=tmp_path)


@posix_only
@pytest.mark.parametrize(("signal_number", "status"), [(signal.SIGINT, 130), (9, -9)])
def test_resume_after_an_interruption(tmp_path, signal_number, status):
    assert stop_while_blocked(tmp_path, signal_number) == status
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
        ("--models wan22", "Did you mean wan2.2?"),
        ("--models krea2", "--suite comfyui"),
        ("--backends sage", "unknown backend"),
        ("--suite strss", "Did you mean stress?"),
        ("--kernel nothing", "NAME=MODULE:FUNCTION"),
        ("--kernel label=a:b", "is taken"),
        ("--kernel a=no_such_module:f", "no_such_module"),
        ("--kernel a=json:nothing", "no function nothing"),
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
    store.replace_file(tmp_path / "a.json", b"new")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"new"]


def test_names_are_claimed_without_hard_links(tmp_path, monkeypatch):
    def unsupported(source, target):
        raise OSError("exFAT")

    monkeypatch.setattr(os, "link", unsupported)
    paths = [store.create_file(tmp_path / "a.json", data) for data in (b"1", b"2")]
    assert [(path.name, path.read_bytes()) for path in paths] == [("a.json", b"1"), ("a_2.json", b"2")]
