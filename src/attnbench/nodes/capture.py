"""The Attention Capture node."""

from __future__ import annotations

import importlib
import logging
import weakref
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..base.shell import own_command, quote_path
from ..base.text import JsonDict
from ..base.units import MIB
from .clock import StepClock
from .display import generation_id, show_on_node
from .host import model_class_name, with_wrappers, wrapper_argument
from .interception import INTERCEPTION
from .recorder import CAPTURE_MARK, Recorder

_NO_CALLS = (
    "Attention Capture saw no attention call, so it wrote no file. Sampling may have had no steps or failed at once, "
    "a cache node may have skipped the model, or the model or a patch node (such as Model Sparse Attention, or a "
    "memory-efficient Sage patch) calls its kernel without ComfyUI's attention function. "
    "Bypass such nodes and run again."
)

_SPARSE_NODE = (
    "Model Sparse Attention is in the workflow: its sparse calls are counted as dense, and some may be missed. "
    "For true totals, bypass it and capture again."
)


@dataclass
class _Captures:
    """The captures of one generation, from all its samplers and Capture nodes."""

    generation: object = None
    calls: dict[Path, int] = field(default_factory=dict)
    remarks: dict[str, None] = field(default_factory=dict)
    is_whole: bool = True
    last: tuple[weakref.ref[Any], Path] | None = None  # the noise that the last sampling began with, and its file
    node_ids: set[object] = field(default_factory=set)

    def message(self) -> str:
        samplers = f" from {len(self.calls)} samplers" if len(self.calls) > 1 else ""
        sentences = [f"Attention Capture saved {sum(self.calls.values())} calls{samplers}.", *self.remarks]
        if not self.is_whole:
            sentences.append("The sampling stopped early, so the capture is not whole. Generate again for true totals.")
        replays = " ".join(f"--replay {quote_path(path)}" for path in self.calls)
        return f"{' '.join(sentences)} Close ComfyUI, then run:\n{own_command()} advise {replays}"


class CaptureHooks:
    """What one node puts on its model."""

    _captures = _Captures()

    def __init__(self, name: str, tensor_cap_bytes: int, model: str, node_id: object) -> None:
        self._name, self._tensor_cap_bytes, self._model, self._node_id = name, tensor_cap_bytes, model, node_id
        self._running: tuple[StepClock, Recorder] | None = None

    def around_pass(self, executor: Any, *args: Any, **kwargs: Any) -> Any:
        if self._running is None:
            return executor(*args, **kwargs)
        clock, recorder = self._running
        recorder.begin_pass(wrapper_argument(args, kwargs, 5, "transformer_options") or {})
        with clock.timing_pass(wrapper_argument(args, kwargs, 0, "x"), wrapper_argument(args, kwargs, 1, "t")):
            return executor(*args, **kwargs)

    def around_sampling(self, executor: Any, *args: Any, **kwargs: Any) -> Any:
        clock = StepClock(wrapper_argument(args, kwargs, 3, "sigmas"))
        recorder, finished = Recorder(clock, self._tensor_cap_bytes), False
        self._running = clock, recorder
        try:
            with INTERCEPTION.installed(recorder.record):
                result = executor(*args, **kwargs)
            finished = True
            return result
        finally:
            self._running = None
            text = self._save(recorder, wrapper_argument(args, kwargs, 0, "noise"), finished)
            logging.info("%s", text)
            show_on_node(text, self._node_id)

    def _save(self, recorder: Recorder, noise: Any, finished: bool) -> str:
        if not recorder.counts:
            return _NO_CALLS
        try:
            output_folder = Path(importlib.import_module("folder_paths").get_output_directory())
            path = recorder.write(output_folder, self._name, self._model, finished)
        except Exception as error:  # the finished picture must not be lost to a full disk
            return f"Attention Capture could not write its file: {error}"
        if self._captures.generation != (generation := generation_id() or self):
            CaptureHooks._captures = _Captures(generation)
        captures = self._captures
        if captures.last and captures.last[0]() is noise:  # Attention Auto has started that sampling again
            del captures.calls[captures.last[1]]
        captures.calls[path], captures.last = recorder.counts.total(), (weakref.ref(noise), path)
        captures.is_whole = finished
        if recorder.has_samples:
            captures.remarks["The .safetensors file derives from your prompt and images."] = None
        if recorder.has_sparse_node:
            captures.remarks[_SPARSE_NODE] = None
        for earlier in captures.node_ids - {self._node_id}:
            show_on_node(captures.message(), earlier)
        captures.node_ids.add(self._node_id)
        return captures.message()


class AttentionCapture:
    RETURN_TYPES = ("MODEL",)
    FUNCTION = "capture"
    CATEGORY = "attnbench"
    DESCRIPTION = "Records a generation's attention calls for attnbench. Wire it between the model and the sampler."
    SEARCH_ALIASES = ("attnbench", "benchmark", "attention logger", "record attention")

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
        cap_bytes = max(1, max_tensor_mib) * MIB if save_tensors else 0
        hooks = CaptureHooks(name, cap_bytes, model_class_name(model), node_id)
        clone = with_wrappers(model, "attnbench_capture", hooks.around_sampling, hooks.around_pass)
        clone.model_options.setdefault("transformer_options", {})[CAPTURE_MARK] = True
        return (clone,)
