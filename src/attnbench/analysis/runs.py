"""A result reduced to what analysis needs, small enough to hold hundreds."""

import collections
import gc
import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..errors import InputError
from ..results.cells import FAILED_STATUSES, UNSTEADY_WARNINGS
from ..results.reader import expand_result_paths, load_results
from ..results.serial import row_cells
from ..text import JsonDict
from ..workloads.case import Case, call_key, case_from_row, label_group

CLEAR_LEAD = 1.02  # a smaller gain is a tie, which the default or the earlier kernel keeps


@dataclass(slots=True)
class SlimCell:
    status: str
    median_ms: float = 0.0  # 0 unless the status is "ok"
    gpu_ms: float | None = None
    queued_ms: float | None = None
    noise: float | None = None
    tflops: float | None = None
    extra_vram_mib: float | None = None
    rel_l2: float | None = None
    warnings: tuple[str, ...] = ()
    error: str = ""
    unchecked: bool = False
    kernel_only: bool = False

    @property
    def is_ranked(self) -> bool:
        return self.status == "ok" and not self.kernel_only

    @property
    def is_steady(self) -> bool:
        return self.is_ranked and set(UNSTEADY_WARNINGS).isdisjoint(self.warnings)

    @property
    def paid_ms(self) -> float:
        """What a model pays for a call; it ranks the kernels of one card."""
        return self.queued_ms or self.median_ms


@dataclass(slots=True)
class SlimRow:
    case: Case
    key: tuple[Any, ...]  # the call, and which repeat of it in its file this is
    model: str
    baseline: str
    comfy_sdpa: str
    skip: str
    cells: dict[str, SlimCell]


@dataclass(frozen=True)
class Run:
    name: str
    env: JsonDict
    backends: JsonDict
    comfyui: str
    is_old: bool
    complete: bool
    rows: list[SlimRow]

    @property
    def card(self) -> str:
        size = self.env.get("vram_gb")
        return f"{self.env.get('gpu') or 'unknown card'}" + (f" {size} GB" if size else "")

    @property
    def backend_keys(self) -> list[str]:
        return list(dict.fromkeys(key for row in self.rows for key in row.cells))

    def by_model(self) -> dict[str, list[SlimRow]]:
        models: dict[str, list[SlimRow]] = {}
        for row in self.rows:
            models.setdefault(row.model, []).append(row)
        return models


def _slim_cell(cell: JsonDict) -> SlimCell:
    if cell["status"] != "ok":
        return SlimCell(sys.intern(cell["status"]), error=str(cell.get("error") or ""))
    noise = cell.get("noise")
    if "noise" not in cell and cell.get("stdev_ms") is not None:
        noise = 1.25 * cell["stdev_ms"] / cell["median_ms"] / math.sqrt(50)  # the old tool's default count
    return SlimCell(
        "ok",
        cell["median_ms"],
        cell.get("gpu_ms"),
        cell.get("queued_ms"),
        noise,
        cell.get("tflops"),
        cell.get("extra_vram_mib"),
        cell.get("rel_l2"),
        tuple(map(sys.intern, cell.get("warnings") or ())),
        unchecked=bool(cell.get("unchecked")),
        kernel_only=bool(cell.get("kernel_only")),
    )


def run_from_document(name: str, document: JsonDict) -> Run:
    repeats: collections.Counter[tuple[Any, ...]] = collections.Counter()
    order = {key: position for position, key in enumerate(document["backends"])}
    rows = []
    for row in document["configs"]:
        case = case_from_row(row)
        call = call_key(case)
        repeats[call] += 1
        found = sorted(row_cells(row), key=lambda pair: order.get(pair[0], len(order)))
        cells = {} if row.get("skip") else {sys.intern(key): _slim_cell(cell) for key, cell in found}
        baseline = row.get("baseline") or "sdpa"
        comfy_sdpa = row.get("comfy_sdpa") or ("sdpa" if baseline == "xformers" else baseline)
        skip = str(row.get("skip") or "")
        rows.append(SlimRow(case, (call, repeats[call]), label_group(case.label), baseline, comfy_sdpa, skip, cells))
    comfyui = str(document.get("method", {}).get("comfyui"))
    is_old = document["format"] == 0
    return Run(name, document["env"], document["backends"], comfyui, is_old, bool(document.get("complete")), rows)


def load_runs(arguments: Sequence[str]) -> tuple[list[Run], list[str]]:
    """The runs, and a message for each file in a folder that could not be read."""
    paths = list(expand_result_paths(arguments))
    names = collections.Counter(path.name for path, _ in paths)
    uses: collections.Counter[str] = collections.Counter()
    runs, problems = [], []
    for path, in_folder in paths:
        # Never the whole path: these names end up on shared pages.
        name = path.name if names[path.name] == 1 or not path.parent.name else f"{path.parent.name}/{path.name}"
        uses[name] += 1
        gc.freeze()  # the runs read so far all stay, and each collection would walk them again
        try:
            runs.append(run_from_document(name if uses[name] == 1 else f"{name} ({uses[name]})", load_results(path)))
        except InputError as error:
            if not in_folder:
                raise
            problems.append(str(error))
    gc.unfreeze()
    if not runs:
        raise InputError("no file could be read.\n" + "\n".join(problems))
    return runs, problems


def geometric_mean(ratios: Sequence[float]) -> float:
    return math.exp(math.fsum(map(math.log, ratios)) / len(ratios))


def fastest_key(row: SlimRow) -> str | None:
    ranked = [key for key, cell in row.cells.items() if cell.is_ranked]
    return min(ranked, key=lambda key: (row.cells[key].paid_ms, key != row.baseline), default=None)


def _steady_gain(rows: Sequence[SlimRow], old_key: str | None, new_key: str) -> tuple[float | None, int]:
    """The gain over `old_key` (None for the baseline) on the rows that both ran steadily, and their number."""
    pairs = ((row.case.calls, row.cells.get(old_key or row.baseline), row.cells.get(new_key)) for row in rows)
    times = [(n, old.paid_ms, new.paid_ms) for n, old, new in pairs if old and new and old.is_steady and new.is_steady]
    if not times:
        return None, 0
    # Rows with counts are parts of one pass: a short text call must not outvote a long video call.
    if all(calls for calls, _, _ in times):
        return sum(calls * old for calls, old, _ in times) / sum(calls * new for calls, _, new in times), len(times)
    return geometric_mean([old / new for _, old, new in times]), len(times)


@dataclass(frozen=True)
class Best:
    backend: str
    gain: float | None  # over ComfyUI's default
    rows: int


def best_kernel(rows: Sequence[SlimRow]) -> Best | None:
    """The fastest kernel that failed on none of these rows. Two kernels meet only on rows that both ran steadily."""
    keys = dict.fromkeys([*(row.baseline for row in rows), *(key for row in rows for key in row.cells)])
    champion = None
    for key in keys:
        cells = [row.cells[key] for row in rows if key in row.cells]
        if any(cell.status in FAILED_STATUSES for cell in cells) or not any(cell.is_steady for cell in cells):
            continue
        if champion is None or (_steady_gain(rows, champion, key)[0] or 0) > CLEAR_LEAD:
            champion = key
    return None if champion is None else Best(champion, *_steady_gain(rows, None, champion))
