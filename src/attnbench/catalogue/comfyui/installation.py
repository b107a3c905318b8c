"""Finding the ComfyUI on this machine, and the Python that it uses."""

import configparser
import contextlib
import glob
import json
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path

from ...base.errors import InputError
from ...base.identity import STANDALONE, own_path
from ...base.shell import program_to_type, quote_path
from .version import FLASH_FIRST_SINCE, ComfyUI, Edition, Origin, parse_version

_PYTHON_PLACES = (
    "python_embeded/python.exe",
    *(f"{venv}/{python}" for venv in (".venv", "venv") for python in ("Scripts/python.exe", "bin/python")),
)
_FLASH_FIRST_SOURCE = r"SDPA_BACKEND_PRIORITY = \[\s*SDPBackend\.FLASH_ATTENTION,\s*SDPBackend\.CUDNN_ATTENTION"


def _text_if_any(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig", errors="replace")
    except (OSError, ValueError):
        return ""


def _home() -> Path:
    return Path(os.path.expanduser("~"))


def _app_data(variable: str) -> Path:
    """Windows names these folders; on Linux the same programs use ~/.config."""
    return Path(os.environ.get(variable) or _home() / ".config")


def _comfyui_in(folder: Path) -> Path | None:
    places = (folder, folder / "ComfyUI", folder / "resources" / "ComfyUI")
    return next((place for place in places if os.path.isfile(place / "comfy" / "ops.py")), None)


def _nearby_folders() -> list[Path]:
    """The script may lie beside ComfyUI, in it, or anywhere under its custom_nodes."""
    starts = [own_path().parent, Path.cwd()]
    return [*starts, *(up.parent for start in starts for up in (start, *start.parents) if up.name == "custom_nodes")]


def _desktop_folders() -> list[Path]:
    folders = []
    with contextlib.suppress(ValueError, TypeError, AttributeError):
        installs = json.loads(_text_if_any(_app_data("APPDATA") / "Comfy Desktop" / "installations.json"))
        folders = [Path(install["installPath"]) for install in installs if install.get("installPath")]
    local = _app_data("LOCALAPPDATA")
    installs_folder = local / "Comfy-Desktop" / "ComfyUI-Installs"
    # Unlike Path.glob, this passes over a folder that cannot be read.
    folders += map(Path, sorted(glob.glob(os.path.join(glob.escape(str(installs_folder)), "*"))))
    return folders + [local / "Programs" / name for name in ("ComfyUI", "@comfyorgcomfyui-electron")]


def _comfy_cli_folders() -> list[Path]:
    config = configparser.ConfigParser(interpolation=None)
    with contextlib.suppress(configparser.Error):
        config.read_string(_text_if_any(_app_data("LOCALAPPDATA") / "comfy-cli" / "config.ini"))
    chosen = filter(None, map(config.defaults().get, ("default_workspace", "recent_workspace")))
    return [*map(Path, chosen), _home() / "Documents" / "comfy", _home() / "comfy"]


def _installed_folder() -> Path | None:
    """The ComfyUI that this Python belongs to comes first: its kernels are the ones that are measured."""
    around_python = Path(sys.prefix).parent
    folders = [around_python, *_nearby_folders(), *_desktop_folders(), *_comfy_cli_folders(), _home()]
    return next(filter(None, map(_comfyui_in, folders)), None)


def _edition_of(folder: Path) -> Edition:
    if os.path.isdir(folder.parent / "python_embeded"):
        return "portable"
    if folder.parent.name == "resources":
        return "old desktop"
    return "desktop" if folder.parent in _desktop_folders() else "manual"


def _read_comfyui(folder: Path, origin: Origin, windows: bool) -> ComfyUI:
    named = re.search(r"__version__ = [\"']([0-9.]+)", _text_if_any(folder / "comfyui_version.py"))
    version = parse_version(named[1]) if named else ()
    # A checkout between two releases has the earlier number, and may have the later order.
    is_in_source = re.search(_FLASH_FIRST_SOURCE, _text_if_any(folder / "comfy" / "ops.py")) is not None
    flash_first = is_in_source or version >= FLASH_FIRST_SINCE
    return ComfyUI(version, origin, flash_first, windows, _edition_of(folder.absolute()))


def choose_comfyui(given: str | None, windows: bool = sys.platform == "win32") -> ComfyUI:
    """The folder or version that was given, else the ComfyUI on this machine, else the newest known."""
    if given is None:
        folder = _installed_folder()
        return _read_comfyui(folder, "found", windows) if folder else ComfyUI(windows=windows)
    if folder := _comfyui_in(Path(os.path.expanduser(given))):
        return _read_comfyui(folder, "given", windows)
    if version := parse_version(given):
        return ComfyUI(version, "given", version >= FLASH_FIRST_SINCE, windows)
    raise InputError(
        f"--comfyui {given}: not a version, and there is no comfy/ops.py there. "
        "Give ComfyUI's own folder, or a version such as 0.33."
    )


def local_edition(given: str | None) -> Edition:
    """How ComfyUI is started on this machine, or most likely is."""
    comfyui = choose_comfyui(given if given and _comfyui_in(Path(os.path.expanduser(given))) else None)
    if comfyui.edition != "unknown":
        return comfyui.edition
    return "portable" if comfyui.windows else "manual"


def comfyui_folder(given: str | None) -> Path | None:
    """The folder that was given, else that of the ComfyUI on this machine."""
    return (_comfyui_in(Path(os.path.expanduser(given))) if given else None) or _installed_folder()


def comfy_python() -> Path | None:
    """The Python of the ComfyUI on this machine, if it is not the one that is running."""
    installed = _installed_folder()
    found = [folder / _PYTHON_PLACES[0] for folder in _nearby_folders()]
    if installed:
        found += [folder / place for folder in (installed, installed.parent) for place in _PYTHON_PLACES]
    found = list(filter(os.path.isfile, found))
    # A virtual environment's python is a link, so compare the folders that hold them.
    running = Path(sys.executable).parent.resolve()
    return None if not found or any(python.parent.resolve() == running for python in found) else found[0]


def which_python_to_use(written: Callable[[str], str] = str) -> str:
    """`written` may give a path another form."""
    script = quote_path(written(str(own_path()))) if STANDALONE else "bench_linux.py"
    if python := comfy_python():
        return f"Run it with ComfyUI's Python: {program_to_type(written(str(python)))} -s {script}"
    return (
        "Run it with the Python that ComfyUI uses: python_embeded\\python.exe -s bench_windows.py for the portable "
        "build, or the python in ComfyUI's venv. To use this Python, install torch in it: https://pytorch.org"
    )
