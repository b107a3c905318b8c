"""One kernel on one set of tensors: checked, then timed. It owns neither the process nor the allocator."""

from __future__ import annotations

import dataclasses
import functools
import statistics
from typing import Any

from ..backends.record import LoadedKernel, UnsupportedError, refusal
from ..results.cells import CellWarning, CheckedCell, FailedCell, TimedCell
from ..units import MIB
from ..workloads.layout import output_bytes
from .accuracy import Judge, Verdict
from .calls import KernelCall, poison
from .environment import error_text
from .limits import LOW_ACCURACY_REL_L2
from .tensors import Tensors
from .timing import Phase, Timer, timed_call

TrialCell = TimedCell | CheckedCell | FailedCell


class CellFailedError(Exception):
    def __init__(self, cell: FailedCell) -> None:
        self.cell = cell


def failure_cell(error: BaseException) -> FailedCell:
    """The table of rules in diagnosis/ may refine `crashed`."""
    if isinstance(error, CellFailedError):
        return error.cell
    if isinstance(error, UnsupportedError):
        return FailedCell("unsupported", str(error))
    return FailedCell("crashed", error_text(error))


def _rounded_accuracy(verdict: Verdict) -> tuple[float | None, float | None]:
    if verdict.cosine is None or verdict.rel_l2 is None:
        return None, None
    return round(verdict.cosine, 6), float(f"{verdict.rel_l2:.4g}")


class Trial:
    """Call `check`, then `take_turn` while there is a `next_phase`, then `cell`. A fault raises."""

    def __init__(self, kernel: LoadedKernel, tensors: Tensors, judge: Judge, timer: Timer) -> None:
        self.call = KernelCall(kernel, tensors)
        self.extra_bytes: int | None = None
        self.accuracy = CheckedCell(None, None)
        self._tensors, self._judge, self._timer = tensors, judge, timer
        self._device, self._announce = timer.device, timer.announce
        self._mutates = False

    def check(self) -> None:
        self._device.poison_free_memory(output_bytes(self._tensors.case))
        self._announce.kernel(0.0)
        with self.call.watched(self._timer.method.nvtx and self._device.is_gpu):
            timed = functools.partial(timed_call, self._device, self.call.run, True)
            (returned, first), self.extra_bytes = self._device.peak_of(timed, needed=False)
        self.accuracy = CheckedCell(*self._accept(returned, ""))
        self._timer.attach(self.call.run_afresh if self._mutates else self.call.run, self._between_calls, first)

    def next_phase(self) -> Phase | None:
        return None if self._timer.method.check_only else self._timer.next_phase()

    def take_turn(self) -> None:
        returned = self._timer.take_turn()
        if returned is not None:
            self._accept(returned, "on a repeated call, ")  # a race or a stale cache can spare the first call
        elif self._mutates:
            self._announce.own_work()
            self._tensors.restore()

    def cell(self) -> TimedCell | CheckedCell:
        warnings: tuple[CellWarning, ...] = ("mutates_input",) if self._mutates else ()
        if (self.accuracy.rel_l2 or 0.0) > LOW_ACCURACY_REL_L2:
            warnings += ("low_accuracy",)
        if self._timer.method.check_only:
            return dataclasses.replace(self.accuracy, warnings=warnings, ran=self.call.ran)
        times = self._timer.cell()
        return dataclasses.replace(
            times,
            kernel_only_ms=self._kernel_only_ms(),
            peak_vram_mib=self._device.used_mib(),
            extra_vram_mib=None if self.extra_bytes is None else round(self.extra_bytes / MIB, 1),
            cosine=self.accuracy.cosine,
            rel_l2=self.accuracy.rel_l2,
            accuracy_on=self.accuracy.accuracy_on,
            warnings=times.warnings + warnings,
            ran=self.call.ran,
        )

    def _accept(self, returned: Any, when: str) -> tuple[float | None, float | None]:
        """Judge a result and spoil it. Then put back the inputs, which it may share memory with."""
        self._announce.own_work()
        verdict = self._judge.verdict(self.call.results(returned), self.call.backend.precision)
        poison(self.call.results(returned))
        if self.call.restore_views() | self._tensors.changed():
            self._mutates = True
            self._tensors.restore()
        cosine, rel_l2 = _rounded_accuracy(verdict)
        if verdict.fault:
            raise CellFailedError(FailedCell("wrong", when + verdict.fault, cosine=cosine, rel_l2=rel_l2))
        return cosine, rel_l2

    def _between_calls(self, returned: Any) -> None:
        if returned is not None and not self._device.is_gpu:
            poison(self.call.results(returned))
        if self._mutates:
            self.call.restore_views()
            self._tensors.restore()

    def _kernel_only_ms(self) -> float | None:
        prepare = self.call.bound.prepare_kernel_only
        if prepare is None:
            return None
        try:
            self._announce.kernel(0.0)
            kernel, samples = prepare(self._tensors.operands()), list[float]()
            while len(samples) < 3 or (len(samples) < 20 and sum(samples) < 50):
                self._announce.kernel(0.0)
                samples.append(timed_call(self._device, kernel, False)[1].wall_ms)
        except (AttributeError, ImportError, TypeError):  # a fork whose inner functions differ
            return None
        finally:
            self._tensors.restore()
        return round(statistics.median(samples[1:]), 5)


def run_trial(kernel: LoadedKernel, tensors: Tensors, timer: Timer) -> TrialCell:
    """A whole trial, for a kernel that takes turns with no other."""
    if reason := refusal(kernel.backend, tensors.case):
        return FailedCell("unsupported", reason)
    try:
        trial = Trial(kernel, tensors, Judge(tensors), timer)
        trial.check()
        while trial.next_phase() is not None:
            trial.take_turn()
        return trial.cell()
    except Exception as error:
        return failure_cell(error)
