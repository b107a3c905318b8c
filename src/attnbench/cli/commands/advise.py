"""`advise`: which setting to use for a workload, and what it saves."""

import argparse
import contextlib
import dataclasses
import sys
import time
from collections.abc import Callable
from pathlib import Path

from ...advice.answers import advice_for_card, runs_by_card
from ...advice.chooser import Chooser
from ...advice.estimate import NoAnswerError
from ...advice.record import Advice, with_probes
from ...base.errors import CannotMeasureError, InputError
from ...base.files import write_failure
from ...base.text import JsonDict
from ...base.units import MIB, duration
from ...catalogue.case import Case, call_key
from ...catalogue.comfyui.installation import choose_comfyui, local_edition
from ...catalogue.comfyui.routing import DEFAULT_CANDIDATES, can_be_sparse
from ...catalogue.kernels.registry import SPARSE_KEYS, select_backends
from ...catalogue.models.generation import Generation, Stage, plan_generation
from ...catalogue.models.record import Model
from ...catalogue.notes import noted
from ...catalogue.suites import large_value_case
from ...measure.method import Budget, Method
from ...measure.process.forecast import Forecast
from ...measure.process.messages import Prediction
from ...measure.process.plan import Plan, cpu_seconds
from ...measure.process.runner import new_result, pending_events, record_event, require_a_backend
from ...measure.process.supervisor import Supervisor
from ...results.reader import expand_result_paths, read_result
from ...results.result import Result
from ...results.store import Destination, ResultStore, ensure_writable, parse_destination, result_file_name
from ...workflows.captures import read_replay
from ...workflows.reading import WorkflowReading
from ..views.advice_text import AdviceReport, CardAdvice, cards_advice_lines
from ..views.answer_lines import page_answers
from ..views.console import paragraph, say, say_json
from ..views.notes import note_lines
from ..views.progress import Progress
from ..views.workflow_text import makers_advice, reading_lines, unknown_lines
from .measuring import new_supervisor, settle_doubts, show_system, time_whole_seconds
from .options import (
    WORKLOAD_OPTIONS,
    is_workflow,
    model_workload,
    no_answer_for,
    refuse_options,
    setup_from,
    workflow_reading,
)
from .saved import read_choosers

_CPU_LIMIT_S = 600
_ADVICE_BUDGET = Budget(leaders_within=3.0)  # the default's time is half of the answer, however far behind it is
# A model's calls are known only with the card, which decides their dtype.
_Question = Callable[[Callable[[Model], str]], Generation]


def _model_question(args: argparse.Namespace) -> _Question:
    model, workload, notes = model_workload(args)

    def on_card(dtype_of: Callable[[Model], str]) -> Generation:
        planned = plan_generation(model, workload, args.dtype or dtype_of(model), args.steps, args.cfg)
        return dataclasses.replace(planned, notes=notes + planned.notes)

    return on_card


def _replay_question(args: argparse.Namespace) -> tuple[_Question, tuple[str, ...]]:
    if args.subject is not None:
        raise InputError("--replay holds the model already. Drop the model's name, or the workflow.")
    refuse_options(args, f"{WORKLOAD_OPTIONS} cfg dtype", "--replay holds the size, CFG and dtype already")
    generation, tensor_files = read_replay([Path(path) for path in args.replay])
    if args.step_seconds:
        generation = dataclasses.replace(generation, seen=None)
    if args.steps:
        if not generation.steps:
            raise InputError("--steps needs a capture that knows its own steps; a logger's lines do not. Drop it.")
        scale = args.steps / generation.steps
        cases = [dataclasses.replace(case, calls=max(1, round(case.calls * scale))) for case in generation.cases]
        title = f"{generation.title}, scaled to {args.steps} steps"
        generation = dataclasses.replace(generation, title=title, stages=[Stage(cases)], steps=args.steps)
    return lambda dtype_of: generation, tensor_files


def _saved_report(advice: Advice) -> AdviceReport:
    has_stress_rows = any(row.case.inputs == "large-v" for row in advice.result.rows)
    return AdviceReport(advice, advice.result.name, [] if has_stress_rows else [noted("no_stress_rows")])


def _from_file(args: argparse.Namespace, question: _Question) -> AdviceReport:
    comfyui = None if args.comfyui is None else choose_comfyui(args.comfyui)
    chooser = Chooser(read_result(Path(args.source)), comfyui, args.max_vram)
    return _saved_report(chooser.advise(question(chooser.dtype_of), args.step_seconds))


def _answer_for_each_card(args: argparse.Namespace, question: _Question, read: JsonDict) -> int:
    refuse_options(args, "step-seconds", "a step's time is that of one card, and --from has several files")
    cards = []
    for card, runs in runs_by_card(read_choosers([args.source], args, args.max_vram)).items():
        found = advice_for_card(runs, lambda chooser: chooser.advise(question(chooser.dtype_of), args.step_seconds))
        cards.append(
            CardAdvice(card, _saved_report(found)) if isinstance(found, Advice) else CardAdvice(card, None, str(found))
        )
    if not any(card.report for card in cards):
        raise NoAnswerError("\n".join(card.reason for card in cards))
    if args.json:
        say_json({"cards": [card.as_json() for card in cards], **read})
    else:
        say(cards_advice_lines(cards, "unknown" if args.verbose else local_edition(args.comfyui)))
    return 0


def _refuse_slow_cpu(generation: Generation, supervisor: Supervisor) -> None:
    speeds = supervisor.speeds(generation.cases)
    seconds = sum(cpu_seconds(case, speeds, Method()) for case in generation.cases)
    if seconds > _CPU_LIMIT_S:
        raise CannotMeasureError(
            f"on this CPU that would take about {duration(seconds)}, and say nothing about a GPU. "
            "Run it on the GPU, choose a smaller size, or answer from a saved result with --from FILE."
        )


def _cases_to_measure(generation: Generation, supervisor: Supervisor) -> list[Case]:
    """A card also gets the calls at half and at twice an assumed size. On a CPU those would only cost time."""
    cases = {call_key(case): case for other in generation.other_sizes for case in other.cases}
    for case in generation.cases:
        cases.pop(call_key(case), None)
    return generation.cases if supervisor.env.is_cpu else [*generation.cases, *cases.values()]


def _measure_plan(plan: Plan, method: Method, supervisor: Supervisor, advise: Callable[[Result], Advice]) -> Result:
    began = time.monotonic()
    result = new_result(plan, method, supervisor)
    with Progress(Forecast(result, method), result.pending_cells(), sys.stderr) as progress:
        for event in pending_events(result, method, supervisor, result.pending_cells()):
            record_event(result, event)
            progress.show(event)
    result.complete, result.name = True, "this measurement"
    with contextlib.suppress(CannotMeasureError):  # the answer then says that it is in doubt
        list(settle_doubts(result, lambda: advise(result).doubtful_cells, method, supervisor, sys.stderr))
        list(time_whole_seconds(result, method, supervisor, sys.stderr))
    result.method.elapsed_s = round(time.monotonic() - began, 1)
    return result


def _save_measurement(result: Result, destination: Destination) -> Path:
    result.page_answers = page_answers(Chooser(result))
    wanted = destination.path(result_file_name(result.env.gpu, result.env.total_mib))
    try:
        return ResultStore(result, wanted, exists=False).path
    except OSError as error:
        raise CannotMeasureError(
            f"the answer stands, but {wanted} could not be saved. {write_failure(error)}"
        ) from None


def _probed(advice: Advice, supervisor: Supervisor) -> Advice:
    supervisor.keep_only(
        [o.backend for o in advice.options if o.status in ("ok", "oom") and o.backend in supervisor.working]
    )
    largest = max(advice.generation.cases, key=lambda case: case.pairs)
    predictions = supervisor.predict([largest])[0]
    predicted_mib = {key: one.extra_bytes / MIB for key, one in predictions.items() if isinstance(one, Prediction)}
    stress = dataclasses.replace(large_value_case(largest.dtype), head_dim=largest.head_dim)
    return with_probes(advice, supervisor.check(stress, supervisor.working).cells, predicted_mib)


def _measured(
    args: argparse.Namespace, question: _Question, tensor_files: tuple[str, ...]
) -> tuple[AdviceReport, CannotMeasureError | None]:
    """An error that comes after the times are in is returned, so that it does not cost the answer."""
    keys = select_backends(args.backends and [*args.backends, *DEFAULT_CANDIDATES], args.kernel)
    destination = parse_destination(args.out)
    if args.out:
        ensure_writable(destination)
    method = Method(args.warmup, args.iters, budget=_ADVICE_BUDGET, tensor_files=tensor_files)
    with new_supervisor(setup_from(args)) as supervisor:
        supervisor.survey(keys if args.backends else [*keys, *SPARSE_KEYS])
        generation = question(supervisor.dtype_of)
        if supervisor.env.is_cpu or not any(map(can_be_sparse, generation.cases)):
            supervisor.keep_only(keys)
        show_system(supervisor, sys.stderr)
        require_a_backend(supervisor)
        if supervisor.env.is_cpu:
            _refuse_slow_cpu(generation, supervisor)

        def advise(result: Result) -> Advice:
            return Chooser(result, supervisor.setup.comfyui).advise(generation, args.step_seconds)

        result = _measure_plan(
            Plan(_cases_to_measure(generation, supervisor), dtype=args.dtype), method, supervisor, advise
        )
        advice, saved, failure = advise(result), [], None
        try:
            saved = [f"Saved {_save_measurement(result, destination)}"] if args.out else []
        except CannotMeasureError as error:
            failure = error
        try:
            advice = _probed(advice, supervisor)
        except CannotMeasureError as error:
            failure = failure or CannotMeasureError(f"the test on large values could not run: {error}")
    on_captured = any(cell.accuracy_on for row in result.rows for cell in row.cells.values())
    return AdviceReport(advice, "", [noted("judged_on_capture")] if on_captured else [], saved), failure


def _answer_question(
    args: argparse.Namespace, question: _Question, tensor_files: tuple[str, ...] = (), read: JsonDict | None = None
) -> int:
    if args.source is not None:
        refuse_options(args, "kernel precision backends out device warmup iters timeout", "--from measures nothing")
        if any(is_in_folder for _, is_in_folder in expand_result_paths([args.source])):
            return _answer_for_each_card(args, question, read or {})
    if args.source is None:
        report, failure = _measured(args, question, tensor_files)
    else:
        report, failure = _from_file(args, question), None
    if args.json:
        say_json(report.as_json() | (read or {}))
    else:
        say(report.verbose_lines() if args.verbose else report.short_lines(local_edition(args.comfyui)))
    if failure:
        raise failure
    return 0 if any(option.status == "ok" for option in report.advice.options) else 1


def _show_reading(reading: WorkflowReading, as_json: bool) -> int:
    if as_json:
        say_json(reading.as_json())
    else:
        notes = note_lines(reading.notes)
        say([*reading_lines(reading), "", *(unknown_lines(reading) or ["Nothing is left unknown."]), *notes])
    return 0


def _advise_on_workflow(args: argparse.Namespace) -> int:
    reading = workflow_reading(args, args.steps, args.cfg)
    if args.dry_run:
        return _show_reading(reading, args.json)
    if args.verbose or not reading.has_answer:
        gap = [] if reading.has_answer and args.source else [""]
        say(reading_lines(reading) + gap, sys.stderr if args.json else sys.stdout)
    elif args.source is None:  # a user can then stop a misreading before the wait
        say([*reading_lines(reading), ""], sys.stderr)
    if not reading.has_answer:
        raise no_answer_for(reading)

    def on_card(dtype_of: Callable[[Model], str]) -> Generation:
        return reading.generation(lambda model: args.dtype or dtype_of(model))

    if answer := makers_advice(on_card(lambda model: model.dtypes[0])):
        if args.json:
            say_json(answer | reading.as_json())
        else:
            say([*paragraph([answer["workload"]]), *paragraph([answer["advice"]])])
        return 0
    return _answer_question(args, on_card, read=reading.as_json())


def advise_command(args: argparse.Namespace) -> int:
    if args.subject is None and not args.replay:
        raise InputError(
            "advise needs a workflow, a model or --replay FILE. "
            "Examples: advise my_workflow.json; advise wan2.2 --size 1280x720 --frames 81"
        )
    if not args.replay and is_workflow(args.subject):
        return _advise_on_workflow(args)
    question, tensor_files = _replay_question(args) if args.replay else (_model_question(args), ())
    if args.dry_run:
        raise InputError("--dry-run shows what is read from a workflow file. For a model's calls, use shapes MODEL.")
    return _answer_question(args, question, tensor_files)
