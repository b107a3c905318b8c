"""Before a kernel runs inside ComfyUI, it must pass the benchmark's check in a worker, which may die."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from ...base.units import MIB
from ...catalogue.case import Case, checked_case
from ...catalogue.layout import output_bytes
from ...measure.method import Budget, Method
from ...measure.process.messages import Finished, Setup
from ...measure.process.supervisor import Supervisor
from ...results.cells import FailedCell, TimedCell
from ...results.result import Row

# Whole passes have the last word, so single calls get far less time than in the benchmark.
QUICK_METHOD = Method(
    budget=Budget(
        wall_limit_ms=30.0,
        leader_blocks=2,
        most_blocks=3,
        rest_ms=0.0,
        busy_share=1.0,
        settle_ms=15.0,
        settled_block_ms=20.0,
        wall_ms=1.0,
    )
)


@dataclass
class Screening:
    """What one kernel showed in one dtype, in a worker process."""

    passed: list[str] = field(default_factory=list)  # types of attention
    fault: str = ""
    call_ms: float = 0.0  # this is its time on the first row
    memory_in_outputs: float = 0.0
    changes_inputs: bool = False
    has_twin: bool = False  # an earlier backend runs the same code


def attention_type(case: Case) -> str:
    return "masked" if case.mask else "self" if case.key_len == case.seq else "cross"


def _screening_cases(dtype: str, is_gpu: bool) -> list[Case]:
    """Whole and ragged lengths at both usual head dims, so that Triton compiles here what a model will need."""
    long, short = (8192, 1024) if is_gpu else (256, 128)
    cases = [
        Case(1, 8, long, 128),
        Case(1, 8, short + 6, 128, kv_len=77),
        Case(2, 8, short, 64),
        Case(2, 8, short + 6, 64, kv_len=77),
        Case(1, 8, short, 128, mask="padding", mask_dtype="additive"),
    ]
    return [checked_case(dataclasses.replace(case, dtype=dtype, layout="NHD", merge_heads=True)) for case in cases]


def _screening_from(rows: Sequence[Row], key: str) -> Screening:
    """A wrong output rules out that type of attention; a crash or a hang, all of them."""
    cells = [(row.case, row.cells[key]) for row in rows]
    timed = [(case, cell) for case, cell in cells if isinstance(cell, TimedCell)]
    failed = [(case, cell) for case, cell in cells if isinstance(cell, FailedCell) and cell.status != "unsupported"]
    fault = next(
        (f"{cell.status} in its test: {cell.error.rstrip('.')}. {cell.remedy}".strip() for _, cell in failed), ""
    )
    if not timed or any(cell.status != "wrong" for _, cell in failed):
        return Screening(fault=fault)
    case, first = timed[0]
    return Screening(
        sorted({attention_type(case) for case, _ in timed} - {attention_type(case) for case, _ in failed}),
        fault,
        first.card_ms if case is rows[0].case else 0.0,
        (first.extra_vram_mib or 0.0) * MIB / output_bytes(case),
        any("mutates_input" in cell.warnings for _, cell in timed),
        bool(first.same_as),
    )


def screen_kernels(
    setup: Setup, keys: Sequence[str], dtype: str, while_waiting: Callable[[], None]
) -> dict[str, Screening]:
    """A kernel that had no room for its test is left out of the answer. Raises CannotMeasureError."""
    with Supervisor(setup) as supervisor:
        supervisor.while_waiting = while_waiting
        supervisor.survey(keys)
        rows = [Row(case) for case in _screening_cases(dtype, setup.device != "cpu")]
        for event in supervisor.measure(rows, dict.fromkeys(range(len(rows)), supervisor.working), QUICK_METHOD):
            if isinstance(event, Finished) and isinstance(event.outcome, TimedCell | FailedCell):
                rows[event.row].cells[event.key] = event.outcome
    screenings = {}
    for key, state in supervisor.states.items():
        if state.state != "ok":
            screenings[key] = Screening(fault=f"it does not load: {state.reason}" if state.state == "broken" else "")
        elif not any(row.cells[key].status == "oom" for row in rows):
            screenings[key] = _screening_from(rows, key)
    return screenings
