"""The ComfyUI beside the script, and the Python that it uses."""

import contextlib
import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path

from ..errors import InputError
from ..identity import STANDALONE, own_path, quote_path
from .sensors import ask_nvidia_smi

_CUDNN_FIRST = ("cudnn", "flash", "efficient", "math")
_FLASH_FIRST = ("flash", "cudnn", "efficient", "math")
_PYTHON_PLACES = (
    "python_embeded/python.exe",
    *(f"{venv}/{python}" for venv in (".venv", "venv") for python in ("Scripts/python.exe", "bin/python")),
)


@dataclass(frozen=True)
class ComfyRules:
    """How this system's ComfyUI orders SDPA's kernels; empty where it leaves that to PyTorch."""

    name: str
    sdpa_order: tuple[str, ...]


def _nearby_folders() -> list[Path]:
    starts = [own_path().parent, Path.cwd()] if STANDALONE else [Path.cwd()]
    # The script may lie beside ComfyUI, in it, or in its custom_nodes.
    folders = [folder for start in starts for folder in (start, start / "ComfyUI")]
    folders += [start.parent for start in starts if start.name in ("custom_nodes", "ComfyUI")]
    return folders + [folder.parent for folder in folders if folder.name == "ComfyUI"]


def _is_comfyui(folder: Path) -> bool:
    return os.path.isfile(folder / "comfy" / "ops.py")


def comfy_rules(given: str | None, platform: str = sys.platform) -> ComfyRules:
    """Read the ComfyUI that was named or is nearby. Without one, v0.19's rule holds."""
    folder = next(filter(_is_comfyui, [Path(given), Path(given, "ComfyUI")] if given else _nearby_folders()), None)
    if given and folder is None:
        raise InputError(f"--comfyui {given}: no comfy/ops.py there. Give ComfyUI's own folder.")
    source = ""
    with contextlib.suppress(OSError):
        source = (folder / "comfy" / "ops.py").read_text("utf-8", errors="replace") if folder else ""
    if re.search(r"SDPA_BACKEND_PRIORITY = \[\s*SDPBackend\.FLASH_ATTENTION,\s*SDPBackend\.CUDNN_ATTENTION", source):
        return ComfyRules("newer", _FLASH_FIRST)
    return ComfyRules("v0.19", _CUDNN_FIRST if platform == "win32" else ())


def comfy_python() -> Path | None:
    """The Python of a ComfyUI nearby, if it is not the one that is running."""
    folders = _nearby_folders()
    has_comfyui = any(_is_comfyui(folder) or os.path.isfile(folder / "main.py") for folder in folders)
    places = _PYTHON_PLACES if has_comfyui else _PYTHON_PLACES[:1]
    found = [folder / place for folder in folders for place in places if os.path.isfile(folder / place)]
    # A virtual environment's python is a link, so compare the folders that hold them.
    running = Path(sys.executable).parent.resolve()
    return None if not found or any(python.parent.resolve() == running for python in found) else found[0]


def which_python_to_use() -> str:
    script = quote_path(own_path()) if STANDALONE else "bench_linux.py"
    if python := comfy_python():
        return f"Run it with ComfyUI's Python: {quote_path(python)} -s {script}"
    return (
        "Run it with the Python that ComfyUI uses: python_embeded\\python.exe -s bench_windows.py for the portable "
        "build, or the python in ComfyUI's venv. To use this Python, install torch in it: https://pytorch.org"
    )


def unused_card_notice(torch_version: str, cuda: str) -> str | None:
    """For a run that found no GPU: why, if an NVIDIA card is there."""
    cards = ask_nvidia_smi("name")
    if not cards:
        return None
    if cuda == "n/a":
        return (
            f"torch {torch_version} is a CPU-only build, but this machine has an {cards[0][0]}. "
            "Use ComfyUI's Python, or install a CUDA build of torch: https://pytorch.org"
        )
    return (
        f"torch {torch_version} cannot use the {cards[0][0]}. Update the NVIDIA driver to one for CUDA {cuda}, "
        "and check that CUDA_VISIBLE_DEVICES does not hide the card."
    )
