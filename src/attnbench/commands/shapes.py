"""`shapes`: the models, or one model's attention calls."""

import argparse
import sys

from ..errors import InputError
from ..views.console import say, say_json, text_table, wrapped
from ..workloads.generation import resolve_workload, workload_text
from ..workloads.models import MODELS, find_model


def _list_models(as_json: bool) -> None:
    records = [
        {"id": m.id, "name": m.name, "default": workload_text(m.default), "text_tokens": m.default.text}
        | {
            "steps": m.steps,
            "cfg": m.cfg,
            "dtype": m.dtypes[0],
            "known_from": "running it" if m.observed else "source only",
        }
        for m in MODELS.values()
    ]
    if as_json:
        say_json(records)
    else:
        say(text_table([[name.replace("_", " ") for name in records[0]], *([*r.values()] for r in records)], indent=""))


def shapes_command(args: argparse.Namespace) -> int:
    given = (args.size, args.frames, args.seconds, args.text_tokens)
    if args.model is None:
        if any(value is not None for value in given):
            raise InputError("a size needs a model. Example: shapes wan2.2 --size 1280x720 --frames 81")
        _list_models(args.json)
        return 0
    model = find_model(args.model)
    workload, notes = resolve_workload(model, *given)
    records = [
        {"role": call.role, "heads": call.heads, "kv_heads": call.heads, "q_len": call.q_len, "kv_len": call.kv_len}
        | {"head_dim": call.head_dim, "masked": call.masked, "layout": call.layout, "calls": call.calls}
        for call in model.formula(workload)
    ]
    if args.json:
        say_json(records)
    else:
        about = f"{model.id}, {workload_text(workload)}, {workload.text} text tokens, {model.dtypes[0]}"
        say(f"{about}: calls per forward pass")
        say(text_table([[*records[0]], *([*record.values()] for record in records)], right=(1, 2, 3, 4, 5, 8)))
    for note in notes:
        say(wrapped(f"Note: {note}"), sys.stderr if args.json else sys.stdout)
    return 0
