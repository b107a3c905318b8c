"""`run`: measure, and save after every cell."""

import argparse
import dataclasses
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from ..analysis.runs import run_from_document
from ..backends.registry import BACKENDS, select_backends
from ..errors import CannotMeasureError, InputError
from ..identity import own_command, quote_path
from ..measure.stopping import Method
from ..results.document import row_cells
from ..results.naming import result_file_name
from ..results.store import ResultStore, ensure_writable, parse_destination
from ..run.plan import Plan, Selection, make_plan
from ..run.resume import find_resumable, require_same_machine, require_same_request
from ..run.runner import careful_events, measure_document, new_document, pending_cells, record_event, require_a_backend
from ..run.supervisor import Event, Supervisor
from ..text import JsonDict, one_line, os_reason
from ..views.console import duration, say, wrapped
from ..views.progress import Progress
from ..views.run_summary import plan_lines, prediction_lines, summary_lines
from ..workloads.case import case_from_row
from .options import setup_from, show_system


def _selection_from(args: argparse.Namespace) -> Selection:
    return Selection(args.suite, args.models, args.shape, args.cases, args.replay, args.backward)


def _has_ok_cell(document: JsonDict) -> bool:
    return any(cell["status"] == "ok" for row in document["configs"] for _, cell in row_cells(row))


def _default_name(supervisor: Supervisor) -> str:
    return result_file_name(supervisor.env["gpu"], supervisor.env["total_mib"])


def _dry_run(plan: Plan, keys: list[str], supervisor: Supervisor) -> int:
    say(plan_lines(plan.cases, keys))
    try:
        supervisor.survey(keys)
        say(prediction_lines(plan.cases, supervisor.predict(plan.cases)))
    except CannotMeasureError as error:
        say(wrapped(f"No memory is predicted: {error}"))
    return 0


def _profile_once(plan: Plan, method: Method, supervisor: Supervisor) -> int:
    once = dataclasses.replace(method, check_only=True, nvtx=True)
    document = new_document(plan, once, supervisor)
    measure_document(
        document, plan.cases, once, supervisor, Progress(plan.cases, pending_cells(document), 1, sys.stdout).show
    )
    supervisor.stop_worker(gently=True)
    for row in document["configs"]:
        for key, cell in row_cells(row):
            if cell["status"] != "ok":
                say(wrapped(f"{key}: {cell['status']} on {row['label']}: {cell['error']}"))
    say("One checked call was made for each cell, on a GPU inside the NVTX range attnbench. No time or file is saved.")
    return 0 if _has_ok_cell(document) else 1


def _fill_store(
    store: ResultStore, plan: Plan, method: Method, supervisor: Supervisor, began: float, resumed: bool
) -> None:
    document = store.document
    earlier_s = document["method"].get("elapsed_s") or 0.0
    calls = (method.iters + (method.warmup or 0)) if method.iters else None
    progress = Progress(plan.cases, pending_cells(document), calls, sys.stdout)

    def save(row: int | None = None) -> None:
        document["method"]["elapsed_s"] = round(earlier_s + time.monotonic() - began, 2)
        store.save(row)

    def remaining() -> Iterator[Event]:
        if resumed:
            yield from careful_events(document, plan.cases, method, supervisor, save)
        yield from supervisor.measure(plan.cases, pending_cells(document), method)

    try:
        for event in remaining():
            record_event(document, event)
            if event.kind == "cell":
                save(event.row)
            progress.show(event)
    except KeyboardInterrupt:
        if document.pop("in_flight", None):  # the user stopped it; the cell is not to blame
            save()
        raise
    document["complete"] = True
    save()


def _measure_into(
    store: ResultStore, plan: Plan, method: Method, supervisor: Supervisor, began: float, resumed: bool
) -> int:
    go_on = f"{store.path} holds the finished cells; add --resume to the same command to go on."
    try:
        _fill_store(store, plan, method, supervisor, began, resumed)
    except KeyboardInterrupt:
        say(["", one_line(f"Interrupted. {go_on}")], sys.stderr)
        return 130
    except CannotMeasureError as error:
        raise CannotMeasureError(f"{error} {go_on}") from None
    except OSError as error:
        raise CannotMeasureError(f"the file could not be saved ({os_reason(error)}). Fix that. {go_on}") from None
    document, path = store.document, store.path.resolve()
    say(summary_lines(run_from_document(path.name, document), document))
    say(["", one_line(f"For a page with charts: {own_command()} report {quote_path(path)} -o report.html")])
    say(one_line(f"Done in {duration(document['method']['elapsed_s'])}. Saved {path}"))
    if not _has_ok_cell(document):
        say("attnbench: no cell could be measured; the reasons are above.", sys.stderr)
    return 0 if _has_ok_cell(document) else 1


def _resume(
    args: argparse.Namespace, found: tuple[Path, JsonDict], plan: Plan, supervisor: Supervisor, began: float
) -> int:
    path, document = found
    if document.get("complete"):
        say(one_line(f"{path} is complete already. Run without --resume for a new file."))
        return 0
    if not _selection_from(args).is_given:
        plan = Plan([case_from_row(row) for row in document["configs"]])
        if any(case.samples for case in plan.cases):
            raise InputError(f"cannot resume {path}: it replays saved tensors. Give the same --replay again.")
    given = {"warmup": args.warmup, "iters": args.iters, "seed": args.seed}
    require_same_request(path, document, plan.cases, given)
    if args.max_vram != document["method"].get("max_vram_gib"):
        raise InputError(
            f"cannot resume {path}: its --max-vram is {document['method'].get('max_vram_gib')}. Give the same."
        )
    if args.backends is None:
        supervisor.keep_only([key for key in supervisor.states if key in document["backends"] or key not in BACKENDS])
    require_same_machine(path, document, supervisor)
    saved = document["method"]
    method = Method(saved.get("warmup"), saved.get("iters"), saved.get("seed") or 0, tensor_files=plan.tensor_files)
    say(one_line(f"Resuming {path}"))
    return _measure_into(ResultStore(document, path, exists=True), plan, method, supervisor, began, resumed=True)


def run_command(args: argparse.Namespace) -> int:
    began = time.monotonic()
    plan, keys = make_plan(_selection_from(args)), select_backends(args.backends, args.kernel)
    destination = parse_destination(args.out)
    if args.profile_once and (args.resume or args.warmup is not None or args.iters):
        raise InputError("--profile-once makes one call and saves nothing. Drop --resume, --warmup and --iters.")
    method = Method(args.warmup, args.iters, args.seed or 0, tensor_files=plan.tensor_files)
    for note in plan.notes:
        say(wrapped(f"Note: {note}"))
    with Supervisor(setup_from(args)) as supervisor:
        if args.dry_run:
            return _dry_run(plan, keys, supervisor)
        if not args.profile_once:
            ensure_writable(destination)
        supervisor.survey(keys)
        show_system(supervisor, sys.stdout)
        require_a_backend(supervisor)
        if args.profile_once:
            return _profile_once(plan, method, supervisor)
        wanted = destination.path(_default_name(supervisor))
        if args.resume:
            if found := find_resumable(wanted):
                return _resume(args, found, plan, supervisor, began)
            say(one_line(f"There is no {wanted} to resume, so this is a new run."))
        store = ResultStore(new_document(plan, method, supervisor), wanted, exists=False)
        say("Measuring; times are ms for one queued call.")
        return _measure_into(store, plan, method, supervisor, began, resumed=False)
