"""Attention Auto in a real ComfyUI server with dynamic VRAM, by a stopwatch around the whole sampler node.

Run it with the Python of a ComfyUI from 0.32. It needs SageAttention 2, a card of 24 GB, and 50 GB for checkpoints.
"""

import argparse
import contextlib
import functools
import itertools
import math
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from common import ROOT, SCRIPT, show
from comfy_server import ComfyServer, PromptFailedError

FIXED = {"default": None, "Sage": "sage", "kitchen": "comfy_kitchen_int8"}
FLAGS = {"default": [], "Sage": ["--use-sage-attention"], "Auto": []}
SEEDS = itertools.count(1)
# It takes the GiB that it is told, and answers with what is then free.
BALLAST = """
import sys, torch
for line in sys.stdin:
    held = None
    torch.cuda.empty_cache()
    held = torch.empty(int(float(line) * 2**30), dtype=torch.uint8, device="cuda")
    print(torch.cuda.mem_get_info()[0] / 2**30, flush=True)
"""


class Workload(NamedTuple):
    model: str
    weights: str
    prompt: tuple  # its tokens and width
    latent: tuple  # a node and its inputs
    steps: int
    cfg: float = 1.0
    quality: str = "balanced"
    free_gib: float = 0.0  # all that the server gets, its CUDA context included; 0 is the whole card

    @property
    def checkpoint(self):
        return f"{self.model}-{self.weights}.safetensors"


def video(frames):
    return "EmptyHunyuanLatentVideo", {"width": 832, "height": 480, "length": frames}


SQUARE = {"width": 1024, "height": 1024}
Z_IMAGE = Workload("z-image", "bf16", (32, 2560), ("EmptySD3LatentImage", SQUARE), 8)
WAN = Workload("wan2.1", "fp8", (512, 4096), video(49), 4)
LONG_WAN = WAN._replace(latent=video(81), steps=2)
WORKLOADS = {
    "klein": Workload("flux2-klein-4b", "bf16", (512, 7680), ("EmptyFlux2LatentImage", SQUARE), 4),
    "z-image": Z_IMAGE,
    "z-image-8gb": Z_IMAGE._replace(free_gib=8),
    "z-image-int8": Z_IMAGE._replace(weights="int8"),
    "sdxl": Workload("sdxl", "fp16", (77, 2048), ("EmptyLatentImage", SQUARE), 20, 7.0),
    "wan": WAN,
    "wan-fast": WAN._replace(quality="fast"),
    "wan-8gb": WAN._replace(free_gib=8),
    "wan-81-6.5gb": LONG_WAN._replace(free_gib=6.5),
    "wan-81-5.5gb": LONG_WAN._replace(free_gib=5.5),
    "wan-81-fast-5.5gb": LONG_WAN._replace(steps=4, quality="fast", free_gib=5.5),
    "wan-81-5.375gb": LONG_WAN._replace(free_gib=5.375),
}


def node(kind, **inputs):
    return {"class_type": kind, "inputs": inputs}


def source_nodes(workload):
    prompt = dict(zip(("tokens", "width"), workload.prompt, strict=True))
    return {
        "loader": node("UNETLoader", unet_name=workload.checkpoint, weight_dtype="default"),
        "prompt": node("RandomPrompt", **prompt),
        "latent": node(workload.latent[0], **{"batch_size": 1} | workload.latent[1]),
    }


def graph_of(workload, setting):
    graph, loader = source_nodes(workload), ["loader", 0]
    if setting == "Auto":
        graph["patch"] = node("AttentionAuto", model=loader, quality=workload.quality)
    elif FIXED[setting]:
        graph["patch"] = node("FixedAttention", model=loader, name=FIXED[setting])
    wires = {"model": ["patch", 0] if "patch" in graph else loader, "latent_image": ["latent", 0]}
    wires |= {"positive": ["prompt", 0], "negative": ["prompt", 0], "sampler_name": "euler", "scheduler": "simple"}
    sampler = node("TimedSampler", seed=next(SEEDS), steps=workload.steps, cfg=workload.cfg, denoise=1.0, **wires)
    return graph | {"sampler": sampler}


def seconds_of(server, workload, setting):
    """It is infinite if the card runs out of memory."""
    try:
        return server.run(graph_of(workload, setting))["sampler"]["seconds"][0]
    except PromptFailedError as error:
        if not re.search("memory|VRAM", str(error)):
            raise
        return math.inf


def last_message(server):
    return (
        "Attention Auto ("
        + re.split(r"\n.*(?:\[INFO\]|Prompt executed)", server.log().rpartition("Attention Auto (")[2])[0]
    )


def empty_card(server):
    server.run({"empty": {"class_type": "EmptyCard", "inputs": {"turn": next(SEEDS)}}})


def forget_tunings(server):
    for path in server.base.glob("user/attnbench/tunings-*"):
        path.unlink()


class Ballast(subprocess.Popen):
    """A second process that makes the card a small one."""

    def __init__(self):
        super().__init__([sys.executable, "-c", BALLAST], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.room_gib = self.hold(0)  # what one server has without it

    def hold(self, gib):
        print(gib, file=self.stdin, flush=True)
        return float(self.stdout.readline())

    def leave(self, server, gib):
        empty_card(server)
        self.hold(self.room_gib - gib if gib else 0)


def usual(samples):
    """The median of the generations that ran. Near its least memory, a setting runs only some of the time."""
    return statistics.median([sample for sample in samples if sample < math.inf] or [math.inf])


def take_turns(server, workload, seconds):
    """A fixed kernel that is far behind gets one round. Returns each setting's times, and the gains that Auto said."""
    times, said, settings = {setting: [] for setting in (*FIXED, "Auto")}, [], [*FIXED, "Auto"]
    deadline = time.monotonic() + seconds
    while len(times["Auto"]) < 2 or time.monotonic() < deadline:
        for setting in settings:
            times[setting].append(seconds_of(server, workload, setting))
        gain = re.match(r".*?(\d+)% quicker", last_message(server))
        said.append(int(gain[1]) / 100 if gain else 0.0)
        best = min(usual(times[setting]) for setting in FIXED)
        settings = [s for s in [*settings[1:], settings[0]] if s == "Auto" or min(times[s]) < 1.15 * best]
    return times, said


def show_workload(server, ballast, name, workload, seconds):
    print(f"\n{name}", flush=True)
    ballast.leave(server, workload.free_gib)
    forget_tunings(server)
    one_step = workload._replace(steps=1)
    seconds_of(server, one_step, "default")  # it loads the model
    first_s = seconds_of(server, workload, "Auto")  # before the fixed kernels have compiled anything for it
    print(last_message(server))
    for setting in ("Sage", "kitchen") if workload.model != "wan2.1" else ():
        seconds_of(server, one_step, setting)
    times, said = take_turns(server, workload, seconds)
    print(last_message(server))
    medians = {setting: usual(samples) for setting, samples in times.items()}
    for setting, samples in times.items():
        show(f"  {setting}: {' '.join(f'{sample:.3f}' for sample in samples)}", f" median {medians[setting]:.3f} s")
    auto_s = medians.pop("Auto")
    ratio, gain = auto_s / min(medians.values()), 1 - auto_s / medians["default"]
    show("  Auto over the best fixed kernel (target 1.02)", f"{ratio:.3f}", ratio <= 1.02)
    claim = statistics.median(said)
    if medians["default"] < math.inf:
        show("  gain, said and measured (target 3 points)", f"{claim:.0%}, {gain:.1%}", abs(claim - gain) <= 0.03)
    show("  the first generation takes longer by (target 10 s)", f"{first_s - auto_s:.1f} s", first_s - auto_s <= 10)


def show_least_memory(server, ballast, setting, low_gib, high_gib, within_gib):
    """The server is fresh, so what its kernels' code takes counts. Each of Auto's generations is a first one."""
    while high_gib - low_gib > within_gib:
        free_gib = (low_gib + high_gib) / 2
        ballast.leave(server, free_gib)
        forget_tunings(server)
        seconds = seconds_of(server, LONG_WAN, setting)
        print(f"  {setting} with {free_gib} GiB free: {seconds:.2f} s", flush=True)
        if setting == "Auto" and seconds < math.inf:
            print("   ", last_message(server).splitlines()[0])
        low_gib, high_gib = (low_gib, free_gib) if seconds < math.inf else (free_gib, high_gib)
    show(f"the least memory for {setting}, Wan at 81 frames", f"over {low_gib} GiB, and at most {high_gib}")
    ballast.hold(0)


def prepare_folder(comfyui, base, workloads):
    """Returns the processes that write the checkpoints."""
    if (base / "user").exists() and not (base / "custom_nodes" / "stopwatch_nodes.py").exists():
        sys.exit(f"{base} is another ComfyUI's folder. Name a new one.")
    folder = base / "models" / "diffusion_models"
    for made in (folder, base / "custom_nodes", base / "web"):
        made.mkdir(parents=True, exist_ok=True)
    (base / "web" / "index.html").touch()
    shutil.rmtree(base / "user", ignore_errors=True)
    for script in (SCRIPT, ROOT / "benchmarks" / "stopwatch_nodes.py"):
        shutil.copy(script, base / "custom_nodes")
    missing = {(w.model, w.weights, folder / w.checkpoint) for w in workloads if not (folder / w.checkpoint).exists()}
    writer = [sys.executable, ROOT / "benchmarks" / "random_checkpoint.py", comfyui]
    return [subprocess.Popen([*writer, *checkpoint]) for checkpoint in missing]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("comfyui", help="the path of a ComfyUI checkout")
    parser.add_argument("folder", type=Path, help="a new folder for the server; its checkpoints are used again")
    parser.add_argument("--rows", nargs="*", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--seconds", type=float, default=30, help="each row's settings take turns for this long")
    parser.add_argument("--least-memory", nargs="*", choices=FLAGS, default=list(FLAGS))
    parser.add_argument("--search", nargs=3, type=float, default=[4.75, 5.75, 0.125], metavar=("LOW", "HIGH", "WITHIN"))
    args = parser.parse_args()
    base = args.folder.resolve()
    workloads = [WORKLOADS[name] for name in args.rows] + [LONG_WAN] * bool(args.least_memory)
    writers = prepare_folder(args.comfyui, base, workloads)
    start = functools.partial(ComfyServer, sys.executable, args.comfyui, base, "--front-end-root", base / "web")
    with contextlib.ExitStack() as stack:
        os.environ["TRITON_CACHE_DIR"] = stack.enter_context(tempfile.TemporaryDirectory())  # as on a first day
        ballast = stack.enter_context(Ballast())
        server = stack.enter_context(start())
        fresh = {setting: stack.enter_context(start(*FLAGS[setting])) for setting in args.least_memory}
        if any(writer.wait() for writer in writers):
            sys.exit("A checkpoint could not be written.")
        for one in (server, *fresh.values()):
            one.wait_until_up()
        idle_gib = (ballast.room_gib - ballast.hold(0)) / (1 + len(fresh))
        ballast.room_gib -= len(fresh) * idle_gib
        print(*re.findall(r"(?:Device:|ComfyUI version|pytorch version|DynamicVRAM).*", server.log()), sep="\n")
        show("an idle server takes", f"{idle_gib:.2f} GiB")
        for name in args.rows:
            show_workload(server, ballast, name, WORKLOADS[name], args.seconds)
        for setting, one in fresh.items():
            server.stop()
            server, ballast.room_gib = one, ballast.room_gib + idle_gib
            show_least_memory(server, ballast, setting, *args.search)


if __name__ == "__main__":
    main()
