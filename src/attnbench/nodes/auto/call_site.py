"""One of a model's calls, as it recurs in a sampling: which kernels may serve it, and how each is called."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

from ...catalogue.comfyui.routing import can_be_sparse
from ...catalogue.kernels.record import Attend, Backend, BoundKernel, CallStyle, LoadedKernel, is_trusted_with, refusal
from ...catalogue.kernels.registry import BACKENDS, backends_behind
from ...catalogue.layout import has_long_offsets, input_bytes, output_bytes
from ..describe import KNOWN_ARGUMENTS, AttentionCall
from ..host import comfy_module
from ..interception import ATTENTION_MODULE, AttentionFunction
from .machine import Machine
from .screening import attention_type
from .tuning import COMFY_EXACT, COMFY_FLAG, kind_of_call

if TYPE_CHECKING:
    from torch import Tensor

QUALITIES = {"exact": ("exact",), "balanced": ("exact", "8-bit"), "fast": ("exact", "8-bit", "4-bit", "sparse")}
_CHECK_OUTPUTS = 1.0  # the output again, with its heads merged


def quality_allows(quality: str, backend: Backend) -> bool:
    return ("sparse" if backend.density else backend.precision) in QUALITIES[quality]


def _flag_backend(function: AttentionFunction) -> Backend | None:
    """The approximate kernel that a startup flag has made ComfyUI's own, if any."""
    backends = backends_behind(getattr(function, "__name__", ""))
    return next((backend for backend in backends if backend.precision != "exact"), None)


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
    def __init__(self, machine: Machine, quality: str, function: AttentionFunction, call: AttentionCall) -> None:
        case = call.case()
        if str(call.given.get("attn_precision")) == "torch.float32":
            case = dataclasses.replace(case, low_precision=False)
        self.case, self._machine, self._quality = case, machine, quality
        self._screenings = machine.screenings_in(case.dtype)
        function_name = getattr(function, "__name__", "")
        self.name = f"{kind_of_call(case)} {has_long_offsets(case)} {can_be_sparse(case)} {function_name}"
        self.flag = _flag_backend(function)
        self.functions = {COMFY_EXACT: comfy_module(ATTENTION_MODULE).attention_pytorch if self.flag else function}
        self.backends = {COMFY_EXACT: dataclasses.replace(BACKENDS["sdpa"], key=COMFY_EXACT)}
        if self.flag and self._allows(self.flag):
            self.functions[COMFY_FLAG] = function
            self.backends[COMFY_FLAG] = dataclasses.replace(self.flag, key=COMFY_FLAG, may_call_sdpa=True)
        faulted = machine.faulted()
        for key in sorted(self._screenings, key=lambda key: self._screenings[key].call_ms):
            backend, screening = machine.backends[key], self._screenings[key]
            has_passed = attention_type(case) in screening.passed and not screening.has_twin and key not in faulted
            if has_passed and self._allows(backend) and not refusal(backend, case):
                self.backends[key] = backend
        self._attends: dict[str, Attend] = {}

    def _allows(self, backend: Backend) -> bool:
        return (
            quality_allows(self._quality, backend)
            and (backend.precision == "exact" or self.case.low_precision)
            and is_trusted_with(backend, self.case)
            and (not backend.density or can_be_sparse(self.case))
        )

    def screening_ms(self, key: str) -> float:
        return self._screenings[key].call_ms if key in self._screenings else 0.0

    def changes_inputs(self, key: str) -> bool:
        return key in self._screenings and (
            self._screenings[key].changes_inputs or self.backends[key].may_change_inputs
        )

    def bytes_for(self, key: str) -> int:
        """Estimate its memory above the inputs. On a CPU a screening measures none."""
        measured = self._screenings[key].memory_in_outputs if key in self._screenings else 0.0
        outputs = (measured or self.backends[key].memory_in_outputs) + _CHECK_OUTPUTS
        # Quantising copies the keys and values, which may be the larger part.
        one_tensor = max(output_bytes(self.case), input_bytes(dataclasses.replace(self.case, mask="")) // 3)
        return int(outputs * one_tensor) + (input_bytes(self.case) if self.changes_inputs(key) else 0)

    def kernel(self, key: str, call: AttentionCall) -> LoadedKernel:
        """ComfyUI's own functions can make only this very call."""
        if key not in self.functions:
            return self._machine.loaded(self.backends[key])
        bound = BoundKernel(lambda operands: self.attend(key, call))
        return LoadedKernel(dataclasses.replace(self.backends[key], bind=lambda *_: bound), None, CallStyle())

    def attend(self, key: str, call: AttentionCall) -> Tensor:
        """The output is (batch, heads, tokens, dim)."""
        if key in self.functions:
            return call.by_heads(self.functions[key](*call.args, **call.kwargs))
        if key not in self._attends:
            bound = self.kernel(key, call).bind(self.case)
            self._attends[key] = bound.attend_sparsely or bound.attend
        operands = call.operands()
        if self.changes_inputs(key):
            operands = dataclasses.replace(operands, q=operands.q.clone(), k=operands.k.clone(), v=operands.v.clone())
        output: Tensor = self._attends[key](operands)
        if output.shape != (*operands.q.shape[:3], operands.v.shape[3]) or output.dtype != operands.q.dtype:
            raise ValueError(f"it returned {output.dtype} of shape {tuple(output.shape)}")
        return output
