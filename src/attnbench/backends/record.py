"""What a backend is made of."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ..workloads.case import Case

if TYPE_CHECKING:
    from torch import Tensor


class NotInstalledError(Exception):
    """The package is there, but it is not this backend."""


class UnsupportedError(Exception):
    """The backend cannot serve this card or this case."""


@dataclass(frozen=True)
class Card:
    kind: str  # "cpu", "cuda" or "hip"
    capability: tuple[int, int] = (0, 0)  # NVIDIA's; HIP reports look-alikes, so it stays (0, 0) there
    flash_built_in: bool = True


@dataclass(frozen=True)
class Operands:
    """q, k and v as (batch, heads, tokens, dim) views, whatever their memory order."""

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None = None
    offsets: Tensor | None = None  # where each packed sequence starts, and the last one ends


@dataclass
class BoundCall:
    """A kernel with its arguments. `run` returns (batch, heads, tokens, dim)."""

    run: Callable[[], Tensor]
    ran: str = ""  # names the code that runs; two backends with the same name are measured once
    watch_dispatch: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
    prepare_kernel_only: Callable[[], Callable[[], object]] | None = None


@dataclass(frozen=True)
class Limits:
    """What a kernel is known to serve. Anything not ruled out here is tried."""

    fp32: bool = False
    max_head_dim: int = 256
    head_dims: tuple[int, ...] = ()
    causal: bool = True
    mask: bool = False
    gqa: bool = True
    packed: bool = False
    own_value_dim: bool = False
    backward: bool = False


@dataclass(frozen=True)
class Switch:
    """How a ComfyUI user turns a kernel on, and what ComfyUI then does with calls that it cannot serve."""

    how: str
    is_node: bool = False
    falls_back: bool = False  # to SDPA, when the kernel raises
    mask_falls_back: bool = False
    low_precision: bool = False  # models can refuse it
    min_tokens: int = 0


@dataclass(frozen=True)
class Backend:
    key: str
    title: str
    modules: tuple[str, ...]  # present if any of these can be found
    distributions: tuple[str, ...]
    precision: str  # the row of the accuracy limits
    load: Callable[[Card], Any]  # imports it, hidden extension modules too
    bind: Callable[[Any, Case, Operands], BoundCall]
    needs: str  # the card, in words
    runs_on: Callable[[Card], bool]
    limits: Limits
    switch: Switch | None = None
    may_call_sdpa: bool = False
    may_conflict: bool = False  # if its import fails beside others, it is tried in a worker of its own


def refusal(backend: Backend, case: Case) -> str | None:
    """Why this backend cannot serve this case, where that is known beforehand."""
    limits = backend.limits
    reasons = (
        (case.backward and not limits.backward, "has no backward pass"),
        (case.dtype == "fp32" and not limits.fp32, "takes fp16 and bf16 only"),
        (case.head_dim > limits.max_head_dim, f"takes head dims up to {limits.max_head_dim}"),
        (limits.head_dims and case.head_dim not in limits.head_dims, f"takes head dims {limits.head_dims} only"),
        (case.causal and not limits.causal, "has no causal mode"),
        (case.mask and not limits.mask, "does not apply a mask"),
        (case.key_heads != case.heads and not limits.gqa, "has no grouped key heads"),
        (case.lengths and not limits.packed, "has no packed variable lengths"),
        (case.value_dim != case.head_dim and not limits.own_value_dim, "needs equal query and value head dims"),
    )
    return next((f"{backend.title} {reason}" for applies, reason in reasons if applies), None)


def card_refusal(backend: Backend, card: Card) -> str | None:
    if backend.runs_on(card):
        return None
    here = {"cpu": "this run is on the CPU", "hip": "this is an AMD card on ROCm"}.get(
        card.kind, f"this card has compute capability {card.capability[0]}.{card.capability[1]}"
    )
    return f"needs {backend.needs}; {here}"


def token_major(operands: Operands) -> tuple[Tensor, Tensor, Tensor]:
    return operands.q.transpose(1, 2), operands.k.transpose(1, 2), operands.v.transpose(1, 2)


def first_result(result: Any) -> Any:
    """Some versions return (out, lse)."""
    return result[0] if isinstance(result, tuple) else result


def bind_packed(function: Callable[..., Any], case: Case, operands: Operands, **options: Any) -> Callable[[], Tensor]:
    """The variable-length convention that SageAttention and FlashAttention share."""
    q, k, v = (tensor[0] for tensor in token_major(operands))
    options.update(cu_seqlens_q=operands.offsets, cu_seqlens_k=operands.offsets)
    options.update(max_seqlen_q=max(case.lengths), max_seqlen_k=max(case.lengths))
    return lambda: first_result(function(q, k, v, **options)).unsqueeze(0).transpose(1, 2)
