"""The built-in sets of cases."""

import dataclasses
import functools
from collections.abc import Callable, Iterable

from ..base.errors import InputError
from .case import Case, call_key, checked_case, label_group
from .configs import CONFIGS
from .models.generation import model_cases, plan_generation
from .models.record import Model
from .models.registry import MODELS, popular_models

MINOR_SHARE = 0.10  # a call with less of its model's attention work is too small to change an answer
# Five of the standard rows: in fp16, which more cards have than bf16, and under 2 GiB with any kernel.
SCORE_ROWS = (
    Case(1, 10, 4096, 64),
    Case(1, 38, 4250, 64),
    Case(1, 40, 7800, 128),
    Case(1, 40, 10200, 128),
    Case(1, 40, 18000, 128),
)
# The old tool's viewer matches rows by their labels, so those stay, and this is shown beside them.
ROW_REMARKS = {
    "[Flux.2-Dev (Klein 9B)] 1024x1024 bf16": "really 992x992",
    "[Flux.2-Dev (Klein 9B)] 1344x768  bf16": "really 1328x752",
    "[Flux.2-Dev (Klein 9B)] 1440x1440 bf16": "really 1456x1456",
    "[Flux.2-Dev (Klein 9B)] 1920x1088 bf16": "really 1936x1088",
    **{
        f"[Qwen-Image-Edit-2511] {size:9} bf16": "no reference image"
        for size in ("1328x1328", "1664x928", "1920x1920", "2560x1440")
    },
    **{f"[ERNIE-Image (Turbo)] {size:9} bf16": "empty prompt" for size in ("1024x1024", "1344x768")},
    **{f"[Wan2.2] {size:9} fp16": "17 frames only" for size in ("832x480", "960x544", "1280x720", "1920x1088")},
    "[ACE-Step-1.5] text-attn        bf16": "the lyric encoder",
    **{f"[ACE-Step-1.5] audio {time:10} bf16": "the timbre encoder" for time in ("50s", "100s", "150s")},
    **{
        f"[ACE-Step-1.5] audio {time:10} bf16": "really the XL model's self-attention"
        for time in ("50s cross", "100s cross", "150s cross")
    },
}


def shown_label(case: Case) -> str:
    return f"{case.label} ({ROW_REMARKS[case.label]})" if case.label in ROW_REMARKS else case.label


def standard_cases() -> list[Case]:
    cases = []
    for number, entry in enumerate(CONFIGS, 1):
        try:
            batch, heads, seq, head_dim, label, dtype = entry
            cases.append(checked_case(Case(batch, heads, seq, head_dim, label, str(dtype))))
        except (TypeError, ValueError) as error:
            raise InputError(
                f"CONFIGS entry {number}: {error}. Write it as (batch, heads, seq, head_dim, label, dtype)."
            ) from None
    return cases


def _usual_calls(model: Model, dtype: str) -> list[Case]:
    return plan_generation(model, model.default, dtype).cases


def true_calls(models: Iterable[Model]) -> list[Case]:
    """List the calls of each model's usual generation. One that several models make goes by the first one's name."""
    calls: dict[object, Case] = {}
    for model in models:
        for case in _usual_calls(model, model.dtypes[0]):
            calls.setdefault(call_key(case), case)
    return list(calls.values())


@functools.cache
def _major_calls(dtype: str) -> set[object]:
    major: set[object] = set()
    for cases in (_usual_calls(model, dtype) for model in popular_models()):
        least_flops = MINOR_SHARE * sum(case.flops * case.calls for case in cases)
        major |= {call_key(case) for case in cases if case.flops * case.calls >= least_flops}
    return major


def is_score_call(case: Case) -> bool:
    return call_key(case) in map(call_key, SCORE_ROWS)


def is_minor_call(case: Case) -> bool:
    """Whether it is a small part of every popular model that makes it."""
    return call_key(case) not in _major_calls(case.dtype)


def _comfyui_cases() -> list[Case]:
    return [case for model in MODELS.values() for case in model_cases(model, model.default)]


def large_value_case(dtype: str) -> Case:
    return Case(1, 4, 2048, 128, f"[stress] large values in V {dtype}", dtype, inputs="large-v")


def _stress_cases() -> list[Case]:
    fused = "HND:fused3/fused3/fused3"
    return [
        Case(1, 4, 2048, 128, "[stress] outlier channels in K fp16", inputs="outlier-k"),
        large_value_case("fp16"),
        large_value_case("bf16"),
        Case(1, 4, 2048, 128, "[stress] peaked attention fp16", inputs="peaked"),
        Case(1, 4, 2049, 128, "[stress] one token past a tile fp16"),
        Case(1, 4, 1279, 64, "[stress] one token short of a tile bf16", "bf16"),
        Case(1, 4, 1001, 128, "[stress] ragged cross-attention, 77 keys fp16", kv_len=77),
        Case(1, 4, 1500, 128, "[stress] fused view, 1,500 tokens bf16", "bf16", layout=fused),
        # Offsets into this buffer pass 2**31 elements at token 99,865.
        Case(1, 56, 90_000, 128, "[stress] fused view, 90,000 tokens bf16", "bf16", layout=fused),
        Case(1, 56, 110_000, 128, "[stress] fused view past 2^31, 110,000 tokens bf16", "bf16", layout=fused),
    ]


def _kernel_cases() -> list[Case]:
    packed = (37, 1024, 513, 2048, 255, 4096, 219)
    named = {
        "2x32x1024x128": Case(2, 32, 1024, 128),
        "2x32x1024x128 causal": Case(2, 32, 1024, 128, causal=True),
        "4x32x4096x128": Case(4, 32, 4096, 128),
        "4x32x2048x64": Case(4, 32, 2048, 64),
        "GQA 32/8 heads": Case(2, 32, 2048, 128, kv_heads=8),
        "GQA 32/8 heads causal": Case(2, 32, 2048, 128, kv_heads=8, causal=True),
        "variable lengths": Case(1, 16, sum(packed), 128, lengths=packed),
        "variable lengths causal": Case(1, 16, sum(packed), 128, lengths=packed, causal=True),
        "head dims 192/128": Case(2, 16, 2048, 192, v_dim=128),
        "window mask": Case(1, 16, 2048, 128, mask="window"),
    }
    return [
        checked_case(dataclasses.replace(case, label=f"[kernels] {name} bf16", dtype="bf16"))
        for name, case in named.items()
    ]


SUITES: dict[str, Callable[[], list[Case]]] = {
    "standard": standard_cases,
    "comfyui": _comfyui_cases,
    "stress": _stress_cases,
    "kernels": _kernel_cases,
}


def model_id_of(case: Case) -> str:
    group = label_group(case.label)
    return case.model or next((model.id for model in MODELS.values() if model.name == group), group.lower())
