"""Does advise's saving hold in ComfyUI's own Flux.1 and Wan code? Real width, random weights.

Needs a GPU with 40 GB, SageAttention, and ComfyUI's requirements.
"""

import argparse
import json
import statistics
import sys
import time

import torch

from common import SCRIPT, show, timed_python

WAN_BLOCKS, WAN_ALL_BLOCKS = 5, 40
ROUNDS = 3
SETTLE_S, MEASURE_S = 1.0, 1.0


def with_random_weights(model):
    for name, weight in model.named_parameters():
        if weight.ndim > 1:
            weight.normal_(std=0.5 * weight[0].numel() ** -0.5)
        else:
            weight.fill_(0.0 if name.endswith("bias") else 1.0)
    return model


def flux_pass(width, height, device="cuda", depth=(19, 38)):
    import comfy.ldm.flux.model
    import comfy.ops

    like = {"dtype": torch.bfloat16, "device": device}
    sizes = {"in_channels": 16, "out_channels": 16, "vec_in_dim": 768, "context_in_dim": 4096, "hidden_size": 3072}
    model = comfy.ldm.flux.model.Flux(
        **sizes,
        **{"mlp_ratio": 4.0, "num_heads": 24, "depth": depth[0], "depth_single_blocks": depth[1], "patch_size": 2},
        **{"axes_dim": [16, 56, 56], "theta": 10000, "qkv_bias": True, "guidance_embed": True, "txt_ids_dims": []},
        operations=comfy.ops.disable_weight_init,
        **like,
    )
    with_random_weights(model)
    latent, text = torch.randn(1, 16, height // 8, width // 8, **like), torch.randn(1, 256, 4096, **like)
    pooled, half = torch.randn(1, 768, **like), torch.full((1,), 0.5, **like)
    return lambda options: model(latent, half, text, y=pooled, guidance=half, transformer_options=options)


def wan_pass(width, height, frames, device="cuda", blocks=WAN_BLOCKS):
    import comfy.ldm.wan.model
    import comfy.ops

    like = {"dtype": torch.float16, "device": device}
    operations = comfy.ops.disable_weight_init
    model = comfy.ldm.wan.model.WanModel(
        dim=5120, ffn_dim=13824, num_heads=40, num_layers=blocks, operations=operations, **like
    )
    with_random_weights(model)
    latent = torch.randn(1, 16, (frames - 1) // 4 + 1, height // 8, width // 8, **like)
    text, timestep = torch.randn(1, 512, 4096, **like), torch.full((1,), 500.0, device=device)
    return lambda options: model(latent, timestep, text, transformer_options=options)


def pass_ms(run, options):
    """Under sustained load: the power limit needs about a second to settle."""
    times = []
    for phase_s in (SETTLE_S, MEASURE_S):
        times, began = [], time.perf_counter()
        while time.perf_counter() - began < phase_s or len(times) < 2:
            start = time.perf_counter()
            run(dict(options))
            torch.cuda.synchronize()
            times.append((time.perf_counter() - start) * 1000)
    return statistics.fmean(times)


def starved_share(run, override):
    """Where the GPU waits for the host, the model's own Python sets the pace, which no attention time can predict."""
    idle = []

    def watch(*args, **kwargs):
        idle.append(torch.cuda.current_stream().query())
        return override(*args, **kwargs)

    run({"optimized_attention_override": watch})
    torch.cuda.synchronize()
    return sum(idle) / len(idle)


def measured_ms(run):
    """A pass with ComfyUI's default attention, and with the function that --use-sage-attention selects."""
    from comfy.ldm.modules import attention

    assert attention.optimized_attention is attention.attention_pytorch, "uninstall xformers for this benchmark"

    def sage(function, *args, **kwargs):
        return attention.attention_sage(*args, **kwargs)

    settings = ({}, {"optimized_attention_override": sage})
    default_out, sage_out = (run(dict(options)) for options in settings)
    assert sage_out.isfinite().all() and not torch.equal(default_out, sage_out), "SageAttention did not run"
    rounds = [[pass_ms(run, options) for options in settings] for _ in range(ROUNDS)]
    print("  rounds, ms:", "  ".join(f"{default:.1f} / {with_sage:.1f}" for default, with_sage in rounds))
    print(f"  calls that found the GPU idle, with SageAttention: {starved_share(run, sage):.0%}")
    return [statistics.median(column) for column in zip(*rounds, strict=True)]


def advised_ms(comfyui, *workload):
    options = ("--steps", 1, "--cfg", 1, "--backends", "sa2", "--comfyui", comfyui, "--json")
    answer = json.loads(timed_python(SCRIPT, "advise", *workload, *options)[1])
    return next(option["saved_s"] for option in answer["options"] if option["backend"] == "sa2") * 1000


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("comfyui", help="the path of a ComfyUI checkout")
    comfyui = parser.parse_args().comfyui
    workloads = [
        (("flux1", "--size", "1024x1024"), 1.0, lambda: flux_pass(1024, 1024)),
        (("flux1", "--size", "1536x1536"), 1.0, lambda: flux_pass(1536, 1536)),
        (
            ("wan2.2", "--size", "832x480", "--frames", "81"),
            WAN_BLOCKS / WAN_ALL_BLOCKS,
            lambda: wan_pass(832, 480, 81),
        ),
    ]
    advised = [advised_ms(comfyui, *workload) * share for workload, share, _ in workloads]
    sys.path.insert(0, comfyui)
    torch.set_grad_enabled(False)
    print(torch.cuda.get_device_name())
    for (workload, _, build), predicted in zip(workloads, advised, strict=True):
        default, with_sage = measured_ms(build())
        saved = default - with_sage
        allowed = max(0.15 * abs(saved), 0.01 * default)
        figures = f"pass {default:.1f}, saved {saved:.2f}, advised {predicted:.2f}, allowed gap {allowed:.2f} ms"
        show(" ".join(workload), figures, abs(predicted - saved) <= allowed)


if __name__ == "__main__":
    main()
