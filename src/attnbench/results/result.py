"""A result: the machine, the method, and a row of cells for each call."""

from __future__ import annotations

import sys
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Literal

from ..base.text import JsonDict
from ..catalogue.case import Case, label_group
from ..catalogue.comfyui.routing import Defaults
from ..catalogue.comfyui.version import ComfyUI, parse_version
from ..catalogue.machine import Environment
from .cells import FAILED_STATUSES, Amount, Cell, Count, Time, TimedCell

RESULT_FORMAT = 1
State = Literal["ok", "missing", "broken", "unsupported"]
Dtype = str


@dataclass(frozen=True)
class BackendState:
    state: State
    version: str | None = None
    reason: str | None = None
    remedy: str | None = None


@dataclass(frozen=True)
class Pace:
    """How quickly this machine does the rest of a model's work."""

    matmul_tflops: dict[str, Time]  # by dtype
    layer_ms: Time  # the host's time to launch one small layer


@dataclass
class MethodRecord:
    warmup: Count | None = None
    iters: Count | None = None
    stopping_rule: JsonDict | None = None

    budget: JsonDict | None = None
    raced: bool | None = None  # kernels that were far behind were skipped on later rows
    seed: Count | None = None
    thresholds: JsonDict | None = None
    threshold_slack: JsonDict | None = None
    kernels: tuple[str, ...] = ()  # these are the user's own
    precision: str | None = None  # the user's kernels were held to these limits
    comfyui: str | None = None
    comfyui_version: str | None = None
    comfyui_origin: str | None = None
    dtype: Dtype | None = None
    max_vram_gib: Amount | None = None
    idle_load_percent: Amount | None = None
    date: str | None = None
    elapsed_s: Amount | None = None


@dataclass
class Row:
    case: Case
    defaults: Defaults = field(default_factory=Defaults)
    skip: str = ""
    cells: dict[str, Cell] = field(default_factory=dict)
    sources: dict[str, list[Row]] = field(default_factory=dict)  # an estimated cell comes from these rows
    for_answers: bool = False  # a popular model's own call, which a run with no options measures first

    @property
    def group(self) -> str:
        return sys.intern(label_group(self.case.label))

    def timed(self) -> dict[str, TimedCell]:
        """The cells that hold a whole call's time."""
        return {key: cell for key, cell in self.cells.items() if isinstance(cell, TimedCell) and not cell.kernel_only}


@dataclass
class Result:
    env: Environment
    backends: dict[str, BackendState]
    rows: list[Row]
    method: MethodRecord = field(default_factory=MethodRecord)
    tool: JsonDict = field(default_factory=dict)
    pace: Pace | None = None
    complete: bool = False
    in_flight: tuple[int, str] | None = None
    page_answers: JsonDict | None = None  # written for the page; Python works its own out again
    name: str = ""
    is_old: bool = False

    @property
    def card_mib(self) -> float | None:
        """The memory that the run acted on."""
        size = self.env.total_mib or 1024 * self.env.vram_gb
        return min(filter(None, (size, 1024 * (self.method.max_vram_gib or 0))), default=None)

    @property
    def comfyui(self) -> ComfyUI:
        """The ComfyUI that its baselines are for."""
        version = parse_version(self.method.comfyui_version)
        origin: Literal["file", "assumed"] = "file" if self.method.comfyui else "assumed"
        return ComfyUI(version, origin, self.method.comfyui != "v0.19", self.env.is_windows)

    @property
    def working(self) -> list[str]:
        return [key for key, backend in self.backends.items() if backend.state == "ok"]

    @property
    def backend_keys(self) -> list[str]:
        """The backends that have a cell."""
        return list(dict.fromkeys(key for row in self.rows for key in row.cells))

    @property
    def failed_keys(self) -> set[str]:
        """The backends that were at fault on an ordinary input."""
        usual = (row for row in self.rows if row.case.inputs == "normal")
        return {key for row in usual for key, cell in row.cells.items() if cell.status in FAILED_STATUSES}

    @property
    def has_a_time(self) -> bool:
        return any(row.timed() for row in self.rows)

    def pending_cells(self, among: Collection[str] | None = None) -> dict[int, list[str]]:
        working = [key for key in self.working if among is None or key in among]
        absent = (
            (n, [key for key in working if key not in row.cells]) for n, row in enumerate(self.rows) if not row.skip
        )
        return {number: keys for number, keys in absent if keys}
