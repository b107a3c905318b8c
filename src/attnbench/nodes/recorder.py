"""Counting the attention calls of one sampling, and writing them down."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import importlib
import json
import re
from pathlib import Path
from typing import Any

from ..base.files import create_file, replace_file
from ..base.identity import VERSION
from ..base.text import JsonDict
from ..catalogue.case import Case, case_to_row
from ..catalogue.layout import place_inputs
from ..workflows.captures import CAPTURE_FORMAT, CAPTURE_KIND
from .clock import StepClock
from .describe import AttentionCall
from .host import outside_memory_plan
from .interception import INTERCEPTION, AttentionFunction, has_own_kernel, override_of
from .samples import SampleKeeper

CAPTURE_MARK = "attnbench_capture"  # a patch node can reach a call that has this in its transformer_options


def _has_sparse_node(options: JsonDict) -> bool:
    """ComfyUI's own puts its override back on top in a callback at every step."""
    callbacks = [key for keyed in (options.get("callbacks") or {}).values() for key in keyed]
    return "block_sparse_attention" in callbacks or "chunked_attention_override" in options


class Recorder:
    def __init__(self, clock: StepClock, tensor_cap_bytes: int) -> None:
        self.counts: collections.Counter[Case] = collections.Counter()
        self.has_sparse_node = False
        self._clock = clock
        self._keeper = SampleKeeper(tensor_cap_bytes) if tensor_cap_bytes else None
        self._cases: dict[tuple[Any, ...], Case] = {}
        self._functions: set[str] = set()
        self._device: Any = None
        self._passes = self._unrecorded = self._own_kernel_calls = 0
        self._in_this_pass: collections.Counter[Case] = collections.Counter()
        self._in_a_pass: collections.Counter[Case] = collections.Counter()

    @property
    def has_samples(self) -> bool:
        return bool(self._keeper and self._keeper.samples)

    def begin_pass(self, options: JsonDict) -> None:
        self._passes += 1
        self._in_a_pass |= self._in_this_pass
        self._in_this_pass = collections.Counter()
        self.has_sparse_node |= _has_sparse_node(options)

    def record(self, function: AttentionFunction, args: tuple[Any, ...], kwargs: JsonDict) -> None:
        """This never raises: the user's generation matters more than its record."""
        try:
            call, patchable = AttentionCall(args, kwargs), CAPTURE_MARK in (kwargs.get("transformer_options") or {})
            if (signature := (call.signature(), patchable)) not in self._cases:
                self._cases[signature], self._device = call.case(patchable), call.operands().q.device
        except Exception:
            self._unrecorded += 1
            return
        case = self._cases[signature]
        self.counts[case] += 1
        self._own_kernel_calls += has_own_kernel(kwargs) and not override_of(kwargs)
        is_replaced = override_of(kwargs) or has_own_kernel(kwargs) or INTERCEPTION.is_served
        self._functions.add("other" if is_replaced else getattr(function, "__name__", "other"))
        if self._keeper:
            with contextlib.suppress(Exception), self._clock.paused(), outside_memory_plan():
                operands, layer, layers = call.operands(), self._in_this_pass[case], self._in_a_pass[case]
                tensors = [operands.q, operands.k, operands.v]
                self._keeper.offer(case, tensors, self._clock.step, self._clock.steps, layer, layers)
        self._in_this_pass[case] += 1

    def _circumstances(self) -> JsonDict:
        import torch

        seconds = self._clock.step_seconds()
        return {
            "step_seconds": seconds and float(f"{seconds:.4g}"),
            "gpu": torch.cuda.get_device_name(self._device) if self._device.type == "cuda" else self._device.type,
            "attention": min(self._functions) if len(self._functions) == 1 else "other",
            "sparse_node": self.has_sparse_node,
            "own_kernel_calls": self._own_kernel_calls,
            "unrecorded_calls": self._unrecorded,
        }

    def write(self, output_folder: Path, name: str, model: str, finished: bool) -> Path:
        """The name is the user's text, so it can only ever be a plain file name."""
        folder = output_folder / "attnbench"
        folder.mkdir(parents=True, exist_ok=True)
        if not folder.resolve().is_relative_to(output_folder.resolve()):
            raise OSError(f"{folder} is a link out of the output folder")
        stem = "capture-" + (re.sub(r"[^\w-]+", "-", name, flags=re.ASCII).strip("-")[:60] or model.lower())
        samples = self._keeper.samples if self._keeper else []
        capture: JsonDict = {"kind": CAPTURE_KIND, "format": CAPTURE_FORMAT, "tool": VERSION, "model": model}
        capture.update(steps=self._clock.steps, passes=self._passes, finished=finished, **self._circumstances())
        capture["calls"] = [self._call_record(case, model, ()) for case in self.counts]
        path = create_file(folder / f"{stem}.json", json.dumps(capture, indent=2).encode())
        if samples:
            tensors = {
                f"s{i}.{part}": t
                for i, sample in enumerate(samples)
                for part, t in zip("qkv", sample.tensors, strict=True)
            }
            data = importlib.import_module("safetensors.torch").save(tensors)
            capture["tensors"] = create_file(path.with_suffix(".safetensors"), data).name
            capture["tensors_note"] = (
                "The tensors derive from your prompt and images. Share the .json file alone to keep them private."
            )
            capture["samples"] = {
                f"s{i}": {"step": s.step, "layer": s.layer, "why": s.why} for i, s in enumerate(samples)
            }
            capture["calls"] = [
                self._call_record(
                    case, model, tuple(f"s{i}" for i, sample in enumerate(samples) if sample.case == case)
                )
                for case in self.counts
            ]
            replace_file(path, json.dumps(capture, indent=2).encode())
        return path

    def _call_record(self, case: Case, model: str, samples: tuple[str, ...]) -> JsonDict:
        details = filter(None, [case.shape_text, case.layout, case.mask and "masked", case.dtype])
        counted = dataclasses.replace(
            case, label=f"[{model}] {' '.join(details)}", calls=self.counts[case], samples=samples
        )
        strides = {name: list(place.strides) for name, place in zip("qkv", place_inputs(case)[1], strict=True)}
        return {**case_to_row(counted), "kv_len": case.key_len, "tensor_strides": strides}
