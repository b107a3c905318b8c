"""Keeps workers going, and turns each way in which they fail into a cell. It never imports torch."""

import contextlib
import dataclasses
import functools
import importlib.util
import itertools
import os
import re
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from ...base.errors import CannotMeasureError, InputError, TorchUnusableError
from ...base.privacy import shareable
from ...base.text import JsonDict
from ...catalogue.case import Case
from ...catalogue.comfyui.installation import which_python_to_use
from ...catalogue.comfyui.routing import Defaults, starting_defaults
from ...catalogue.comfyui.settings import comfy_environment, model_dtype, spills_when_full
from ...catalogue.kernels.record import NOT_IN_THIS_BUILD
from ...catalogue.kernels.registry import BACKENDS, known_fault_of
from ...catalogue.kernels.user import kernel_fingerprint, user_backend
from ...catalogue.machine import Environment
from ...catalogue.models.record import Model
from ...diagnosis.system import System
from ...results.cells import FAILED_STATUSES, CheckedCell, FailedCell, TimedCell
from ...results.result import BackendState, Pace, Row
from ..method import Budget, Method
from .child import WorkerLostError, WorkerProcess
from .failures import Setbacks, explain_backend, explain_cell
from .messages import (
    AskDips,
    AskPace,
    AskSpeed,
    Dips,
    Doing,
    Event,
    Finished,
    Job,
    Load,
    Loaded,
    Measure,
    Outcome,
    Predict,
    Prediction,
    Ready,
    Reply,
    Request,
    SdpaChosen,
    Setup,
    Speed,
    StartFailed,
)
from .monitor import Monitor
from .sensors import ask_nvidia_smi

START_LIMIT_S = 600.0  # starting a worker, or importing one kernel
_LEAST_LIBRARY_LIMIT_S = 30.0  # a short --timeout must not make a sound library look broken
_SIGN_OF_LIFE_S = 10.0
_FULL_WITHIN_MIB = 256
_KNOWN_FAULT_REMEDY = "Your installation is not at fault, and no advice names this kernel for such a call."
_SLOWEST_FLOPS_PER_S = {"cpu": 2e9, "cuda": 1e12, "hip": 1e12}


_JobRequest = Callable[[Job], Request]


def torch_is_installed() -> bool:
    try:
        return importlib.util.find_spec("torch") is not None
    except (ImportError, ValueError):
        return False


@functools.cache
def _worker_variables(has_memory_limit: bool) -> dict[str, str]:
    """torch's version file names its CUDA, which its package's metadata may not."""
    spec, source = importlib.util.find_spec("torch"), ""
    with contextlib.suppress(OSError, ValueError):
        source = Path((spec and spec.origin) or ".").with_name("version.py").read_text("utf-8")
    version = re.search(r"__version__ = .*", source)
    card_names = [name for name, *_ in ask_nvidia_smi("name")]
    return comfy_environment(os.environ, version[0] if version else "", card_names, has_memory_limit)


def _job_for(number: int, row: Row, keys: Sequence[str]) -> Job:
    earlier = [Finished(number, key, cell) for key, cell in row.timed().items() if not cell.same_as]
    return Job(number, row.case, tuple(keys), tuple(earlier), row.defaults.kernel)


def _share_an_import(key: str, other: str) -> bool:
    modules = [BACKENDS[one].package.modules[:1] if one in BACKENDS else () for one in (key, other)]
    return key == other or (bool(modules[0]) and modules[0] == modules[1])


@dataclasses.dataclass(frozen=True)
class Checked:
    cells: dict[str, CheckedCell | FailedCell]
    defaults: Defaults  # ComfyUI's, for that call


class Supervisor:
    def __init__(self, setup: Setup, this_python: JsonDict | None = None) -> None:
        """`this_python` holds fields of System for remedies that no shared file will hold."""
        self.setup, self._this_python = setup, this_python or {}
        self.env = Environment()
        self.states: dict[str, BackendState] = {}
        self.sources: dict[str, str] = {}
        self.monitor = Monitor(None)
        self.xformers_works = False
        self.while_waiting: Callable[[], None] = lambda: None  # it may raise, to end the wait
        self.on_slow_import: Callable[[str, float], None] = lambda key, limit_s: None
        self._groups: list[list[str]] = []  # backends that share a worker
        self._worker: WorkerProcess | None = None
        self._loaded: list[str] | None = None
        self._setbacks = Setbacks()
        self._fatal_imports: dict[str, tuple[str, str]] = {}  # what each one printed, and the cause
        self._due_notice: tuple[float, str, float] | None = None  # when an import counts as slow, its key, its limit

    def __enter__(self) -> "Supervisor":
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop_worker()
        self.monitor.close()

    @property
    def system(self) -> System:
        return dataclasses.replace(System.from_env(self.env), **self._this_python)

    @property
    def working(self) -> list[str]:
        return [key for key, state in self.states.items() if state.state == "ok"]

    @property
    def own_kernels(self) -> tuple[str, ...]:
        specs = {user_backend(spec).key: spec for spec in self.setup.kernels}
        return tuple(sorted(kernel_fingerprint(specs[key], self.sources[key]) for key in self.working if key in specs))

    def dtype_of(self, model: Model) -> str:
        return model_dtype(model, self.env.card, self.setup.comfyui.windows)

    def stop_worker(self, gently: bool = False) -> None:
        if self._worker:
            self._worker.stop(gently)
        self._worker = self._loaded = None

    def _start_worker(self) -> WorkerProcess:
        self.stop_worker()  # only one worker holds the card's memory at a time
        if not torch_is_installed():
            raise TorchUnusableError(f"this Python ({sys.executable}) has no torch.", which_python_to_use())
        worker = self._worker = WorkerProcess(_worker_variables(bool(self.setup.max_vram)), self._wait)
        try:
            for message in worker.request(self.setup, lambda doing: START_LIMIT_S):
                if isinstance(message, Ready):
                    self._greet(message)
                elif isinstance(message, StartFailed):
                    if message.is_input and not self.env.gpu:
                        raise InputError(message.error)
                    raise WorkerLostError(message.error)
        except WorkerLostError as lost:
            cell = explain_cell(
                lost.cell, lambda: worker.log_of(None, None), self.system, BACKENDS["sdpa"], has_died=True
            )
            failure, remedy = f"torch could not start: {cell.error.rstrip('.')}.", cell.remedy
            if self.env.gpu:
                raise TorchUnusableError(f"{failure} The card may be lost: restart the machine.") from None
            if cell.cause in ("process_crash", "cuda_fault", "timeout"):  # their remedies are for one kernel
                remedy = "Update the card's driver, and install torch again."
            raise TorchUnusableError(f"{failure} {remedy}".strip(), which_python_to_use()) from None
        return worker

    def _greet(self, ready: Ready) -> None:
        if not self.env.gpu:
            self.monitor = Monitor(ready.uuid, ready.env.gpu) if ready.env.device == "cuda" else Monitor(None)
            self.env = dataclasses.replace(ready.env, **self.monitor.constants())
        elif ready.env.gpu != self.env.gpu:
            # After a fault, a worker that finds no GPU must not carry on with the CPU.
            raise WorkerLostError(f"a fresh worker no longer finds the {self.env.gpu}")
        self.monitor.own_pids.add(ready.pid)

    def _wait(self) -> None:
        self.while_waiting()
        if self._due_notice and time.monotonic() > self._due_notice[0]:
            self.on_slow_import(*self._due_notice[1:])
            self._due_notice = None

    def _begin_import(self, doing: Doing) -> float:
        """Returns its limit."""
        if doing.key is None:
            return START_LIMIT_S
        limit_s = max(self.setup.timeout_s or START_LIMIT_S, _LEAST_LIBRARY_LIMIT_S if doing.key in BACKENDS else 0.0)
        self._due_notice = time.monotonic() + min(_SIGN_OF_LIFE_S, limit_s / 2), doing.key, limit_s
        return limit_s

    def _load(self, keys: Sequence[str]) -> dict[str, BackendState]:
        """Load these backends in a fresh worker, and in another without any that kills it."""
        states: dict[str, BackendState] = {}
        fatal: list[str] = []
        while True:
            worker = self._start_worker()
            wanted = tuple(key for key in keys if key not in fatal)
            try:
                for message in worker.request(Load(wanted), self._begin_import):
                    if isinstance(message, Loaded):
                        states[message.key], self.sources[message.key] = message.state, message.source
            except WorkerLostError as lost:
                culprit = worker.doing.key or wanted[0]
                # The other modes of a package that hangs would each wait as long.
                kin = [key for key in wanted[wanted.index(culprit) :] if _share_an_import(key, culprit)]
                for key in kin if lost.cell.status == "timeout" else [culprit]:
                    fatal.append(key)
                    states[key] = BackendState("broken", None, f"while importing it, {lost}")
                    self._fatal_imports[key] = worker.log_of(None, culprit), lost.cell.cause
            else:
                self._loaded = [key for key in wanted if states[key].state == "ok"]
                return states
            finally:
                self._due_notice = None

    def survey(self, keys: Sequence[str]) -> None:
        """Find the device and each backend's state."""
        may_conflict = [key for key in keys if key in BACKENDS and BACKENDS[key].may_conflict]
        # The state of xformers decides the baseline, even when it is not measured.
        states = self._load(
            [key for key in dict.fromkeys([*keys, "xformers"]) if key not in may_conflict] + may_conflict
        )
        self.xformers_works = states["xformers"].state == "ok"
        apart = [key for key in may_conflict if states[key].state == "broken"]
        if apart:
            states.update(self._load(apart))
        for key in keys:
            if key not in BACKENDS and states[key].state == "missing":
                raise InputError(f"--kernel {key}: {states[key].reason}. Check the name, or give a path to a .py file.")
            self.states[key] = explain_backend(key, states[key], self.system, *self._fatal_imports.get(key, ()))
        together = [key for key in self.working if key not in apart]
        self._groups = [group for group in (together, [key for key in self.working if key in apart]) if group]
        self.monitor.note_idle_load()

    def keep_only(self, keys: Sequence[str]) -> None:
        self.states = {key: self.states[key] for key in keys}

    def _ask(self, request: Request) -> list[Reply]:
        return list((self._worker or self._start_worker()).request(request, lambda doing: START_LIMIT_S))

    def speeds(self, cases: Sequence[Case]) -> dict[str, float]:
        """Measure FLOPs a second for each dtype. On a CPU, a 16-bit backward pass can be a hundred times slower."""
        try:
            replies = self._ask(AskSpeed(tuple(sorted({case.dtype for case in cases})), cases[0].backward))
        except WorkerLostError as lost:
            raise CannotMeasureError(f"SDPA failed on a small input: {lost}. Run doctor to see why.") from None
        return {reply.dtype: reply.flops_per_s for reply in replies if isinstance(reply, Speed)}

    def pace(self, dtypes: Sequence[str], budget: Budget) -> Pace | None:
        """Return None if it cannot be measured, as on a full card. The cells are still worth having."""
        try:
            return next(reply for reply in self._ask(AskPace(tuple(dtypes), budget)) if isinstance(reply, Pace))
        except WorkerLostError:
            self.stop_worker()
            return None

    def clock_has_dips(self, budget: Budget) -> bool:
        try:
            return Dips(True) in self._ask(AskDips(budget))
        except WorkerLostError:
            self.stop_worker()
            return False

    def _limit_s(self, case: Case, doing: Doing) -> float:
        slowest_s = round(case.flops / _SLOWEST_FLOPS_PER_S[self.env.device])
        if doing.key is None:
            return START_LIMIT_S + 20 * slowest_s  # our own fp64 reference
        return self.setup.timeout_s or 180 + slowest_s

    def measure(self, rows: Sequence[Row], pending: dict[int, list[str]], method: Method) -> Iterator[Event]:
        """The cells that `rows` hold by then are a new cell's rivals."""
        return self._serve(lambda job: Measure(job, method), rows, pending)

    def check(self, case: Case, keys: list[str]) -> Checked:
        """Make one checked call of each backend."""
        cells, defaults = {}, starting_defaults(self.env.card, self.xformers_works)
        for event in self.measure([Row(case)], {0: keys}, Method(check_only=True)):
            if isinstance(event, SdpaChosen):
                defaults = defaults.with_sdpa(event.key)
            elif isinstance(event, Finished) and isinstance(event.outcome, CheckedCell | FailedCell):
                cells[event.key] = event.outcome
        return Checked(cells, defaults)

    def predict(self, cases: Sequence[Case]) -> list[dict[str, Prediction | FailedCell]]:
        """Predict each working backend's memory for each case, or say why there is no prediction."""
        predictions: list[dict[str, Prediction | FailedCell]] = [{} for _ in cases]
        for event in self._serve(Predict, list(map(Row, cases)), dict.fromkeys(range(len(cases)), self.working)):
            if isinstance(event, Finished) and isinstance(event.outcome, Prediction | FailedCell):
                predictions[event.row][event.key] = event.outcome
        return predictions

    def by_worker(self, pending: dict[int, list[str]]) -> Iterator[tuple[int, list[str]]]:
        """Yield each row's number and keys, in an order that changes workers as seldom as it can."""
        for group, (number, keys) in itertools.product(self._groups, pending.items()):
            if own := [key for key in keys if key in group]:
                yield number, own

    def _serve(self, request: _JobRequest, rows: Sequence[Row], pending: dict[int, list[str]]) -> Iterator[Event]:
        for number, waiting in self.by_worker(pending):
            while waiting:
                for event in self._attempt(request, _job_for(number, rows[number], waiting)):
                    if isinstance(event, Finished):
                        waiting.remove(event.key)
                    yield event
                    yield from self.monitor.late_warnings()

    def _attempt(self, request: _JobRequest, job: Job) -> Iterator[Event]:
        """Serve cells until they are done or the worker is lost. An attempt loads a worker, or settles a cell."""
        setbacks = self._setbacks
        instead = ((key, setbacks.cell_instead(key, job.case)) for key in job.keys)
        if untried := [Finished(job.row, key, cell) for key, cell in instead if cell]:
            yield from untried
            return
        if self._loaded is None or not set(job.keys) <= set(self._loaded):
            group = next(group for group in self._groups if job.keys[0] in group)
            for key, state in self._load([key for key in group if key not in setbacks.hopeless]).items():
                if state.state != "ok":
                    setbacks.hopeless[key] = FailedCell("crashed", shareable(state.reason))
            return
        for event in self._ask_for_cells(request, job):
            if isinstance(event, Finished):
                setbacks.note(event.key, job.case, event.outcome)
            yield event

    def _ask_for_cells(self, request: _JobRequest, job: Job) -> Iterator[Event]:
        worker, todo, last_kernel = self._worker, list(job.keys), ""
        assert worker
        try:
            for message in worker.request(request(job), functools.partial(self._limit_s, job.case)):
                if isinstance(message, Finished):
                    todo.remove(message.key)
                    yield dataclasses.replace(message, outcome=self._completed(message, job.case, worker))
                elif isinstance(message, Doing) and message.row is not None and message.key is not None:
                    last_kernel = message.key
                    yield message
                elif isinstance(message, SdpaChosen):
                    yield message
        except WorkerLostError as lost:
            self.stop_worker()
            if todo and not lost.is_reported:
                # A fault can surface just after the call that caused it.
                key = last_kernel if last_kernel in todo else todo[0]
                yield Finished(job.row, key, self._completed(Finished(job.row, key, lost.cell), job.case, worker))

    def _completed(self, finished: Finished, case: Case, worker: WorkerProcess) -> Outcome:
        """Add what only the supervisor knows: the card's readings, and an error's cause."""
        outcome, backend = finished.outcome, BACKENDS.get(finished.key)
        if isinstance(outcome, TimedCell) and finished.windows:
            outcome = self._unless_spilled(self.monitor.annotate(finished))
        if not isinstance(outcome, FailedCell):
            return outcome
        read_log = functools.partial(worker.log_of, finished.row, finished.key)
        cell = explain_cell(outcome, read_log, self.system, backend, has_died=worker is not self._worker)
        if backend and cell.cause == "no_code_for_card" and backend.some_builds_run_on(self.env.card):
            return dataclasses.replace(cell, status="unsupported", error=NOT_IN_THIS_BUILD, remedy="")
        if cell.status in FAILED_STATUSES and (fault := known_fault_of(finished.key, cell.ran, case)):
            return dataclasses.replace(cell, error=f"{cell.error}; {fault.reason}", remedy=_KNOWN_FAULT_REMEDY)
        return cell

    def _unless_spilled(self, cell: TimedCell) -> TimedCell | FailedCell:
        """CUDA's figure for free memory drifts on Windows, so the worker's margin may not have held."""
        used_mib, total_mib = cell.peak_vram_mib or 0, self.env.total_mib
        if not spills_when_full(self.env.platform) or total_mib - used_mib >= _FULL_WITHIN_MIB:
            return cell
        error = f"the card was full ({used_mib:.0f} of {total_mib} MiB), so Windows may have spilled into system memory"
        return FailedCell("oom", f"out of memory: {error}", "spilled", ran=cell.ran, same_as=cell.same_as)
