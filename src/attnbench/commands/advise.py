"""`advise`: which setting to use for a workload, and what it saves."""

import argparse
import dataclasses
import sys
from pathlib import Path

from ..analysis.advice import Advice, advise, with_details
from ..analysis.estimate import estimate_rows
from ..analysis.runs import run_from_document
from ..backends.registry import select_backends
from ..errors import CannotMeasureError, InputError
from ..measure.messages import Prediction
from ..measure.method import Budget, Method
from ..results.naming import result_file_name
from ..results.reader import load_results
from ..results.serial import head_to_json, row_cells, row_to_json
from ..results.store import ResultStore, ensure_writable, parse_destination
from ..run.plan import Plan, cpu_seconds
from ..run.runner import new_result, pending_events, record_event, require_a_backend
from ..run.supervisor import Supervisor
from ..units import MIB
from ..views.advice_text import advice_json, advice_lines, step_prediction
from ..views.console import duration, say, say_json
from ..views.progress import Progress
from ..workloads.generation import Generation, Stage, plan_generation, resolve_workload
from ..workloads.models import find_model
from ..workloads.replay import read_replay
from ..workloads.suites import large_value_case
from .options import setup_from, show_system

# The share of the default's time below which a gap is not believed.
_NOISE_FLOORS = {"gpu": 0.04, "interpolated": 0.08, "cpu": 0.15}
_CPU_LIMIT_S = 600
_ADVICE_TURNS = 3
_BASELINE_KEYS = ("sdpa", "sdpa_flash", "sdpa_cudnn", "xformers")


def _generation_from(args: argparse.Namespace) -> tuple[Generation, tuple[str, ...]]:
    workload = (args.size, args.frames, args.seconds, args.text_tokens)
    if not args.replay:
        if args.model is None:
            raise InputError(
                "advise needs a model or --replay FILE. Example: advise wan2.2 --size 1280x720 --frames 81"
            )
        model = find_model(args.model)
        resolved, notes = resolve_workload(model, *workload)
        planned = plan_generation(model, resolved, model.dtypes[0], args.steps, args.cfg)
        return dataclasses.replace(planned, notes=notes + planned.notes), ()
    if any(value is not None for value in (args.model, args.cfg, *workload)):
        raise InputError("--replay holds the model, the size and the CFG already. Drop those options.")
    generation, tensor_files = read_replay([Path(path) for path in args.replay])
    if args.steps:
        if not generation.steps:
            raise InputError("--steps needs a capture that knows its own steps; a logger's lines do not. Drop it.")
        scale = args.steps / generation.steps
        cases = [dataclasses.replace(case, calls=max(1, round(case.calls * scale))) for case in generation.cases]
        generation = Generation(
            f"{generation.title}, scaled to {args.steps} steps", [Stage(cases)], args.steps, generation.notes
        )
    return generation, tensor_files


def _from_file(path: Path, generation: Generation) -> tuple[Advice, str, list[str]]:
    run = run_from_document(path.name, load_results(path))
    rows, interpolated = estimate_rows(run, generation.cases)
    floor = "cpu" if run.env.get("device") == "cpu" else "interpolated" if interpolated else "gpu"
    stress = [row for row in run.rows if row.case.inputs == "large-v"]
    large_values = {key: c.status for row in stress for key, c in row.cells.items() if c.status != "ok"}
    notes = []
    if interpolated:
        shapes = ", ".join(dict.fromkeys(case.shape_text for case in interpolated))
        notes.append(f"Interpolated from that file's other rows, not measured or checked at this shape: {shapes}.")
    if not stress:
        notes.append("That file has no large-value stress rows: run doctor on your own machine for that test.")
    if run.is_old:
        notes.append("The old tool wrote that file: it checked no output, and its SDPA may not be ComfyUI's default.")
    advice = advise(rows, _NOISE_FLOORS[floor], run.comfyui == "newer")
    return with_details(advice, large_values, {}), f"{run.card}, from {run.name}", notes


def _refuse_slow_cpu(generation: Generation, supervisor: Supervisor) -> None:
    speeds = supervisor.speeds(generation.cases)
    seconds = sum(cpu_seconds(case, speeds, Method()) for case in generation.cases)
    if seconds > _CPU_LIMIT_S:
        raise CannotMeasureError(
            f"on this CPU that would take about {duration(seconds)}, and say nothing about a GPU. "
            "Run it on the GPU, choose a smaller size, or answer from a saved result with --from FILE."
        )


def _measured(
    args: argparse.Namespace, generation: Generation, tensor_files: tuple[str, ...]
) -> tuple[Advice, str, list[str]]:
    keys = select_backends(args.backends and [*args.backends, *_BASELINE_KEYS], args.kernel)
    cases, destination, notes = generation.cases, parse_destination(args.out), []
    if args.out:
        ensure_writable(destination)
    method = Method(args.warmup, args.iters, budget=Budget(least_loaded_turns=_ADVICE_TURNS), tensor_files=tensor_files)
    with Supervisor(setup_from(args)) as supervisor:
        supervisor.survey(keys)
        show_system(supervisor, sys.stderr)
        require_a_backend(supervisor)
        on_cpu = supervisor.env["device"] == "cpu"
        if on_cpu:
            _refuse_slow_cpu(generation, supervisor)
        result = new_result(Plan(cases), method, supervisor)
        progress = Progress(result, sys.stderr)
        for event in pending_events(result, method, supervisor):
            record_event(result, event)
            progress.show(event)
        result.complete = True
        document = head_to_json(result) | {"configs": [row_to_json(row) for row in result.rows]}
        run = run_from_document("", document)
        advice = advise(run.rows, _NOISE_FLOORS["cpu" if on_cpu else "gpu"], supervisor.setup.comfyui.sage_checks_masks)
        supervisor.keep_only(
            [o.backend for o in advice.options if o.status in ("ok", "oom") and o.backend in run.backend_keys]
        )
        largest = max(cases, key=lambda case: case.pairs)
        predicted = {
            k: c.extra_bytes / MIB for k, c in supervisor.predict([largest])[0].items() if isinstance(c, Prediction)
        }
        stress = dataclasses.replace(large_value_case(largest.dtype), head_dim=largest.head_dim)
        large_values: dict[str, str] = {k: c.status for k, c in supervisor.check(stress, supervisor.working).items()}
    if args.out:
        name = result_file_name(run.env["gpu"], run.env["total_mib"])
        notes.append(f"Saved {ResultStore(result, destination.path(name), exists=False).path}")
    if any(cell.get("accuracy_on") for row in document["configs"] for _, cell in row_cells(row)):
        notes.append("Accuracy was judged on the captured tensors.")
    return with_details(advice, large_values, predicted), run.card, notes


def advise_command(args: argparse.Namespace) -> int:
    generation, tensor_files = _generation_from(args)
    if args.source is not None:
        if args.kernel or args.backends or args.out:
            raise InputError("--from measures nothing. Drop --kernel, --backends and --out.")
        advice, card, notes = _from_file(Path(args.source), generation)
    else:
        advice, card, notes = _measured(args, generation, tensor_files)
    title, notes = f"{generation.title}, on {card}", generation.notes + notes
    new_step_s, step_sentence = step_prediction(advice, generation.steps, args.step_seconds)
    if args.json:
        say_json(advice_json(title, advice, new_step_s, [step_sentence, *notes]))
    else:
        say(advice_lines(title, advice, step_sentence, notes))
    return 0 if any(option.status == "ok" for option in advice.options) else 1
