"""PyTorch's scaled_dot_product_attention: bare, and held to one kernel."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

from ...base.text import JsonDict
from ..case import Case
from ..machine import Card
from .record import (
    Attend,
    Backend,
    BoundKernel,
    CallStyle,
    Limits,
    Operands,
    Package,
    Suspect,
    Switch,
    core_node,
    given_scale,
    long_offset_fault,
    token_major,
)

SDPA_KERNELS = {
    "flash": "FLASH_ATTENTION",
    "cudnn": "CUDNN_ATTENTION",
    "efficient": "EFFICIENT_ATTENTION",
    "math": "MATH",
}
PYTORCH_SWITCH = Switch("--use-pytorch-cross-attention", core_node("pytorch attention"))
_TORCH = Package("PyTorch", ("torch",), ("torch",), comes_with_comfyui=True, version_is_in_env=True)
_SDPA_LIMITS = Limits(fp32=True, max_head_dim=2**31, mask=True, packed=True, own_value_dim=True, backward=True)

_SDPA_SUSPECT = Suspect(
    "pytorch",
    "PyTorch's attention (SDPA)",
    traces=r"scaled_dot_product|attention_pytorch|No available kernel|aotriton|cudnn[_ ]frontend",
    turn_off="Start ComfyUI with --use-split-cross-attention in place of any other attention flag.",
    distribution="torch",
    start_word="pytorch",
    vagueness=6,
)


def _sdpa_options(case: Case) -> JsonDict:
    options: JsonDict = {"dropout_p": 0.0, "is_causal": case.causal, **given_scale(case, "scale")}
    if case.key_heads != case.heads:
        options["enable_gqa"] = True
    return options


def sdpa_choice(case: Case, operands: Operands, order: tuple[str, ...] = ()) -> str:
    """Ask PyTorch's dispatcher which kernel it takes for these tensors; "" where it cannot say."""
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel

    if case.lengths:
        return ""
    if order and "set_priority" in inspect.signature(sdpa_kernel).parameters:
        with sdpa_kernel([getattr(SDPBackend, SDPA_KERNELS[name]) for name in order], set_priority=True):
            return sdpa_choice(case, operands)
    try:
        choice = torch._fused_sdp_choice(operands.q, operands.k, operands.v, operands.mask, **_sdpa_options(case))
    except (AttributeError, RuntimeError, TypeError):
        return ""
    return next((name for name, member in SDPA_KERNELS.items() if member == SDPBackend(choice).name), "")


def _attend_packed(sdpa: Any, case: Case, operands: Operands) -> Any:
    import torch

    options = _sdpa_options(case)
    if operands.q.is_cpu:
        # Nested tensors have no fused kernel on a CPU, and pad every sequence to the longest.
        parts = zip(*(t.split(list(case.lengths), 2) for t in (operands.q, operands.k, operands.v)), strict=True)
        return torch.cat([sdpa(*part, **options) for part in parts], dim=2)
    assert operands.offsets is not None
    offsets, shortest, longest = operands.offsets.long(), min(case.lengths), max(case.lengths)
    q, k, v = (
        torch.nested.nested_tensor_from_jagged(tensor[0], offsets, min_seqlen=shortest, max_seqlen=longest)
        for tensor in token_major(operands)
    )
    out = sdpa(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), **options)
    return out.transpose(1, 2).values().unsqueeze(0).transpose(1, 2)


def _load_sdpa(card: Card) -> Any:
    import torch

    return torch.nn.functional.scaled_dot_product_attention


def _sdpa_call(sdpa: Any, case: Case) -> Attend:
    if case.lengths:
        return functools.partial(_attend_packed, sdpa, case)
    options = _sdpa_options(case)
    return lambda operands: sdpa(operands.q, operands.k, operands.v, attn_mask=operands.mask, **options)


def _bind_bare_sdpa(sdpa: Any, case: Case, style: CallStyle) -> BoundKernel:
    def identify(operands: Operands) -> str:
        choice = sdpa_choice(case, operands)
        return choice and f"sdpa_{choice}"

    return BoundKernel(_sdpa_call(sdpa, case), identify)


_BARE_SDPA = Backend(
    key="sdpa",
    title="PyTorch SDPA",
    package=_TORCH,
    precision="exact",
    load=_load_sdpa,
    bind=_bind_bare_sdpa,
    needs="any device",
    runs_on=lambda card: True,
    limits=_SDPA_LIMITS,
    switch=PYTORCH_SWITCH,
    may_call_sdpa=True,
    suspect=_SDPA_SUSPECT,
)


def _held_sdpa(kernel: str, title: str, needs: str, runs_on: Callable[[Card], bool]) -> Backend:
    key = f"sdpa_{kernel}"

    def bind(sdpa: Any, case: Case, style: CallStyle) -> BoundKernel:
        from torch.nn.attention import SDPBackend, sdpa_kernel

        call, only = _sdpa_call(sdpa, case), [getattr(SDPBackend, SDPA_KERNELS[kernel])]

        def attend(operands: Operands) -> Any:
            with sdpa_kernel(only):
                return call(operands)

        return BoundKernel(attend, lambda operands: key)

    backend = dataclasses.replace(
        _BARE_SDPA, key=key, title=title, bind=bind, needs=needs, runs_on=runs_on, switch=None
    )
    if kernel == "efficient":
        return dataclasses.replace(backend, known_fault=long_offset_fault)
    return dataclasses.replace(backend, takes_long_offsets=True)


SDPA_BACKENDS = (
    _BARE_SDPA,
    _held_sdpa(
        "flash",
        "PyTorch's flash kernel",
        "a torch built with flash attention (many Windows builds are not) and, on NVIDIA, RTX 30 or newer",
        lambda card: card.kind == "cpu" or (card.flash_built_in and (card.kind == "hip" or card.capability >= (8, 0))),
    ),
    _held_sdpa("cudnn", "PyTorch's cuDNN kernel", "NVIDIA RTX 30 or newer", lambda card: card.capability >= (8, 0)),
    _held_sdpa("efficient", "PyTorch's efficient kernel", "a GPU", lambda card: card.kind != "cpu"),
)
