"""What a backend is made of."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, get_args

from ...base.text import JsonDict
from ..case import Case
from ..layout import has_long_offsets
from ..machine import Card

if TYPE_CHECKING:
    from torch import Tensor


class NotInstalledError(Exception):
    """The package is there, but it is not this backend."""


class UnsupportedError(Exception):
    """The backend cannot serve this card or this case."""


NOT_INSTALLED = "not installed"
NOT_IN_THIS_BUILD = "the installed build has no code of this kernel for this card, which is usual"
WORD_START = r"(?<![\w-])"
Precision = Literal["exact", "8-bit", "4-bit"]
DEFAULT_PRECISION: Precision = "8-bit"  # the 4-bit limits would pass a user's kernel that is 20% noise
Version = tuple[int, ...]


@dataclass(frozen=True)
class Operands:
    """q, k and v as (batch, heads, tokens, dim) views, whatever their memory order."""

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None = None
    offsets: Tensor | None = None  # where each packed sequence starts, and the last one ends

    def head_groups(self, count: int) -> Iterator[tuple[slice, Operands]]:
        """Give views of equal groups of heads, each with its place among them. `count` divides the key heads."""
        if count == 1:
            yield slice(None), self
            return
        size, key_size = self.q.shape[1] // count, self.k.shape[1] // count
        for group in range(count):
            heads, keys = slice(group * size, (group + 1) * size), slice(group * key_size, (group + 1) * key_size)
            mask = self.mask if self.mask is None or self.mask.shape[1] == 1 else self.mask[:, heads]
            yield heads, Operands(self.q[:, heads], self.k[:, keys], self.v[:, keys], mask)


Attend = Callable[[Operands], Any]


@dataclass(frozen=True)
class BoundKernel:
    """A kernel set up for one case. It holds no tensors: `attend` takes any, and gives (batch, heads, tokens, dim)."""

    attend: Attend
    # Names the code that will run, or gives "". Two backends that run the same code are measured once.
    identify: Callable[[Operands], str] = lambda operands: ""
    # For a dispatcher: a context in which the names of the kernels that it calls are added to the list.
    watch_dispatch: Callable[[list[str]], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
    prepare_kernel_only: Callable[[Operands], Callable[[], object]] | None = None
    least_bytes: int = 0  # its peak memory is at least this, which short probes cannot show
    # A sparse kernel's real call. Its `attend` keeps every block, since only that can be checked on random inputs.
    attend_sparsely: Attend | None = None
    # By the names in its backend's `degrees`. Each also takes the count of first rows and keys that must stay exact.
    at_degree: Mapping[str, Callable[[Operands, int], Any]] = field(default_factory=dict)


@dataclass(frozen=True)
class CallStyle:
    """How ComfyUI calls a kernel, where its versions differ."""

    sage_smooths_keys: bool = False
    sage_gets_repeated_keys: bool = True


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
    backward_from: tuple[int, int] = (0, 0)  # the compute capability that its backward pass needs
    own_scale: bool = True
    cross: bool = True  # keys of another length than the queries


@dataclass(frozen=True)
class FailureSeen:
    status: Literal["wrong", "crashed"]
    reason: str


def long_offset_fault(case: Case) -> FailureSeen | None:
    reason = "it is known to crash or be wrong on a call this large (past 2^31 elements)"
    return FailureSeen("crashed", reason) if has_long_offsets(case) else None


@dataclass(frozen=True)
class Package:
    """What must be installed."""

    name: str
    modules: tuple[str, ...] = ()  # present if any of these can be found
    distributions: tuple[str, ...] = ()
    source: str = ""  # where to get it; empty for what every ComfyUI has
    comes_with_comfyui: bool = False
    version_is_in_env: bool = False  # a result's `env` has a key for it


@dataclass(frozen=True)
class Node:
    name: str
    setting: str
    pack: str = ""  # empty for one of ComfyUI's own nodes
    since: Version = ()


@dataclass(frozen=True)
class Switch:
    """How a ComfyUI user turns a kernel on, and what ComfyUI then does with calls that it cannot serve."""

    flag: str = ""
    node: Node | None = None  # the only way, or another way than the flag
    since: Version = ()
    falls_back: bool = False  # SDPA takes a call on which the kernel raises
    mask_falls_back: bool = False
    low_precision: bool = False  # models can refuse it
    beats_xformers_since: Version = ()


def core_node(choice: str) -> Node:
    return Node("ModelAttentionBackend", f"attention = {choice}", since=(0, 32))


@dataclass(frozen=True)
class Suspect:
    """How a package's kernels show in ComfyUI's log, and how to do without them. The patterns ignore case."""

    name: str  # the `active_backend` of a log
    title: str
    traces: str  # a pattern for a message or a stack frame, which must not match the name of someone's folder
    turn_off: str
    distribution: str = ""
    flag: str = ""  # ComfyUI does not start with it if the package is missing
    module: str = ""
    start_word: str = ""  # as in ComfyUI's line "Using sage attention"
    node_line: str = ""  # a pattern for the line with which a node selects it
    fallback_line: str = ""  # a pattern for the line with which ComfyUI gives a call to SDPA instead
    vagueness: int = 0  # where a line fits several suspects, the least vague one is blamed


@dataclass(frozen=True)
class Backend:
    key: str
    title: str
    package: Package
    precision: Precision  # the row of the accuracy limits
    load: Callable[[Card], Any]  # imports it, hidden extension modules too
    bind: Callable[[Any, Case, CallStyle], BoundKernel]
    needs: str  # the card, in words
    runs_on: Callable[[Card], bool]
    limits: Limits
    switch: Switch | None = None
    # For builds that need another setting: a pattern for their version and `ran`, with a space between them.
    other_switch: tuple[str, Switch] | None = None
    # There it is tried if it is installed, and a build that lacks it is not broken.
    some_builds_run_on: Callable[[Card], bool] = lambda card: False
    memory_in_outputs: float = 1.0  # its peak above the inputs, for a file that did not measure it
    replaced_by: str = ""  # the key of a later version, which cannot be installed beside it
    mode_of: str = ""  # the key of the dispatcher that chooses among this kernel and its kin
    entry: str = ""  # the function to which that dispatcher gives a call, as `ran` names it
    density: float | None = None  # a sparse kernel keeps this share of the key blocks of random inputs
    degrees: tuple[str, ...] = ()  # its settings for weights that were not trained for it; a build may lack some
    takes_long_offsets: bool = False  # known to be right past 2^31 elements
    # How it fails on a call that it accepts, where that has been seen. docs/accuracy.md lists these faults.
    known_fault: Callable[[Case], FailureSeen | None] = lambda case: None
    may_change_inputs: bool = False
    may_call_sdpa: bool = False
    may_conflict: bool = False  # if its import fails beside others, it is tried in a worker of its own
    comfy_function: str = ""  # the name of ComfyUI's attention function that runs it
    suspect: Suspect | None = None  # without one, a log names it by its title and its modules

    @property
    def coarseness(self) -> int:
        """It is 0 for an exact kernel."""
        return get_args(Precision).index(self.precision)


@dataclass(frozen=True)
class LoadedKernel:
    """A backend that is imported, with the way in which ComfyUI calls it."""

    backend: Backend
    module: Any  # what its `load` returned
    style: CallStyle

    def bind(self, case: Case) -> BoundKernel:
        return self.backend.bind(self.module, case, self.style)


def refusal(backend: Backend, case: Case, card: Card | None = None) -> str | None:
    """Why this backend cannot serve this case, where that is known beforehand."""
    limits = backend.limits
    reasons = (
        (case.backward and not limits.backward, "has no backward pass"),
        (case.backward and card and card.capability < limits.backward_from, "has no backward pass for this card"),
        (case.dtype == "fp32" and not limits.fp32, "takes fp16 and bf16 only"),
        (case.head_dim > limits.max_head_dim, f"takes head dims up to {limits.max_head_dim}"),
        (limits.head_dims and case.head_dim not in limits.head_dims, f"takes head dims {limits.head_dims} only"),
        (case.causal and not limits.causal, "has no causal mode"),
        (case.key_len != case.seq and not limits.cross, "takes self-attention only"),
        (case.mask and not limits.mask, "does not apply a mask"),
        (case.key_heads != case.heads and not limits.gqa, "has no grouped key heads"),
        (case.scale and not limits.own_scale, "ignores a softmax scale"),
        (case.lengths and not limits.packed, "has no packed variable lengths"),
        (case.value_dim != case.head_dim and not limits.own_value_dim, "needs equal query and value head dims"),
    )
    return next((f"{backend.title} {reason}" for applies, reason in reasons if applies), None)


def is_trusted_with(backend: Backend, case: Case) -> bool:
    """Whether it may get this call without having been checked on it."""
    return backend.known_fault(case) is None and (backend.takes_long_offsets or not has_long_offsets(case))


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


def given_scale(case: Case, parameter: str) -> JsonDict:
    return {parameter: case.scale} if case.scale else {}


def bind_packed(function: Callable[..., Any], case: Case, **options: Any) -> Attend:
    """The variable-length convention that SageAttention and FlashAttention share."""
    options.update(max_seqlen_q=max(case.lengths), max_seqlen_k=max(case.lengths))

    def attend(operands: Operands) -> Any:
        q, k, v = (tensor[0] for tensor in token_major(operands))
        out = function(q, k, v, cu_seqlens_q=operands.offsets, cu_seqlens_k=operands.offsets, **options)
        return first_result(out).unsqueeze(0).transpose(1, 2)

    return attend
