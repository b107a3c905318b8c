"""Faults as Windows has them. These run under Wine, for test_windows.py."""

import ctypes
import os
import subprocess
import sys
import time
from pathlib import Path

from torch.nn.functional import scaled_dot_product_attention as sdpa


def good(q, k, v):
    return sdpa(q, k, v)


def violates_access(q, k, v):
    print("最后的话 in C:\\Users\\Иван\\k.py", file=sys.stderr)
    ctypes.windll.kernel32.CreateThread(None, 0, ctypes.c_void_p(8), None, 0, None)  # ctypes would catch its own
    time.sleep(60)


def lacks_a_dll(q, k, v):
    ctypes.windll.kernel32.TerminateProcess(ctypes.c_void_p(-1), ctypes.c_uint32(0xC0000135))


def raises(q, k, v):
    raise RuntimeError("找不到 C:\\Users\\Sean O'Brien\\x.py")


def hangs_with_a_child(q, k, v):
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(200)"])
    Path("child").write_text(str(child.pid))
    time.sleep(200)


def is_running(pid):
    handle = ctypes.windll.kernel32.OpenProcess(0x100000, False, pid)
    return bool(handle) and ctypes.windll.kernel32.WaitForSingleObject(handle, 0) != 0


def needs_that_child_gone(q, k, v):
    assert not is_running(int(Path("child").read_text()))
    return sdpa(q, k, v)


def blocks_on_second_row(q, k, v):
    if q.shape[2] == 96 and not Path("go").exists():
        Path("pid").write_text(str(os.getpid()))
        time.sleep(200)
    return sdpa(q, k, v)


def kills_comfyui(q, k, v):
    if "comfy.ldm.tiny" in sys.modules:
        os._exit(3)
    return sdpa(q, k, v)
