"""Test nodes for a real ComfyUI: tiny random-weight models, and a digest of a latent."""

import dataclasses
import hashlib
import sys
import time
from pathlib import Path

import comfy.model_patcher
import comfy.nested_tensor
import comfy.supported_models
import nodes
import torch

FLUX = {
    **{"image_model": "flux", "in_channels": 16, "out_channels": 16, "vec_in_dim": 32, "context_in_dim": 32},
    **{"hidden_size": 128, "mlp_ratio": 4.0, "num_heads": 2, "depth": 2, "depth_single_blocks": 3, "patch_size": 2},
    **{"axes_dim": [16, 24, 24], "theta": 10000, "qkv_bias": True, "guidance_embed": False, "txt_ids_dims": []},
}
ERNIE = {
    **{"image_model": "ernie", "hidden_size": 256, "num_attention_heads": 2, "num_layers": 3},
    **{"ffn_hidden_size": 256, "text_in_dim": 32},
}
H3 = {
    **{"image_model": "minimax_h3", "hidden_size": 128, "num_layers": 3, "token_refiner_num_layers": 1},
    **{"num_attention_heads": 2, "ffn_hidden_size": 128, "text_dim": 32, "time_embed_hidden_size": 32},
    **{"time_embed_dim": 32},
}


class TinyModel:
    RETURN_TYPES = ("MODEL", "CONDITIONING", "CONDITIONING", "LATENT")
    FUNCTION = "build"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"family": (["flux", "ernie", "h3", "kontext"],)}}

    def build(self, family):
        cpu, generator = torch.device("cpu"), torch.Generator().manual_seed(0)
        models = comfy.supported_models
        configs = {
            "ernie": (models.ErnieImage, ERNIE),
            "h3": (models.MiniMaxH3, H3),
            "flux": (models.FluxSchnell, FLUX),
        }
        configs["kontext"] = models.FluxSchnell, FLUX | {"num_heads": 1, "axes_dim": [16, 56, 56]}
        config = configs[family][0](configs[family][1])
        config.set_inference_dtype(torch.float32, None)
        model = config.get_model({}, device=cpu)
        for weight in model.diffusion_model.parameters():
            weight.data = torch.randn(weight.shape, generator=generator) * 0.05 + (weight.ndim == 1) * 0.5
        prompts = [
            [[torch.randn(1, tokens, 32, generator=generator), {"pooled_output": torch.zeros(1, 32)}]]
            for tokens in (20, 7)
        ]
        latent = torch.zeros((1, 128, 16, 16) if family == "ernie" else (1, 16, 32, 32))
        if family == "kontext":
            latent = torch.zeros(1, 16, 64, 64)
            prompts[0][0][1]["reference_latents"] = [torch.randn(1, 16, 12, 12, generator=generator)]
        if family == "h3":
            model.diffusion_model.rope.inv_freq.copy_(0.7 ** torch.arange(16))
            latent = comfy.nested_tensor.NestedTensor((torch.zeros(1, 24, 4, 32, 32), torch.zeros(1, 32, 2, 9)))
            picture = {"kind": "image", "latent_h": 12, "latent_w": 12}
            prompts[0][0][1]["minimax_refs"] = [
                picture | {"latent": torch.randn(1, 24, 1, 12, 12, generator=generator)}
            ]
        return comfy.model_patcher.ModelPatcher(model, cpu, cpu), *prompts, {"samples": latent}


class LatentDigest:
    RETURN_TYPES = ()
    FUNCTION = "digest"
    OUTPUT_NODE = True

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"latent": ("LATENT",)}}

    def digest(self, latent):
        assert latent["samples"].isfinite().all() and latent["samples"].std() > 0
        return {"ui": {"digest": [hashlib.sha256(latent["samples"].numpy().tobytes()).hexdigest()]}}


class TensorShape:
    RETURN_TYPES = ()
    FUNCTION = "shape"
    OUTPUT_NODE = True

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"value": ("*",)}}

    def shape(self, value):
        return {"ui": {"shape": list((value["samples"] if isinstance(value, dict) else value).shape)}}


class WaitForFile:
    """It holds a generation up for as long as the file `hold` is there."""

    RETURN_TYPES = ("LATENT",)
    FUNCTION = "wait"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"latent": ("LATENT",)}}

    def wait(self, latent):
        while Path("hold").exists():
            time.sleep(0.1)
        return (latent,)


class LatentAsPicture:
    RETURN_TYPES = ("IMAGE",)
    FUNCTION = "show"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"latent": ("LATENT",)}}

    def show(self, latent):
        return (latent["samples"][:, :3].movedim(1, -1).sigmoid(),)


class PipeLoader:
    RETURN_TYPES = ("PIPE_LINE",)

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {}}


class PipeSampler:
    RETURN_TYPES = ("LATENT",)

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"pipe": ("PIPE_LINE",)}, "optional": {"model": ("MODEL",)}}


class WanVideoModelLoader:
    """It has the type of model and the widgets of WanVideoWrapper's."""

    RETURN_TYPES = ("WANVIDEOMODEL",)

    @classmethod
    def INPUT_TYPES(cls):
        required = dict.fromkeys(("model", "base_precision", "quantization", "load_device"), (["any"],))
        return {"required": required, "optional": {"attention_mode": (["sdpa", "sageattn"],)}}


FAULTY_KERNEL = """
import torch
def attend(q, k, v):
    torch.calls_left = getattr(torch, "calls_left", 0) - 1
    out = torch.nn.functional.scaled_dot_product_attention(q, k, v)
    return out * torch.nan if torch.calls_left == 0 else out
"""


def with_slow_default(model, seconds):
    def slow_sdpa(*args, **kwargs):
        time.sleep(seconds)
        return torch.nn.functional.scaled_dot_product_attention(*args, **kwargs)

    comfy.ops.scaled_dot_product_attention, model = slow_sdpa, model.clone()
    model.set_model_optimized_attention(comfy.ldm.modules.attention.attention_pytorch)
    return model


class FaultyAuto:
    """Attention Auto with one kernel, which gives NaN on that call. ComfyUI's own is slowed, so that it loses."""

    RETURN_TYPES = ("MODEL",)
    FUNCTION = "apply"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"model": ("MODEL",), "bad_call": ("INT",)}}

    def apply(self, model, bad_call):
        Path("faulty.py").write_text(FAULTY_KERNEL)
        torch.calls_left, model = bad_call, with_slow_default(model, 0.01)
        script = sys.modules[nodes.NODE_CLASS_MAPPINGS["AttentionAuto"].__module__]
        choice = script.KernelChoice(("faulty",), (f"faulty={Path('faulty.py').resolve()}:attend",))
        return (script.with_attention_auto(model, "balanced", None, choice),)


class SparseAuto:
    """Attention Auto with comfy-kitchen's reference for Sol, on short calls in fp32. It logs the groups of rows."""

    RETURN_TYPES = ("MODEL",)
    FUNCTION = "apply"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"model": ("MODEL",), "max_error": ("FLOAT",)}}

    def apply(self, model, max_error):
        script = sys.modules[nodes.NODE_CLASS_MAPPINGS["AttentionAuto"].__module__]
        sol, model = script.BACKENDS["ck_sol"], with_slow_default(model, 0.2)
        script.BACKENDS["ck_sol"] = dataclasses.replace(sol, limits=dataclasses.replace(sol.limits, fp32=True))
        script.SPARSE_FROM_TOKENS, script.screen_kernels = 1024, lambda *_: {"ck_sol": script.Screening(["self"])}
        script.Site.comparison = property(lambda site: site.how, note_groups)
        return (script.with_attention_auto(model, "fast", None, script.KernelChoice(("ck_sol",)), max_error),)


def note_groups(site, comparison):
    site.how = comparison
    print("groups:", [(name.split()[1], stop - start) for name, start, stop in comparison.row_groups], flush=True)


NODES = (TinyModel, LatentDigest, TensorShape, WaitForFile, LatentAsPicture, FaultyAuto)
NODES += (SparseAuto, PipeLoader, PipeSampler, WanVideoModelLoader)
NODE_CLASS_MAPPINGS = {node.__name__: node for node in NODES}
