"""Attention Auto with no node, in a real ComfyUI server: its speed beside the node's, and what it says slows a step.

The share that it gives attention is set beside what a kernel that takes no time saves, by a stopwatch. It needs what
auto_in_comfyui.py needs, and can use the same folder.
"""

import argparse
import json
import re
import statistics
import sys
import time
from pathlib import Path

from common import show
from auto_in_comfyui import FIXED, WORKLOADS, Ballast, last_message, prepare_folder, seconds_of
from comfy_server import ComfyServer

FIXED["no attention"] = "none"
SETTINGS = ("default", "no attention", "Auto", "unwired")


def timed(server, workload, setting):
    file = server.base / "user" / "default" / "comfy.settings.json"
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps({"attnbench.auto": workload.quality if setting == "unwired" else "off"}))
    return seconds_of(server, workload, "default" if setting == "unwired" else setting)


def show_workload(server, name, seconds):
    workload, times, shares = WORKLOADS[name], {setting: [] for setting in SETTINGS}, []
    print(f"\n{name}", flush=True)
    timed(server, workload._replace(steps=1), "default")  # it loads the model
    timed(server, workload, "unwired")  # it tunes
    deadline = time.monotonic() + seconds
    while len(shares) < 2 or time.monotonic() < deadline:
        for setting in SETTINGS:
            times[setting].append(timed(server, workload, setting))
        shares.append(re.search(r"Attention takes (\d+)% of a step(?: \((\d+)% before)?", last_message(server)))
    print(last_message(server))
    default, least, wired, unwired = (statistics.median(times[setting]) for setting in SETTINGS)
    medians = " ".join(f"{median:.3f}" for median in (default, least, wired, unwired))
    show(f"  seconds, of {len(shares)} rounds: {', '.join(SETTINGS)}", medians)
    show("  with no node over with the node", f"{unwired / wired:.3f}")
    now, before = (statistics.median(int(share[place] or share[1]) for share in shares) for place in (1, 2))
    show("  attention's share now, said and by the stopwatch", f"{now:.0f}%, {1 - least / unwired:.1%}")
    show("  and before", f"{before:.0f}%, {1 - least / default:.1%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("comfyui", help="the path of a ComfyUI checkout")
    parser.add_argument("folder", type=Path, help="a new folder for the server; its checkpoints are used again")
    parser.add_argument("--rows", nargs="*", choices=WORKLOADS, default=["klein", "z-image-8gb", "sdxl", "wan"])
    parser.add_argument("--seconds", type=float, default=15, help="each row's settings take turns for this long")
    args = parser.parse_args()
    base = args.folder.resolve()
    writers = prepare_folder(args.comfyui, base, [WORKLOADS[name] for name in args.rows])
    options = ("--front-end-root", base / "web")
    with Ballast() as ballast, ComfyServer(sys.executable, args.comfyui, base, *options) as server:
        if any(writer.wait() for writer in writers):
            sys.exit("A checkpoint could not be written.")
        server.wait_until_up()
        for name in args.rows:
            ballast.leave(server, WORKLOADS[name].free_gib)
            show_workload(server, name, args.seconds)


if __name__ == "__main__":
    main()
