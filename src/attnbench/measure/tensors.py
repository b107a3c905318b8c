"""The tensors that a trial works on: what it needs of them, and a model's own."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import TYPE_CHECKING, Protocol

from ..catalogue.case import Case
from ..catalogue.kernels.record import Operands
from .needles import Needles

if TYPE_CHECKING:
    from torch import Tensor


class Tensors(Protocol):
    case: Case
    grad_out: Tensor | None
    are_real: bool  # a model's own values, not our random ones
    needles: Needles | None
    signs: Tensor  # by which `vary` has multiplied each channel of v, and so of the right output

    def operands(self) -> Operands:
        """New views each time, so that a kernel which reshapes them in place affects no other."""

    def vary(self) -> None:
        """Make the last answer a wrong one, without a new reference. It does not wait for the device."""

    def sweep(self, afresh: bool) -> Iterator[Needles]:
        """Plant each further set of needles in turn, then restore. `afresh` is for a kernel that changes its inputs."""

    def changed(self) -> bool:
        """By a kernel. It undoes `vary`."""

    def restore(self) -> None: ...


class BorrowedTensors:
    """A caller's q, k and v. With `protect`, kernels get copies: give it for a backend that `may_change_inputs`."""

    are_real = True

    def __init__(self, case: Case, operands: Operands, protect: bool) -> None:
        self.case, self._lent = case, operands
        self.grad_out: Tensor | None = None
        self.needles: Needles | None = None
        self.signs = operands.v.new_ones(())
        self._own = [operands.q, operands.k, operands.v]
        self._copies = []
        if protect:
            self._copies = [tensor.new_empty_strided(tensor.shape, tensor.stride()) for tensor in self._own]
            self.restore()

    def operands(self) -> Operands:
        q, k, v = (tensor.detach() for tensor in self._copies or self._own)
        return dataclasses.replace(self._lent, q=q, k=k, v=v)

    def vary(self) -> None:
        """The caller's values stay as they are."""

    def sweep(self, afresh: bool) -> Iterator[Needles]:
        return iter(())

    def changed(self) -> bool:
        return not all(copy.equal(tensor) for copy, tensor in zip(self._copies, self._own, strict=False))

    def restore(self) -> None:
        for copy, tensor in zip(self._copies, self._own, strict=False):
            copy.copy_(tensor)
