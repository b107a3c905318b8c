"""A backend's call on a set of inputs, as it is checked and timed."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from ..catalogue.kernels.record import Attend, LoadedKernel, UnsupportedError
from .inputs import Tensors


@contextlib.contextmanager
def _refusing_sdpa(title: str) -> Iterator[None]:
    """A kernel that hands the work to SDPA must not get that time under its own name."""
    import torch

    seen = []
    mode_type: Any = torch.overrides.TorchFunctionMode

    def notice(mode: object, function: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        if "scaled_dot_product" in getattr(function, "__name__", ""):
            seen.append(function)
        return function(*args, **(kwargs or {}))

    with type("SdpaWatch", (mode_type,), {"__torch_function__": notice})():
        yield
    if seen:
        raise UnsupportedError(f"{title} quietly runs PyTorch's SDPA instead on this input")


@contextlib.contextmanager
def _nvtx_ranges(names: tuple[str, ...]) -> Iterator[None]:
    import torch

    with contextlib.ExitStack() as ranges:
        for name in names:
            ranges.enter_context(torch.cuda.nvtx.range("{}", name.encode("ascii", "replace").decode()))
        yield


class KernelCall:
    def __init__(self, kernel: LoadedKernel, inputs: Tensors) -> None:
        self.backend, self.inputs = kernel.backend, inputs
        self._operands = inputs.operands()
        self._leaves = (self._operands.q, self._operands.k, self._operands.v)
        self._geometry = [(leaf.shape, leaf.stride(), leaf.storage_offset(), leaf.data) for leaf in self._leaves]
        with self._grad_mode():
            for leaf in self._leaves:
                leaf.requires_grad_(inputs.case.backward)
            self.bound = kernel.bind(inputs.case)
            self.ran = self.bound.identify(self._operands)
        self.use(self.bound.attend)

    def use(self, attend: Attend) -> None:
        self._attend = functools.partial(attend, self._operands)
        # Anything between the clock and the kernel is timed with it, so the plain call stays bare.
        case = self.inputs.case
        self.run: Callable[[], Any] = self._with_gradients if case.backward else self._attend
        if case.merge_heads and not case.backward:
            self.run = self._with_merged_heads

    def _grad_mode(self) -> Any:
        import torch

        return torch.set_grad_enabled(self.inputs.case.backward)

    def _with_gradients(self) -> list[Any]:
        import torch

        with self._grad_mode():
            out = self._attend()
            if not getattr(out, "requires_grad", False):
                raise UnsupportedError(f"{self.backend.title} has no backward pass: its output carries no gradient")
            return [out.detach(), *torch.autograd.grad(out, self._leaves, self.inputs.grad_out, allow_unused=True)]

    def _with_merged_heads(self) -> Any:
        """The model's reshape copies the output unless it is token-major already."""
        out = self._attend()
        return out.transpose(1, 2).contiguous().transpose(1, 2) if getattr(out, "ndim", 0) == 4 else out

    def results(self, returned: Any) -> list[Any]:
        return list(returned) if self.inputs.case.backward else [returned]

    @contextlib.contextmanager
    def watched(self, for_profiler: bool) -> Iterator[None]:
        """See which code the first call really runs."""
        names = ("attnbench", self.backend.key, self.inputs.case.label) if for_profiler else ()
        guard = contextlib.nullcontext() if self.backend.may_call_sdpa else _refusing_sdpa(self.backend.title)
        seen: list[str] = []
        with self.bound.watch_dispatch(seen), guard, _nvtx_ranges(names):
            yield
        self.ran = seen[-1] if seen else self.ran

    def restore_views(self) -> bool:
        """Undo any in-place reshaping of q, k and v, and say whether there was any."""
        changed = False
        for leaf, (shape, strides, offset, original) in zip(self._leaves, self._geometry, strict=True):
            if (leaf.shape, leaf.stride(), leaf.storage_offset()) != (shape, strides, offset):
                leaf.data, changed = original, True
        return changed
