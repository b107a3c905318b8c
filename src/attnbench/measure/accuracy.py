"""Judging an output against the reference."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from .inputs import needle_rows
from .limits import LIMIT_SLACK, Deviation, exceeded_limit
from .reference import EDGE_ROWS, Expected, expected_gradients, expected_output, pick_rows
from .tensors import Tensors

if TYPE_CHECKING:
    from torch import Tensor

_SCAN_ELEMENTS = 2**24


@dataclass(frozen=True)
class Verdict:
    fault: str | None
    cosine: float | None = None
    rel_l2: float | None = None
    deviation: Deviation | None = None


def _scan_whole(tensor: Tensor, zero_rows_are_faults: bool) -> str | None:
    import torch

    step = max(1, _SCAN_ELEMENTS * tensor.shape[2] // tensor.numel())
    ranges = [
        torch.stack(
            torch.linalg.vector_norm(piece, dim=-1, dtype=torch.promote_types(piece.dtype, torch.float32)).aminmax()
        )
        for piece in tensor.split(step, dim=2)
    ]
    smallest, largest = torch.stack(ranges).aminmax()
    if not largest.isfinite():
        return "holds NaN or infinite values (black frames in ComfyUI)"
    return "has rows that are all zero" if zero_rows_are_faults and smallest == 0 else None


def _compare(got: Tensor, want: Expected, needles: list[int], precision: str, slack: float) -> Verdict:
    import torch

    # Per sampled row: squared error, squared reference, their product, and squared output.
    sums = []
    for batch, reference in enumerate(want.values):
        out = pick_rows(got[batch : batch + 1], want.rows)[0].double()
        pairs = ((out - reference, out - reference), (reference, reference), (out, reference), (out, out))
        sums.append(torch.stack([(left * right).sum(-1) for left, right in pairs]))
    per_row, rows = torch.stack(sums, dim=1).cpu().flatten(1, 2), want.rows.cpu().repeat(len(sums), 1)
    floor = 1e-10 * want.values.shape[-1]  # a reference of zero still allows rounding
    per_row[1:] += floor
    # A row near zero is judged against a usual row.
    row_errors = (per_row[0] / per_row[1].maximum(per_row[1].median(-1, keepdim=True).values)).sqrt()
    # Needles' rows are far larger than the others, and would drown them in any sum.
    ordinary = per_row * ~torch.isin(rows, torch.tensor(needles, dtype=torch.long))
    error, size, product, own_size = ordinary.sum((1, 2)).tolist()
    parts = torch.cat([ordinary.sum(2), ordinary[:, :, -EDGE_ROWS:].sum((1, 2))[:, None]], dim=1)
    part_errors, part_gains = (parts[0] / parts[1]).sqrt(), (parts[2] / parts[1] - 1).abs()
    # Over few rows, coarse rounding moves the gain by chance; a pure scale error has no such excuse.
    gain = abs(product / size - 1)
    by_chance = 2 * (max(0.0, error / size - gain**2) / rows.numel()) ** 0.5
    found = Deviation(
        (error / size) ** 0.5,
        max(0.0, gain - by_chance),
        part_errors.max().item(),
        part_gains.max().item(),
        row_errors.max().item(),
    )

    def part_name(index: Tensor) -> str:
        return "the last rows" if index == len(rows) else f"head {int(index) % len(want.rows)}"

    worst_row = int(row_errors.argmax())
    fault = exceeded_limit(
        found,
        precision,
        slack,
        part=part_name(part_errors.argmax()),
        gain_part=part_name(part_gains.argmax()),
        row=f"token {int(rows.flatten()[worst_row])} in head {worst_row // rows.shape[1] % len(want.rows)}",
    )
    return Verdict(fault, min(1.0, product / (size * own_size) ** 0.5), found.rel_l2, found)


class Judge:
    """Holds the reference for one set of inputs. Make it before any kernel can change them."""

    def __init__(self, inputs: Tensors) -> None:
        case, operands, captured = inputs.case, inputs.operands(), inputs.are_real
        self.expected = [expected_output(case, operands)]
        if inputs.grad_out is not None:
            self.expected += expected_gradients(case, operands, inputs.grad_out)
        self._device, self._dtype = operands.q.device, operands.q.dtype
        self._needles = [] if captured else needle_rows(case)
        self._zero_rows_are_faults = not captured and case.value_dim >= 16
        is_tiny = min(case.seq, case.key_len) < 64 or min(case.head_dim, case.value_dim) < 32
        kind = "captured" if captured else "tiny" if is_tiny else case.inputs
        self._slack = LIMIT_SLACK.get(kind, 1.0)

    def verdict(self, results: list[Any], precision: str) -> Verdict:
        """The first fault among the output and its gradients, else the least accurate of them."""
        verdicts = []
        for got, want in zip(results, self.expected, strict=True):
            verdict = self._judge(got, want, precision)
            if verdict.fault:
                return Verdict(f"wrong {want.name}: {verdict.fault}", verdict.cosine, verdict.rel_l2, verdict.deviation)
            verdicts.append(verdict)
        return max(verdicts, key=lambda verdict: verdict.rel_l2 or 0.0)

    def _judge(self, got: Any, want: Expected, precision: str) -> Verdict:
        import torch

        if not isinstance(got, torch.Tensor):
            return Verdict(f"a {type(got).__name__}, not a tensor")
        if tuple(got.shape) != want.shape:
            return Verdict(f"shape {tuple(got.shape)}, not {want.shape}")
        if got.device != self._device or not got.is_floating_point() or got.element_size() < 2:
            return Verdict(f"{got.dtype} on {got.device}, for inputs that are {self._dtype} on {self._device}")
        is_output = want.name == "output"
        if fault := _scan_whole(got.detach(), is_output and self._zero_rows_are_faults):
            return Verdict(fault)
        slack = self._slack if is_output else max(self._slack, LIMIT_SLACK["gradient"])
        return _compare(got.detach(), want, self._needles, precision, slack)
