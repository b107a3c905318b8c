"""What a sampling ran on, apart from attention: the card, the model, its weights and the size."""

from __future__ import annotations

import collections
from typing import Any, NamedTuple

from ...base.units import MIB, count_text, memory_text
from ...diagnosis.install import old_torch_remedy
from ...diagnosis.system import System
from ...measure.device import GpuDevice
from ..host import comfy_module, model_class_name
from .machine import Machine

_NOTABLE_SHARE = 0.1  # a model never loads the layers that it does not use


class Circumstances(NamedTuple):
    """None of it names a file, a folder or a prompt."""

    card: str
    software: str
    model: str
    size: str
    old_torch: str  # these two say what slows a step, and the remedy; they are empty where that is not so
    streaming: str


def _quantised_format(patcher: Any) -> str:
    if not getattr(getattr(patcher.model, "model_config", None), "quant_config", None):
        return ""
    formats = collections.Counter(vars(module).get("quant_format") for module in patcher.model.modules())
    return next((str(name) for name, _ in formats.most_common() if name), "")


def _weights_text(patcher: Any, quantised: str) -> str:
    dtype = str(patcher.model_dtype()).removeprefix("torch.") if hasattr(patcher, "model_dtype") else ""
    kind = "GGUF" if "GGUF" in type(patcher).__name__ else quantised or dtype
    return f"{memory_text(patcher.model_size() / MIB)} of {kind} weights".replace("  ", " ")


def _size_text(patcher: Any, shape: tuple[int, ...]) -> str:
    """How many frames a latent's frame holds differs by model."""
    cell = getattr(getattr(patcher.model, "latent_format", None), "spacial_downscale_ratio", 0)
    if len(shape) < 4 or not cell:
        return f"a latent of {'x'.join(map(str, shape))}"
    frames = f", {shape[2]} latent frames" if len(shape) == 5 and shape[2] > 1 else ""
    return f"{shape[-1] * cell}x{shape[-2] * cell}{frames}" + (f", batch {shape[0]}" if shape[0] > 1 else "")


def _streaming(patcher: Any) -> str:
    whole = patcher.model_size()
    absent = whole - patcher.loaded_size()
    if absent <= _NOTABLE_SHARE * whole:
        return ""
    return (
        f"{memory_text(absent / MIB)} of the model's {memory_text(whole / MIB)} did not stay on the card, and is "
        "copied to it again in every step. A smaller checkpoint (fp8, int8 or GGUF), a smaller size, or closing other "
        "programs that use the card leaves less to copy."
    )


def circumstances_of(machine: Machine, patcher: Any, shape: tuple[int, ...], steps: int) -> Circumstances:
    import torch

    device, quantised = machine.device, _quantised_format(patcher)
    card, old_torch, streaming = "a CPU", "", ""
    if isinstance(device, GpuDevice):
        card = f"{device.properties.name}, {memory_text(device.properties.total_memory / MIB)}"
        arch, maker = ".".join(map(str, device.card.capability)), "NVIDIA" if device.card.kind == "cuda" else "AMD"
        system = System(cuda=torch.version.cuda or "", arch=arch, maker=maker)
        old_torch, streaming = old_torch_remedy(system) if quantised else "", _streaming(patcher)
    software = f"ComfyUI {getattr(comfy_module('comfyui_version'), '__version__', '?')}, torch {torch.__version__}"
    size = f"{_size_text(patcher, shape)}, {count_text(steps, 'step')}"
    model = f"{model_class_name(patcher)}, {_weights_text(patcher, quantised)}"
    return Circumstances(card, software, model, size, old_torch, streaming)
