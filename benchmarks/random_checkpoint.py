"""Write a checkpoint of real size with random weights, which ComfyUI's own loader accepts. It needs no GPU."""

import argparse
import importlib
import json
import math
import sys

import torch
from safetensors.torch import save_file

import common  # noqa: F401
from attnbench.catalogue.models.registry import MODELS
from comfy_models import BUILDERS, Maker

PLAIN = {"bf16": torch.bfloat16, "fp16": torch.float16}
QUANTISED = {"fp8": ("float8_e4m3fn", torch.float8_e4m3fn), "int8": ("int8_tensorwise", torch.int8)}
POOL = 2**28  # every weight is a piece of one pool, since drawing billions of numbers takes minutes
LEVELS = 24  # quantised values have this deviation


def random_weights(model, dtype, weight_type):
    pool = torch.randn(POOL)
    plain_pool = pool.to(dtype)
    name_of_format, stored = QUANTISED.get(weight_type, (None, None))
    quantised_pool = stored and pool.mul_(LEVELS).round_().clamp_(-127, 127).to(stored)
    linear = {f"{name}.weight" for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)}
    weights = {}
    for name, tensor in model.state_dict().items():
        start = int(torch.randint(POOL - tensor.numel(), ()))
        piece, deviation = slice(start, start + tensor.numel()), 0.5 / math.sqrt(math.prod(tensor.shape[1:]))
        if tensor.ndim < 2:
            weights[name] = torch.full(tensor.shape, 0.0 if name.endswith("bias") else 1.0, dtype=dtype)
        elif stored and name in linear and name.startswith(("blocks.", "layers.")) and tensor.numel() >= 2**22:
            layer, config = name.removesuffix("weight"), json.dumps({"format": name_of_format}).encode()
            weights[name] = quantised_pool[piece].view(tensor.shape).clone()
            weights[f"{layer}weight_scale"] = torch.tensor(deviation / LEVELS)
            weights[f"{layer}comfy_quant"] = torch.tensor(list(config), dtype=torch.uint8)
        else:
            weights[name] = plain_pool[piece].view(tensor.shape) * deviation
    return weights


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("comfyui", help="the path of a ComfyUI checkout")
    parser.add_argument("model", choices=BUILDERS)
    parser.add_argument("weight_type", choices=[*PLAIN, *QUANTISED])
    parser.add_argument("path")
    args = parser.parse_args()
    sys.path.insert(0, args.comfyui)
    importlib.import_module("comfy.cli_args").args.cpu = True
    record = MODELS[args.model]
    dtype = PLAIN.get(args.weight_type) or PLAIN[record.dtypes[0]]
    with torch.inference_mode():
        BUILDERS[args.model](make := Maker(dtype, "meta"), record.default)
        save_file(random_weights(make.last_model, dtype, args.weight_type), args.path)


if __name__ == "__main__":
    main()
