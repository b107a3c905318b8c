"""A card, and the machine around it, as a result file describes them."""

from __future__ import annotations

import dataclasses
import functools
import math
import re
from dataclasses import dataclass, field

from ..base.text import JsonDict

_CONSUMER_SIZES_GB = (1, 2, 3, 4, 5, 6, 8, 10, 11, 12, 16, 20, 22, 24, 32)
_SERVER_SIZES_GB = (40, 48, 64, 72, 80, 94, 96, 128, 141, 144, 180, 192, 256, 288)


def marketed_gb(total_mib: float) -> int:
    """The size on the box. Cards report up to 9% less (error correction, reserved memory), or a little more."""
    gib = total_mib / 1024
    size = next((size for size in _CONSUMER_SIZES_GB + _SERVER_SIZES_GB if size * 1024 + 32 >= total_mib), None)
    return size if size is not None and gib >= 0.89 * size else max(1, math.ceil(gib - 0.05))


@dataclass(frozen=True)
class Card:
    kind: str  # "cpu", "cuda" or "hip"
    capability: tuple[int, int] = (0, 0)  # NVIDIA's; HIP reports look-alikes, so it stays (0, 0) there
    flash_built_in: bool = True
    name: str = ""
    architecture: str = ""  # such as sm_89 or gfx1100


@dataclass(frozen=True)
class Environment:
    """A result's `env`. The old tool's files leave many of these empty."""

    python: str = ""
    torch: str = ""
    cuda_rt: str = ""
    hip: str | None = None
    gpu: str = ""
    vram_gb: float = 0
    total_mib: float = 0
    compute_cap: str = ""
    device: str = ""
    platform: str = ""
    cpu: str = ""
    cpu_cores: float | None = None
    sageattention: str = ""
    sageattn3: str = ""
    triton: str = ""
    cudnn: str | None = None
    allocator: str | None = None
    unmeasured_gpu: str = ""  # the maker of an Intel or Apple GPU beside a CPU run
    driver: str | None = None
    power_limit_w: float | None = None
    vram_monitor: str | None = None
    other_keys: JsonDict = field(default_factory=dict)

    @functools.cached_property
    def card(self) -> Card:
        """Early files of the old tool name no capability, and all their cards are recent."""
        kind = "hip" if re.search("AMD|Radeon", self.gpu) else "cuda"
        kind = self.device if self.device in ("cpu", "cuda", "hip") else kind
        digits = re.fullmatch(r"sm_([0-9]{1,3})([0-9])", self.compute_cap)
        capability = (int(digits[1]), int(digits[2])) if digits else (8, 0)
        return Card(kind, capability if kind == "cuda" else (0, 0), name=self.gpu, architecture=self.compute_cap)

    @property
    def card_title(self) -> str:
        name = self.gpu or "unknown card"
        is_in_name = str(self.vram_gb) in re.findall(r"([0-9]+) ?GB", name)
        return f"{name} {self.vram_gb} GB" if self.vram_gb and not is_in_name else name

    @property
    def is_cpu(self) -> bool:
        return self.card.kind == "cpu"

    @property
    def is_windows(self) -> bool:
        return self.platform.lower().startswith("win")

    def as_json(self) -> JsonDict:
        known = {name: value for name, value in dataclasses.asdict(self).items() if value is None or value}
        return {name: value for name, value in known.items() if name != "other_keys"} | self.other_keys
