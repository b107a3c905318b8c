"""Time against error on the trained test model, in a real ComfyUI server. Run it with that ComfyUI's Python.

It needs SageAttention 2, comfy-kitchen from 0.2.33, matplotlib, and a checkpoint from train_video_model.py. The folder
gets the plot, and a contact sheet for each setting.
"""

import argparse
import itertools
import json
import math
import re
import shutil
import statistics
import sys
from pathlib import Path
from typing import NamedTuple

import numpy
import torch
from matplotlib import pyplot

from common import ROOT, show
from auto_in_comfyui import LONG_WAN, SEEDS, Workload, last_message, node, prepare_folder, source_nodes
from comfy_server import ComfyServer
from moving_shapes import clips_of, save_contact_sheet
from train_video_model import PROMPT, SIZES

STEPS, WIDE_STEPS = 20, 8
COMPARED = slice(5, 19)  # the steps in which both ComfyUI's setting and ours are sparse
CORE = "ComfyUI's sparse default"
CORE_SELECTION, CORE_DENSE_SHARE = {"tau": 1.3, "token_aug": 256}, 0.2


class Outcome(NamedTuple):
    attention_ms: float  # of one of the compared passes
    seconds: float  # of all steps
    error: float  # the mean of the compared passes
    worst: float  # of any clip in any pass
    psnr: float


def patch_node(kind, **inputs):
    return node(kind, model=["loader", 0], **inputs)


def fixed_sparse(selections, dense, start, stop):
    return patch_node("FixedSparse", selections=json.dumps(selections), dense=dense, start=math.ceil(start), stop=stop)


def generate(server, workload, patch, seed, is_judged=False):
    """Return each step's `seconds`, its `errors` by clip, and the count of the model's `forwards`."""
    wires = {"prompt": ["prompt", 0], "latent": ["latent", 0]} | ({"exact": ["loader", 0]} if is_judged else {})
    sampler = node("JudgedSampler", model=["patch", 0], seed=seed, steps=workload.steps, turn=next(SEEDS), **wires)
    return server.run(source_nodes(workload) | {"patch": patch, "sampler": sampler})["sampler"]


def measure(server, workload, name, patch, seeds, exact_clips, idle_s):
    """The first generation compiles or tunes, on a seed that is not judged. The first setting fills `exact_clips`."""
    first, runs, clips = generate(server, workload, patch, 0), [], []
    for seed in seeds:
        runs.append(generate(server, workload, patch, seed, is_judged=True))
        clips.append(clips_of(torch.load(server.base / "latent.pt")))
    sheet = server.base / (re.sub(r"[^\w.]+", "-", name) + ".png")
    save_contact_sheet(torch.stack([batch[0] for batch in clips]), sheet)
    exact_clips += [] if exact_clips else clips
    squares = (torch.cat(clips) - torch.cat(exact_clips)).square().mean((1, 2, 3, 4))
    seconds, errors = (numpy.array([run[key] for run in runs]) for key in ("seconds", "errors"))
    outcome = Outcome(
        1000 * (numpy.median(seconds[:, COMPARED].mean(1)) - idle_s),
        numpy.median(seconds.sum(1)),
        errors[:, COMPARED].mean(),
        errors.max(),
        float((10 * torch.log10(4 / squares)).mean()),
    )
    figures = "attention {:.1f} ms, all steps {:.2f} s, error {:.1%}, worst {:.1%}, {:.1f} dB".format(*outcome)
    print(f"{name}: {figures}\n  the first generation took {sum(first['seconds']):.2f} s")
    print("  passes in it, and in the others:", *(run["forwards"][0] for run in (first, *runs)))
    print("  each step's largest error, %:", *(f"{100 * error:.1f}" for error in errors.max((0, 2))), flush=True)
    return outcome


def plan_in(message):
    """Read the node's own message: the selection of each sparse layer, and None for each dense one."""
    selections = []
    for count, degree, value in re.findall(r"- (\d+) layers? of .* sparse attention \((\D*([\d.]+).*)\)", message):
        spark = {"topk_ratio": float(value) / 100, "key_order_from": 0}
        sol = (CORE_SELECTION if "extra tokens" in degree else {}) | {"tau": float(value)}
        selections += [spark if "Spark" in degree else sol] * int(count)
    return selections + [None] * (SIZES["num_layers"] - len(selections))


def show_targets(core, budgets):
    ours = sorted(budgets.values())
    times = [outcome.attention_ms for outcome in ours]
    if core.attention_ms < times[0]:
        show("no budget is as quick as that setting", f"{times[0]:.1f} ms, against {core.attention_ms:.1f}", False)
    else:
        error = numpy.interp(core.attention_ms, times, [outcome.error for outcome in ours])
        psnr = numpy.interp(core.attention_ms, times, [outcome.psnr for outcome in ours])
        ratio = error / core.error
        show("a pass's error over that setting's, at its time (target 0.75)", f"{ratio:.2f}", ratio <= 0.75)
        show("the clip's PSNR there, and with that setting", f"{psnr:.1f}, {core.psnr:.1f} dB", psnr > core.psnr)
    worst = max(100 * outcome.worst / budget for budget, outcome in budgets.items())
    show("the largest error of any pass, over its budget (target 1.2)", f"{worst:.2f}", worst <= 1.2)


def save_plot(fixed, budgets, path):
    figure, axes = pyplot.subplots(figsize=(7, 4.2), layout="constrained")
    points = {f"{budget:g}%": (one.attention_ms, 100 * one.error) for budget, one in budgets.items()}
    axes.plot(*zip(*points.values(), strict=True), "o-", label="fast, by max_error")
    for (label, point), offset in zip(points.items(), itertools.cycle([(5, 6), (-28, -10)])):  # some budgets coincide
        axes.annotate(label, point, xytext=offset, textcoords="offset points")
    for (name, outcome), marker in zip(fixed.items(), "s^D", strict=True):
        axes.plot(outcome.attention_ms, 100 * outcome.error, marker, label=name)
    axes.set(xlabel="attention in one pass, ms", ylabel="error of one pass, %", xlim=0, title="A small trained Wan")
    axes.legend()
    figure.savefig(path, dpi=110)


def show_wide_speed(server, dense, plans):
    """Random weights cannot judge a plan, so the test model's plans are only timed here."""
    print("\nWan 14B with random weights: speed alone", flush=True)
    patches = {"default": patch_node("FixedAttention", name="pytorch"), dense: patch_node("FixedAttention", name=dense)}
    patches[CORE] = fixed_sparse([CORE_SELECTION], dense, CORE_DENSE_SHARE * WIDE_STEPS, WIDE_STEPS)
    patches |= {name: fixed_sparse(plan, dense, WIDE_STEPS / 4, WIDE_STEPS - 1) for name, plan in plans.items()}
    generate(server, LONG_WAN._replace(steps=1), patches[dense], 0)  # it loads the model
    for name, patch in patches.items():
        seconds = generate(server, LONG_WAN._replace(steps=WIDE_STEPS), patch, 0)["seconds"]
        show(
            f"  {name}: a middle step, and all {WIDE_STEPS}", f"{seconds[WIDE_STEPS // 2]:.2f} s, {sum(seconds):.1f} s"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("comfyui", help="the path of a ComfyUI checkout")
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("folder", type=Path, help="a new folder for the server")
    parser.add_argument("--budgets", nargs="+", type=float, default=[0.5, 1.5, 3, 4.5, 6, 9])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--frames", type=int, default=16)
    parser.add_argument("--side", type=int, default=128)
    parser.add_argument("--batch", type=int, default=8, help="with one clip, a quick card waits for the host")
    parser.add_argument("--dense", default="sage", help="ComfyUI's name for the 8-bit kernel")
    parser.add_argument("--wide", nargs="*", type=float, default=[3, 6], help="the budgets to time on Wan 14B")
    args = parser.parse_args()
    size = {"width": 4 * args.side, "height": 4 * args.side, "length": 4 * args.frames - 3, "batch_size": args.batch}
    workload, base = (
        Workload("trained", "fp16", PROMPT, ("EmptyHunyuanLatentVideo", size), STEPS),
        args.folder.resolve(),
    )
    writers = prepare_folder(args.comfyui, base, [LONG_WAN] * bool(args.wide))
    shutil.copy(args.checkpoint, base / "models" / "diffusion_models" / workload.checkpoint)
    shutil.copy(ROOT / "benchmarks" / "quality_nodes.py", base / "custom_nodes")
    options = [
        "--use-pytorch-cross-attention",
        "--front-end-root",
        base / "web",
        *["--cpu"] * (not torch.cuda.is_available()),
    ]
    with ComfyServer(sys.executable, args.comfyui, base, *options) as server:
        if any(writer.wait() for writer in writers):
            sys.exit("A checkpoint could not be written.")
        server.wait_until_up()
        idle = [generate(server, workload, patch_node("FixedAttention", name="none"), 0) for _ in range(2)]
        alike = (range(1, args.seeds + 1), [], statistics.mean(idle[-1]["seconds"][COMPARED]))
        patches = {
            "default": patch_node("FixedAttention", name="pytorch"),
            "Sage": patch_node("FixedAttention", name=args.dense),
        }
        patches[CORE] = fixed_sparse([CORE_SELECTION], args.dense, CORE_DENSE_SHARE * STEPS, STEPS)
        fixed = {name: measure(server, workload, name, patch, *alike) for name, patch in patches.items()}
        measure(server, workload, "balanced", patch_node("AttentionAuto", quality="balanced"), *alike)
        budgets, plans = {}, {}
        for budget in args.budgets:
            name, patch = f"fast {budget:g}", patch_node("AttentionAuto", quality="fast", max_error=budget)
            budgets[budget] = measure(server, workload, name, patch, *alike)
            print(last_message(server), flush=True)
            plans |= {name: plan_in(last_message(server))} if budget in args.wide else {}
        show_targets(fixed[CORE], budgets)
        save_plot(fixed, budgets, base / "time-against-error.png")
        if args.wide:
            show_wide_speed(server, args.dense, plans)


if __name__ == "__main__":
    main()
