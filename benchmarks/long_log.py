"""How long `doctor --explain` takes on logs at its size limit. Needs no torch."""

import itertools
import random
import string
import tempfile
from pathlib import Path

from common import SCRIPT, show, timed_python
from attnbench.cli.commands.doctor import LOG_LIMIT_MIB

TARGET_S = 15
FALLBACK = "Error running sage attention: Unsupported head_dim: 160, using pytorch attention instead.\n"
FRAME = '  File "D:\\ComfyUI\\comfy\\samplers.py", line {}, in sample\n    return sample(model, noise)\n    ^^^^^^^\n'


def stamp(number):
    return f"[2026-02-19 23:{number // 60_000 % 60:02}:{number // 1000 % 60:02}.{number % 1000:03}] "


def words(draw):
    return " ".join("".join(draw.choices(string.ascii_lowercase, k=7)) for _ in range(6))


KINDS = {
    "one fall-back, stamped": lambda number, draw: stamp(number) + FALLBACK,
    "coloured progress bars": lambda number, draw: (
        f"\x1b[32m{number % 100}%|###   | {number}/50 [00:01<00:09]\x1b[0m\r"
    ),
    "tracebacks": lambda number, draw: (
        f"{stamp(number)}Traceback (most recent call last):\n{FRAME.format(number) * 30}ValueError: {words(draw)}\n"
    ),
    "errors that all differ": lambda number, draw: f"{stamp(number)}RuntimeError: attention {words(draw)}\n",
    "short lines": lambda number, draw: f"step {number}\n",
    "one line": lambda number, draw: f"error Python.h /home/{words(draw)} ",
}


def log_of(line):
    draw, room, lines = random.Random(0), LOG_LIMIT_MIB * 2**20, []
    for number in itertools.count():
        lines.append(line(number, draw))
        room -= len(lines[-1])
        if room < 0:
            return "".join(lines[:-1]).encode()


def main():
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "comfyui.log")
        for name, line in KINDS.items():
            path.write_bytes(log_of(line))
            seconds, _ = timed_python(SCRIPT, "doctor", "--explain", path)
            show(f"{LOG_LIMIT_MIB} MiB of {name} (target {TARGET_S} s)", f"{seconds:.1f} s", seconds < TARGET_S)


if __name__ == "__main__":
    main()
