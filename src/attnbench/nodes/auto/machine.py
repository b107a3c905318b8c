"""The card and the kernels that Attention Auto may use in this process."""

from __future__ import annotations

import contextlib
import dataclasses
import platform
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from ...base.errors import CannotMeasureError, InputError
from ...base.identity import tool_record
from ...base.text import one_line
from ...base.units import GIB
from ...catalogue.case import Case
from ...catalogue.comfyui.installation import choose_comfyui
from ...catalogue.comfyui.version import ComfyUI
from ...catalogue.kernels.record import Backend, LoadedKernel, Precision
from ...catalogue.kernels.registry import with_user_kernels
from ...catalogue.layout import input_bytes
from ...measure.device import CpuDevice, Device, GpuDevice
from ...measure.environment import error_text, installed_version, load_backend
from ...measure.process.messages import Setup
from ..host import comfy_module, is_cancellation, outside_memory_plan, raise_if_cancelled
from .crashes import CrashRecord
from .screening import Screening, screen_kernels
from .store import CacheFile, TuningStore, digest_of

_SCREENING_ROOM = 2 * GIB  # two more processes on the card, and their rows


class CardFaultError(RuntimeError):
    """After a device fault nothing works in this process."""


@dataclasses.dataclass(frozen=True)
class KernelChoice:
    """Tests can allow only these `keys`, and add kernels of their own as `--kernel` takes them."""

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

        self.torch_device, self.folder, is_gpu = torch_device, folder, torch_device.type == "cuda"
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
        name = digest_of([self._builds, choice.own, comfyui.release, tool_record()])
        self.store, self.crashes = TuningStore(folder / f"tunings-{name}.json"), CrashRecord(folder)
        self._screenings_file = CacheFile(folder / f"kernels-{name}.json")
        self.screenings: dict[str, Screening] = {}
        self._died_in_trial: list[str] = []
        self.bans: dict[str, Path] = {}
        self.screening_trouble = ""
        self.lean: set[tuple[str, int]] = set()  # set-ups and sizes at which the card has run out of memory
        self.given_up: dict[tuple[str, int], str] = {}  # set-ups and sizes that ran only without us, and the error
        self.passes = 0  # it goes on from one sampling to the next, so that short ones check other layers
        self.has_run: set[tuple[str, Case]] = set()
        self._loaded: dict[str, LoadedKernel] = {}

    def prepare(self, keys: Collection[str], dtype: str, say: Callable[[str], None]) -> list[str]:
        """Screen the kernels that have no result yet, and return those that may be used."""
        self.store.refresh()
        if (content := self._screenings_file.read_if_changed()) is not None:
            self.screenings = {key: Screening(**one) for key, one in content.get("screenings", {}).items()}
            self._died_in_trial = content.get("died_in_trial", [])
        last_calls = self._doubt_last_calls()
        missing = [key for key in keys if key not in self.screenings]
        if (missing or last_calls) and not self.screening_trouble:  # a failed attempt waits for a restart
            again = " ComfyUI ended while one was running." if last_calls else " It does so once."
            say(f"Attention Auto is testing the installed kernels.{again} Allow up to a minute.")
            self._screen(list(dict.fromkeys([*missing, *last_calls])), dtype, last_calls)
        passed = [key for key in keys if key in self.screenings and self.screenings[key].passed]
        self.bans = {key: path for key in passed if (path := self.crashes.ban_file(self._builds[key])).exists()}
        return [key for key in passed if key not in self.bans]

    def _doubt_last_calls(self) -> dict[str, Case]:
        """A trial is too short for a user to close the window in it twice, so the second time is a crash."""
        calls = [call for call in self.crashes.take_last_calls() if call.key in self.backends]
        for key, _, is_trial in calls:
            self.screenings.pop(key, None)
            if is_trial and key in self._died_in_trial:
                self.crashes.ban(self._builds[key], "ComfyUI ended twice while this kernel was being tried.")
            self._died_in_trial += [key] * is_trial
        if calls:
            self._save_screenings()
        return {call.key: call.case for call in calls}

    def _save_screenings(self) -> None:
        screenings = {key: dataclasses.asdict(screening) for key, screening in self.screenings.items()}
        self._screenings_file.write({"screenings": screenings, "died_in_trial": self._died_in_trial})

    def _screen(self, keys: list[str], dtype: str, last_calls: dict[str, Case]) -> None:
        """One dtype will do: a build that crashes does so in any, and the trials check the others."""
        if self.device.is_gpu and (management := comfy_module("comfy.model_management")):
            needed = _SCREENING_ROOM + 3 * max(map(input_bytes, last_calls.values()), default=0)
            management.free_memory(needed, self.torch_device)
            management.soft_empty_cache()
        dtype = "fp32" if not self.device.is_gpu else "bf16" if dtype == "bf16" else "fp16"
        trouble = "The card was too full. Close other programs that use it."
        try:
            backends = [self.backends[key] for key in keys]
            self.screenings |= screen_kernels(self._setup, backends, dtype, last_calls, raise_if_cancelled)
        except (CannotMeasureError, OSError) as error:
            trouble = one_line(error, 300)
        self._save_screenings()
        if any(key not in self.screenings for key in keys):
            self.screening_trouble = f"Some kernels could not be tested, until ComfyUI is restarted. {trouble}"

    def loaded(self, backend: Backend) -> LoadedKernel:
        if backend.key not in self._loaded:
            state, module = load_backend(backend, self.device.card)
            if state.state != "ok":
                raise ImportError(state.reason)
            self._loaded[backend.key] = LoadedKernel(backend, module, self._setup.comfyui.call_style)
        return self._loaded[backend.key]

    def give_memory_back(self) -> None:
        """The allocator's pool has holes after a call. On a full card the model's next large tensor may fit in none."""
        import torch

        if self.device.is_gpu:
            with outside_memory_plan():
                self.device.synchronize()
                torch.cuda.empty_cache()

    def raise_if_fatal(self, error: BaseException, keys: Collection[str]) -> None:
        """Handle an error that came while these kernels were in use. It returns if the generation can go on."""
        if is_cancellation(error) or isinstance(error, CardFaultError):
            raise error
        try:
            self.device.synchronize()
        except RuntimeError as fault:
            ours = sorted(key for key in keys if key in self.backends)
            if not ours:
                raise error from None
            for key in ours:
                self.crashes.ban(self._builds[key], f"The card faulted while it was in use: {error_text(fault)}")
            titles = " and ".join(self.backends[key].title for key in ours)
            raise CardFaultError(
                f"The card faulted while Attention Auto was using {titles}, which it will not use again. "
                "Restart ComfyUI, and generate again."
            ) from error
