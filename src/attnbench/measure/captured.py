"""The tensors that a capture saved."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from pathlib import Path

from ..workloads.case import Case
from ..workloads.tensor_file import read_tensor_index, sample_case
from .inputs import Inputs
from .tensors import BorrowedTensors


def captured_tensors(case: Case, sample: str, tensor_files: Sequence[str], device: str) -> BorrowedTensors | None:
    """`sample` is "<number of the file>:<name>". None if the model's own values were not finite already."""
    number, _, name = sample.partition(":")
    path = Path(tensor_files[int(number)])
    index = read_tensor_index(path)
    with importlib.import_module("safetensors").safe_open(path, "pt") as file:
        tensors = [file.get_tensor(f"{name}.{part}") for part in "qkv"]
    if not all(tensor.isfinite().all() for tensor in tensors):
        return None
    laid_out = Inputs(sample_case(case, name, index), device, 0)
    views = laid_out.operands()
    for view, tensor in zip((views.q, views.k, views.v), tensors, strict=True):
        view.copy_(tensor)
    return BorrowedTensors(laid_out.case, views, protect=False)  # they are used once
