"""Counting the attention calls of one sampling, and writing them down."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import importlib
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..identity import VERSION
from ..results.store import create_file, replace_file
from ..text import JsonDict
from ..workloads.case import Case, case_to_row
from ..workloads.layout import place_inputs
from ..workloads.replay import CAPTURE_FORMAT, CAPTURE_KIND
from .describe import describe_call
from .samples import SampleKeeper


class Recorder:
    def __init__(self, sigmas: Sequence[float], tensor_cap_bytes: int) -> None:
        self.counts: collections.Counter[Case] = collections.Counter()
        self.unrecorded = 0
        self._sigmas, self._steps = sigmas, max(0, len(sigmas) - 1)
        self._keeper = SampleKeeper(tensor_cap_bytes) if tensor_cap_bytes else None
        self._step = self._passes = 0
        self._in_this_pass: collections.Counter[Case] = collections.Counter()
        self._in_a_pass: collections.Counter[Case] = collections.Counter()

    @property
    def has_samples(self) -> bool:
        return bool(self._keeper and self._keeper.samples)

    def begin_pass(self, sigma: Any) -> None:
        self._passes += 1
        self._in_a_pass |= self._in_this_pass
        self._in_this_pass = collections.Counter()
        if self._keeper:  # reading sigma waits for the GPU
            with contextlib.suppress(AttributeError, RuntimeError, TypeError):
                now = float(sigma.max()) * 1.0001
                self._step = sum(earlier > now for earlier in self._sigmas)

    def record(self, args: tuple[Any, ...], kwargs: JsonDict, patchable: bool) -> None:
        """Never raises: the user's generation matters more than its record."""
        try:
            case, tensors = describe_call(args, kwargs, patchable)
        except Exception:
            self.unrecorded += 1
            return
        self.counts[case] += 1
        if self._keeper:
            with contextlib.suppress(Exception):
                layer, layers = self._in_this_pass[case], self._in_a_pass[case]
                self._keeper.offer(case, tensors, self._step, self._steps, layer, layers)
        self._in_this_pass[case] += 1

    def write(self, output_folder: Path, name: str, model: str, finished: bool) -> Path:
        """The name is the user's text, so it can only ever be a plain file name."""
        folder = output_folder / "attnbench"
        folder.mkdir(parents=True, exist_ok=True)
        if not folder.resolve().is_relative_to(output_folder.resolve()):
            raise OSError(f"{folder} is a link out of the output folder")
        stem = "capture-" + (re.sub(r"[^\w-]+", "-", name, flags=re.ASCII).strip("-")[:60] or model.lower())
        samples = self._keeper.samples if self._keeper else []
        capture: JsonDict = {"kind": CAPTURE_KIND, "format": CAPTURE_FORMAT, "tool": VERSION, "model": model}
        capture.update(steps=self._steps, passes=self._passes, finished=finished, unrecorded_calls=self.unrecorded)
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
        details = [case.shape_text, case.layout, *["masked"] * bool(case.mask), case.dtype]
        counted = dataclasses.replace(
            case, label=f"[{model}] {' '.join(details)}", calls=self.counts[case], samples=samples
        )
        strides = {name: list(place.strides) for name, place in zip("qkv", place_inputs(case)[1], strict=True)}
        return {**case_to_row(counted), "kv_len": case.key_len, "tensor_strides": strides}
