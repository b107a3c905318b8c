"""What the benchmarks share."""

import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SCRIPT = ROOT / "bench_linux.py"
sys.path.insert(0, str(ROOT / "src"))


def timed_python(*arguments, cwd=None):
    """Run a script to its end. Returns its seconds, start-up included, and its output."""
    began = time.perf_counter()
    done = subprocess.run([sys.executable, *map(str, arguments)], cwd=cwd, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{arguments} exited with {done.returncode}:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    return time.perf_counter() - began, done.stdout


def show(what, figure, met=None):
    print(f"{what:77} {figure}{'' if met is None else '   met' if met else '   MISSED'}", flush=True)
