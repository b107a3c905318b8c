"""The card and the kernels that Attention Auto may use in this process."""

from __future__ import annotations

import contextlib
import dataclasses
import platform
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from ...base.errors import CannotMeasureError, InputError
from ...base.identity import tool_record
from ...base.text import one_line
from ...base.units import GIB
from ...catalogue.comfyui.installation import choose_comfyui
from ...catalogue.comfyui.version import ComfyUI
from ...catalogue.kernels.record import Backend, LoadedKernel, Precision
from ...catalogue.kernels.registry import with_user_kernels
from ...measure.device import CpuDevice, Device, GpuDevice
from ...measure.environment import error_text, installed_version, load_backend
from ...measure.process.messages import Setup
from ..host import comfy_module, is_cancellation, raise_if_cancelled, tell_user
from .screening import Screening, screen_kernels
from .store import FaultRecord, TuningStore, digest_of
from .tuning import COMFY_EXACT, COMFY_FLAG

_SCREENING_ROOM = 2 * GIB  # a second process on the card, and its largest row


class CardFaultError(RuntimeError):
    """After a device fault nothing works in this process."""


@dataclasses.dataclass(frozen=True)
class KernelChoice:
    """Tests and benchmarks can allow only these `keys`, and add kernels of their own as `--kernel` takes them."""

    keys: tuple[str, ...] = ()
    own: tuple[str, ...] = ()
    precision: Precision = "8-bit"


def _running_comfyui() -> ComfyUI:
    with contextlib.suppress(AttributeError, TypeError, InputError):
        return choose_comfyui(str(Path(comfy_module("folder_paths").__file__).parent))
    return choose_comfyui(None)


class Machine:
    def __init__(self, torch_device: Any, folder: Path, choice: KernelChoice) -> None:
        import torch

        self.torch_device, is_gpu = torch_device, torch_device.type == "cuda"
        index = torch_device.index or 0
        self.device: Device = GpuDevice(index, None) if is_gpu else CpuDevice(None)
        comfyui, where = _running_comfyui(), str(index) if is_gpu else "cpu"
        self._setup = Setup(comfyui, where, choice.own, precision=choice.precision)
        # Bare SDPA is one of the others, or else the math kernel, whose memory is quadratic.
        known = with_user_kernels(choice.own, choice.precision)
        self.backends = {key: known[key] for key in choice.keys or known if key != "sdpa"}
        card = torch.cuda.get_device_name(index) if is_gpu else platform.machine()
        base = [card, str(torch.__version__), installed_version("triton", "triton-windows")]
        versions = {key: installed_version(*backend.package.distributions) for key, backend in self.backends.items()}
        self._builds = {key: f"{key}-{digest_of([base, version])}" for key, version in versions.items()}
        facts = {"base": base, "kernels": versions, "own": choice.own, "comfyui": comfyui.release}
        self.store, self.faults = TuningStore(folder, facts | tool_record()), FaultRecord(folder)
        self.screening_trouble = ""
        self._loaded: dict[str, LoadedKernel] = {}

    def screenings_in(self, dtype: str) -> dict[str, Screening]:
        return {key: Screening(**screening) for key, screening in self.store.screenings.get(dtype, {}).items()}

    def screen(self, keys: Collection[str], dtypes: Sequence[str], node_id: object) -> None:
        """Screen the kernels that have no result yet. A failed attempt is not repeated before a restart."""
        for dtype in dtypes:
            screenings = self.store.screenings.setdefault(dtype, {})
            if self.screening_trouble or not (missing := [key for key in keys if key not in screenings]):
                continue
            tell_user("Attention Auto is testing the installed kernels. It does so once; allow a minute.", node_id)
            if self.device.is_gpu and (management := comfy_module("comfy.model_management")):
                management.free_memory(_SCREENING_ROOM, self.torch_device)
                management.soft_empty_cache()
            trouble = "The card was too full. Close other programs that use it."
            try:
                screened = screen_kernels(self._setup, missing, dtype, raise_if_cancelled)
            except (CannotMeasureError, OSError) as error:
                screened, trouble = {}, one_line(error, 300)
            screenings.update({key: dataclasses.asdict(screening) for key, screening in screened.items()})
            self.store.save()
            if len(screened) < len(missing):
                self.screening_trouble = f"Some kernels could not be tested, until ComfyUI is restarted. {trouble}"

    def absent(self, keys: Collection[str], dtypes: Sequence[str]) -> list[str]:
        """Name the kernels that are not used for now."""
        faulted = self.faulted()
        return [key for key in keys if key in faulted or any(key not in self.store.screenings[one] for one in dtypes)]

    def faulted(self) -> dict[str, Path]:
        paths = {key: self.faults.path_of(build) for key, build in self._builds.items()}
        return {key: path for key, path in paths.items() if path.exists()}

    def note_running(self, key: str = "") -> None:
        self.faults.note_running(self._builds.get(key, ""))

    def loaded(self, backend: Backend) -> LoadedKernel:
        if backend.key not in self._loaded:
            state, module = load_backend(backend, self.device.card)
            if state.state != "ok":
                raise ImportError(state.reason)
            self._loaded[backend.key] = LoadedKernel(backend, module, self._setup.comfyui.call_style)
        return self._loaded[backend.key]

    def raise_if_fatal(self, error: BaseException, keys: Collection[str]) -> None:
        """Handle an error that came while these kernels were in use. It returns if the generation can go on."""
        if is_cancellation(error) or isinstance(error, CardFaultError):
            raise error
        try:
            self.device.synchronize()
        except RuntimeError as fault:
            ours = [key for key in keys if key not in (COMFY_EXACT, COMFY_FLAG)]
            if not ours:
                raise error from None
            for key in ours:
                self.faults.add(self._builds[key], f"The card faulted while it was in use: {error_text(fault)}")
            titles = " and ".join(self.backends[key].title for key in ours)
            raise CardFaultError(
                f"The card faulted while Attention Auto was using {titles}, which it will not use again. "
                "Restart ComfyUI, and generate again."
            ) from error
