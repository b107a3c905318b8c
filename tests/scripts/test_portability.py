import ast
import ctypes
import importlib.util
import shutil
import subprocess
import sys
import sysconfig
import types
from pathlib import Path

import pytest

from attnbench.catalogue.suites import standard_cases
from attnbench.measure.method import Method
from attnbench.measure.process import child
from attnbench.measure.process.plan import CPU_BUDGET_S, cpu_seconds, rows_too_slow_for_cpu
from forked import true_start_child
from support import HELPERS, ROOT, SCRIPT, environment, only_result, run_tool

TINY = ("--shape", "1x1x64x32", "--iters", "2")
ALONE = environment(PYTHONPATH="")


def test_the_scripts_are_fresh_and_parse_on_old_pythons():
    assert subprocess.run([sys.executable, ROOT / "tools" / "bundle.py", "--check"]).returncode == 0
    assert ast.parse(SCRIPT.read_text(), feature_version=(3, 8)).body


@pytest.mark.parametrize("name", ["bench_linux.py", "bench_windows.py"])
def test_a_script_alone_with_an_added_row_on_a_legacy_console(tmp_path, name):
    folder = tmp_path / "Мои файлы é"
    folder.mkdir()
    row = 'import torch\nCONFIGS = [\n    (1, 1, 80, 32, "[Mine] 小", torch.bfloat16),\n'
    (folder / name).write_text((ROOT / name).read_text().replace("CONFIGS = [\n", row, 1), "utf-8")
    env = {**ALONE, "PYTHONIOENCODING": "ascii"}
    out = run_tool("--models", "MINE", cwd=folder, program=(sys.executable, name), env=env).stdout
    assert "measures the CPU" in out and out.rstrip().endswith(".json")
    assert [(r["label"], r["sdpa"]["status"]) for r in only_result(folder)["configs"]] == [("[Mine] 小", "ok")]


def test_without_torch(tmp_path):
    bare = {"cwd": tmp_path, "program": (sys.executable, "-S", SCRIPT), "env": ALONE}
    assert "--warmup" in run_tool("--help", **bare).stdout
    assert "Plan: 94 rows" in run_tool("--dry-run", **bare).stdout
    assert "python_embeded" in run_tool(**bare, status=1).stderr
    assert "has no torch" in run_tool("doctor", **bare, status=1).stdout


@pytest.mark.skipif(sys.platform != "linux" or sys.version_info < (3, 11), reason="._pth on Linux needs Python 3.11")
def test_under_an_embedded_pythons_pth_file(tmp_path):
    python = Path(shutil.copy(Path(sys.executable).resolve(), tmp_path / "python"))
    shadowing = tmp_path / "ComfyUI"
    shadowing.mkdir()
    for name in ("utils", "app", "results", "run"):
        (shadowing / f"{name}.py").write_text("raise SystemExit('shadowed')")
    library = Path(sysconfig.get_path("stdlib"))
    torch_folder = Path(importlib.util.find_spec("torch").origin).parents[1]
    (tmp_path / "python._pth").write_text(f"{shadowing}\n{library}\n{library / 'lib-dynload'}\n{torch_folder}\n")
    shutil.copy(HELPERS / "faulty_kernels.py", tmp_path)
    env = {**ALONE, "LD_LIBRARY_PATH": sysconfig.get_config_var("LIBDIR")}
    run_tool(*TINY, "--kernel", "mine=faulty_kernels:good", cwd=tmp_path, program=(python, "-s", SCRIPT), env=env)
    assert only_result(tmp_path)["configs"][0]["mine"]["status"] == "ok"


def test_the_wheel_runs_outside_the_checkout(tmp_path):
    source, site, work = tmp_path / "source", tmp_path / "site", tmp_path / "work"
    shutil.copytree(ROOT / "src", source / "src", ignore=shutil.ignore_patterns("*.egg-info", "__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation", source], check=True, capture_output=True
    )
    install = ["install", "--no-deps", "--no-index", "--target", site, *source.glob("dist/*.whl")]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True, capture_output=True)
    work.mkdir()
    installed = {"cwd": work, "program": (site / "bin" / "attnbench",), "env": environment(PYTHONPATH=str(site))}
    run_tool(*TINY, **installed)
    run_tool("report", ".", "-o", "page.html", **installed)
    assert "function barChart" in (work / "page.html").read_text()


def test_the_script_as_a_module_imports_no_torch():
    code = (
        f"import importlib.util as u, sys; s = u.spec_from_file_location('b', {str(SCRIPT)!r});"
        "m = u.module_from_spec(s); s.loader.exec_module(m); import threading;"
        "print(m.result_file_name('NVIDIA H200', 143156), callable(m.load_results), list(m.NODE_CLASS_MAPPINGS),"
        "'torch' in sys.modules, threading.active_count())"
    )
    out = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, env=ALONE).stdout
    assert out == "h200-141.json True ['AttentionAuto', 'AttentionCapture'] False 1\n"


def test_a_cpu_takes_the_cheapest_rows_that_fit():
    cases, speeds = standard_cases(), {"fp16": 5e10, "bf16": 5e10}
    skipped = rows_too_slow_for_cpu(cases, speeds, Method())
    kept = [case for row, case in enumerate(cases) if row not in skipped]
    assert 5 < len(kept) < 20 and max(case.flops for case in kept) <= min(cases[row].flops for row in skipped)
    assert sum(cpu_seconds(case, speeds, Method()) for case in kept) <= CPU_BUDGET_S
    assert len(rows_too_slow_for_cpu(cases, speeds, Method(20, 100))) > len(skipped)


def test_a_cpu_marks_the_rows_that_it_skips(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("attnbench.measure.process.plan.CPU_BUDGET_S", 1)
    assert "rows were skipped on the CPU" in cli("--device", "cpu", "--iters", 1)
    rows = only_result(tmp_path)["configs"]
    assert len(rows) == 94 and "skip" in rows[44] and {row["sdpa"]["gpu_ms"] for row in rows if "sdpa" in row} == {None}


def test_a_cpus_budget_counts_the_backward_pass(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("attnbench.measure.process.plan.CPU_BUDGET_S", 5)
    assert "10 of 10 rows were skipped" in cli("--device", "cpu", "--suite", "kernels", "--backward", status=1)


def test_windows_workers_join_a_job_that_ends_with_the_supervisor(monkeypatch):
    calls = {}

    class Kernel32:
        def __getattr__(self, name):
            def function(*arguments):
                calls[name] = arguments
                return 77

            return function

    def popen(command, creationflags):
        return types.SimpleNamespace(pid=1, _handle=5, flags=creationflags)

    monkeypatch.setattr(child, "sys", types.SimpleNamespace(platform="win32"))
    monkeypatch.setattr(child, "subprocess", types.SimpleNamespace(Popen=popen, CREATE_NEW_PROCESS_GROUP=0x200))
    monkeypatch.setattr(ctypes, "windll", types.SimpleNamespace(kernel32=Kernel32()), raising=False)
    assert true_start_child(["python"]).flags == 0x200
    _, information_class, limits, size = calls["SetInformationJobObject"]
    assert (information_class, size, bytes(limits)[16:20]) == (9, 144, (0x2000).to_bytes(4, "little"))
    assert [handle.value for handle in calls["AssignProcessToJobObject"]] == [77, 5]


@pytest.mark.parametrize(
    ("addition", "refusal"),
    [
        ("MIB, X = 1000, 1", "MIB is defined by both"),
        ("for GIB in (1,):\n    pass", "GIB is defined by both"),
        ("if True:\n    def say(): pass", "say is defined by both"),
        ("def late():\n    from .units import MIB", "cannot be bundled"),
        ("def late():\n    import attnbench.base.units", "cannot be bundled"),
        ("try:\n    from os import path\nexcept ImportError:\n    pass", "cannot be bundled"),
        ("from . import units", "from .module import name"),
        ("def filter(): pass", "would hide Python's own filter"),
        ("from os import open", "would hide Python's own open"),
    ],
)
def test_the_bundler_refuses_what_would_break_the_script(tmp_path, addition, refusal):
    for folder in ("src", "tools"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    with (tmp_path / "src" / "attnbench" / "base" / "errors.py").open("a") as file:
        file.write(f"\n{addition}\n")
    done = run_tool(cwd=tmp_path, program=(sys.executable, "tools/bundle.py"), status=1)
    assert refusal in done.stderr and not (tmp_path / "bench_linux.py").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="needs sh and /dev/full")
@pytest.mark.parametrize("command", ["compare results --format csv", "shapes --json", "check results"])
@pytest.mark.parametrize(
    ("redirection", "status", "message"),
    [(">/dev/full", 2, "cut short (No space left"), (">&-", 2, "output is closed"), ("2>&- | true", 0, "")],
)
def test_output_that_does_not_arrive_is_an_error(command, redirection, status, message):
    shell = ("sh", "-c", f'"$0" bench_linux.py {command} {redirection}', sys.executable)
    assert message in run_tool(cwd=ROOT, program=shell, status=status).stderr
