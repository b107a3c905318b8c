"""What a result says about its machine, and which backends load there."""

import contextlib
import importlib.metadata
import importlib.util
import os
import platform
import sys
from pathlib import Path
from typing import Any

from ..base.text import one_line
from ..base.units import MIB
from ..catalogue.kernels.record import NOT_INSTALLED, Backend, NotInstalledError, UnsupportedError, card_refusal
from ..catalogue.machine import Card, Environment, marketed_gb
from ..results.result import BackendState
from .device import Device, GpuDevice, system_memory


def installed_version(*distributions: str) -> str | None:
    for name in distributions:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            return importlib.metadata.version(name)
    return None


def _cpu_name() -> str:
    with contextlib.suppress(OSError, IndexError):
        return Path("/proc/cpuinfo").read_text("utf-8").split("model name")[1].split(":")[1].splitlines()[0].strip()
    return platform.processor() or platform.machine()


def _cudnn_version() -> str | None:
    import torch

    try:
        return str(torch.backends.cudnn.version() or "") or None
    except RuntimeError:  # a cuDNN that is not the one torch was built with
        return None


def _maker_of_unmeasured_gpu() -> str:
    import torch

    if "+xpu" in torch.__version__ or (hasattr(torch, "xpu") and torch.xpu.is_available()):
        return "Intel"
    return "Apple" if sys.platform == "darwin" or torch.backends.mps.is_available() else ""


def describe_environment(device: Device) -> Environment:
    import torch

    name, total_mib, capability = f"CPU {_cpu_name()}", system_memory()[1] // MIB, "n/a"
    if isinstance(device, GpuDevice):
        card = device.properties
        name, total_mib = card.name, card.total_memory // MIB
        capability = card.gcnArchName.split(":")[0] if device.card.kind == "hip" else f"sm_{card.major}{card.minor}"
    return Environment(
        python=platform.python_version(),
        torch=str(torch.__version__),
        cuda_rt=torch.version.cuda or "n/a",
        hip=torch.version.hip,
        gpu=name,
        vram_gb=marketed_gb(total_mib),
        total_mib=total_mib,
        compute_cap=capability,
        device=device.card.kind,
        platform=platform.platform(),
        cpu=_cpu_name(),
        cpu_cores=os.cpu_count(),
        sageattention=installed_version("sageattention") or "n/a",
        sageattn3=installed_version("sageattn3") or "n/a",
        triton=installed_version("triton", "triton-windows", "pytorch-triton", "pytorch-triton-rocm") or "n/a",
        cudnn=_cudnn_version() if device.is_gpu else None,
        allocator=torch.cuda.get_allocator_backend() if device.is_gpu else None,
        unmeasured_gpu="" if device.is_gpu else _maker_of_unmeasured_gpu(),
    )


def error_text(error: BaseException) -> str:
    """An exception with its causes, which often hold the real fault."""
    parts: list[str] = []
    current: BaseException | None = error
    while current is not None and len(parts) < 3:
        parts.append(f"{type(current).__name__}: {current}".strip(": \n"))
        current = current.__cause__
    return "; caused by ".join(parts)


def brief_error(error: BaseException) -> str:
    """This is short enough for a node's text."""
    return one_line(error_text(error), 200)


def _is_findable(module: str) -> bool:
    if module in sys.modules:
        return True
    spec = importlib.util.find_spec(module)
    # A bare folder of that name, such as a source checkout, is not an install; flash_attn alone ships as one.
    return spec is not None and (spec.origin is not None or module.startswith("flash_attn"))


def source_of(loaded: Any) -> str:
    module = loaded if hasattr(loaded, "__file__") else sys.modules.get(getattr(loaded, "__module__", None) or "")
    return str(getattr(module, "__file__", None) or getattr(sys.modules["torch"], "__file__", ""))


def load_backend(backend: Backend, card: Card) -> tuple[BackendState, Any]:
    """The backend's state, and what its `bind` needs if that state is "ok"."""
    unsuitable = card_refusal(backend, card)
    version = installed_version(*backend.package.distributions)
    try:
        if backend.package.modules and not any(map(_is_findable, backend.package.modules)):
            raise NotInstalledError(NOT_INSTALLED)
        loaded = backend.load(card)
    except NotInstalledError as error:
        if unsuitable and card.kind != "cpu":
            return BackendState("unsupported", None, unsuitable), None
        return BackendState("missing", None, str(error)), None
    except UnsupportedError as error:
        return BackendState("unsupported", version, str(error)), None
    except (Exception, SystemExit) as error:
        return BackendState("broken", version, error_text(error)), None
    version = version or str(getattr(loaded, "__version__", "")) or None
    if unsuitable and not backend.some_builds_run_on(card):
        return BackendState("unsupported", version, unsuitable), None
    return BackendState("ok", version), loaded
