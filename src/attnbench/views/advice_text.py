"""Advice as a table and a sentence."""

import dataclasses

from ..analysis.advice import Advice, Option
from ..text import JsonDict, one_line
from .console import figure, text_table, wrapped

_ONLY_PART = "Attention is only part of a step: the rest of the model takes as long as before."


def _accuracy(option: Option) -> str:
    return "not checked" if option.rel_l2 is None else f"{option.rel_l2:.2%}"


def recommendation(advice: Advice) -> str:
    best, baseline = advice.best, advice.baseline
    if best is None:
        return "No setting that ComfyUI offers gives a correct result on these calls here; the table says why."
    if best.backend == baseline.backend:
        return (
            f"Keep ComfyUI's default ({figure(best.attention_s)} s of attention per generation): another setting "
            "makes no difference beyond noise, or is slower."
        )
    before = (
        f"{figure(baseline.attention_s)} s" if baseline.attention_s else f"no time for the default ({baseline.status})"
    )
    saved = f" ({figure(best.saved_s)} s saved)" if best.saved_s else ""
    memory = ""
    if best.extra_vram_mib is not None and baseline.extra_vram_mib is not None:
        more = best.extra_vram_mib - baseline.extra_vram_mib
        amount = f"{abs(more):.0f} MiB {'more' if more > 0 else 'less'}" if abs(more) >= 1 else "no extra"
        memory = f"{amount} memory and "
    error = "an output that was not checked" if best.rel_l2 is None else f"a relative error of {_accuracy(best)}"
    return (
        f"Use {best.how}: attention per generation goes from {before} to {figure(best.attention_s)} s{saved}, "
        f"with {memory}{error}."
    )


def step_prediction(advice: Advice, steps: int, step_seconds: float | None) -> tuple[float | None, str]:
    """The new s/it, and the sentence about it."""
    attention_s, best = advice.baseline.attention_s, advice.best
    if step_seconds is None:
        return None, f"{_ONLY_PART} Give --step-seconds (ComfyUI's s/it) to predict the new s/it."
    if attention_s is None or best is None or best.saved_s is None or not steps:
        return None, f"{_ONLY_PART} Without the default's time and the number of steps, s/it cannot be predicted."
    if attention_s / steps > step_seconds:
        return None, (
            f"{_ONLY_PART} But the default's attention alone takes {figure(attention_s / steps)} s a step, more than "
            f"the {step_seconds:g} s/it given. Check the size, frames and CFG, and give s/it (not it/s) with no flag."
        )
    after = step_seconds - best.saved_s / steps
    return after, f"{_ONLY_PART} Expect {step_seconds:g} s/it to become {figure(after)} s/it."


def stress_warnings(advice: Advice) -> list[str]:
    failing = [o.backend for o in advice.options if o.status == "ok" and o.large_values in ("wrong", "crashed")]
    if not failing:
        return []
    return [
        f"Warning: {', '.join(failing)} failed the large-value stress input, and may give black frames on some models."
    ]


def advice_lines(title: str, advice: Advice, step_sentence: str, notes: list[str]) -> list[str]:
    table = [["backend", "attention s", "saved s", "MiB", "predicted MiB", "error", "setting"]]
    details = []
    for option in advice.options:
        times = (
            [figure(option.attention_s), figure(option.saved_s or None)]
            if option.status == "ok"
            else [option.status, "-"]
        )
        memory = [figure(option.extra_vram_mib), figure(option.predicted_vram_mib)]
        table.append([option.backend, *times, *memory, _accuracy(option) if option.status == "ok" else "-", option.how])
        if option.notes:
            details += wrapped(f"{option.backend}: {'; '.join(option.notes)}", "  ")
    sentences = [recommendation(advice), *stress_warnings(advice), step_sentence, *notes]
    closing = [line for sentence in sentences for line in wrapped(sentence, "", "")]
    return ["", one_line(title), *text_table(table, right=(1, 2, 3, 4, 5)), *details, "", *closing]


def advice_json(title: str, advice: Advice, new_step_s: float | None, notes: list[str]) -> JsonDict:
    return {
        "workload": title,
        "baseline": advice.baseline.backend,
        "best": advice.best and advice.best.backend,
        "advice": recommendation(advice),
        "predicted_step_s": new_step_s,
        "options": [dataclasses.asdict(option) for option in advice.options],
        "notes": stress_warnings(advice) + notes,
    }
