"""The node itself, and what it wraps around ComfyUI's sampling."""

from __future__ import annotations

import contextlib
import functools
import logging
import time
from collections.abc import Callable
from typing import Any

from ...base.errors import InputError
from ...base.text import JsonDict
from ...catalogue.case import dtype_name
from ...diagnosis.rules import is_out_of_memory
from ...measure.environment import brief_error, error_text
from ..display import NodeText
from ..host import clean_up_after_failure, comfy_module, is_cancellation, own_folder, with_wrappers, wrapper_argument
from ..interception import INTERCEPTION
from .budget import DEFAULT_MAX_ERROR
from .call_site import QUALITIES, Offer, quality_allows
from .circumstances import circumstances_of
from .guard import LateFaultError
from .machine import KernelChoice, Machine
from .message import sampling_report
from .pass_inputs import AUTO_KEY, PassInputs, model_setup, weights_mark
from .rough_steps import rough_steps
from .sampling import Sampling


@functools.cache
def _machine_for(device: Any, *place: Any) -> Machine:
    import torch

    with torch.cuda.device(device.index if device.type == "cuda" else -1):  # opening a card makes it the current one
        return Machine(device, *place)


def _inference_dtype(patcher: Any) -> str:
    with contextlib.suppress(AttributeError, InputError):
        return dtype_name(patcher.model.get_dtype_inference())
    return "fp16"


def _free_bytes(patcher: Any) -> int:
    """The patcher's free memory includes the weights that ComfyUI would move out of the way."""
    owner = patcher if hasattr(patcher, "get_free_memory") else comfy_module("comfy.model_management")
    return int(owner.get_free_memory(patcher.load_device))


def _copy_of_prompts(prompts: JsonDict) -> JsonDict:
    """A sampling changes the guider's own in place."""
    return {name: [dict(part) for part in parts] for name, parts in prompts.items()}


class AutoHooks:
    """What one node puts on its model. It holds no model, so that ComfyUI can unload one at once."""

    def __init__(
        self, quality: str, text: NodeText, choice: KernelChoice, max_error: float = DEFAULT_MAX_ERROR
    ) -> None:
        """`max_error` is in percent."""
        self._quality, self._text, self._choice, self._max_error = quality, text, choice, max(0.0, max_error) / 100
        self._sampling: Sampling | None = None

    def around_pass(self, executor: Any, *args: Any, **kwargs: Any) -> Any:
        if self._sampling is None or INTERCEPTION.is_served:
            return executor(*args, **kwargs)
        return self._sampling.run_pass(functools.partial(executor, *args, **kwargs), PassInputs.of(args, kwargs))

    def around_sampling(self, executor: Any, *args: Any, **kwargs: Any) -> Any:
        """No failure of our own costs the user the picture."""
        guider, began = executor.class_obj, time.perf_counter()
        sample, sigmas = functools.partial(executor, *args, **kwargs), wrapper_argument(args, kwargs, 3, "sigmas")
        noise = wrapper_argument(args, kwargs, 0, "noise")
        try:
            try:
                start = self._start_for(guider, noise, sigmas)
            except Exception as error:
                if is_cancellation(error):
                    raise
                start = f"it could not start ({brief_error(error)})"
            if isinstance(start, str):
                self._text.say(f"Attention Auto changed nothing: {start}.")
                return sample()
            try:
                result, sampling = self._sample_until_right(sample, guider, start, sigmas)
            finally:
                start.machine.store.forget_unfinished()
        except BaseException:
            self._text.say("Attention Auto: the sampling stopped early.")
            raise
        try:
            seconds = time.perf_counter() - began
            if any(state.needs_saving for state in sampling.states.values()):
                sampling.machine.store.save()
            shapes = kwargs.get("latent_shapes") or [noise.shape]
            around = circumstances_of(sampling.machine, guider.model_patcher, tuple(shapes[0]), len(sigmas) - 1)
            self._text.say(*sampling_report(sampling, seconds, around))
        except Exception as error:
            self._text.say(f"Attention Auto could not write its result ({brief_error(error)}).")
        return result

    def _start_for(self, guider: Any, noise: Any, sigmas: Any) -> Sampling | str:
        """Return the first attempt, or the reason to stay out."""
        if not all(hasattr(guider, name) for name in ("model_patcher", "model_options", "conds")):
            return "this sampler is not built on ComfyUI's own"
        patcher = guider.model_patcher  # it has what later nodes added too
        if patcher.load_device.type not in ("cuda", "cpu"):
            return "it works on NVIDIA and AMD cards only"
        if "torch.compile" in patcher.wrappers.get("apply_model", ()):
            return "the model is compiled, and checking its calls would undo that gain"
        machine = _machine_for(patcher.load_device, own_folder(), self._choice)
        allowed = [key for key, backend in machine.backends.items() if quality_allows(self._quality, backend)]
        keys = machine.prepare(allowed, _inference_dtype(patcher), self._text.say)
        offer = Offer(machine, self._quality, keys, model_setup(patcher), functools.partial(_free_bytes, patcher))
        if self._quality == "fast":  # what a rough kernel does to a pass depends on the weights
            model = f"{offer.model} {weights_mark(patcher)} {self._max_error}"
            steps = rough_steps(patcher, noise, sigmas)
            offer = offer._replace(model=model, max_error=self._max_error, rough_steps=steps)
        return Sampling(offer, guider.model_options, sigmas, None)

    def _sample_until_right(
        self, sample: Callable[[], Any], guider: Any, sampling: Sampling, sigmas: Any
    ) -> tuple[Any, Sampling]:
        """A new start is the one repair that no cache survives, whether it is the model's or another node's."""
        prompts, offer, suspect, failure = _copy_of_prompts(guider.conds), sampling.offer, None, ""
        while not failure:
            with sampling:
                self._sampling = sampling
                try:
                    result = sample()
                    sampling.finish()
                    return result, sampling
                except LateFaultError as error:
                    suspect, reason = error.found, "a layer's output was bad"
                except Exception as error:
                    if not sampling.may_have_caused(error):
                        raise
                    reason = failure = f"it failed ({brief_error(error)})"
                    if is_out_of_memory(error_text(error)):
                        reason = "the card ran out of memory"
                        failure = "" if sampling.go_lean() else reason
                finally:
                    self._sampling = None
            logging.warning("Attention Auto starts this sampling again: %s.", reason)
            clean_up_after_failure()
            guider.conds = _copy_of_prompts(prompts)
            sampling = sampling if failure else Sampling(offer, guider.model_options, sigmas, suspect)
        offer.machine.lean.difference_update(sampling.states)
        result = sample()  # if it fails without us too, that error is the user's to see
        sampling.give_up(failure)
        return result, sampling


def with_attention_auto(
    model: Any,
    quality: str,
    node_id: object = None,
    choice: KernelChoice | None = None,
    max_error: float = DEFAULT_MAX_ERROR,
) -> Any:
    hooks = AutoHooks(quality, NodeText(node_id), choice or KernelChoice(), max_error)
    clone = with_wrappers(model, AUTO_KEY, hooks.around_sampling, hooks.around_pass)
    # Ours goes outermost, so that a new start resets the other nodes' state too.
    clone.wrappers["outer_sample"] = {AUTO_KEY: [], **clone.wrappers["outer_sample"]}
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
            "Start with balanced, which allows 8-bit kernels such as SageAttention. exact: exact kernels only. "
            "fast: 4-bit and sparse kernels too, which can change the picture."
        )
        budget = (
            "For fast only: how far one pass of the model may be from an exact one, in percent. "
            "More is quicker, and changes the picture more. Changing it tunes again."
        )
        max_error = {"default": DEFAULT_MAX_ERROR, "min": 0.0, "max": 50.0, "step": 0.5, "tooltip": budget}
        return {
            "required": {
                "model": ("MODEL",),
                "quality": (list(QUALITIES), {"default": "balanced", "tooltip": tooltip}),
            },
            "optional": {"max_error": ("FLOAT", max_error)},
            "hidden": {"node_id": "UNIQUE_ID"},
        }

    def apply(
        self, model: Any, quality: str = "balanced", node_id: object = None, max_error: float = DEFAULT_MAX_ERROR
    ) -> tuple[Any]:
        return (with_attention_auto(model, quality, node_id, max_error=max_error),)
