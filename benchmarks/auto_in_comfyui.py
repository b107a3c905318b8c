"""Attention Auto on whole generations of ComfyUI's own model code. Real width, random weights.

Needs a GPU with 40 GB, SageAttention 2, and ComfyUI 0.33 with its requirements.
"""

import argparse
import dataclasses
import importlib
import logging
import re
import statistics
import sys
import tempfile
import time

from common import show
from advice_in_comfyui import FUNCTIONS, WORKLOADS, as_override, pass_ms, passes_together
from attnbench.catalogue.models.registry import MODELS
from attnbench.nodes.auto.machine import KernelChoice
from attnbench.nodes.auto.node import with_attention_auto

STEPS = 20
MESSAGES = []


def comfy(name):
    return importlib.import_module(f"comfy.{name}")


def auto_patcher(name, dtype, quality="balanced", choice=None):
    import torch

    model = type(name, (torch.nn.Module,), {"get_dtype_inference": lambda self: dtype})()
    management = comfy("model_management")
    patcher = comfy("model_patcher").ModelPatcher(model, management.get_torch_device(), torch.device("cpu"))
    return with_attention_auto(patcher, quality, choice=choice)


def generate(patcher, run, steps=STEPS):
    """ComfyUI's own wrappers around the passes, as its sampler has them. Returns the seconds and the outputs."""
    import torch

    def wrapped(kind, function):
        return comfy("patcher_extension").WrapperExecutor.new_executor(function, patcher.get_all_wrappers(kind)).execute

    def passes(noise, latent, sampler, sigmas):
        apply = wrapped("apply_model", lambda x, t, c_concat, c_crossattn, control, options: run(dict(options)))
        return [apply(noise, sigma, None, None, None, {"step": step}) for step, sigma in enumerate(sigmas[:-1])]

    noise, began = torch.zeros(1, device=patcher.load_device), time.perf_counter()
    outputs = wrapped("outer_sample", passes)(noise, None, None, torch.linspace(1, 0, steps + 1))
    return time.perf_counter() - began, outputs


def cudnn_attention(q, k, v, heads, mask=None, skip_reshape=False, skip_output_reshape=False, **kwargs):
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel

    if not skip_reshape:
        q, k, v = (tensor.unflatten(2, (heads, -1)).transpose(1, 2) for tensor in (q, k, v))
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        out = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask)
    return out if skip_output_reshape else out.transpose(1, 2).flatten(2)


cudnn_attention.container_function = None


def show_model(name, dtype, run, rounds):
    attention = comfy("ldm.modules.attention")
    singles = {"default": {}, "cudnn": as_override(cudnn_attention)}
    singles |= {key: as_override(getattr(attention, function)) for key, function in FUNCTIONS.items()}
    patcher = auto_patcher(name, dtype)
    generate(patcher, run, steps=0)  # the one-off screening
    run({})
    tuning_s, _ = generate(patcher, run)  # before any other kernel has met these shapes in this process
    print(message := MESSAGES[-1])
    first = {key: pass_ms(run, options, 0.4) for key, options in singles.items()}
    best = min(first, key=first.get)
    times = {"default": [], best: [], "auto": []}
    for _ in range(max(rounds, round(200 * rounds / first["default"]))):  # short passes vary more, and cost less
        for key in dict.fromkeys(["default", best]):
            times[key].append(pass_ms(run, singles[key]))
        times["auto"].append(1000 * generate(patcher, run)[0] / STEPS)
    print("  single kernels, ms:", {key: round(ms, 1) for key, ms in first.items()})
    print("  rounds, ms:", {key: [round(ms, 1) for ms in samples] for key, samples in times.items()})
    default_ms, best_ms, auto_ms = (statistics.median(times[key]) for key in ("default", best, "auto"))
    show(
        f"  a pass, over the best single kernel, {best} (target 1.03)",
        f"{auto_ms / best_ms:.3f}",
        auto_ms <= 1.03 * best_ms,
    )
    show("  a pass, over the default (target 1.02)", f"{auto_ms / default_ms:.3f}", auto_ms <= 1.02 * default_ms)
    cost_s = tuning_s - auto_ms * STEPS / 1000
    passes = 1000 * cost_s / default_ms
    show("  tuning (target 5 s, or 3 passes)", f"{cost_s:.2f} s, {passes:.1f} passes", cost_s <= 5 or passes <= 3)
    seen = re.search(r"([\d.]+) s/it before, ([\d.]+) s/it after", message)
    reported, gain = 1 - float(seen[2]) / float(seen[1]) if seen else 0.0, 1 - auto_ms / default_ms
    show("  gain, reported and measured (target 3 points)", f"{reported:.1%}, {gain:.1%}", abs(reported - gain) <= 0.03)


def show_large_values(tokens):
    """ComfyUI's split attention is slow, which makes the Triton kernel the favourite. It overflows from step 5."""
    import torch

    attention, device = comfy("ldm.modules.attention"), comfy("model_management").get_torch_device()
    q, k, v = torch.randn(3, 1, 16, tokens, 128, dtype=torch.float16, device=device)
    values = {False: v, True: 2000 * v + 2000}

    def run(options, attend=None):
        large = [False, options["step"] >= 5, False]
        attend = attend or attention.optimized_attention
        return torch.stack([attend(q / 2, k, values[is_large], 16, skip_reshape=True) for is_large in large])

    default, attention.optimized_attention = attention.optimized_attention, attention.attention_split
    patcher = auto_patcher("large", torch.float16, choice=KernelChoice(keys=("sa2_fp16_triton",)))
    _, outputs = generate(patcher, run)
    attention.optimized_attention = default
    print(MESSAGES[-1])
    exact = [run({"step": step}, attention.attention_pytorch).float() for step in range(STEPS)]
    errors = [
        ((out - want).flatten(1).norm(dim=1) / want.flatten(1).norm(dim=1)).max()
        for out, want in zip(outputs, exact, strict=True)
    ]
    worst = float(torch.stack(errors).max())
    met = worst <= 0.1 and "Triton failed there" in MESSAGES[-1] and "NaN" in MESSAGES[-1]
    show("large values in V, with Triton as the favourite: the worst error (target 10%)", f"{worst:.2%}", met)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("comfyui", help="the path of a ComfyUI checkout")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--models", nargs="*", default=[name for name, *_ in WORKLOADS[:5]])
    args = parser.parse_args()
    sys.path.insert(0, args.comfyui)
    importlib.import_module("cuda_malloc")  # ComfyUI's choice of allocator, which must come before torch
    import torch

    from comfy_models import BUILDERS, Maker

    importlib.import_module("folder_paths").set_user_directory(tempfile.mkdtemp())
    logging.getLogger().setLevel(logging.INFO)
    logging.getLogger().addFilter(lambda record: MESSAGES.append(record.getMessage()))
    print(torch.cuda.get_device_name(), torch.cuda.get_allocator_backend())
    with torch.inference_mode():
        for name, size, options in WORKLOADS[:5]:
            if name in args.models:
                print(name, size, options, flush=True)
                model = MODELS[name]
                make = Maker(
                    dtype := {"fp16": torch.float16, "bf16": torch.bfloat16}[model.dtypes[0]],
                    "cuda",
                    passes_together(name),
                )
                show_model(
                    name,
                    dtype,
                    BUILDERS[name](make, dataclasses.replace(model.default, **size), **options),
                    args.rounds,
                )
        show_large_values(4096)


if __name__ == "__main__":
    main()
