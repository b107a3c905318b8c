"""`shapes`: the models, or the attention calls of a model or a workflow."""

import argparse
import sys
from collections.abc import Callable
from typing import TextIO

from ...base.text import JsonDict
from ...catalogue.comfyui.settings import model_dtype
from ...catalogue.machine import Card, Environment
from ...catalogue.models.generation import workload_text
from ...catalogue.models.record import Model, Workload
from ...catalogue.models.registry import MODELS
from ...catalogue.notes import Note
from ...measure.process.sensors import ask_nvidia_smi
from ..views.console import say, say_json, text_table
from ..views.notes import note_lines
from ..views.workflow_text import reading_lines, unknown_lines
from .options import WORKLOAD_OPTIONS, is_workflow, model_workload, no_answer_for, refuse_options, workflow_reading


def _card_without_torch() -> Card:
    """The first NVIDIA card. Any other is taken for a recent one."""
    cards = ask_nvidia_smi("name,compute_cap")
    if not cards:
        return Card("cpu")
    return Environment(gpu=cards[0][0], compute_cap=f"sm_{cards[0][1].replace('.', '')}").card


def _list_models(as_json: bool, dtype_of: Callable[[Model], str]) -> None:
    records = [
        {"id": m.id, "name": m.name, "default": workload_text(m.default), "text_tokens": m.default.text}
        | {
            "steps": m.steps,
            "cfg": m.cfg,
            "dtype": dtype_of(m),
            "known_from": "running it" if m.observed else "source only",
        }
        for m in MODELS.values()
    ]
    if as_json:
        say_json(records)
    else:
        say(text_table([[name.replace("_", " ") for name in records[0]], *([*r.values()] for r in records)], indent=""))


def _call_records(model: Model, workload: Workload) -> list[JsonDict]:
    return [
        {"role": call.role}
        | ({"batch": workload.batch} if workload.batch > 1 else {})
        | {"heads": call.heads, "kv_heads": call.kv_heads or call.heads, "q_len": call.q_len, "kv_len": call.kv_len}
        | {"head_dim": call.head_dim, "masked": call.masked, "layout": call.layout, "calls": call.calls}
        for call in model.formula(workload)
    ]


def _call_lines(model: Model, workload: Workload, dtype: str) -> list[str]:
    records = _call_records(model, workload)
    numbers = [place for place, value in enumerate(records[0].values()) if type(value) is int]
    return [
        f"{model.id}, {workload_text(workload)}, {workload.text} text tokens, {dtype}: calls per forward pass",
        *text_table([[*records[0]], *([*record.values()] for record in records)], right=numbers),
    ]


def _workflow_workloads(args: argparse.Namespace, stream: TextIO) -> tuple[list[tuple[Model, Workload]], list[Note]]:
    reading = workflow_reading(args)
    say([*reading_lines(reading), ""], stream)
    if not reading.has_answer:
        raise no_answer_for(reading)
    if reading.unknown:
        say([*unknown_lines(reading), ""], stream)
    found = [(stage.model, workload) for stage in reading.stages if stage.model for workload in stage.workloads]
    return list(dict.fromkeys(found)), reading.notes


def shapes_command(args: argparse.Namespace) -> int:
    card, remarks = _card_without_torch(), sys.stderr if args.json else sys.stdout

    def dtype_of(model: Model) -> str:
        return args.dtype or model_dtype(model, card, sys.platform == "win32")

    if args.subject is None:
        refuse_options(args, WORKLOAD_OPTIONS, "a size needs a model or a workflow, as in shapes sdxl --size 512x512")
        _list_models(args.json, dtype_of)
        return 0
    if is_workflow(args.subject):
        workloads, notes = _workflow_workloads(args, remarks)
    else:
        model, workload, notes = model_workload(args)
        workloads = [(model, workload)]
    if args.json:
        records = [record for pair in workloads for record in _call_records(*pair)]
        say_json([{**record, "dtype": args.dtype} for record in records] if args.dtype else records)
    else:
        say([line for model, workload in workloads for line in _call_lines(model, workload, dtype_of(model))])
    if notes:
        say(note_lines(notes), remarks)
    return 0
