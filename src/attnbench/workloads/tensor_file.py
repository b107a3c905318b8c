"""The index of a safetensors file. Only its JSON header is parsed; nothing in the file is executed."""

import dataclasses
import math
from dataclasses import dataclass
from pathlib import Path

from ..errors import InputError
from ..text import os_reason, parse_json
from ..units import MIB
from .case import DTYPE_BYTES, Case, checked_case, is_count

_SAFETENSORS_DTYPES = {"F16": "fp16", "BF16": "bf16", "F32": "fp32"}


@dataclass(frozen=True)
class TensorEntry:
    dtype: str
    shape: tuple[int, ...]
    start: int
    size: int


def read_tensor_index(path: Path) -> dict[str, TensorEntry]:
    damaged = f"{path}: damaged, or not the safetensors file of this capture. Capture again, or delete it."
    try:
        with path.open("rb") as file:
            header_size, file_size = int.from_bytes(file.read(8), "little"), path.stat().st_size
            if not 0 < header_size <= min(4 * MIB, file_size - 8):
                raise InputError(damaged)
            header = parse_json(file.read(header_size).decode("utf-8", "replace"), path)
        index = {}
        for name, entry in header.items():
            if name == "__metadata__":
                continue
            dtype, shape, (start, end) = (
                _SAFETENSORS_DTYPES[entry["dtype"]],
                tuple(entry["shape"]),
                entry["data_offsets"],
            )
            is_sound = len(shape) == 4 and all(map(is_count, shape)) and is_count(start, 0, file_size)
            if (
                not is_sound
                or end - start != math.prod(shape) * DTYPE_BYTES[dtype]
                or 8 + header_size + end > file_size
            ):
                raise InputError(damaged)
            index[name] = TensorEntry(dtype, shape, 8 + header_size + start, int(end - start))
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({os_reason(error)}). Check the path.") from None
    except (AttributeError, KeyError, TypeError, ValueError):
        raise InputError(damaged) from None
    return index


def sample_case(case: Case, name: str, index: dict[str, TensorEntry]) -> Case:
    """The call that a saved sample makes: as its row's, but with the few heads and the tokens that were kept."""
    if not all(f"{name}.{part}" in index for part in "qkv"):
        raise InputError(f"the tensors of sample {name[:40]!r} are missing")
    q, k, v = (index[f"{name}.{part}"] for part in "qkv")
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
        raise InputError(f"the tensors of sample {name[:40]!r} do not match their call")
    return checked_case(sample)
