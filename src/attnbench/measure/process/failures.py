"""A worker's failures: the cause and remedy of each, and which cells are no longer worth trying."""

import dataclasses
import re
from collections.abc import Callable

from ...base.privacy import shareable
from ...base.text import one_line
from ...catalogue.case import Case
from ...catalogue.kernels.record import NOT_INSTALLED, Backend
from ...catalogue.kernels.registry import BACKENDS
from ...catalogue.machine import Card
from ...diagnosis.explain import NOTHING_TO_REPAIR, UNKNOWN_REMEDY, find_cause, finding_of_kind, reinstall_remedy
from ...diagnosis.install import sage_remedy
from ...diagnosis.rules import Scene
from ...diagnosis.suspects import suspect_of
from ...diagnosis.system import System
from ...results.cells import FailedCell
from ...results.result import BackendState
from ..memory import KERNEL_TILE, features_of
from .messages import Outcome

_PYTHON_WARNING = re.compile(r"^.*:\d+: \w*Warning: .*\n(?:  .*)?", re.MULTILINE)
_MOST_LIKE_FAILURES = 3
_MUCH_SMALLER = 4  # a fault of long calls may spare a call with this many times less work


def explain_cell(
    cell: FailedCell,
    read_log: Callable[[], str],
    system: System,
    backend: Backend | None = None,
    has_died: bool = False,
) -> FailedCell:
    """Give a failed cell its final status, its cause and a remedy, and make it fit to share."""
    status, error, scene = cell.status, cell.error, Scene(system, suspect_of(backend))
    # Only a crash has a stranger's text to read. Our own code names the cause of any other failure.
    by_text = find_cause(error[:20_000], scene) if status == "crashed" else None
    cause = by_text or finding_of_kind(cell.cause, scene)
    if status == "crashed" and (cause is None or cause.kind in ("compiler", "process_crash")):
        # A compiler, or a process that aborts, gives its real complaint only on the error stream.
        log = _PYTHON_WARNING.sub("", read_log()).strip()
        logged = find_cause(log, scene, ("broken", "oom"))
        if logged and (cause is None or logged.kind != cause.kind):
            cause, error = logged, f"{error}; it printed: {logged.evidence}"
        elif log and has_died:
            error += f"; its last output: {shareable(' '.join(log.splitlines()[-3:]), 500)}"
    if cause is None:
        kind, remedy = ("unknown", UNKNOWN_REMEDY) if status == "crashed" else ("", "")
        return dataclasses.replace(cell, error=shareable(error, 600), cause=kind, remedy=remedy)
    if cause.state in ("oom", "unsupported"):
        status = "oom" if cause.state == "oom" else "unsupported"
    if status == "oom" and "out of memory" not in error:
        error = f"out of memory: {error}"  # the old tool's viewer looks for these words
    return dataclasses.replace(cell, status=status, error=shareable(error, 600), cause=cause.kind, remedy=cause.remedy)


def _missing_remedy(backend: Backend, reason: str, system: System) -> str:
    if backend.replaced_by and reason != NOT_INSTALLED:
        return f"None needed: {BACKENDS[backend.replaced_by].title} replaces it."
    if suspect_of(backend).name == "sage" and system.maker:
        return sage_remedy(system)
    where = backend.package.source or f"get {backend.package.name} from its authors"
    return f"To use it, install it with ComfyUI's Python: {where}. A binary must be {system.wheel}."


def explain_backend(key: str, state: BackendState, system: System, log: str = "", death: str = "") -> BackendState:
    """Complete a backend's state for the result file. `death` is the cause, if its import ended a worker."""
    reason, remedy, backend = state.reason or "", None, BACKENDS.get(key)
    if state.state in ("missing", "unsupported") and not system.is_measured:
        remedy = f"None: attnbench does not measure {system.maker} GPUs."
    elif state.state == "missing" and backend:
        remedy = _missing_remedy(backend, reason, system)
    elif state.state == "unsupported":
        remedy = NOTHING_TO_REPAIR
        if backend and not system.maker and not backend.runs_on(Card("cpu")):
            remedy = "Run on a GPU that it supports, with a GPU build of torch."
    elif state.state == "broken":
        scene = Scene(system, suspect_of(backend))
        cause = find_cause(f"{reason[:20_000]}\n{log}", scene, ("broken", "missing", "crashed", "oom"))
        cause = cause or finding_of_kind("import_timeout" if death == "timeout" else death, scene)
        reason = f"{cause.reason} ({reason})" if cause else f"Unknown error: {reason}"
        remedy = cause.remedy if cause else f"{UNKNOWN_REMEDY} {reinstall_remedy(scene)}"
        if state.version:
            remedy += f" Installed now: version {one_line(state.version)}."
    return dataclasses.replace(state, reason=shareable(reason, 800) or None, remedy=remedy)


def _runs_the_same_code(case: Case, other: Case) -> bool:
    kinds = {(*features_of(one), one.seq % KERNEL_TILE == 0, one.key_len % KERNEL_TILE == 0) for one in (case, other)}
    return len(kinds) == 1


def _way_of(cell: FailedCell) -> tuple[str, str]:
    return cell.status, re.sub(r"0x\w+|\d+", "", cell.error)


class Setbacks:
    def __init__(self) -> None:
        self.hopeless: dict[str, FailedCell] = {}  # these fail at any shape
        self._has_returned: set[str] = set()
        self._failures: dict[str, list[tuple[Case, FailedCell]]] = {}

    def note(self, key: str, case: Case, outcome: Outcome) -> None:
        if not isinstance(outcome, FailedCell) or outcome.status == "wrong":
            self._has_returned.add(key)
        elif key in BACKENDS and outcome.cause == "no_code_for_card":
            self.hopeless[key] = outcome
        elif outcome.status in ("crashed", "timeout"):
            self._failures.setdefault(key, []).append((case, outcome))

    def cell_instead(self, key: str, case: Case) -> FailedCell | None:
        if key in self._has_returned or key in self.hopeless:
            return self.hopeless.get(key)
        failures = self._failures.get(key, [])
        for failed, cell in failures:
            alike = [one for one, other in failures if _way_of(other) == _way_of(cell)]
            fails_any_kind = len(set(map(features_of, alike))) > 1
            is_covered = (
                fails_any_kind or _runs_the_same_code(case, failed)
            ) and case.flops * _MUCH_SMALLER > failed.flops
            if len(alike) >= _MOST_LIKE_FAILURES and is_covered:
                error = f"not run, since it never worked, and failed in this way on earlier rows: {cell.error}"
                return dataclasses.replace(cell, error=error)
        return None
