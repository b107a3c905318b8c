"""ComfyUI nodes for auto_in_comfyui.py. They use nothing of attnbench's."""

import time

import comfy.model_management
import nodes
import torch
from comfy.ldm.modules import attention


class RandomPrompt:
    RETURN_TYPES = ("CONDITIONING",)
    FUNCTION = "make"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"tokens": ("INT", {"max": 9999}), "width": ("INT", {"max": 99999})}}

    def make(self, tokens, width):
        return ([[torch.randn(1, tokens, width), {"pooled_output": torch.randn(1, 1280)}]],)


def no_attention(q, k, v, heads, *, skip_reshape=False, skip_output_reshape=False, **kwargs):
    """A kernel that takes no time, but for the copy that the model's next layer needs."""
    return q.transpose(1, 2).flatten(2) if skip_reshape and not skip_output_reshape else q


class FixedAttention:
    """It selects the function that a flag would, as ModelAttentionBackend does, so that one server can alternate."""

    RETURN_TYPES = ("MODEL",)
    FUNCTION = "patch"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"model": ("MODEL",), "name": ("STRING",)}}

    def patch(self, model, name):
        model = model.clone()
        skipped = name == "none" and (lambda *args, **kwargs: no_attention(*args[:4], **kwargs))
        model.set_model_optimized_attention(skipped or attention.get_attention_function(name))
        return (model,)


class TimedSampler(nodes.KSampler):
    RETURN_TYPES = ()
    FUNCTION = "timed"
    OUTPUT_NODE = True

    def timed(self, **inputs):
        comfy.model_management.synchronize()
        began = time.perf_counter()
        (latent,) = self.sample(**inputs)
        comfy.model_management.synchronize()
        seconds = time.perf_counter() - began
        assert latent["samples"].isfinite().all()
        return {"ui": {"seconds": [seconds]}}


class EmptyCard:
    RETURN_TYPES = ()
    FUNCTION = "empty"
    OUTPUT_NODE = True

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"turn": ("INT", {"max": 2**31})}}

    def empty(self, turn):
        comfy.model_management.unload_all_models()
        comfy.model_management.soft_empty_cache()
        return {"ui": {"turn": [turn]}}


NODE_CLASS_MAPPINGS = {node.__name__: node for node in (RandomPrompt, FixedAttention, TimedSampler, EmptyCard)}
