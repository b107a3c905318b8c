"""The pictures, videos and checkpoints that a workflow names: where they are on this machine, and what they hold."""

import contextlib
import functools
import importlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

from ..base.text import one_line
from ..catalogue.models.generation import Weights
from ..catalogue.models.record import Model, Size
from ..catalogue.models.registry import MODELS, models_by_header
from .media import opened_video
from .png import png_size

_OWN_KERNEL_KEY = ".comfy_attention.config"
_MODEL_FOLDERS = ("diffusion_models", "unet", "checkpoints")


@dataclass(frozen=True)
class Checkpoint:
    """What the header of a checkpoint says."""

    models: tuple[Model, ...] | None = None  # the likeliest first; empty for an unknown relative of one
    kernels: tuple[str, ...] | None = None  # it names these for its layers; None means that its header was not read
    is_quantised: bool = False


def weights_by_name(file_name: str) -> Weights:
    name = PureWindowsPath(file_name[-300:]).name.lower()
    if name.endswith(".gguf"):
        return "gguf"
    return "quantised" if re.search(r"fp[48]|int[48]|nf4|e4m3|e5m2|w[48]a\d", name) else "16-bit"


def _read_header(path: Path) -> Checkpoint:
    with importlib.import_module("safetensors").safe_open(path, "numpy") as file:
        names = file.keys()
        shapes = {name: file.get_slice(name).get_shape() for name in names}
        dtypes = {file.get_slice(name).get_dtype() for name in names if name.endswith(".weight")}
        configs = [name for name in names if name.endswith(_OWN_KERNEL_KEY)]
        text = b" ".join(file.get_slice(name)[: min(1000, shapes[name][0])].tobytes() for name in configs)
    kernels = dict.fromkeys(name.decode() for name in re.findall(rb'"attention":\s*"(\w{1,40})"', text))
    own_kernels = tuple(kernels or ["a kernel of its own"] if configs else [])
    ids = models_by_header(shapes)
    models = None if ids is None else tuple(MODELS[name] for name in ids)
    return Checkpoint(models, own_kernels, bool(dtypes - {"F16", "BF16", "F32", "F64"}))


def _extra_model_folders(config: Path) -> Iterator[Path]:
    """These are the folders that extra_model_paths.yaml adds to ComfyUI's own."""
    with contextlib.suppress(Exception):  # there is no such file or library, or ComfyUI could not read it either
        for section in filter(None, importlib.import_module("yaml").safe_load(config.read_bytes()).values()):
            base = config.parent / os.path.expandvars(os.path.expanduser(section.get("base_path", "")))
            yield from (base / line for kind in _MODEL_FOLDERS for line in section.get(kind, "").splitlines() if line)


@dataclass(frozen=True)
class Footage:
    size: Size
    frames: int = 1  # 0 where a video does not say
    fps: float = 0


def shown_file_name(name: str) -> str:
    """A wire can bring any text to a loader, a prompt too, so only what looks like a file's name is shown."""
    match = re.fullmatch(r"(.{1,150}\.[A-Za-z][A-Za-z0-9]{1,10})(?: \[\w+\])?", PureWindowsPath(name[-1000:]).name)
    return one_line(match[1]) if match else "a file"


def _picture_footage(path: Path) -> Footage:
    if size := png_size(path):
        return Footage(size)
    with importlib.import_module("PIL.Image").open(path) as image:
        is_turned = image.getexif().get(0x0112, 1) > 4  # a phone's picture, which ComfyUI sets upright
        return Footage(image.size[::-1] if is_turned else image.size)


def _video_footage(path: Path) -> Footage:
    with opened_video(path) as video:
        stream = video.streams.video[0]
        return Footage((stream.width, stream.height), stream.frames, float(stream.average_rate or 0))


class LocalFiles:
    """ComfyUI saves workflows and pictures under the folder that holds its inputs and models, so look above too."""

    def __init__(self, workflow: Path, comfyui: Path | None) -> None:
        self._beside = workflow.absolute().parent
        self._bases = [*filter(None, [comfyui]), self._beside, *self._beside.parents]
        self._model_folders = [base / "models" / kind for base in self._bases for kind in _MODEL_FOLDERS]
        self._model_folders += (
            f for base in self._bases for f in _extra_model_folders(base / "extra_model_paths.yaml")
        )
        self.footage, self.checkpoint = functools.cache(self._footage), functools.cache(self._checkpoint)

    @staticmethod
    def _find(name: str, folders: list[Path]) -> Path | None:
        relative = PureWindowsPath(name[:1000])
        if relative.anchor or ".." in relative.parts:  # a stranger's workflow may not point elsewhere
            return None
        return next(filter(os.path.isfile, (folder.joinpath(*relative.parts) for folder in folders)), None)

    def _checkpoint(self, name: str) -> Checkpoint:
        if path := self._find(name, self._model_folders):
            with contextlib.suppress(Exception):  # GGUF, a pickle, half a download, or no such library
                return _read_header(path)
        return Checkpoint()

    def _footage(self, name: str, is_video: bool) -> Footage | str:
        """A string says why the file gives none."""
        tagged = re.fullmatch(r"(.*) \[(input|output|temp)\]", name)
        name, folder = tagged.groups() if tagged else (name, "input")
        path = self._find(name, [*(base / folder for base in self._bases), self._beside])
        if path is None:
            return "which was not found"
        with contextlib.suppress(Exception):  # either library may be absent, and each has errors of its own
            footage = _video_footage(path) if is_video else _picture_footage(path)
            if min(footage.size) > 0:
                return footage
        return "which this Python cannot read"
