"""Keeps workers going, and turns each way in which they fail into a cell. It never imports torch."""

import dataclasses
import importlib.util
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import TracebackType

from ..backends.registry import BACKENDS
from ..diagnosis.explain import System, explain_backend, explain_cell
from ..errors import CannotMeasureError, InputError
from ..measure.stopping import Method
from ..policy.installation import which_python_to_use
from ..policy.version import ComfyUI
from ..text import JsonDict, shareable
from ..workloads.case import Case, case_to_row
from .monitor import Monitor
from .process import WorkerLostError, WorkerProcess

START_LIMIT_S = 600.0  # starting a worker, or importing one kernel
_SLOWEST_FLOPS_PER_S = {"cpu": 2e9, "cuda": 1e12, "hip": 1e12}


@dataclass(frozen=True)
class Setup:
    comfyui: ComfyUI
    device: str | None = None
    kernels: tuple[str, ...] = ()
    max_vram: float | None = None
    timeout_s: float | None = None


@dataclass(frozen=True)
class Event:
    """`kind` is "doing", "cell" or "comfy_sdpa"."""

    kind: str
    row: int
    key: str
    cell: JsonDict


def torch_is_installed() -> bool:
    try:
        return importlib.util.find_spec("torch") is not None
    except (ImportError, ValueError):
        return False


class Supervisor:
    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.env: JsonDict = {}
        self.states: dict[str, JsonDict] = {}
        self.sources: dict[str, str] = {}
        self.monitor = Monitor(None)
        self.xformers_is_default = False
        self._groups: list[list[str]] = []  # backends that share a worker
        self._worker: WorkerProcess | None = None
        self._loaded: list[str] | None = None
        self._hopeless: dict[str, JsonDict] = {}

    def __enter__(self) -> "Supervisor":
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        self.stop_worker()
        self.monitor.close()

    @property
    def system(self) -> System:
        return System.from_env(self.env)

    @property
    def working(self) -> list[str]:
        return [key for key, state in self.states.items() if state["state"] == "ok"]

    def stop_worker(self, gently: bool = False) -> None:
        if self._worker:
            self._worker.stop(gently)
        self._worker = self._loaded = None

    def _start_worker(self) -> WorkerProcess:
        self.stop_worker()  # only one worker holds the card's memory at a time
        if not torch_is_installed():
            raise CannotMeasureError(f"this Python ({sys.executable}) has no torch. {which_python_to_use()}")
        setup = self.setup
        request = {
            "device": setup.device,
            "kernels": setup.kernels,
            "max_vram": setup.max_vram,
            "sdpa_order": setup.comfyui.sdpa_order,
        }
        worker = self._worker = WorkerProcess()
        try:
            for message in worker.request(request, lambda doing: START_LIMIT_S):
                if message["kind"] == "failed":
                    if message["is_input"] and not self.env:
                        raise InputError(message["error"])
                    raise WorkerLostError("crashed", message["error"])
                self._greet(message)
        except WorkerLostError as lost:
            cause = explain_cell({"status": "crashed", "error": str(lost)}, worker.take_log(), self.system)
            if self.env:
                remedy = "The card may be lost: restart the machine."
            else:
                remedy = f"{cause.get('remedy', '')} {which_python_to_use()}".strip()
            raise CannotMeasureError(f"torch could not start: {cause['error'].rstrip('.')}. {remedy}") from None
        return worker

    def _greet(self, ready: JsonDict) -> None:
        if not self.env:
            self.monitor = Monitor(ready["uuid"] if ready["env"]["device"] == "cuda" else None)
            self.env = {**ready["env"], **self.monitor.constants()}
        elif ready["env"]["gpu"] != self.env["gpu"]:
            # After a fault, a worker that finds no GPU must not carry on with the CPU.
            raise WorkerLostError("crashed", f"a fresh worker no longer finds the {self.env['gpu']}")
        self.monitor.own_pids.add(ready["pid"])

    def _load(self, keys: Sequence[str]) -> dict[str, JsonDict]:
        """Load these backends in a fresh worker, and in another without any that kills it."""
        states: dict[str, JsonDict] = {}
        fatal: list[str] = []
        while True:
            worker = self._start_worker()
            wanted = [key for key in keys if key not in fatal]
            try:
                for message in worker.request({"kind": "load", "keys": wanted}, lambda doing: START_LIMIT_S):
                    if message["kind"] == "backend":
                        states[message["key"]] = message["state"]
            except WorkerLostError as lost:
                fatal.append(worker.doing["key"] or wanted[0])
                reason = f"while importing it, {lost}"
                states[fatal[-1]] = {"state": "broken", "version": None, "reason": reason, "log": worker.take_log()}
            else:
                self._loaded = [key for key in wanted if states[key]["state"] == "ok"]
                return states

    def survey(self, keys: Sequence[str]) -> None:
        """Find the device and each backend's state."""
        may_conflict = [key for key in keys if key in BACKENDS and BACKENDS[key].may_conflict]
        # A working xformers is ComfyUI's default, so its state decides the baseline even when it is not measured.
        states = self._load(
            [key for key in dict.fromkeys([*keys, "xformers"]) if key not in may_conflict] + may_conflict
        )
        self.xformers_is_default = states["xformers"]["state"] == "ok" and self.env["device"] == "cuda"
        apart = [key for key in may_conflict if states[key]["state"] == "broken"]
        if apart:
            states.update(self._load(apart))
        for key in keys:
            if key not in BACKENDS and states[key]["state"] == "missing":
                raise InputError(
                    f"--kernel {key}: {states[key]['reason']}. Check the name, or give a path to a .py file."
                )
            if source := states[key].pop("source", None):
                self.sources[key] = source
            self.states[key] = explain_backend(key, states[key], self.system)
        together = [key for key in self.working if key not in apart]
        self._groups = [group for group in (together, [key for key in self.working if key in apart]) if group]
        self.monitor.note_idle_load()

    def keep_only(self, keys: Sequence[str]) -> None:
        self.states = {key: self.states[key] for key in keys}

    def speeds(self, cases: Sequence[Case]) -> dict[str, float]:
        """FLOPs a second by dtype. On a CPU a half-precision backward pass can be a hundred times slower."""
        request = {"kind": "speed", "dtypes": sorted({case.dtype for case in cases}), "backward": cases[0].backward}
        worker = self._worker or self._start_worker()
        try:
            messages = list(worker.request(request, lambda doing: START_LIMIT_S))
        except WorkerLostError as lost:
            raise CannotMeasureError(f"SDPA failed on a small input: {lost}. Run doctor to see why.") from None
        return {message["dtype"]: message["flops_per_s"] for message in messages}

    def _limit_s(self, cases: Sequence[Case]) -> Callable[[JsonDict], float]:
        def limit(doing: JsonDict) -> float:
            flops = 0.0 if doing["row"] is None else cases[doing["row"]].flops
            slowest_s = round(flops / _SLOWEST_FLOPS_PER_S[self.env["device"]])
            if doing["key"] is None:
                return START_LIMIT_S + 20 * slowest_s  # our own fp64 reference
            return self.setup.timeout_s or 180 + slowest_s

        return limit

    def measure(self, cases: Sequence[Case], pending: dict[int, list[str]], method: Method) -> Iterator[Event]:
        return self._serve({"kind": "measure", "method": dataclasses.asdict(method)}, cases, pending)

    def predict(self, cases: Sequence[Case]) -> list[dict[str, JsonDict]]:
        """For each case, each working backend's predicted memory, or why there is none."""
        predictions: list[dict[str, JsonDict]] = [{} for _ in cases]
        for event in self._serve({"kind": "predict"}, cases, dict.fromkeys(range(len(cases)), self.working)):
            if event.kind == "cell":
                predictions[event.row][event.key] = event.cell
        return predictions

    def _serve(self, request: JsonDict, cases: Sequence[Case], pending: dict[int, list[str]]) -> Iterator[Event]:
        for group in self._groups:
            todo = [(row, key) for row, keys in pending.items() for key in keys if key in group]
            waiting = dict.fromkeys(todo)
            while waiting:
                for event in self._attempt(request, cases, group, list(waiting)):
                    if event.kind == "cell":
                        del waiting[event.row, event.key]
                    yield event

    def _attempt(
        self, request: JsonDict, cases: Sequence[Case], group: list[str], todo: list[tuple[int, str]]
    ) -> Iterator[Event]:
        """Serve cells until they are done or the worker is lost. Each attempt settles at least one."""
        if self._loaded is None or not set(group) - set(self._hopeless) <= set(self._loaded):
            for key, state in self._load([key for key in group if key not in self._hopeless]).items():
                if state["state"] != "ok":
                    self._hopeless[key] = {"status": "crashed", "error": shareable(state["reason"])}
        if hopeless := [(row, key) for row, key in todo if key in self._hopeless]:
            yield from (Event("cell", row, key, dict(self._hopeless[key])) for row, key in hopeless)
            return
        worker, rows = self._worker, dict[int, list[str]]()
        assert worker
        for row, key in todo:
            rows.setdefault(row, []).append(key)
        jobs = [{"row": row, "case": case_to_row(cases[row]), "keys": keys} for row, keys in rows.items()]
        last_kernel = None
        try:
            for message in worker.request({**request, "jobs": jobs}, self._limit_s(cases)):
                row, key = message["row"], message["key"]
                if message["kind"] == "cell":
                    todo.remove((row, key))
                    yield Event("cell", row, key, self._finish_cell(key, message["cell"], worker))
                elif key is not None:
                    last_kernel = (row, key) if message["kind"] == "doing" else last_kernel
                    yield Event(message["kind"], row, key, {})
        except WorkerLostError as lost:
            # A fault can surface just after the call that caused it.
            culprit = last_kernel if last_kernel in todo else todo[0] if todo else None
            cell = self._finish_cell("", {"status": lost.status, "error": str(lost)}, worker)
            self.stop_worker()
            if culprit and lost.status != "poisoned":
                yield Event("cell", *culprit, cell)

    def _finish_cell(self, key: str, cell: JsonDict, worker: WorkerProcess) -> JsonDict:
        if cell["status"] == "ok":
            if "warnings" in cell:
                self.monitor.annotate(cell)
            return cell
        cell.pop("windows", None)
        cell = explain_cell(cell, worker.take_log() if cell["status"] == "crashed" else "", self.system)
        if key in BACKENDS and cell.get("cause") == "no_code_for_card":
            self._hopeless[key] = cell  # true of every shape, and each try would cost a new worker
        return cell
