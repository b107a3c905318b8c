"""What one setting costs over a generation: its calls added up, beside the rest of the model's work."""

import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from ..base.units import MIB
from ..catalogue.case import DTYPE_BYTES
from ..catalogue.comfyui.routing import DEFAULT_CANDIDATES, Route, Setting
from ..catalogue.kernels.registry import BACKENDS
from ..catalogue.layout import input_bytes, output_bytes
from ..catalogue.models.generation import Stage
from ..catalogue.notes import Note, noted
from ..results.cells import Cell, CheckedCell, FailedCell, TimedCell
from ..results.result import Pace, Row
from .winner import Candidate

# Both come from whole passes of ComfyUI's models; docs/benchmarks.md has the figures.
_REST_OVER_MATMULS = 1.3  # norms, activations and copies add to the matrix products
_LAYERS_PER_OPERATION = 0.6
_USUAL_LAYER_MS = 0.01  # assumed, for a desktop CPU
_ROUGH_ABOVE = 0.25  # an option is rough if more than this share of its time is


@dataclass(slots=True)  # a frozen one takes several times as long to make
class Option:
    """One setting over a whole generation. `advise --json` prints these fields, the setting and notes in words."""

    backend: str
    setting: Setting
    status: str  # a cell's, or "untested"
    attention_s: float | None = None  # what attention adds to the generation
    saved_s: float | None = None
    step_gain: float | None = None
    card_s: float | None = None
    launch_s: float | None = None
    error_s: float = 0.0  # half the width of card_s's 95% interval
    doubt_s: float = 0.0  # the same, widened by its cells' warnings
    host_sets_pace: bool = False
    steady: bool = True
    extra_vram_mib: float | None = None
    predicted_vram_mib: float | None = None
    needs_mib: float | None = None  # the largest call, with its inputs
    fits: bool | None = None
    rel_l2: float | None = None
    selectable: bool = True
    density: float | None = None  # only a sparse kernel has one; its `rel_l2` is with every block kept
    large_values: str | None = None  # its status on the large-value stress input, where that is known
    overflows: bool = False  # it gave NaN or infinity there
    notes: tuple[Note, ...] = ()

    def as_candidate(self, effort: tuple[int, ...] = ()) -> Candidate:
        launch_s = (self.launch_s or 0.0) if self.host_sets_pace else None
        return Candidate(self.backend, self.attention_s or 0.0, self.error_s, effort, self.doubt_s, launch_s)


@dataclass(frozen=True)
class StageLoad:
    """A stage's rows, and its seconds outside attention; 0 where those are not known."""

    rows: list[Row]
    card_s: float
    host_s: float
    calls_per_launch: int
    routing_ms: float = 0.0  # what a node adds to each launch

    @property
    def rest_s(self) -> float:
        return max(self.card_s, self.host_s)


def guessed_pace(rows: Sequence[Row]) -> Pace | None:
    """A file without a pace gets this, which can only tell whether launches hide behind the card's work."""
    cells = [(row.case, cell) for row in rows for key, cell in row.timed().items() if key in DEFAULT_CANDIDATES]
    tflops = max((case.flops / cell.card_ms / 1e9 for case, cell in cells if cell.gpu_ms), default=None)
    return Pace(dict.fromkeys(DTYPE_BYTES, tflops), _USUAL_LAYER_MS) if tflops else None


def stage_load(stage: Stage, rows: list[Row], pace: Pace | None) -> StageLoad:
    tflops = pace.matmul_tflops.get(stage.cases[0].dtype) if pace else None
    if pace is None or tflops is None:
        return StageLoad(rows, 0.0, 0.0, stage.calls_per_launch)
    card_s = _REST_OVER_MATMULS * stage.other_flops / tflops / 1e12
    host_s = _LAYERS_PER_OPERATION * stage.other_operations * pace.layer_ms / 1000
    return StageLoad(rows, card_s, host_s, stage.calls_per_launch)


def needed_mib(key: str, row: Row, cell: TimedCell) -> float:
    outputs = BACKENDS[key].memory_in_outputs if key in BACKENDS else 1.0
    extra_mib = outputs * output_bytes(row.case) / MIB if cell.extra_vram_mib is None else cell.extra_vram_mib
    return input_bytes(row.case) / MIB + extra_mib


def _without_a_time(key: str, setting: Setting, served: Sequence[tuple[Row, str]]) -> Option:
    cells = [row.cells.get(backend) for row, backend in served]
    if failed := [cell for cell in cells if isinstance(cell, FailedCell)]:
        worst = min(failed, key=lambda cell: cell.status == "unsupported")
        fits = False if worst.status == "oom" else None
        note = noted("known_fault" if worst.cause == "known_fault" else "failure", worst.error)
        return Option(key, setting, worst.status, needs_mib=worst.needs_mib, fits=fits, notes=(note,))
    absent = next(row.case.label for row, backend in served if backend not in row.cells)
    return Option(key, setting, "untested", notes=(noted("no_time_for_call", absent),))


def add_up(
    key: str, setting: Setting, loads: Sequence[StageLoad], routes: Sequence[Route], room_mib: float | None
) -> Option:
    """`routes` has one entry for each row of each stage."""
    rows = [row for load in loads for row in load.rows]
    served = [(row, route.backend) for row, route in zip(rows, routes, strict=True)]
    timed = [(row, cell) for row, backend in served if isinstance(cell := row.cells.get(backend), TimedCell)]
    if len(timed) < len(served):
        return _without_a_time(key, setting, served)
    cells, remaining = [cell for _, cell in timed], iter(timed)
    attention_s = card_s = launch_s = host_paced_s = 0.0
    for load in loads:
        calls = [(row.case.calls, cell) for row, cell in itertools.islice(remaining, len(load.rows))]
        card = sum(count * cell.card_ms for count, cell in calls) / 1000
        host = sum(count * (cell.host_ms + load.routing_ms) for count, cell in calls) / 1000 / load.calls_per_launch
        # The host launches ahead while the card works, so a step takes the longer of the two.
        added = max(card + (load.card_s - load.rest_s), host + (load.host_s - load.rest_s))
        attention_s, card_s, launch_s = attention_s + added, card_s + card, launch_s + host
        if host + load.host_s > card + load.card_s:
            host_paced_s += added
    unsteady_s = sum(row.case.calls * cell.card_ms for row, cell in timed if not cell.is_steady) / 1000
    needs_mib = max(needed_mib(backend, row, cell) for (row, backend), cell in zip(served, cells, strict=True))
    warnings = {warning for cell in cells for warning in cell.warnings} & {"noisy", "gpu_busy", "throttled"}
    notes = [*dict.fromkeys(noted(route.detour) for route in routes if route.detour)]
    notes += [noted("skipped")] if any(cell.was_skipped for cell in cells) else []
    return Option(
        key,
        setting,
        "ok",
        attention_s=attention_s,
        card_s=card_s,
        launch_s=launch_s,
        error_s=sum(row.case.calls * cell.card_ms * cell.error_share for row, cell in timed) / 1000,
        doubt_s=sum(row.case.calls * cell.card_ms * cell.doubt for row, cell in timed) / 1000,
        host_sets_pace=host_paced_s > _ROUGH_ABOVE * attention_s,
        steady=unsteady_s <= _ROUGH_ABOVE * card_s,
        extra_vram_mib=max((cell.extra_vram_mib for cell in cells if cell.extra_vram_mib is not None), default=None),
        needs_mib=needs_mib,
        fits=None if room_mib is None else needs_mib <= room_mib,
        rel_l2=max((cell.rel_l2 for cell in cells if cell.rel_l2 is not None), default=None),
        notes=(*notes, *(noted("cell_warning", warning) for warning in sorted(warnings))),
    )


def with_stress(option: Option, cells: Sequence[Cell | CheckedCell]) -> Option:
    failed = [cell for cell in cells if isinstance(cell, FailedCell)]
    status = next((cell.status for cell in (*failed, *cells)), None)
    return dataclasses.replace(option, large_values=status, overflows=any(cell.is_not_finite for cell in failed))
