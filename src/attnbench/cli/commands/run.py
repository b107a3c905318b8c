"""`run`: measure, and save after every cell."""

import argparse
import dataclasses
import functools
import sys
import time
from pathlib import Path

from ...advice.chooser import Chooser
from ...base.errors import CannotMeasureError, InputError
from ...base.files import sole_writer_of, write_failure
from ...base.shell import own_command, quote_path
from ...base.text import one_line
from ...base.units import duration
from ...catalogue.comfyui.installation import local_edition
from ...catalogue.kernels.registry import BACKENDS, select_backends
from ...measure.method import STANDARD_BUDGET, Budget, Method
from ...measure.process.forecast import Forecast
from ...measure.process.messages import Finished
from ...measure.process.plan import Plan, Selection, make_plan
from ...measure.process.resume import find_resumable, require_same_machine, require_same_request
from ...measure.process.runner import (
    new_result,
    pending_events,
    record_event,
    require_a_backend,
)
from ...measure.process.supervisor import Supervisor
from ...results.cells import CheckedCell
from ...results.reader import read_result
from ...results.result import Result
from ...results.store import ResultStore, ensure_writable, parse_destination, result_file_name
from ..views.console import say, wrapped
from ..views.notes import note_lines
from ..views.progress import Progress
from ..views.run_summary import (
    failure_lines,
    plan_lines,
    prediction_lines,
    summary_lines,
)
from ..views.wording import score_sentence
from .measuring import new_supervisor, show_system
from .options import setup_from
from .passes import Run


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
    once = dataclasses.replace(method, check_only=True, nvtx=True, races=False)
    result = new_result(plan, once, supervisor)
    pending, any_is_right = result.pending_cells(), False
    with Progress(Forecast(result, once), pending, sys.stdout) as progress:
        for event in pending_events(result, once, supervisor, pending):
            record_event(result, event)
            progress.show(event)
            any_is_right |= isinstance(event, Finished) and isinstance(event.outcome, CheckedCell)
    supervisor.stop_worker(gently=True)
    say(failure_lines(result))
    say("One checked call was made for each cell, on a GPU inside the NVTX range attnbench. No time or file is saved.")
    return 0 if any_is_right else 1


def _show_summary(run: Run) -> None:
    result, path, command = run.result, quote_path(run.store.path.resolve()), own_command()
    chooser = Chooser(result, run.supervisor.setup.comfyui)
    say([*summary_lines(chooser, run.edition, run.is_verbose, run.shown_answers), ""])
    if chooser.score:
        say(wrapped(score_sentence(chooser)))
    say(one_line(f"For a page with charts: {command} report {path} -o report.html"))
    if result.has_a_time and not result.env.is_cpu:
        say(one_line(f"To share it, paste what this prints: {command} share {path}"))
        say(wrapped('Or attach the file to the project\'s issue form "Add my card". Nothing is uploaded for you.'))


def _measure_into(
    args: argparse.Namespace, store: ResultStore, method: Method, supervisor: Supervisor, began: float, resumed: bool
) -> int:
    run = Run(store, method, supervisor, began, resumed, local_edition(args.comfyui), args.verbose)
    result = store.result
    go_on = f"{store.path} holds the finished cells; add --resume to the same command to go on."
    try:
        run.measure()
    except KeyboardInterrupt:
        say(["", one_line(f"Interrupted. {go_on}")], sys.stderr)
        return 130
    except CannotMeasureError as error:
        raise CannotMeasureError(f"{error} {go_on}") from None
    except OSError as error:
        if result.complete:  # only the last save failed
            _show_summary(run)
        raise CannotMeasureError(f"the file could not be saved. {write_failure(error)} {go_on}") from None
    _show_summary(run)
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
    budget = STANDARD_BUDGET if saved.budget == dataclasses.asdict(STANDARD_BUDGET) else Budget()
    races = bool(saved.raced) and not args.backends
    method = Method(saved.warmup, saved.iters, saved.seed or 0, budget, races, tensor_files=plan.tensor_files)
    say(one_line(f"Resuming {path}"))
    return _measure_into(args, ResultStore(result, path, exists=True), method, supervisor, began, resumed=True)


def run_command(args: argparse.Namespace) -> int:
    began = time.monotonic()
    plan, keys = make_plan(_selection_from(args)), select_backends(args.backends, args.kernel)
    destination = parse_destination(args.out)
    if args.profile_once and (args.resume or args.warmup is not None or args.iters):
        raise InputError("--profile-once makes one call and saves nothing. Drop --resume, --warmup and --iters.")
    budget, races = STANDARD_BUDGET if plan.is_standard else Budget(), plan.is_standard and not args.backends
    method = Method(args.warmup, args.iters, args.seed or 0, budget, races, tensor_files=plan.tensor_files)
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
