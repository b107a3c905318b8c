"""One of a model's calls, as it recurs in a sampling: which kernels may serve it, and how each is called."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from ...base.units import MIB
from ...catalogue.case import Case
from ...catalogue.comfyui.routing import can_be_sparse
from ...catalogue.kernels.record import Attend, Backend, Operands, UnsupportedError, is_trusted_with, refusal
from ...catalogue.kernels.registry import BACKENDS, backends_behind
from ...catalogue.layout import input_bytes, output_bytes
from ...catalogue.limits import TINY_FLOPS, Deviation
from ...diagnosis.rules import is_out_of_memory
from ...measure.environment import error_text
from ...measure.spot_check import Comparison, spot_limits
from ..describe import KNOWN_ARGUMENTS, AttentionCall
from ..host import comfy_module, outside_memory_plan
from ..interception import ATTENTION_MODULE, AttentionFunction
from .crashes import NO_KERNEL, LastCall
from .machine import Machine
from .row_layout import RowLayout
from .screening import attention_type
from .tuning import COMFY_EXACT, COMFY_FLAG, CallKind

if TYPE_CHECKING:
    from torch import Tensor

QUALITIES = {"exact": ("exact",), "balanced": ("exact", "8-bit"), "fast": ("exact", "8-bit", "4-bit", "sparse")}
_SMALL_BYTES = 128 * MIB
# Free memory comes in pieces, and Windows would not refuse what does not fit, but crawl.
_MARGIN_BYTES, _SPARE_FACTOR = 512 * MIB, 1.75
_USUAL_OUTPUTS = 4.5  # SageAttention takes this many, and so may exact rows where they need PyTorch's math kernel


class Offer(NamedTuple):
    """What one sampling may use."""

    machine: Machine
    quality: str
    keys: Sequence[str]
    model: str
    free_bytes: Callable[[], int]
    max_error: float = 0.0  # of one pass, for `fast`
    rough_steps: Mapping[int, float] = {}  # each has the share of the steps before it
    is_lean: bool = False  # the card has run out of memory at this size, whatever it said was free


class _Route(NamedTuple):
    attend: Attend
    groups: int
    group_case: Case
    note: bytes


def quality_allows(quality: str, backend: Backend) -> bool:
    """A sparse kernel with no degrees needs weights that were trained for it, which only the user can know."""
    if backend.density:
        return "sparse" in QUALITIES[quality] and bool(backend.degrees)
    return backend.precision in QUALITIES[quality]


def is_rough(backend: Backend) -> bool:
    """Such a kernel gets a layer only within `max_error`."""
    return bool(backend.density) or backend.precision == "4-bit"


def split_key(key: str) -> tuple[str, str]:
    """A sparse kernel has a key for each degree. Return its backend's key, and the degree."""
    backend_key, _, degree = key.partition(": ")
    return backend_key, degree


def _with_exact_rows(attend: Callable[[Operands, int], Any], layout: RowLayout) -> Attend:
    """A sparse kernel keeps only first rows exact. Positions are in q and k by now, so the last rows may go first."""

    def attend_turned(operands: Operands) -> Any:
        q, k, v = (rows.roll(layout.last_rows, 2) for rows in (operands.q, operands.k, operands.v))
        output = attend(Operands(q, k, v), layout.first_rows + layout.last_rows)
        del q, k, v
        return output.roll(-layout.last_rows, 2)

    return attend_turned if layout.last_rows else lambda operands: attend(operands, layout.first_rows)


def _flag_backend(function: AttentionFunction) -> Backend | None:
    """The approximate kernel that a flag or ComfyUI's own node has chosen, if any."""
    return next((backend for backend in backends_behind(function.__name__) if backend.precision != "exact"), None)


def is_ordinary_call(call: AttentionCall) -> bool:
    """The kernels were screened only on aligned tensors of one dtype, and we know only some arguments."""
    operands = call.operands()
    tensors = (operands.q, operands.k, operands.v)
    is_aligned = all(
        tensor.stride(3) == 1 and tensor.data_ptr() % 16 == 0 and all(step % 8 == 0 for step in tensor.stride()[:3])
        for tensor in tensors
    )
    is_alike = all(tensor.dtype == operands.q.dtype and not tensor.requires_grad for tensor in tensors)
    return is_aligned and is_alike and set(call.given) <= KNOWN_ARGUMENTS


class Site:
    def __init__(self, offer: Offer, function: AttentionFunction, call: AttentionCall, layout: RowLayout) -> None:
        case, self.layout = call.case(), layout
        if str(call.given.get("attn_precision")) == "torch.float32":
            case = dataclasses.replace(case, low_precision=False)
        self.case, self.flops, self._offer, self.machine = case, case.flops, offer, offer.machine
        self.picture_rows = case.seq - layout.first_rows - layout.last_rows
        self.is_tiny = self.machine.device.is_gpu and self.flops < TINY_FLOPS
        self.flag = _flag_backend(function)
        self.functions = {COMFY_EXACT: comfy_module(ATTENTION_MODULE).attention_pytorch if self.flag else function}
        self.backends = {COMFY_EXACT: BACKENDS["sdpa"]}
        self.kind = CallKind.of(case, function.__name__)
        if self.flag and self._allows(self.flag):
            self.functions[COMFY_FLAG], self.backends[COMFY_FLAG] = function, self.flag
            self.kind.before = [COMFY_FLAG]
        self.rough: list[str] = []
        for key in offer.keys:
            backend = self.machine.backends[key]
            has_passed = attention_type(case) in self.machine.screenings[key].passed
            if has_passed and self._allows(backend) and not refusal(backend, case):
                keys = [f"{key}: {degree}" for degree in backend.degrees] or [key]
                self.backends |= dict.fromkeys(keys, backend)
                self.rough += keys if is_rough(backend) and case.key_len == case.seq and not self.is_tiny else []
        # Quantising copies the keys and values, which may be larger than the output.
        self._tensor_bytes = max(output_bytes(case), input_bytes(dataclasses.replace(case, mask="")) // 3)
        self.is_lean = offer.is_lean
        self._room = functools.cache(lambda: (offer.free_bytes() - _MARGIN_BYTES) / _SPARE_FACTOR)
        self.comparison = Comparison(case, layout.groups, self._groups_for(_USUAL_OUTPUTS * self._tensor_bytes))
        self._routes: dict[str, _Route] = {}

    def _allows(self, backend: Backend) -> bool:
        return (
            quality_allows(self._offer.quality, backend)
            and (backend.precision == "exact" or self.case.low_precision)
            and is_trusted_with(backend, self.case)
            and (not backend.density or (can_be_sparse(self.case) and 2 * self.picture_rows >= self.case.seq))
        )

    def limits_of(self, key: str, surveyed_error: float = 0.0) -> Deviation:
        """A sparse kernel's error is the budget's concern, until it is halfway from the planned one to 100%."""
        limits = spot_limits(self.backends[key].precision)
        if self.backends[key].density:
            return limits._replace(rel_l2=(surveyed_error + 1) / 2, part_rel_l2=math.inf)
        return limits

    @property
    def tightness(self) -> int:
        """It is 0 with room, 1 for groups of heads, and 2 where their memory is also given back after each call."""
        return 0 if self.comparison.head_groups == 1 else 1 + self.is_lean

    def _groups_for(self, needed: float) -> int:
        """Without room to spare, work on so few heads at a time that they take one more output."""
        allowed, heads = max(_SMALL_BYTES, self._tensor_bytes), self.case.key_heads
        if needed <= allowed or (not self.is_lean and needed <= self._room()):
            return 1
        return next((count for count in range(2, heads) if heads % count == 0 and needed <= count * allowed), heads)

    def groups_of(self, key: str) -> int:
        return self._routes[key].groups if key in self._routes else 1

    def _new_route(self, key: str) -> _Route:
        backend, case, (_, degree) = self.backends[key], self.case, split_key(key)
        kernel = self.machine.loaded(backend)
        copies = backend.may_change_inputs or self.machine.screenings[backend.key].changes_inputs
        needed = max(backend.memory_in_outputs * self._tensor_bytes, kernel.bind(case).least_bytes)
        groups = self._groups_for(needed + 3 * (copies + bool(degree and self.layout.last_rows)) * self._tensor_bytes)
        case = dataclasses.replace(case, heads=case.heads // groups, kv_heads=case.key_heads // groups)
        bound = kernel.bind(case)
        if degree and degree not in bound.at_degree:
            raise UnsupportedError(degree)
        attend = _with_exact_rows(bound.at_degree[degree], self.layout) if degree else bound.attend

        def checked_attend(operands: Operands) -> Tensor:
            q, k, v = operands.q, operands.k, operands.v
            output: Tensor = attend(Operands(q.clone(), k.clone(), v.clone(), operands.mask) if copies else operands)
            if output.shape != (*q.shape[:3], v.shape[3]) or output.dtype != q.dtype:
                raise ValueError(f"it returned {output.dtype} of shape {tuple(output.shape)}")
            return output

        return _Route(checked_attend, groups, case, LastCall(backend.key, case, False).as_note())

    def attend(self, key: str, call: AttentionCall, is_trial: bool = False) -> Tensor:
        """The output is (batch, heads, tokens, dim)."""
        if key in self.functions:
            return call.by_heads(self.functions[key](*call.args, **call.kwargs))
        try:
            return self._attend_by_route(key, call, is_trial)
        except Exception as error:
            if self.is_lean or not is_out_of_memory(error_text(error)):
                raise
        self.is_lean = True
        self._routes.clear()
        return self._attend_by_route(key, call, is_trial)

    def _attend_by_route(self, key: str, call: AttentionCall, is_trial: bool) -> Tensor:
        if key not in self._routes:
            self._routes[key] = self._new_route(key)
            if (first_use := (key, self._routes[key].group_case)) not in self.machine.has_run:
                self.machine.has_run.add(first_use)
                with outside_memory_plan():
                    return self._attend_by_route(key, call, is_trial)
        route, operands = self._routes[key], call.operands()
        note = LastCall(self.backends[key].key, route.group_case, True).as_note() if is_trial else route.note
        self.machine.crashes.note(note)
        try:
            if route.groups == 1:
                output: Tensor = route.attend(operands)
                return output
            # In this order of memory, merging the heads makes no copy.
            output = operands.q.new_empty(self.case.batch, self.case.seq, self.case.heads, self.case.value_dim)
            for heads, group in operands.head_groups(route.groups):
                output[:, :, heads] = route.attend(group).transpose(1, 2)
            return output.transpose(1, 2)
        finally:
            self.machine.crashes.note(NO_KERNEL)
