"""What does one of a model's operations cost the host, in the small layers that a run times? Needs a GPU with 80 GB.

The models are whole, and their pictures so small that the card waits for the host.
"""

import argparse
import dataclasses
import gc
import importlib
import statistics
import sys

import torch

from common import show
from attnbench.catalogue.models.registry import MODELS
from attnbench.measure.device import GpuDevice
from attnbench.measure.method import Budget
from attnbench.measure.pace import measure_pace
from attnbench.measure.stopwatch import timed_call
from comfy_models import BUILDERS, Maker


def tiny(model):
    usual = model.default
    frames = usual.frames and model.first_frames + model.frame_step
    return dataclasses.replace(usual, width=usual.width and 128, height=usual.height and 128, frames=frames)


def pass_ms(device, model):
    dtype = {"fp16": torch.float16, "bf16": torch.bfloat16}[model.dtypes[0]]
    run = BUILDERS[model.id](Maker(dtype, device.name), tiny(model))
    return statistics.median(timed_call(device, lambda: run({}), False)[1].wall_ms for _ in range(9))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("comfyui", help="the path of a ComfyUI checkout")
    sys.path.insert(0, parser.parse_args().comfyui)
    importlib.import_module("comfy.ops").scaled_dot_product_attention = lambda q, *args, **kwargs: q
    torch.set_grad_enabled(False)
    device, ratios = GpuDevice(0, None), []
    for model in (
        MODELS[name] for name in ("sdxl", "sd35-large", "flux1", "z-image", "qwen-image", "ltx-2.3", "wan2.2")
    ):
        host_ms, layer_ms = pass_ms(device, model), measure_pace(device, [], Budget()).layer_ms
        ratios.append(host_ms / model.bulk.operations / layer_ms)
        show(f"{model.id}: ms a pass, ms a layer, layers an operation", f"{host_ms:.1f}, {layer_ms}, {ratios[-1]:.2f}")
        gc.collect()
        torch.cuda.empty_cache()
    show("layers an operation: the median", f"{statistics.median(ratios):.2f}")


if __name__ == "__main__":
    main()
