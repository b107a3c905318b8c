"""Count each model's work outside attention in ComfyUI's own code, for the catalogue. Needs no GPU and no weights."""

import argparse
import importlib
import sys

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from common import show
from attnbench.workloads.models import MODELS
from comfy_models import BUILDERS, Maker


class OperationCounter(TorchDispatchMode):
    """The host pays for every operation, views too."""

    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += 1
        if function is torch.ops.aten._local_scalar_dense.default:
            return 0.5 if args[0].is_floating_point() else 1  # a meta tensor has no value to give
        if function is torch.ops.aten.bincount.default:
            return args[0].new_ones(1)
        return function(*args, **(kwargs or {}))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("comfyui", help="the path of a ComfyUI checkout")
    sys.path.insert(0, parser.parse_args().comfyui)
    options = importlib.import_module("comfy.cli_args").args
    options.cpu = options.use_pytorch_cross_attention = True
    importlib.import_module("comfy.ops").scaled_dot_product_attention = lambda q, *args, **kwargs: q
    torch.set_grad_enabled(False)
    for name, build in BUILDERS.items():
        model = MODELS[name]
        with OperationCounter():
            run = build(Maker(torch.bfloat16, "meta"), model.default)
        with FlopCounterMode(display=False) as flops, OperationCounter() as operations:
            run({})
        tokens = max(call.q_len for call in model.formula(model.default))
        weights = flops.get_total_flops() / 2 / tokens / 1e9
        counted = f"{weights:.2f}, {operations.count}"
        show(f"{name}: billions of weights a token meets, and operations in a pass", counted)


if __name__ == "__main__":
    main()
