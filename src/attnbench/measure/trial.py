"""One kernel on one set of tensors: checked, then timed. It owns neither the process nor the allocator."""

from __future__ import annotations

import dataclasses
import functools
import statistics
from typing import Any

from ..base.units import MIB
from ..catalogue.kernels.record import LoadedKernel, UnsupportedError, refusal
from ..catalogue.layout import output_bytes
from ..catalogue.limits import LOW_ACCURACY_REL_L2
from ..results.cells import CellWarning, CheckedCell, FailedCell, TimedCell
from .calls import KernelCall
from .environment import error_text
from .inputs import Tensors
from .judge import Evidence, Fault, Judge, Judgement, NeedleAnswers
from .method import Standing
from .stopwatch import Sample, Subject, timed_call
from .timing import Phase, Timer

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


def _wrong_cell(fault: Fault, when: str = "", cosine: float | None = None, rel_l2: float | None = None) -> FailedCell:
    cause = "black_output" if fault.kind == "not_finite" else "wrong_output"
    return FailedCell("wrong", when + fault.text, cause, cosine=cosine, rel_l2=rel_l2)


def _rounded_accuracy(judgement: Judgement) -> tuple[float | None, float | None]:
    if judgement.cosine is None or judgement.rel_l2 is None:
        return None, None
    return round(judgement.cosine, 6), float(f"{judgement.rel_l2:.4g}")


class Trial:
    """Call `check`, then `take_turn` while there is a `next_phase`, then `cell`. A fault in any timed call raises."""

    def __init__(self, kernel: LoadedKernel, tensors: Tensors, judge: Judge, timer: Timer) -> None:
        self.call, self.timer = KernelCall(kernel, tensors), timer
        self.extra_bytes: int | None = None
        self.accuracy = CheckedCell(None, None)
        self._tensors, self._judge = tensors, judge
        self._device, self._announce = timer.device, timer.announce
        self._evidence: list[Evidence] = []
        self._precision: str | None = kernel.backend.precision
        self._mutates = False

    def check(self, follows_inputs: bool = False) -> None:
        """A kernel may be left with this one call only if it was seen before to follow a change of inputs."""
        first = self._first_call()
        self.accuracy = CheckedCell(*self._review(""))
        if not self.timer.method.nvtx:  # a profiler is promised one call
            self._sweep()
        if sparsely := self.call.bound.attend_sparsely:
            self.call.use(sparsely)
            self._precision, first = None, self._first_call()
            self._review("when it skips blocks, ")
        subject = Subject(self._prepare, self.call.run, self._repeat, self._inspect, self._review_repeats)
        self.timer.attach(subject, first, follows_inputs)

    def _first_call(self) -> Sample:
        self._device.poison_free_memory(output_bytes(self._tensors.case))
        self._announce.kernel(0.0)
        with self.call.watched(self.timer.method.nvtx and self._device.is_gpu):
            timed = functools.partial(timed_call, self._device, self.call.run, True)
            (returned, first), self.extra_bytes = self._device.peak_of(timed, needed=False)
        self._announce.own_work()
        self._inspect(returned)
        return first

    def next_phase(self, standing: Standing) -> Phase | None:
        return None if self.timer.method.check_only else self.timer.next_phase(standing)

    def take_turn(self, phase: Phase) -> None:
        self.timer.take_turn(phase)
        self._announce.own_work()
        self._review_repeats()

    def cell(self) -> TimedCell | CheckedCell:
        warnings: tuple[CellWarning, ...] = ("mutates_input",) if self._mutates else ()
        if (self.accuracy.rel_l2 or 0.0) > LOW_ACCURACY_REL_L2:
            warnings += ("low_accuracy",)
        if self.timer.method.check_only:
            return dataclasses.replace(self.accuracy, warnings=warnings, ran=self.call.ran)
        times = self.timer.cell()
        return dataclasses.replace(
            times,
            density=self.call.backend.density,
            kernel_only_ms=self._kernel_only_ms(),
            peak_vram_mib=self._device.used_mib(),
            extra_vram_mib=None if self.extra_bytes is None else round(self.extra_bytes / MIB, 1),
            cosine=self.accuracy.cosine,
            rel_l2=self.accuracy.rel_l2,
            accuracy_on=self.accuracy.accuracy_on,
            warnings=times.warnings + warnings,
            ran=self.call.ran,
        )

    def _sweep(self) -> None:
        for needles in self._tensors.sweep(self._mutates):
            answers = NeedleAnswers(self._tensors, needles)
            self._announce.kernel(0.0)
            output = self.call.results(self.call.run())[0]
            fault = self._judge.fault_in_needles(output, answers, self.call.backend.precision)
            del output  # two at once might not fit
            self._announce.own_work()
            self.call.restore_views()
            if fault:
                raise CellFailedError(_wrong_cell(fault))

    def _prepare(self) -> None:
        if self._mutates:
            self.call.restore_views()
            self._tensors.restore()
        self._tensors.vary()

    def _repeat(self) -> None:
        if self._mutates:
            self.call.restore_views()
        self.call.run()

    def _inspect(self, returned: Any) -> None:
        self._evidence.append(self._judge.evidence_of(self.call.results(returned)))

    def _review_repeats(self) -> None:
        if self._evidence:
            self._review("on a repeated call with new inputs, ")

    def _review(self, when: str) -> tuple[float | None, float | None]:
        """Judge the calls since the last time, and leave the inputs as they were drawn."""
        judgement = self._judge.judge(self._evidence, self._precision)
        self._evidence = []
        if self.call.restore_views() | self._tensors.changed():
            self._mutates = True
            self._tensors.restore()
        cosine, rel_l2 = _rounded_accuracy(judgement)
        if judgement.fault:
            raise CellFailedError(_wrong_cell(judgement.fault, when, cosine, rel_l2))
        return cosine, rel_l2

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
        while (phase := trial.next_phase(Standing())) is not None:
            trial.take_turn(phase)
        return trial.cell()
    except Exception as error:
        return failure_cell(error)
