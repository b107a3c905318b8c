"""Does the advice hold for whole passes of ComfyUI's own model code? Real width, random weights.

Needs a GPU with 40 GB, SageAttention 2, and ComfyUI 0.33 with its requirements.
"""

import argparse
import dataclasses
import importlib
import json
import os
import statistics
import sys
import time

from common import SCRIPT, show, timed_python
from attnbench.catalogue.models.registry import MODELS

ROUNDS = 3
FUNCTIONS = {"sa2": "attention_sage", "ck_int8": "attention_comfy_kitchen_int8"}
TIE, ALLOWED_GAP = 0.02, 0.05
# The model, its size, and its builder's options. A pass of fewer blocks has the same shares.
WORKLOADS = [
    ("sdxl", {"width": 1024, "height": 1024}, {}),
    ("flux1", {"width": 1024, "height": 1024}, {}),
    ("qwen-image", {"width": 1664, "height": 928}, {"blocks": 20}),
    ("ltx-2.3", {"width": 1280, "height": 704, "frames": 121}, {"blocks": 12}),
    ("wan2.2", {"width": 640, "height": 640, "frames": 81}, {"blocks": 5}),
    # The first stage of LTX's template: many small calls, where the host and the card take about as long.
    ("ltx-2.3", {"width": 640, "height": 352, "frames": 121}, {"blocks": 12}),
]


def passes_together(name):
    return 2 if MODELS[name].batches_cfg else 1


def advice_for(name, size, args):
    options = ["--size", f"{size['width']}x{size['height']}", "--steps", 1, "--cfg", passes_together(name)]
    options += ["--frames", size["frames"]] if "frames" in size else []
    options += ["--out", os.path.join(args.keep, f"{name}.json")] if args.keep else []
    options += ["--backends", ",".join(FUNCTIONS), "--comfyui", args.comfyui, "--json"]
    return json.loads(timed_python(SCRIPT, "advise", name, *options)[1])


def as_override(attend):
    """What the node ModelAttentionBackend installs."""

    def override(function, *args, **kwargs):
        return attend(*args, **kwargs)

    if attend.container_function:
        override.container_function = attend.container_function
    return {"optimized_attention_override": override}


def pass_ms(run, options, phase_s=1.0):
    """Under sustained load: the power limit needs about a second to settle."""
    import torch

    for _phase in ("settle", "measure"):
        times, began = [], time.perf_counter()
        while time.perf_counter() - began < phase_s or len(times) < 2:
            start = time.perf_counter()
            run(dict(options))
            torch.cuda.synchronize()
            times.append((time.perf_counter() - start) * 1000)
    return statistics.fmean(times)


def measured_ms(run):
    attention = importlib.import_module("comfy.ldm.modules.attention")
    assert attention.optimized_attention is attention.attention_pytorch, "uninstall xformers for this benchmark"
    settings = {"default": {}} | {key: as_override(getattr(attention, name)) for key, name in FUNCTIONS.items()}
    outputs = [run(dict(options)) for options in settings.values()]
    default, *others = [out[0] if isinstance(out, list | tuple) else out for out in outputs]
    assert all(out.isfinite().all() and not out.equal(default) for out in others), "a kernel did not run"
    rounds = [[pass_ms(run, options) for options in settings.values()] for _ in range(ROUNDS)]
    print(f"  rounds, ms ({' / '.join(settings)}):", "  ".join(" / ".join(f"{t:.1f}" for t in r) for r in rounds))
    return {key: statistics.median(times) for key, times in zip(settings, zip(*rounds, strict=True), strict=True)}


def show_verdicts(name, advice, times):
    chosen = "default" if advice["best"] == advice["baseline"] else advice["best"]
    winner = min(times, key=times.get)
    show(
        "  recommended, and the winner (target: within 2%)",
        f"{chosen}, {winner}",
        times[chosen] <= (1 + TIE) * times[winner],
    )
    for key in FUNCTIONS:
        predicted = next(option["step_gain"] for option in advice["options"] if option["backend"] == key)
        gain = 1 - times[key] / times["default"]
        if name == "sdxl":
            target, met = "both slower", predicted < 0 and gain < 0 and "slower" in advice["advice"]
        else:
            target, met = "within 5 points", abs(predicted - gain) <= ALLOWED_GAP
        show(
            f"  {key}: gain of a pass, predicted and measured (target: {target})", f"{predicted:+.1%}, {gain:+.1%}", met
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("comfyui", help="the path of a ComfyUI checkout")
    parser.add_argument("--keep", metavar="FOLDER", help="save advise's measurements there")
    args = parser.parse_args()
    advices = [advice_for(name, size, args) for name, size, _ in WORKLOADS]  # while this process holds no GPU
    sys.path.insert(0, args.comfyui)
    importlib.import_module("cuda_malloc")  # ComfyUI's choice of allocator, which must come before torch
    import torch

    from comfy_models import BUILDERS, Maker

    torch.set_grad_enabled(False)
    print(torch.cuda.get_device_name(), torch.cuda.get_allocator_backend())
    for (name, size, options), advice in zip(WORKLOADS, advices, strict=True):
        print(f"{advice['workload']}\n  {advice['advice']}")
        model = MODELS[name]
        make = Maker({"fp16": torch.float16, "bf16": torch.bfloat16}[model.dtypes[0]], "cuda", passes_together(name))
        times = measured_ms(BUILDERS[name](make, dataclasses.replace(model.default, **size), **options))
        show_verdicts(name, advice, times)


if __name__ == "__main__":
    main()
