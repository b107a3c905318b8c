"""The shapes in a capture's safetensors file. Nothing in the file is executed."""

import dataclasses
import importlib
from dataclasses import dataclass
from pathlib import Path

from ..errors import InputError
from .case import Case, checked_case

_SAFETENSORS_DTYPES = {"F16": "fp16", "BF16": "bf16", "F32": "fp32"}


@dataclass(frozen=True)
class TensorEntry:
    dtype: str
    shape: tuple[int, ...]


def read_tensor_index(path: Path) -> dict[str, TensorEntry]:
    """Raises ImportError where the library is absent."""
    safetensors = importlib.import_module("safetensors")
    try:
        with safetensors.safe_open(path, "numpy") as file:  # "pt" would import torch into the supervisor
            names = file.keys()
            parts = {name: file.get_slice(name) for name in names}
            return {
                name: TensorEntry(_SAFETENSORS_DTYPES[part.get_dtype()], tuple(part.get_shape()))
                for name, part in parts.items()
            }
    except (safetensors.SafetensorError, KeyError, OSError) as error:
        raise InputError(f"damaged, or not the tensors of this capture ({error})") from None


def sample_case(case: Case, name: str, index: dict[str, TensorEntry]) -> Case:
    """The call that a saved sample makes: as its row's, but with the few heads and the tokens that were kept."""
    if not all(f"{name}.{part}" in index for part in "qkv"):
        raise InputError(f"the tensors of sample {name[:40]!r} are missing")
    q, k, v = (index[f"{name}.{part}"] for part in "qkv")
    mismatch = InputError(f"the tensors of sample {name[:40]!r} do not match their call")
    if len(q.shape) != 4 or len(k.shape) != 4:
        raise mismatch
    batch, heads, seq, _ = q.shape
    sample = dataclasses.replace(
        case,
        batch=batch,
        heads=heads,
        seq=seq,
        kv_heads=0,
        kv_len=k.shape[2],
        mask_shape=(),
        layout=case.layout[:3],
        strides=(),
        backward=False,
        samples=(),
    )
    if sample.shapes != [q.shape, k.shape, v.shape] or {q.dtype, k.dtype, v.dtype} != {case.dtype}:
        raise mismatch
    return checked_case(sample)
