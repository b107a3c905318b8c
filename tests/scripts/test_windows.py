"""bench_windows.py on a Windows Python under Wine, laid out as ComfyUI portable. `.ci/windows` sets that up."""

import json
import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from support import HELPERS, RELEASED, ROOT, only_result, wait_for

WINDOWS = Path(os.environ.get("ATTNBENCH_WINDOWS", ""))
pytestmark = pytest.mark.skipif(
    not os.environ.get("ATTNBENCH_WINDOWS"),
    reason="needs Wine: run .ci/run, or set ATTNBENCH_WINDOWS (see .ci/windows)",
)
PIPES = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)  # Python under Wine takes nothing else
TOOL = (r"python_embeded\python.exe", "-s", "bench_windows.py")
TINY = ("--shape", "1x1x64x32", "--iters", "2", "--backends", "sdpa")
H100 = ROOT / "results" / "h100-80gb-hbm3-80.json"


def wine_environment(**variables):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("LC_", "PYTHON"))}
    return inherited | {
        "WINEPREFIX": str(WINDOWS / "prefix"),
        "WINEDLLOVERRIDES": "mscoree,mshtml,wbemprox,winedbg.exe=;ucrtbase=n,b",
        "WINEDEBUG": "-all",
        "KMP_AFFINITY": "disabled",
        "OMP_NUM_THREADS": "1",
        "LANG": "C.UTF-8",
        **variables,
    }


class Portable:
    def __init__(self, folder):
        self.folder, self.code_page, self.variables = folder, "cp1252", {}

    def speak_chinese(self):
        self.code_page, self.variables = "cp936", {"LOCPATH": str(WINDOWS / "locales"), "LC_ALL": "zh_CN.UTF-8"}

    def start(self, *command):
        def as_in_a_terminal():
            signal.signal(signal.SIGINT, signal.SIG_DFL)

        env = wine_environment(**self.variables)
        return subprocess.Popen(list(map(str, command)), cwd=self.folder, env=env, preexec_fn=as_in_a_terminal, **PIPES)

    def finish(self, process, status=0):
        try:
            text = b"".join(process.communicate(timeout=400)).decode(self.code_page)
        finally:
            process.kill()
        assert process.returncode == status and "Traceback" not in text, text
        return text

    def run(self, *arguments, status=0):
        return self.finish(self.start("wine", *TOOL, *arguments), status)

    def type_in_cmd(self, line, status=0):
        """Through a variable, which keeps both the quotes and the letters."""
        self.variables["TYPED"] = line
        (self.folder / "typed.bat").write_text("@%TYPED%\r\n")
        return self.finish(self.start("wine", "cmd", "/c", "typed.bat"), status)

    def type_in_powershell(self, line):
        """PowerShell itself runs on Linux, and its cmd is Wine's."""
        shim = self.folder / "bin" / "cmd"
        shim.parent.mkdir(exist_ok=True)
        shim.write_text('#!/bin/sh\nexec wine cmd "$@"\n')
        shim.chmod(0o755)
        self.variables |= {
            "PATH": f"{shim.parent}:{os.environ['PATH']}",
            "DOTNET_SYSTEM_GLOBALIZATION_INVARIANT": "1",
            "POWERSHELL_TELEMETRY_OPTOUT": "1",
            "POWERSHELL_UPDATECHECK": "Off",
        }
        return self.finish(self.start(WINDOWS / "powershell" / "bin" / "pwsh", "-NoProfile", "-Command", line))


@pytest.fixture(scope="module")
def wine_is_up():
    """Wine's own services would otherwise inherit a test's pipes, and hold them open."""
    quiet = dict.fromkeys(PIPES, subprocess.DEVNULL)
    subprocess.run(["wine", "cmd", "/c", "exit"], env=wine_environment(), timeout=300, **quiet)
    with subprocess.Popen(["wine", "cmd"], env=wine_environment(), **quiet | {"stdin": subprocess.PIPE}) as idle:
        subprocess.run(["wine", "cmd", "/c", "exit"], env=wine_environment(), timeout=300, **quiet)
        yield
        idle.kill()


@pytest.fixture
def portable(tmp_path, wine_is_up):
    folder = tmp_path / "ComfyUI portable é Ж"
    (folder / "ComfyUI" / "comfy").mkdir(parents=True)
    (folder / "ComfyUI" / "comfy" / "ops.py").touch()
    (folder / "ComfyUI" / "comfyui_version.py").write_text('__version__ = "0.33.0"')
    for name in ("utils", "app"):  # the ._pth file puts ComfyUI's names first
        (folder / "ComfyUI" / f"{name}.py").write_text("raise SystemExit('shadowed')")
    (folder / "python_embeded").symlink_to(WINDOWS / "python_embeded")
    for file in (ROOT / "bench_windows.py", HELPERS / "windows_kernels.py"):
        shutil.copy(file, folder)
    return Portable(folder)


def kernels(*names):
    return [argument for name in names for argument in ("--kernel", f"{name}=windows_kernels:{name}")]


def test_a_run_and_the_command_that_it_prints(portable):
    out = portable.run(*TINY, *kernels("good", "violates_access", "raises"))
    result = only_result(portable.folder)
    assert result["env"]["python"].startswith("3.14") and result["env"]["platform"].startswith("Windows-10")
    assert result["complete"] and "ComfyUI 0.33.0 (found on this machine)" in out and "not ComfyUI's" not in out
    (row,) = result["configs"]
    assert [row[key]["status"] for key in ("sdpa", "good", "violates_access")] == ["ok", "ok", "crashed"]
    assert "access violation" in row["violates_access"]["error"]
    assert row["violates_access"]["error"].endswith("最后的话 in ...\\k.py")
    assert row["raises"]["error"] == "RuntimeError: 找不到 ...\\x.py"
    assert portable.run("check", ".").startswith("ok")
    # A pipe under code page 1252 gets an escape where a console gets the letter.
    command = re.search("For a page with charts: (.*?)\r", out)[1].replace("\\u0416", "Ж")
    for type_in in (portable.type_in_cmd, portable.type_in_powershell):
        type_in(command)
        (portable.folder / "report.html").unlink()


def test_a_hang_and_a_missing_dll_under_code_page_936(portable):
    portable.speak_chinese()
    names = ("hangs_with_a_child", "needs_that_child_gone", "violates_access", "lacks_a_dll")
    out = portable.run(*TINY, "--timeout", 6, *kernels(*names))
    (row,) = only_result(portable.folder)["configs"]
    assert [row[name]["status"] for name in names] == ["timeout", "ok", "crashed", "crashed"]
    assert "最后的话" in row["violates_access"]["error"] and "最后的话" in out
    assert "a missing DLL" in row["lacks_a_dll"]["error"] and "Redistributable" in row["lacks_a_dll"]["remedy"]


def test_an_interruption_a_file_held_open_and_the_resume(portable):
    arguments = (*TINY, "--shape", "1x1x96x32", *kernels("blocks_on_second_row"), "--out", "a.json")
    process = portable.start("wine", *TOOL, *arguments)
    wait_for((portable.folder / "pid").exists)
    process.send_signal(signal.SIGINT)
    assert "add --resume" in portable.finish(process, 130)
    before = only_result(portable.folder)
    assert not before["complete"]
    (portable.folder / "go").touch()
    holder = portable.start("wine", TOOL[0], "-c", "f = open('a.json'); print(flush=True); input()")
    holder.stdout.readline()
    try:
        assert "close that program" in portable.run(*arguments, "--resume", status=1)
    finally:
        holder.communicate(b"\n", timeout=60)
    assert only_result(portable.folder) == before
    portable.run(*arguments, "--resume")
    after = only_result(portable.folder)
    assert after["complete"] and after["configs"][0] == before["configs"][0]
    assert after["configs"][1]["blocks_on_second_row"]["status"] == "ok"


def test_doctor_and_advise(portable):
    report = json.loads(portable.run("doctor", "--json"))
    assert report["summary"]["works"] == ["PyTorch"] and report["backends"]["sa2"]["state"] == "missing"
    answer = portable.run("advise", "sdxl", "--size", "256x256", "--iters", 2, "--backends", "sdpa")
    assert "Keep ComfyUI's default" in answer and "measured on a CPU" in answer


def test_the_commands_that_need_no_torch(portable):
    shutil.copy(H100, portable.folder / "é.json")
    assert "wan2.2" in portable.run("shapes")
    assert "open run_nvidia_gpu.bat" in portable.run("advise", "wan2.2", "--from", "é.json", "--comfyui", ".")
    assert "é.json" in portable.run("compare", "é.json", "é.json")
    assert "é.json".encode().decode("cp1252") in portable.run("compare", "é.json", "--format", "csv")
    log = "ImportError: DLL load failed while importing _fused: C:\\Users\\Иван\\a\r\n"
    (portable.folder / "log.txt").write_text(log, "utf-16")
    out = portable.run("doctor", "--explain", "log.txt")
    assert out.startswith("broken") and "Users" not in out and "u0418" not in out


def test_quoting_and_patterns(portable):
    results = portable.folder / "my results"
    results.mkdir()
    shutil.copy(RELEASED / "results" / "h200-141.json", results / "a [new].json")
    tool = " ".join(TOOL)
    for place in ("my results\\", "my results\\a ?new?.json", "my r*\\*.json", "my r*", "my results\\*[new].json"):
        assert portable.type_in_cmd(f'{tool} check "{place}"').startswith("ok")
    portable.type_in_cmd(f'{tool} report "my results\\" --out "my results\\" --comfyui "..\\{portable.folder.name}\\"')
    assert (results / "index.html").exists()


AUTO = """
import pathlib, sys
sys.path += [".", "ComfyUI/custom_nodes"]
from attnbench import bench_windows as pack
from stand_in_comfyui import Patcher, install_comfyui, plain, wrapped
server = install_comfyui(sys.modules.__setitem__, pathlib.Path.cwd(), wrapped(plain))
choice = pack.KernelChoice(("sdpa_flash", "killer"), ("killer=windows_kernels:kills_comfyui",))
model = pack.with_attention_auto(Patcher(), "balanced", "9", choice)
model.sample(lambda x, options: server.module.optimized_attention(x, x, x, 2), 12)
print(ascii(server.shown["9"]))
"""


def test_attention_auto_screens_tunes_and_bans_a_kernel_that_kills_it_twice(portable):
    (pack := portable.folder / "ComfyUI" / "custom_nodes" / "attnbench").mkdir(parents=True)
    for name in ("__init__.py", "bench_windows.py"):
        shutil.copy(ROOT / name, pack)
    shutil.copy(HELPERS / "stand_in_comfyui.py", portable.folder)
    (portable.folder / "auto.py").write_text(AUTO)
    for _ in range(2):
        portable.finish(portable.start("wine", *TOOL[:2], "auto.py"), status=3)
    text = portable.finish(portable.start("wine", *TOOL[:2], "auto.py"))
    assert "1 layer of 80 tokens" in text and "Left out killer: it crashed" in text and "be saved" not in text
    assert not list(portable.folder.glob("user/attnbench/running-*"))
