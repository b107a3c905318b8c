"""The pictures, videos and checkpoints that a workflow names, where they are on this machine."""

import contextlib
import functools
import importlib
import os
import re
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

from ..base.text import one_line
from ..catalogue.models.record import Size
from .png import png_size

_MODEL_FOLDERS = ("models/diffusion_models", "models/unet", "models/checkpoints")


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
    av = importlib.import_module("av")
    # With no protocol allowed, a playlist cannot lead the library to other files and hosts.
    with path.open("rb") as file, av.open(file, options={"protocol_whitelist": "none"}) as video:
        stream = video.streams.video[0]
        return Footage((stream.width, stream.height), stream.frames, float(stream.average_rate or 0))


class LocalFiles:
    """ComfyUI saves workflows and pictures under the folder that holds its inputs and models, so look above too."""

    def __init__(self, workflow: Path, comfyui: Path | None) -> None:
        self._beside = workflow.absolute().parent
        self._bases = [*filter(None, [comfyui]), self._beside, *self._beside.parents]
        self.footage = functools.cache(self._footage)

    @staticmethod
    def _find(name: str, folders: list[Path]) -> Path | None:
        relative = PureWindowsPath(name[:1000])
        if relative.anchor or ".." in relative.parts:  # a stranger's workflow may not point elsewhere
            return None
        return next(filter(os.path.isfile, (folder.joinpath(*relative.parts) for folder in folders)), None)

    def checkpoint(self, name: str) -> Path | None:
        return self._find(name, [base / folder for base in self._bases for folder in _MODEL_FOLDERS])

    def _footage(self, name: str, is_video: bool) -> Footage | str:
        """Or why there is none."""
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
