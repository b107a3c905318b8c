"""Which model a checkpoint holds, by its header or else by its name."""

import dataclasses
import importlib
import re
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

from ..catalogue.models.generation import Weights
from ..catalogue.models.record import Model
from ..catalogue.models.registry import MODELS, model_by_file_name, models_by_header

_OWN_KERNEL_KEY = ".comfy_attention.config"


@dataclass(frozen=True)
class Checkpoint:
    model: Model | None = None
    by_header: bool = False
    kernels: tuple[str, ...] | None = None  # that it names for its own layers; None if its header was not read
    is_quantised: bool = False  # by its header


def weights_by_name(file_name: str) -> Weights:
    name = PureWindowsPath(file_name[-300:]).name.lower()
    if name.endswith(".gguf"):
        return "gguf"
    return "quantised" if re.search(r"fp[48]|int[48]|nf4|e4m3|e5m2|w[48]a\d", name) else "16-bit"


def _read_header(path: Path) -> tuple[dict[str, list[int]], Checkpoint]:
    """The tensors' shapes, and all that it says but its model."""
    with importlib.import_module("safetensors").safe_open(path, "numpy") as file:
        names = file.keys()
        shapes = {name: file.get_slice(name).get_shape() for name in names}
        dtypes = {file.get_slice(name).get_dtype() for name in names if name.endswith(".weight")}
        configs = [name for name in names if name.endswith(_OWN_KERNEL_KEY)]
        text = b" ".join(file.get_slice(name)[: min(1000, shapes[name][0])].tobytes() for name in configs)
    kernels = dict.fromkeys(name.decode() for name in re.findall(rb'"attention":\s*"(\w{1,40})"', text))
    own_kernels = tuple(kernels or ["a kernel of its own"] if configs else [])
    return shapes, Checkpoint(kernels=own_kernels, is_quantised=bool(dtypes - {"F16", "BF16", "F32", "F64"}))


def identify_checkpoint(file_name: str, path: Path | None) -> Checkpoint:
    named = model_by_file_name(file_name)
    if path is None:
        return Checkpoint(named)
    try:
        shapes, header = _read_header(path)
    except Exception:  # GGUF, a pickle, half a download, or no such library
        return Checkpoint(named)
    ids = models_by_header(shapes)
    if ids is None:
        return dataclasses.replace(header, model=named)
    model = named if named and named.id in ids else MODELS[ids[0]] if ids else None
    return dataclasses.replace(header, model=model, by_header=True)
