"""The workflow that ComfyUI and VideoHelperSuite put into a WebP or a video, beside its pixels."""

import contextlib
import importlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..base.errors import InputError
from ..base.units import MIB

PICTURE_SUFFIXES = (".png", ".webp", ".jpg", ".jpeg", ".gif")
VIDEO_SUFFIXES = (".mp4", ".webm", ".mkv", ".mov", ".flac", ".mp3")
PICTURE_LIMIT_MIB = 256  # Pillow reads a WebP whole


@contextlib.contextmanager
def opened_video(path: Path) -> Iterator[Any]:
    av = importlib.import_module("av")
    # With no protocol allowed, a playlist cannot lead the library to other files and hosts.
    with path.open("rb") as file, av.open(file, options={"protocol_whitelist": "none"}) as video:
        yield video


def _video_tags(path: Path) -> dict[str, str]:
    with opened_video(path) as video:
        return {name.lower(): text for name, text in video.metadata.items()}


def _picture_tags(path: Path) -> dict[str, str]:
    """ComfyUI writes each as name:text, into fields that are meant for the camera's make and model."""
    with importlib.import_module("PIL.Image").open(path) as picture:
        fields = [text.partition(":") for text in picture.getexif().values() if isinstance(text, str)]
    return {name.lower(): text for name, _, text in fields}


def media_tags(path: Path) -> dict[str, str]:
    is_video = path.suffix.lower() in VIDEO_SUFFIXES
    if not is_video and path.stat().st_size > PICTURE_LIMIT_MIB * MIB:
        raise InputError(f"{path}: larger than the limit of {PICTURE_LIMIT_MIB} MiB. Give the workflow's JSON file.")
    try:
        return _video_tags(path) if is_video else _picture_tags(path)
    except ImportError:
        raise InputError(
            f"{path}: reading it needs the package {'av (PyAV)' if is_video else 'Pillow'}, which this Python lacks. "
            "Run this with ComfyUI's Python, which has it, or give the workflow's JSON file."
        ) from None
    except Exception:  # each library has errors of its own
        raise InputError(
            f"{path}: damaged, cut short, or not what its name says. Get a whole copy, or the workflow's JSON file."
        ) from None
