"""The node itself, and what it wraps around ComfyUI's sampling."""

from __future__ import annotations

import contextlib
import functools
import threading
from typing import Any

from ...base.errors import InputError
from ...base.text import JsonDict
from ...catalogue.case import DTYPE_BYTES, dtype_name
from ..clock import StepClock
from ..host import own_folder, tell_user, wrapper_argument
from ..interception import INTERCEPTION
from .call_site import QUALITIES, quality_allows
from .machine import KernelChoice, Machine
from .message import sampling_message
from .sampling import WRAPPER_KEY, Sampling, can_be_repeated

_machine_for = functools.cache(Machine)


def _inference_dtypes(patcher: Any) -> list[str]:
    with contextlib.suppress(AttributeError, InputError):
        return [dtype_name(patcher.model.get_dtype_inference())]
    return list(DTYPE_BYTES)


class AutoHooks:
    """What one node puts on its model."""

    def __init__(self, patcher: Any, quality: str, node_id: object, choice: KernelChoice | None = None) -> None:
        self._patcher, self._quality, self._node_id, self._choice = patcher, quality, node_id, choice or KernelChoice()
        self._sampling: Sampling | None = None
        self._thread = 0

    def around_pass(self, executor: Any, *args: Any, **kwargs: Any) -> Any:
        # The passes of a second card come from threads of their own.
        if self._sampling is None or threading.get_ident() != self._thread or INTERCEPTION.is_served:
            return executor(*args, **kwargs)
        argument = functools.partial(wrapper_argument, args, kwargs)
        latent, options = argument(0, "x"), argument(5, "transformer_options") or {}
        is_repeatable = can_be_repeated(argument(4, "control"), options, self._sampling.patcher.model_options)
        with self._sampling.clock.timing_pass(latent, argument(1, "t")):
            forward = functools.partial(executor, *args, **kwargs)
            return self._sampling.run_pass(forward, latent, argument(3, "c_crossattn"), is_repeatable)

    def around_sampling(self, executor: Any, *args: Any, **kwargs: Any) -> Any:
        import torch

        # The sampler's own patcher has what later nodes added too.
        patcher = getattr(getattr(executor, "class_obj", None), "model_patcher", self._patcher)
        device = torch.device(getattr(patcher, "load_device", "cpu"))
        if reason := self._reason_to_stay_out(patcher, device):
            tell_user(f"Attention Auto changed nothing: {reason}.", self._node_id)
            return executor(*args, **kwargs)
        machine = _machine_for(device, own_folder(), self._choice)
        keys = [key for key, backend in machine.backends.items() if quality_allows(self._quality, backend)]
        dtypes, clock = _inference_dtypes(patcher), StepClock(wrapper_argument(args, kwargs, 3, "sigmas"))
        machine.screen(keys, dtypes, self._node_id)
        sampling = Sampling(machine, self._quality, patcher, clock, machine.absent(keys, dtypes))
        self._sampling, self._thread = sampling, threading.get_ident()
        try:
            with machine.faults.keeping_notes(), INTERCEPTION.installed():
                result = executor(*args, **kwargs)
            for state in sampling.states.values():
                state.tuning.settle(is_last_chance=True)
        except BaseException:
            tell_user("Attention Auto: the sampling stopped early.", self._node_id)
            raise
        finally:
            self._sampling = None
            machine.store.save()
        tell_user(sampling_message(sampling), self._node_id)
        return result

    def _reason_to_stay_out(self, patcher: Any, device: Any) -> str:
        if device.type not in ("cuda", "cpu"):
            return "it works on NVIDIA and AMD cards only"
        if "torch.compile" in (getattr(patcher, "wrappers", {}).get("apply_model") or ()):
            return "the model is compiled, and checking its calls would undo that gain. Bypass one of the two nodes"
        return ""


def with_attention_auto(model: Any, quality: str, node_id: object = None, choice: KernelChoice | None = None) -> Any:
    clone = model.clone()
    hooks = AutoHooks(clone, quality, node_id, choice)
    for kind, wrapper in (("outer_sample", hooks.around_sampling), ("apply_model", hooks.around_pass)):
        if hasattr(clone, "remove_wrappers_with_key"):  # of two such nodes on one model, the later one holds
            clone.remove_wrappers_with_key(kind, WRAPPER_KEY)
        clone.add_wrapper_with_key(kind, WRAPPER_KEY, wrapper)
    return clone


class AttentionAuto:
    RETURN_TYPES = ("MODEL",)
    FUNCTION = "apply"
    CATEGORY = "attnbench"
    DESCRIPTION = "Measures, checks and applies the fastest correct attention kernel. Wire it just before the sampler."
    SEARCH_ALIASES = ("attnbench", "benchmark", "faster", "speed up", "sage attention", "cudnn")

    @classmethod
    def INPUT_TYPES(cls) -> JsonDict:
        tooltip = (
            "exact: exact kernels only. balanced: 8-bit kernels too, such as SageAttention. "
            "fast: 4-bit and sparse kernels too, which can change the picture."
        )
        return {
            "required": {
                "model": ("MODEL",),
                "quality": (list(QUALITIES), {"default": "balanced", "tooltip": tooltip}),
            },
            "hidden": {"node_id": "UNIQUE_ID"},
        }

    def apply(self, model: Any, quality: str = "balanced", node_id: object = None) -> tuple[Any]:
        return (with_attention_auto(model, quality, node_id),)
