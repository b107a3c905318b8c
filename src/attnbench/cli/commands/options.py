"""What several commands make of their options: the setup of a worker, and the model or workflow in question."""

import argparse
import os
import re
from pathlib import Path

from ...base.errors import InputError
from ...catalogue.comfyui.installation import choose_comfyui, comfyui_folder
from ...catalogue.kernels.record import DEFAULT_PRECISION
from ...catalogue.models.generation import Choices, parse_size, refuse_unused_choices, resolve_workload, usual_refs
from ...catalogue.models.record import Model, Workload
from ...catalogue.models.registry import find_model, model_named
from ...catalogue.notes import Note
from ...measure.process.messages import Setup
from ...workflows.overrides import Overrides
from ...workflows.reading import WorkflowReading, read_workflow
from ..views.workflow_text import unknown_lines

WORKLOAD_OPTIONS = "model size input-size frames seconds batch refs text-tokens"


def setup_from(args: argparse.Namespace) -> Setup:
    if not args.kernel:
        refuse_options(args, "precision", "--precision is for your own --kernel; each built-in kernel has its own")
    comfyui, kernels = choose_comfyui(args.comfyui), tuple(args.kernel)
    return Setup(comfyui, args.device, kernels, args.max_vram, args.timeout, args.precision or DEFAULT_PRECISION)


def refuse_options(args: argparse.Namespace, names: str, reason: str) -> None:
    """An option that would have no effect is an error. `names` has spaces between them."""
    given = [f"--{name}" for name in names.split() if getattr(args, name.replace("-", "_")) not in (None, [])]
    if given:
        raise InputError(f"{reason}. Drop {', '.join(given)}.")


def is_workflow(subject: str) -> bool:
    looks_like_a_path = re.search(r"[\\/]|\.[A-Za-z][A-Za-z0-9]{2,3}$", subject) or os.path.isfile(subject)
    return model_named(subject) is None and bool(looks_like_a_path)


def model_workload(args: argparse.Namespace) -> tuple[Model, Workload, list[Note]]:
    model, size = find_model(args.subject), None if args.size is None else parse_size(args.size, "--size")
    refuse_options(args, "model input-size", f"{args.subject} is a model, and not a workflow file")
    refs = None if args.refs is None else usual_refs(args.refs, model, size)
    choices = Choices(size, args.frames, args.seconds, args.text_tokens, args.batch, refs)
    refuse_unused_choices([model], choices)
    return model, *resolve_workload(model, choices)


def workflow_reading(args: argparse.Namespace, steps: int | None = None, cfg: float | None = None) -> WorkflowReading:
    options = Overrides(
        None if args.model is None else find_model(args.model),
        None if args.size is None else parse_size(args.size, "--size"),
        None if args.input_size is None else parse_size(args.input_size, "--input-size"),
        args.frames,
        args.seconds,
        args.batch,
        args.refs,
        args.text_tokens,
        steps,
        cfg,
    )
    return read_workflow(Path(os.path.expanduser(args.subject)), options, comfyui_folder(args.comfyui))


def no_answer_for(reading: WorkflowReading) -> InputError:
    return InputError("\n".join([f"no answer for {reading.name} yet.", *unknown_lines(reading)]))
