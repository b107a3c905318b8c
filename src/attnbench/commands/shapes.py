"""`shapes`: the models, or one model's attention calls."""

import argparse
import sys
from collections.abc import Callable

from ..backends.record import Card, card_from_env
from ..errors import InputError
from ..policy.settings import model_dtype
from ..run.sensors import ask_nvidia_smi
from ..views.console import say, say_json, text_table, wrapped
from ..workloads.generation import resolve_workload, workload_text
from ..workloads.models import MODELS, Model, find_model


def _card_without_torch() -> Card:
    """The first NVIDIA card. Any other is taken for a recent one."""
    cards = ask_nvidia_smi("name,compute_cap")
    if not cards:
        return Card("cpu")
    return card_from_env({"gpu": cards[0][0], "compute_cap": f"sm_{cards[0][1].replace('.', '')}"})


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


def shapes_command(args: argparse.Namespace) -> int:
    card = _card_without_torch()

    def dtype_of(model: Model) -> str:
        return args.dtype or model_dtype(model, card, sys.platform == "win32")

    given = (args.size, args.frames, args.seconds, args.text_tokens)
    if args.model is None:
        if any(value is not None for value in given):
            raise InputError("a size needs a model. Example: shapes wan2.2 --size 1280x720 --frames 81")
        _list_models(args.json, dtype_of)
        return 0
    model = find_model(args.model)
    workload, notes = resolve_workload(model, *given)
    records = [
        {"role": call.role, "heads": call.heads, "kv_heads": call.heads, "q_len": call.q_len, "kv_len": call.kv_len}
        | {"head_dim": call.head_dim, "masked": call.masked, "layout": call.layout, "calls": call.calls}
        for call in model.formula(workload)
    ]
    if args.json:
        say_json([{**record, "dtype": args.dtype} for record in records] if args.dtype else records)
    else:
        about = f"{model.id}, {workload_text(workload)}, {workload.text} text tokens, {dtype_of(model)}"
        say(f"{about}: calls per forward pass")
        say(text_table([[*records[0]], *([*record.values()] for record in records)], right=(1, 2, 3, 4, 5, 8)))
    for note in notes:
        say(wrapped(f"Note: {note}"), sys.stderr if args.json else sys.stdout)
    return 0
