"""Inputs made of the tensors that a capture saved."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ..workloads.case import Case
from ..workloads.tensor_file import TensorEntry, read_tensor_index, sample_case
from .inputs import Inputs, torch_dtype

if TYPE_CHECKING:
    from torch import Tensor


def _read_tensor(path: Path, entry: TensorEntry) -> Tensor:
    import torch

    with path.open("rb") as file:
        file.seek(entry.start)
        data = bytearray(file.read(entry.size))
    return torch.frombuffer(data, dtype=torch_dtype(entry.dtype)).reshape(entry.shape)


def captured_inputs(case: Case, sample: str, tensor_files: Sequence[str], device: str) -> Inputs | None:
    """`sample` is "<number of the file>:<name>". None if the model's own values were not finite already."""
    number, _, name = sample.partition(":")
    path = Path(tensor_files[int(number)])
    index = read_tensor_index(path)
    tensors = [_read_tensor(path, index[f"{name}.{part}"]) for part in "qkv"]
    if not all(tensor.isfinite().all() for tensor in tensors):
        return None
    return Inputs(sample_case(case, name, index), device, 0, saved=tensors)
