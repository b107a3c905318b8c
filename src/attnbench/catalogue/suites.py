"""The built-in sets of cases."""

import dataclasses
from collections.abc import Callable

from ..base.errors import InputError
from .case import Case, checked_case, label_group
from .configs import CONFIGS
from .models.generation import model_cases
from .models.registry import MODELS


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
