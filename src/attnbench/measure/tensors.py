"""The tensors that a trial works on."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Protocol

from ..backends.record import Operands
from ..workloads.case import Case

if TYPE_CHECKING:
    from torch import Tensor


class Tensors(Protocol):
    case: Case
    grad_out: Tensor | None
    are_real: bool  # a model's own values, not our random ones

    def operands(self) -> Operands:
        """New views each time, so that a kernel which reshapes them in place affects no other."""

    def changed(self) -> bool: ...

    def restore(self) -> None: ...


class BorrowedTensors:
    """A caller's q, k and v. With `protect`, kernels get copies: give it for a backend that `may_change_inputs`."""

    are_real = True

    def __init__(self, case: Case, operands: Operands, protect: bool) -> None:
        self.case, self._lent = case, operands
        self.grad_out: Tensor | None = None
        self._own = [operands.q, operands.k, operands.v]
        self._copies = []
        if protect:
            self._copies = [tensor.new_empty_strided(tensor.shape, tensor.stride()) for tensor in self._own]
            self.restore()

    def operands(self) -> Operands:
        q, k, v = (tensor.detach() for tensor in self._copies or self._own)
        return dataclasses.replace(self._lent, q=q, k=k, v=v)

    def changed(self) -> bool:
        return not all(copy.equal(tensor) for copy, tensor in zip(self._copies, self._own, strict=False))

    def restore(self) -> None:
        for copy, tensor in zip(self._copies, self._own, strict=False):
            copy.copy_(tensor)
