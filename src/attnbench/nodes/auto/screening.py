"""Before a kernel runs inside ComfyUI, it must pass the benchmark's check in a worker, which may die."""

from __future__ import annotations

import concurrent.futures
import dataclasses
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from ...catalogue.case import Case, checked_case
from ...catalogue.kernels.kitchen import KITCHEN_BACKENDS
from ...catalogue.kernels.record import Backend
from ...catalogue.kernels.registry import makes_modes_needless
from ...measure.process.messages import Setup
from ...measure.process.supervisor import Supervisor
from ...results.cells import CheckedCell, FailedCell

_Checks = list[tuple[Case, CheckedCell | FailedCell]]


@dataclass
class Screening:
    """What one kernel showed in a worker process."""

    passed: list[str] = field(default_factory=list)  # types of attention
    fault: str = ""
    changes_inputs: bool = False


def attention_type(case: Case) -> str:
    return "masked" if case.mask else "self" if case.key_len == case.seq else "cross"


def _screening_cases(dtype: str, is_gpu: bool) -> list[Case]:
    """There are few, since Triton compiles for each. The trials then check a kernel on the model's own calls."""
    tokens = 1030 if is_gpu else 134
    cases = [
        Case(2, 8, tokens, 128),
        Case(2, 8, tokens, 128, kv_len=77),
        Case(2, 8, tokens, 128, mask="padding", mask_dtype="additive"),
    ]
    return [checked_case(dataclasses.replace(case, dtype=dtype, layout="NHD", merge_heads=True)) for case in cases]


def _screening_from(checks: _Checks) -> Screening:
    """A wrong output rules out that type of attention; a crash or a hang, all of them."""
    right = [(case, cell) for case, cell in checks if isinstance(cell, CheckedCell)]
    failed = [(case, cell) for case, cell in checks if isinstance(cell, FailedCell) and cell.status != "unsupported"]
    fault = next((f"{cell.status} in its test: {cell.error}" for _, cell in failed), "")
    if any(cell.status != "wrong" for _, cell in failed):
        return Screening(fault=fault)
    # Where an earlier backend runs the same code, that one is enough.
    passed = {attention_type(case) for case, cell in right if not cell.same_as}
    return Screening(
        sorted(passed - {attention_type(case) for case, _ in failed}),
        fault,
        any("mutates_input" in cell.warnings for _, cell in right),
    )


def _has_a_quick_kernel(checks: _Checks) -> bool:
    """Whether a dispatcher works, and picks something better than Triton on this card."""
    return any(isinstance(cell, CheckedCell) and makes_modes_needless(cell.ran) for _, cell in checks[:1])


def screen_kernels(
    setup: Setup,
    backends: Sequence[Backend],
    dtype: str,
    last_calls: Mapping[str, Case],
    while_waiting: Callable[[], None],
) -> dict[str, Screening]:
    """A kernel that had no room for its test is left out of the answer. Raises CannotMeasureError.

    comfy-kitchen takes as long to import as the others take to compile, so it has a worker of its own beside theirs.
    """
    shares = [[one for one in backends if (one in KITCHEN_BACKENDS) == is_kitchen] for is_kitchen in (False, True)]
    has_ended = threading.Event()

    def stop_if_ended() -> None:
        if has_ended.is_set():
            raise concurrent.futures.CancelledError

    with concurrent.futures.ThreadPoolExecutor() as pool:
        try:
            jobs = [pool.submit(_screen, setup, share, dtype, last_calls, stop_if_ended) for share in shares if share]
            while concurrent.futures.wait(jobs, 0.05).not_done:
                while_waiting()
        finally:
            has_ended.set()
    return {key: screening for job in jobs for key, screening in job.result().items()}


def _screen(
    setup: Setup,
    backends: Sequence[Backend],
    dtype: str,
    last_calls: Mapping[str, Case],
    while_waiting: Callable[[], None],
) -> dict[str, Screening]:
    checks: dict[str, _Checks] = {backend.key: [] for backend in backends}

    def check(cases: Sequence[Case], keys: Sequence[str]) -> None:
        for case in cases:
            for key, cell in supervisor.check(case, [key for key in keys if key in supervisor.working]).cells.items():
                checks[key].append((case, cell))

    with Supervisor(setup) as supervisor:
        supervisor.while_waiting = while_waiting
        supervisor.survey(list(checks))
        cases = _screening_cases(dtype, setup.device != "cpu")
        check(cases, [backend.key for backend in backends if backend.mode_of not in checks])
        modes = [backend for backend in backends if backend.mode_of in checks]
        check(cases, [mode.key for mode in modes if not _has_a_quick_kernel(checks[mode.mode_of])])
        had_room = [key for key in checks if all(cell.status != "oom" for _, cell in checks[key])]
        for key, case in last_calls.items():
            check([case], [key] if key in had_room else [])
    screenings = {}
    for key, state in supervisor.states.items():
        if state.state == "broken":
            screenings[key] = Screening(fault=f"it does not load: {state.reason}")
        elif key in had_room:
            screenings[key] = _screening_from([(case, cell) for case, cell in checks[key] if cell.status != "oom"])
    return screenings
