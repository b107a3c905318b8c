"""What the nodes meet in ComfyUI: its attention wrapper, patcher, sampler and server."""

import contextlib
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


def comfy_function(name, after=lambda out: out):
    """One of ComfyUI's own, since its code is in this file. `after` sees its output."""

    def function(*args, **kwargs):
        return after(plain(*args, **kwargs))

    function.__name__ = function.__qualname__ = name
    return wrapped(function)


class Executor:
    def __init__(self, original, class_obj, wrappers):
        self.original, self.class_obj, self.wrappers = original, class_obj, wrappers

    def __call__(self, *args, **kwargs):
        if not self.wrappers:
            return self.original(*args, **kwargs)
        return self.wrappers[0](Executor(self.original, self.class_obj, self.wrappers[1:]), *args, **kwargs)


class Patcher:
    free_bytes, control, load_device = 2**34, None, torch.device("cpu")

    def __init__(self):
        self.model_options, self.wrappers, self.callbacks = {"transformer_options": {}}, {}, {}
        self.model = types.SimpleNamespace(get_dtype_inference=lambda: torch.float32, cache={})
        self.object_patches = {}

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

    def model_size(self):
        return 2**20

    def loaded_size(self):
        return self.model_size()

    def get_free_memory(self, device):
        return self.free_bytes

    def add_wrapper_with_key(self, kind, key, wrapper):
        self.wrappers.setdefault(kind, {}).setdefault(key, []).append(wrapper)

    def set_model_optimized_attention(self, function):
        self.model_options["transformer_options"][OVERRIDE] = lambda _, *args, **kwargs: function(*args, **kwargs)

    def get_model_object(self, name):
        return {"model_sampling": types.SimpleNamespace(percent_to_sigma=lambda percent: 1 - percent)}[name]

    def sample(self, forward, steps=4, tokens=80, run_step=None, shape=None, part=slice(None), **conditions):
        """`forward` takes the latent and transformer_options, which here also hold the step.

        `part` picks this sampler's sigmas. One that goes on from another's gets no noise.
        """
        run_step = run_step or (lambda apply, *arguments: apply(*arguments))
        guider = types.SimpleNamespace(
            model_patcher=self, model_options=self.clone().model_options, conds={"positive": [{}]}
        )
        sys.modules["comfy.sampler_helpers"].prepare_model_patcher(self, guider.conds, guider.model_options)
        wrappers = guider.model_options["transformer_options"]["wrappers"]

        def within(kind, function, owner):
            return Executor(function, owner, [one for found in wrappers.get(kind, {}).values() for one in found])

        apply = within("apply_model", lambda x, *arguments, **_: forward(x, arguments[4]), self.model)

        def passes(noise, latent, sampler, sigmas):
            x = noise + latent
            assert guider.conds == {"positive": [{}]}
            guider.conds["positive"][0]["is_processed"] = True
            self.model.cache.clear()  # as Qwen-Image 2.1 clears its prefix cache
            for step, sigma in enumerate(sigmas[:-1]):
                options = guider.model_options["transformer_options"] | {"callbacks": self.callbacks, "step": step}
                x = run_step(functools.partial(apply, **conditions), x, sigma, None, None, self.control, options)
            return x

        noise = torch.randn(shape or (1, tokens, 128), generator=torch.Generator().manual_seed(0))
        start = (noise * 0, noise) if part.start else (noise, noise * 0)
        with torch.inference_mode():
            return within("outer_sample", passes, guider)(*start, None, torch.linspace(1, 0, steps + 1)[part])


def prepare_model_patcher(model, conds, model_options):
    model_options["transformer_options"]["wrappers"] = model.clone().wrappers


class MemoryCompiler:
    """Later versions record each block's allocations, except those made while that is paused."""

    def __init__(self):
        self.pauses = 0

    @contextlib.contextmanager
    def pause_malloc_graph(self, sync=False):
        self.pauses += 1
        try:
            yield
        finally:
            self.pauses -= 1


def install_comfyui(add_module, folder, attention):
    """`add_module` takes a name and a module. Returns the server, with the model's module and the text on each node."""
    state = types.SimpleNamespace(is_cancelled=False, shown={}, compiler=MemoryCompiler(), clean_ups=0)

    def throw_if_cancelled():
        if state.is_cancelled:
            raise InterruptProcessingException

    def send(event, data, client):
        state.shown[data.get("node", event)], state.markdown[data.get("node")] = data["text"], data.get("markdown")

    def clean_up():
        state.clean_ups += 1

    state.last_prompt_id, state.last_node_id, state.client_id = "first", "3", None
    state.markdown, state.handlers = {}, []
    state.send_sync, state.add_on_prompt_handler = send, state.handlers.append
    core = {"optimized_attention": attention, "attention_pytorch": attention, "__file__": __file__}
    contents = {
        "comfy.ldm.modules.attention": core,
        "comfy.ldm.tiny": {"optimized_attention": attention},
        "comfy.model_management": {"throw_exception_if_processing_interrupted": throw_if_cancelled},
        "comfy.model_prefetch": {
            "pause_malloc_graph": state.compiler.pause_malloc_graph,
            "cleanup_prefetch_queues": clean_up,
        },
        "comfy.sampler_helpers": {"prepare_model_patcher": prepare_model_patcher},
        "folder_paths": {"get_output_directory": lambda: folder / "out", "get_user_directory": lambda: folder / "user"},
        "server": {"PromptServer": types.SimpleNamespace(instance=state)},
    }
    for name, names in contents.items():
        module = types.ModuleType(name)
        vars(module).update(names)
        add_module(name, module)
    state.module = sys.modules["comfy.ldm.tiny"]
    return state
