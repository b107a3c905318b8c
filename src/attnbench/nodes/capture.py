"""The Attention Capture node."""

from __future__ import annotations

import contextlib
import functools
import importlib
import logging
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ..shell import own_command, quote_path
from ..text import JsonDict
from ..units import MIB
from .recorder import Recorder

_OVERRIDE = "optimized_attention_override"
_ATTENTION_NAMES = ("optimized_attention", "optimized_attention_masked")
_NO_CALLS = (
    "Attention Capture saw no attention call, so it wrote no file. Sampling may have had no steps or failed at once, "
    "a cache node may have skipped the model, or the model or a patch node (such as a memory-efficient Sage patch) "
    "calls its kernel without ComfyUI's attention function. Bypass such nodes and run again."
)


def _attention_bindings() -> Iterator[tuple[JsonDict, str]]:
    """Every module's own name for ComfyUI's attention function."""
    core = vars(sys.modules.get("comfy.ldm.modules.attention", sys))
    functions = [core.get(name) for name in _ATTENTION_NAMES]
    for module_name, module in list(sys.modules.items()):
        namespace = vars(module) if isinstance(module, type(sys)) else {}
        for name in _ATTENTION_NAMES:
            value = namespace.get(name)
            if callable(value) and (module_name.startswith("comfy.ldm.") or any(value is f for f in functions)):
                yield namespace, name


class CaptureHooks:
    """What one node puts on its model. Outside a sampling, each hook only passes its call on."""

    def __init__(self, name: str, tensor_cap_bytes: int, model: str, node_id: object) -> None:
        self._name, self._tensor_cap_bytes, self._model, self._node_id = name, tensor_cap_bytes, model, node_id
        self._recorder: Recorder | None = None
        self._inside_call = False

    def _observed(self, call: Callable[..., Any], args: tuple[Any, ...], kwargs: JsonDict, patchable: bool) -> Any:
        # One call can pass a module's hook, the override and a fall-back; only the first counts it.
        if self._recorder is None or self._inside_call:
            return call(*args, **kwargs)
        self._recorder.record(args, kwargs, patchable)
        self._inside_call = True
        try:
            return call(*args, **kwargs)
        finally:
            self._inside_call = False

    def override(self, previous: Callable[..., Any] | None) -> Callable[..., Any]:
        def capture_override(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            return self._observed(functools.partial(previous, function) if previous else function, args, kwargs, True)

        return capture_override

    def _module_hook(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def hook(*args: Any, **kwargs: Any) -> Any:
            return self._observed(original, args, kwargs, _OVERRIDE in (kwargs.get("transformer_options") or {}))

        return hook

    @contextlib.contextmanager
    def _hooked_modules(self) -> Iterator[None]:
        """Some models never pass the override on, and a later node may have replaced ours."""
        originals: dict[Any, Any] = {}
        bindings = list(_attention_bindings())
        try:
            for namespace, name in bindings:
                hook = self._module_hook(namespace[name])
                originals[hook], namespace[name] = namespace[name], hook
            yield
        finally:
            # A module first imported during the sampling has copied a hook.
            for namespace, name in bindings + list(_attention_bindings()):
                namespace[name] = originals.get(namespace[name], namespace[name])

    def around_pass(self, executor: Any, *args: Any, **kwargs: Any) -> Any:
        if self._recorder:
            self._recorder.begin_pass(args[1] if len(args) > 1 else None)
        return executor(*args, **kwargs)

    def around_sampling(self, executor: Any, *args: Any, **kwargs: Any) -> Any:
        sigmas = args[3] if len(args) > 3 else kwargs.get("sigmas", ())
        recorder = self._recorder = Recorder([float(sigma) for sigma in sigmas], self._tensor_cap_bytes)
        finished = False
        try:
            with self._hooked_modules():
                result = executor(*args, **kwargs)
            finished = True
            return result
        finally:
            self._recorder = None
            self._tell(self._save(recorder, finished))

    def _save(self, recorder: Recorder, finished: bool) -> str:
        if not recorder.counts:
            return _NO_CALLS
        try:
            output_folder = Path(importlib.import_module("folder_paths").get_output_directory())
            path = recorder.write(output_folder, self._name, self._model, finished)
        except Exception as error:  # the finished picture must not be lost to a full disk
            return f"Attention Capture could not write its file: {error}"
        privacy = " The .safetensors file derives from your prompt and images." * recorder.has_samples
        return (
            f"Attention Capture saved {recorder.counts.total()} calls.{privacy} Close ComfyUI, then run:\n"
            f"{own_command()} advise --replay {quote_path(path)}"
        )

    def _tell(self, message: str) -> None:
        logging.info("%s", message)
        with contextlib.suppress(Exception):  # an older ComfyUI, or one without its server
            sys.modules["server"].PromptServer.instance.send_progress_text(message, self._node_id)


class AttentionCapture:
    RETURN_TYPES = ("MODEL",)
    FUNCTION = "capture"
    CATEGORY = "attnbench"
    DESCRIPTION = "Records a generation's attention calls for attnbench. Wire it between the model and the sampler."

    @classmethod
    def INPUT_TYPES(cls) -> JsonDict:
        privacy = "Also save real q, k and v of a few heads. They derive from your prompt and images."
        return {
            "required": {"model": ("MODEL",)},
            "optional": {
                "name": ("STRING", {"default": "", "tooltip": "Part of the file's name in output/attnbench."}),
                "save_tensors": ("BOOLEAN", {"default": False, "tooltip": privacy}),
                "max_tensor_mib": ("INT", {"default": 256, "min": 1, "max": 4096, "tooltip": "Their file's size cap."}),
            },
            "hidden": {"node_id": "UNIQUE_ID"},
        }

    def capture(
        self, model: Any, name: str = "", save_tensors: bool = False, max_tensor_mib: int = 256, node_id: object = None
    ) -> tuple[Any]:
        clone = model.clone()
        model_name = re.sub(r"\W", "", type(getattr(clone, "model", clone)).__name__, flags=re.ASCII)
        hooks = CaptureHooks(name, max(1, max_tensor_mib) * MIB if save_tensors else 0, model_name, node_id)
        options = clone.model_options.setdefault("transformer_options", {})
        options[_OVERRIDE] = hooks.override(options.get(_OVERRIDE))
        clone.add_wrapper_with_key("outer_sample", "attnbench", hooks.around_sampling)
        clone.add_wrapper_with_key("apply_model", "attnbench", hooks.around_pass)
        return (clone,)


NODE_CLASS_MAPPINGS = {"AttentionCapture": AttentionCapture}
NODE_DISPLAY_NAME_MAPPINGS = {"AttentionCapture": "Attention Capture"}
