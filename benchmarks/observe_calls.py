"""Run ComfyUI's own model code on the meta device, and print what the catalogue must agree with, as JSON.

It needs no GPU and no weights. tests/data/observed-calls.json is its output.
"""

import argparse
import collections
import dataclasses
import importlib
import json
import sys

import torch
import torch.fx.experimental._config
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import common  # noqa: F401
from attnbench.catalogue.case import case_to_row
from attnbench.catalogue.models.registry import MODELS, models_by_header
from attnbench.nodes.describe import AttentionCall
from comfy_models import BUILDERS, Maker


class OperationCounter(TorchDispatchMode):
    """The host pays for every operation, views too."""

    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += 1
        if function is torch.ops.aten._local_scalar_dense.default and args[0].is_meta:
            return 0.5 if args[0].is_floating_point() else args[0].dtype != torch.bool  # it has no value to give
        if function is torch.ops.aten.bincount.default:
            return args[0].new_ones(1)
        return function(*args, **(kwargs or {}))


def workloads_of(model):
    """Its default, a size off the grid of its patches, and each variant that it takes."""
    default, step = model.default, model.pixel_step
    if model.id.startswith("wan") or model.id == "hunyuanvideo-1":  # not all of their inputs are padded
        step *= 2
    other = {"seconds": 47.0} if default.seconds else {"width": 37 * step, "height": 23 * step}
    if default.frames:
        other |= {"frames": model.first_frames + 3 * model.frame_step, "fps": 24}
    base = dataclasses.replace(default, **other)
    changes = [{"batch": 3} if model.takes_batch else {}]
    if model.takes_refs or model.id.startswith("wan2.2"):  # Fun Control's reference image
        is_free = not default.frames or model.id == "minimax-h3"
        changes.append({"refs": ((33 * step, 20 * step), base.size) if is_free else (base.size,)})
    if model.id.startswith("ltx"):
        changes.append({"refs": (base.size,) * 2, "soft_refs": True})
    if model.vision_tokens:
        changes.append({"vision": model.vision_tokens})
    if model.formula(dataclasses.replace(default, controls=1)) != model.formula(default):
        changes.append({"controls": 1})
    return [default, *(dataclasses.replace(base, **change) for change in changes)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("comfyui", help="the path of a ComfyUI checkout")
    parser.add_argument("models", nargs="*", default=list(BUILDERS))
    arguments = parser.parse_args()
    sys.path.insert(0, arguments.comfyui)
    options = importlib.import_module("comfy.cli_args").args
    options.cpu = options.use_pytorch_cross_attention = True
    importlib.import_module("comfy.ops").scaled_dot_product_attention = lambda q, *args, **kwargs: q
    attention = importlib.import_module("comfy.ldm.modules.attention")
    attend, seen = attention.optimized_attention, collections.Counter()

    def record(*args, **kwargs):
        with torch._C._DisableTorchDispatch():  # our own views are not the model's work
            case = AttentionCall(args, kwargs).case("observed" in kwargs.get("transformer_options", {}))
        seen[dataclasses.replace(case, label="")] += 1
        return attend(*args, **kwargs)

    attention.optimized_attention = attention.optimized_attention_masked = record
    torch.fx.experimental._config.meta_nonzero_assume_all_nonzero = True
    torch.set_grad_enabled(False)
    lines = []
    for name in arguments.models:
        for workload in workloads_of(MODELS[name]):
            make = Maker(torch.bfloat16, "meta", workload.batch)
            with OperationCounter():
                run = BUILDERS[name](make, workload)
            seen.clear()
            with FlopCounterMode(display=False) as flops, OperationCounter() as operations:
                run({"observed": True})
            rows = [case_to_row(dataclasses.replace(case, calls=count)) for case, count in seen.items()]
            line = {"model": name, "workload": dataclasses.asdict(workload), "calls": rows}
            if workload == MODELS[name].default:
                weights = flops.get_total_flops() / 2e9 / max(case.seq for case in seen)
                line["bulk"] = [round(weights, 2), operations.count]
                line["header"] = models_by_header({key: t.shape for key, t in make.last_model.state_dict().items()})
            lines.append(json.dumps(line))
    print("[\n" + ",\n".join(lines) + "\n]")


if __name__ == "__main__":
    main()
