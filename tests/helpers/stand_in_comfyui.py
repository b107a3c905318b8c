"""What the nodes meet in ComfyUI: its attention wrapper, patcher, sampler and server."""

import copy
import functools
import sys
import types

import torch

OVERRIDE = "optimized_attention_override"


class InterruptProcessingException(Exception):
    pass


class Container:
    def __init__(self, tensor):
        self.tensor = tensor

    def peek(self):
        assert self.tensor is not None
        return self.tensor

    def take(self):
        tensor, self.tensor = self.peek(), None
        return tensor


def plain(q, k, v, heads, mask=None, attn_precision=None, skip_reshape=False, skip_output_reshape=False, **kwargs):
    if not skip_reshape:
        q, k, v = (t.unflatten(-1, (-1, q.shape[-1] // heads)).transpose(1, 2) for t in (q, k, v))
    mask = mask[:, None] if mask is not None and mask.ndim == 3 else mask
    out = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, scale=kwargs.get("scale"), enable_gqa=True)
    return out if skip_output_reshape else out.transpose(1, 2).flatten(2)


def wrapped(function):
    """The order of strength in ComfyUI: an override, the checkpoint's kernel, the function itself."""

    @functools.wraps(function)
    def attention(*args, preferred_attention=None, **kwargs):
        is_outermost, kwargs = "_inside_attn_wrapper" not in kwargs, {**kwargs, "_inside_attn_wrapper": True}
        override = (kwargs.get("transformer_options") or {}).get(OVERRIDE) if is_outermost else None
        if isinstance(args[0], Container):
            if whole := getattr(override or attention, "container_function", None):
                return whole(*args, **kwargs)
            args = (*(container.take() for container in args[:3]), *args[3:])
        if override:
            return override(function, *args, **kwargs)
        return (getattr(preferred_attention, "function", None) or function)(*args, **kwargs)

    return attention


class Patcher:
    free_bytes, control = 2**34, None

    def __init__(self):
        self.model_options, self.wrappers, self.callbacks = {"transformer_options": {}}, {}, {}
        self.model = types.SimpleNamespace(get_dtype_inference=lambda: torch.float32)

    def clone(self):
        clone = copy.copy(self)
        clone.model_options = {
            **self.model_options,
            "transformer_options": {**self.model_options["transformer_options"]},
        }
        clone.wrappers = {
            kind: {key: [*found] for key, found in keyed.items()} for kind, keyed in self.wrappers.items()
        }
        return clone

    def get_free_memory(self, device):
        return self.free_bytes

    def add_wrapper_with_key(self, kind, key, wrapper):
        self.wrappers.setdefault(kind, {}).setdefault(key, []).append(wrapper)

    def remove_wrappers_with_key(self, kind, key):
        self.wrappers.get(kind, {}).pop(key, None)

    def _wrapped(self, kind, function):
        wrappers = [wrapper for found in self.wrappers.get(kind, {}).values() for wrapper in found]
        return functools.reduce(lambda inner, outer: functools.partial(outer, inner), reversed(wrappers), function)

    def sample(self, forward, steps=4, tokens=80):
        """`forward` takes the latent and transformer_options, which here also hold the step."""
        apply = self._wrapped("apply_model", lambda x, t, c_concat, c_crossattn, control, options: forward(x, options))

        def passes(x, latent, sampler, sigmas):
            for step, sigma in enumerate(sigmas[:-1]):
                known = {"wrappers": self.wrappers, "callbacks": self.callbacks, "step": step}
                x = apply(x, sigma, None, None, self.control, self.model_options["transformer_options"] | known)
            return x

        noise = torch.randn(1, tokens, 128, generator=torch.Generator().manual_seed(0))
        with torch.inference_mode():
            return self._wrapped("outer_sample", passes)(noise, None, None, torch.linspace(1, 0, steps + 1))


def install_comfyui(add_module, folder, attention):
    """`add_module` takes a name and a module. Returns the model's module, the server, and the text on each node."""
    shown, state = {}, types.SimpleNamespace(is_cancelled=False)

    def throw_if_cancelled():
        if state.is_cancelled:
            raise InterruptProcessingException

    state.shown, state.last_prompt_id = shown, "first"
    state.send_progress_text = lambda text, node_id: shown.update({node_id: text})
    contents = {
        "comfy.ldm.modules.attention": {"optimized_attention": attention, "attention_pytorch": attention},
        "comfy.ldm.tiny": {"optimized_attention": attention},
        "comfy.model_management": {"throw_exception_if_processing_interrupted": throw_if_cancelled},
        "folder_paths": {"get_output_directory": lambda: folder / "out", "get_user_directory": lambda: folder / "user"},
        "server": {"PromptServer": types.SimpleNamespace(instance=state)},
    }
    for name, names in contents.items():
        module = types.ModuleType(name)
        vars(module).update(names)
        add_module(name, module)
    state.module = sys.modules["comfy.ldm.tiny"]
    return state
