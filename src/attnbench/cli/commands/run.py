"""`run`: measure, and save after every cell."""

import argparse
import dataclasses
import functools
import itertools
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from ...advice.answers import answers_of
from ...advice.chooser import Chooser
from ...base.errors import CannotMeasureError, InputError
from ...base.files import sole_writer_of, write_failure
from ...base.shell import own_command, quote_path
from ...base.text import one_line
from ...base.units import duration
from ...catalogue.comfyui.installation import local_edition
from ...catalogue.kernels.registry import BACKENDS, CLASSIC_KEYS, select_backends
from ...measure.method import Method
from ...measure.process.messages import Disturbed, Finished
from ...measure.process.plan import Forecast, Plan, Selection, make_plan
from ...measure.process.resume import find_resumable, require_same_machine, require_same_request
from ...measure.process.runner import (
    careful_events,
    new_result,
    pending_events,
    record_event,
    require_a_backend,
    unsteady_rivals,
)
from ...measure.process.supervisor import Supervisor
from ...results.cells import CheckedCell
from ...results.reader import read_result
from ...results.result import Result, Row
from ...results.store import ResultStore, ensure_writable, parse_destination, result_file_name
from ..views.answer_lines import page_answers
from ..views.console import say, wrapped
from ..views.notes import note_lines
from ..views.run_summary import (
    between_passes_lines,
    failure_lines,
    fixed_count_lines,
    plan_lines,
    prediction_lines,
    summary_lines,
)
from ..views.wording import score_sentence
from .measuring import Progress, new_supervisor, settle_doubts, show_system
from .options import setup_from


def _selection_from(args: argparse.Namespace) -> Selection:
    return Selection(args.suite, args.models, args.shape, args.cases, args.replay, args.backward, args.dtype)


def _dry_run(plan: Plan, keys: list[str], supervisor: Supervisor) -> int:
    try:
        supervisor.survey(keys)
    except CannotMeasureError as error:
        say([*plan_lines(plan.cases, keys), *wrapped(f"No memory is predicted: {error}")])
        return 0
    cases = plan.in_dtypes(supervisor.dtype_of).cases
    say(plan_lines(cases, keys))
    say(prediction_lines(cases, supervisor.predict(cases)))
    return 0


def _profile_once(plan: Plan, method: Method, supervisor: Supervisor) -> int:
    once = dataclasses.replace(method, check_only=True, nvtx=True)
    result = new_result(plan, once, supervisor)
    progress, any_is_right = Progress(Forecast(result.rows, once), result.pending_cells(), sys.stdout), False
    for event in pending_events(result, once, supervisor):
        record_event(result, event)
        progress.show(event)
        any_is_right |= isinstance(event, Finished) and isinstance(event.outcome, CheckedCell)
    supervisor.stop_worker(gently=True)
    say(failure_lines(result))
    say("One checked call was made for each cell, on a GPU inside the NVTX range attnbench. No time or file is saved.")
    return 0 if any_is_right else 1


def _passes(result: Result, method: Method) -> list[list[str]]:
    """The kernels that take turns. Fixed counts take long, so the old tool's kernels do not wait for the others."""
    classic = [key for key in result.working if key in CLASSIC_KEYS or not method.has_counts]
    others = [key for key in result.working if key not in classic]
    return [keys for keys in (classic, others) if result.pending_cells(keys)] or [result.working]


def _doubtful_cells(result: Result, method: Method) -> Iterator[tuple[Row, str]]:
    for answer in answers_of(Chooser(dataclasses.replace(result, complete=True)), every_model=True):
        if answer.advice and answer.is_of_a_model:
            yield from answer.advice.doubtful_cells
        elif not (answer.model or method.has_counts):
            yield from itertools.chain.from_iterable(map(unsteady_rivals, answer.rows))


def _fill_store(store: ResultStore, method: Method, supervisor: Supervisor, began: float, resumed: bool) -> None:
    result = store.result
    earlier_s, forecast, passes = result.method.elapsed_s or 0.0, Forecast(result.rows, method), _passes(result, method)

    def save(row: int | None = None) -> None:
        result.method.elapsed_s = round(earlier_s + time.monotonic() - began, 2)
        store.save(row)

    if method.has_counts:
        forecast.probe(supervisor)
        say(fixed_count_lines([(keys, forecast.seconds_for(result.pending_cells(keys))) for keys in passes]))
    say(f"Measuring; times are the {'CPU' if result.env.is_cpu else 'card'}'s ms for one call.")
    try:
        for keys in passes:
            progress = Progress(forecast, result.pending_cells(keys), sys.stdout)
            events = pending_events(result, method, supervisor, keys)
            if resumed and keys is passes[0]:
                events = itertools.chain(careful_events(result, method, supervisor, keys, save), events)
            for event in events:
                record_event(result, event)
                if isinstance(event, Finished | Disturbed):
                    save(event.row)
                progress.show(event)
                if isinstance(event, Finished) and keys is not passes[-1] and not result.pending_cells(keys):
                    say(between_passes_lines(store.path, passes[-1], forecast.seconds_for(result.pending_cells())))
    except KeyboardInterrupt:
        if result.in_flight:  # the user stopped it; the cell is not to blame
            result.in_flight = None
            save()
        raise
    for row in settle_doubts(result, lambda: _doubtful_cells(result, method), method, supervisor, sys.stdout):
        save(row)
    result.complete = True
    result.page_answers = page_answers(Chooser(result))
    save()


def _show_summary(args: argparse.Namespace, store: ResultStore, supervisor: Supervisor) -> None:
    result, path = store.result, quote_path(store.path.resolve())
    chooser = Chooser(result, supervisor.setup.comfyui)
    say([*summary_lines(chooser, local_edition(args.comfyui), args.verbose), ""])
    if chooser.score:
        say(wrapped(score_sentence(chooser)))
    say(one_line(f"For a page with charts: {own_command()} report {path} -o report.html"))
    if result.has_a_time and not result.env.is_cpu:
        say(one_line(f"To share it, paste what this prints: {own_command()} share {path}"))
        say(wrapped('Or attach the file to the project\'s issue form "Add my card". Nothing is uploaded for you.'))


def _measure_into(
    args: argparse.Namespace, store: ResultStore, method: Method, supervisor: Supervisor, began: float, resumed: bool
) -> int:
    result = store.result
    go_on = f"{store.path} holds the finished cells; add --resume to the same command to go on."
    try:
        _fill_store(store, method, supervisor, began, resumed)
    except KeyboardInterrupt:
        say(["", one_line(f"Interrupted. {go_on}")], sys.stderr)
        return 130
    except CannotMeasureError as error:
        raise CannotMeasureError(f"{error} {go_on}") from None
    except OSError as error:
        if result.complete:  # only the last save failed
            _show_summary(args, store, supervisor)
        raise CannotMeasureError(f"the file could not be saved. {write_failure(error)} {go_on}") from None
    _show_summary(args, store, supervisor)
    say(one_line(f"Done in {duration(result.method.elapsed_s or 0.0)}. Saved {store.path.resolve()}"))
    if not result.has_a_time:
        say("attnbench: no cell could be measured; the reasons are above.", sys.stderr)
    return 0 if result.has_a_time else 1


def _require_same_command(
    args: argparse.Namespace, plan: Plan, supervisor: Supervisor, path: Path, result: Result
) -> None:
    """A bare --resume goes on with any rows, but only the standard ones count as finished for it."""
    cases = plan.cases
    if not (_selection_from(args).is_given or result.complete):
        cases = [row.case for row in result.rows]
        if any(case.samples for case in cases):
            raise InputError(f"cannot resume {path}: it replays saved tensors. Give the same --replay again.")
    require_same_request(path, result, cases, {"warmup": args.warmup, "iters": args.iters, "seed": args.seed})
    if args.max_vram != result.method.max_vram_gib:
        raise InputError(f"cannot resume {path}: its --max-vram is {result.method.max_vram_gib}. Give the same.")
    require_same_machine(path, result, supervisor, _resumed_keys(args, result, supervisor))


def _resumed_keys(args: argparse.Namespace, result: Result, supervisor: Supervisor) -> list[str]:
    return [key for key in supervisor.states if args.backends or key in result.backends or key not in BACKENDS]


def _resume(args: argparse.Namespace, path: Path, plan: Plan, supervisor: Supervisor, began: float) -> int:
    result = read_result(path)  # again, now that no other run can write it
    if result.complete:
        say(one_line(f"{path} is complete already. Run without --resume for a new file."))
        return 0
    supervisor.keep_only(_resumed_keys(args, result, supervisor))
    saved = result.method
    method = Method(saved.warmup, saved.iters, saved.seed or 0, tensor_files=plan.tensor_files)
    say(one_line(f"Resuming {path}"))
    return _measure_into(args, ResultStore(result, path, exists=True), method, supervisor, began, resumed=True)


def run_command(args: argparse.Namespace) -> int:
    began = time.monotonic()
    plan, keys = make_plan(_selection_from(args)), select_backends(args.backends, args.kernel)
    destination = parse_destination(args.out)
    if args.profile_once and (args.resume or args.warmup is not None or args.iters):
        raise InputError("--profile-once makes one call and saves nothing. Drop --resume, --warmup and --iters.")
    method = Method(args.warmup, args.iters, args.seed or 0, tensor_files=plan.tensor_files)
    if plan.notes:
        say(note_lines(plan.notes))
    with new_supervisor(setup_from(args)) as supervisor:
        if args.dry_run:
            return _dry_run(plan, keys, supervisor)
        if not args.profile_once:
            ensure_writable(destination)
        supervisor.survey(keys)
        show_system(supervisor, sys.stdout)
        require_a_backend(supervisor)
        plan = plan.in_dtypes(supervisor.dtype_of)
        if args.profile_once:
            return _profile_once(plan, method, supervisor)
        wanted = destination.path(result_file_name(supervisor.env.gpu, supervisor.env.total_mib))
        if args.resume:
            if found := find_resumable(wanted, functools.partial(_require_same_command, args, plan, supervisor)):
                with sole_writer_of(found):
                    return _resume(args, found, plan, supervisor, began)
            say(one_line(f"This command left no {wanted} to resume, so this is a new run."))
        store = ResultStore(new_result(plan, method, supervisor), wanted, exists=False)
        with sole_writer_of(store.path):
            return _measure_into(args, store, method, supervisor, began, resumed=False)
