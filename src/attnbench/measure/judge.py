"""Judging outputs against the reference. A call's errors stay on the card, so that queued calls need not wait."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, get_args

from ..catalogue.limits import ACCURACY_LIMITS, LIMIT_SLACK, Deviation
from .inputs import Tensors
from .needles import Needles
from .reference import EDGE_ROWS, Expected, expected_gradients, expected_needles, expected_output

if TYPE_CHECKING:
    from torch import Tensor

_SCAN_ELEMENTS = 2**24
_ROWS_AT_ONCE = 2**19  # a judgement needs about 100 bytes for each


FaultKind = Literal[
    "form",
    "not_finite",
    "zero_rows",
    "rel_l2",
    "gain",
    "part_rel_l2",
    "part_gain",
    "row_rel_l2",
    "needle_rel_l2",
    "stands_out",
]
_ABOVE = " is {value:.3g}, above the limit of {limit:.3g}"
_FAULT_TEXTS: dict[FaultKind, str] = {
    "form": "{place}",
    "not_finite": "holds NaN or infinite values (black frames in ComfyUI)",
    "zero_rows": "has rows that are all zero",
    "rel_l2": "relative error" + _ABOVE,
    "gain": "scale error" + _ABOVE,
    "part_rel_l2": "relative error of {place}" + _ABOVE,
    "part_gain": "scale error of {place}" + _ABOVE,
    "row_rel_l2": "relative error of {place}" + _ABOVE,
    "needle_rel_l2": "relative error of {place}" + _ABOVE,
    "stands_out": "relative error of {place} is {value:.3g}, where other layers have {limit:.3g}",
}


class Fault(NamedTuple):
    kind: FaultKind
    value: float = 0.0
    limit: float = 0.0
    place: str = ""
    tensor: str = "output"

    @property
    def text(self) -> str:
        return f"wrong {self.tensor}: {_FAULT_TEXTS[self.kind].format(**self._asdict())}"


class Judgement(NamedTuple):
    fault: Fault | None
    cosine: float | None = None
    deviation: Deviation | None = None

    @property
    def rel_l2(self) -> float | None:
        return self.deviation.rel_l2 if self.deviation else None


def limits_for(precision: str, slack: float = 1.0) -> Deviation:
    """A needle's answer is one value whatever the other inputs are, so its limit gets no slack."""
    usual = ACCURACY_LIMITS[precision]
    return Deviation(*(slack * limit for limit in usual))._replace(needle_rel_l2=usual.needle_rel_l2)


def judge_deviation(found: Deviation, limits: Deviation | None, is_finite: bool = True) -> Judgement:
    """Every output ends here, in the benchmark and in the node. With no limits, any finite output passes."""
    if not is_finite:
        return Judgement(Fault("not_finite"))
    for kind in get_args(FaultKind):
        if limits and kind in Deviation._fields and not getattr(found, kind) <= getattr(limits, kind):
            return Judgement(Fault(kind, getattr(found, kind), getattr(limits, kind)), None, found)
    return Judgement(None, None, found)


@dataclass(frozen=True)
class _Norms:
    """What is kept of one tensor of one call. Each is (batch, heads, rows), but for the range."""

    own: Tensor
    errors: Tensor
    needle_errors: Tensor | None
    smallest: Tensor  # these two are over all its rows
    largest: Tensor


Evidence = list[_Norms] | Fault  # from one call; a fault if it returned the wrong kind of thing


def _row_norms(tensor: Tensor) -> Tensor:
    import torch

    if tensor.is_cpu and tensor.numel() > _SCAN_ELEMENTS and tensor.shape[2] > 1:  # a CPU makes an fp32 copy first
        return torch.cat([_row_norms(half) for half in tensor.chunk(2, dim=2)], dim=2)
    norms: Tensor = torch.linalg.vector_norm(tensor, dim=-1, dtype=torch.float32)
    return norms


def _at_least_usual(sizes: Tensor) -> Tensor:
    """A row near zero is judged against a usual row."""
    return sizes.maximum(sizes.flatten(1).median(-1).values[:, None, None])


def _scale_error(error: Tensor, size: Tensor, product: Tensor, rows: int) -> Tensor:
    """Over few rows, coarse rounding moves the gain by chance; a pure scale error has no such excuse."""
    gain = (product / size - 1).abs()
    return (gain - 2 * ((error / size - gain**2).clamp_min(0) / rows).sqrt()).clamp_min(0)


def _worst_row(figures: Tensor, rows: Tensor) -> tuple[str, int]:
    """Return its name and its place in `rows`. `figures` is indexed by call, batch, head and row."""
    head, place = divmod(int(figures.amax((0, 1)).argmax()), rows.shape[1])
    return f"token {int(rows[head, place])} in head {head}", place


class NeedleAnswers:
    """Make them before a kernel can change v."""

    def __init__(self, inputs: Tensors, needles: Needles) -> None:
        self.want, self._needles = expected_needles(inputs.case, inputs.operands(), needles), needles
        self._inputs, self.sizes = inputs, _at_least_usual(_row_norms(self.want.values))

    def errors_of(self, got: Tensor) -> Tensor:
        picked = got[:, :, self._needles.rows]
        return _row_norms(picked.addcmul_(self.want.values, self._inputs.signs, value=-1))

    def name_of_worst(self, figures: Tensor) -> str:
        name, place = _worst_row(figures, self.want.rows)
        return f"{name}, which looks at key {int(self._needles.keys[self._needles.aims[place]])} alone,"


class _Reference:
    """The right values of the output, or of one gradient, and how to measure a result against them."""

    def __init__(self, want: Expected, inputs: Tensors) -> None:
        import torch

        self.want, self._inputs, self._needles = want, inputs, None
        self._heads = torch.arange(len(want.rows), device=want.rows.device)[:, None]
        self._floor = 1e-10 * want.values.shape[-1]  # a reference of zero still allows rounding
        self._sizes = _row_norms(want.values).double().square() + self._floor
        self._row_sizes = _at_least_usual(self._sizes)
        # Needles' rows are far larger than the others, and would drown them in any sum.
        self._is_ordinary = torch.ones_like(want.rows, dtype=torch.bool)
        if inputs.needles:
            self._is_ordinary = ~torch.isin(want.rows, inputs.needles.rows)
            self._needles = NeedleAnswers(inputs, inputs.needles)

    def norms_of(self, got: Tensor) -> _Norms:
        signs = self._inputs.signs
        if self.want.name in ("gradient of q", "gradient of k"):
            signs = signs[:1].abs()  # flipping v leaves these as they were
        smallest, largest = _row_norms(got).aminmax()
        picked = got[:, self._heads, self.want.rows].float()
        own, errors = _row_norms(picked), _row_norms(picked.addcmul_(self.want.values, signs, value=-1))
        needle_errors = self._needles.errors_of(got) if self._needles else None
        return _Norms(own, errors, needle_errors, smallest, largest)

    def judge(self, calls: Sequence[_Norms], limits: Deviation | None, zero_rows_are_faults: bool) -> Judgement:
        """Each figure is that of the call where it is worst."""
        import torch

        own = torch.stack([call.own for call in calls]).double().square() + self._floor
        errors = torch.stack([call.errors for call in calls]).double().square()
        sizes = self._sizes.expand_as(errors)
        # By call, head and sampled row: squared error, squared reference, product, and squared output.
        per_row = (torch.stack([errors, sizes, (own + sizes - errors) / 2, own]) * self._is_ordinary).flatten(2, 3)
        error, size, product, own_size = per_row.sum((2, 3))
        parts = torch.cat([per_row.sum(3), per_row[..., -EDGE_ROWS:].sum((2, 3))[..., None]], dim=2)
        needle_errors = [call.needle_errors for call in calls if call.needle_errors is not None]
        figures = [
            (error / size).sqrt(),
            _scale_error(error, size, product, self._sizes.numel()),
            (parts[0] / parts[1]).sqrt(),
            _scale_error(parts[0], parts[1], parts[2], min(self._sizes.shape[-1], per_row.shape[2] * EDGE_ROWS)),
            (errors / self._row_sizes).sqrt(),
            torch.stack(needle_errors) / self._needles.sizes if self._needles else torch.zeros_like(error),
        ]
        cosine = (product / (size * own_size).sqrt()).min()
        ends = torch.stack([end for call in calls for end in (call.smallest, call.largest)]).aminmax()
        cosine, smallest, largest, *worst = torch.stack([cosine, *ends, *map(torch.max, figures)]).tolist()
        judgement = judge_deviation(Deviation(*worst), limits, is_finite=largest < torch.inf)
        if judgement.deviation is None:
            return judgement
        if zero_rows_are_faults and smallest == 0:
            return Judgement(Fault("zero_rows"))
        fault = judgement.fault
        if fault:
            fault = fault._replace(place=self._place_of(fault.kind, figures[Deviation._fields.index(fault.kind)]))
        return Judgement(fault, min(1.0, cosine), judgement.deviation)

    def _place_of(self, kind: FaultKind, figures: Tensor) -> str:
        if kind == "needle_rel_l2" and self._needles:
            return self._needles.name_of_worst(figures)
        if kind == "row_rel_l2":
            return _worst_row(figures, self.want.rows)[0]
        return self._part_name(figures) if kind in ("part_rel_l2", "part_gain") else ""

    def _part_name(self, figures: Tensor) -> str:
        index = int(figures.amax(0).argmax())
        return "the last rows" if index == figures.shape[1] - 1 else f"head {index % len(self._heads)}"


class Judge:
    """Holds the reference for one set of inputs. Make it before any kernel can change them."""

    def __init__(self, inputs: Tensors) -> None:
        case, operands, captured = inputs.case, inputs.operands(), inputs.are_real
        self._inputs = inputs
        self.renew()
        self._device, self._dtype = operands.q.device, operands.q.dtype
        self._zero_rows_are_faults = not captured and case.value_dim >= 16
        is_tiny = min(case.seq, case.key_len) < 64 or min(case.head_dim, case.value_dim) < 32
        kind = "captured" if captured else "tiny" if is_tiny else case.inputs
        self._slack = LIMIT_SLACK.get(kind, 1.0)

    def renew(self) -> None:
        """Call this after the inputs were drawn anew."""
        case, operands, grad_out = self._inputs.case, self._inputs.operands(), self._inputs.grad_out
        self._references: list[_Reference] = []  # their memory is needed
        expected = [expected_output(case, operands)]
        if grad_out is not None:
            expected += expected_gradients(case, operands, grad_out)
        self._references = [_Reference(want, self._inputs) for want in expected]

    def evidence_of(self, results: Sequence[Any]) -> Evidence:
        """Take it before the inputs change again. It does not wait for the device."""
        evidence = []
        for got, reference in zip(results, self._references, strict=True):
            if fault := self._fault_in_form(got, reference.want):
                return fault
            evidence.append(reference.norms_of(got.detach()))
        return evidence

    def _fault_in_form(self, got: Any, want: Expected) -> Fault | None:
        import torch

        if not isinstance(got, torch.Tensor):
            found = f"a {type(got).__name__}, not a tensor"
        elif tuple(got.shape) != want.shape:
            found = f"shape {tuple(got.shape)}, not {want.shape}"
        elif (got.dtype, got.device) != (self._dtype, self._device):
            found = f"{got.dtype} on {got.device}, for inputs that are {self._dtype} on {self._device}"
        else:
            return None
        return Fault("form", place=found, tensor=want.name)

    def fault_in_needles(self, output: Any, answers: NeedleAnswers, precision: str) -> Fault | None:
        """Judge a call whose other rows have no reference."""
        if fault := self._fault_in_form(output, answers.want):
            return fault
        figures = answers.errors_of(output.detach())[None] / answers.sizes
        fault = judge_deviation(Deviation(needle_rel_l2=float(figures.max())), limits_for(precision)).fault
        return fault and fault._replace(place=answers.name_of_worst(figures))

    def judge(self, calls: Sequence[Evidence], precision: str | None) -> Judgement:
        """Return the first fault among the output and its gradients, or else the least accurate of them.

        With no `precision` any error passes, and only the scan of the whole output counts.
        """
        if faults := [call for call in calls if isinstance(call, Fault)]:
            return Judgement(faults[0])
        judgements = []
        for place, reference in enumerate(self._references):
            name, norms = reference.want.name, [call[place] for call in calls if isinstance(call, list)]
            slack = self._slack if name == "output" else max(self._slack, LIMIT_SLACK["gradient"])
            limits = limits_for(precision, slack) if precision else None
            zero_rows_are_faults = name == "output" and self._zero_rows_are_faults
            for start in range(0, len(norms), step := max(1, _ROWS_AT_ONCE // norms[0].own.numel())):
                judgement = reference.judge(norms[start : start + step], limits, zero_rows_are_faults)
                if judgement.fault:
                    return judgement._replace(fault=judgement.fault._replace(tensor=name))
                judgements.append(judgement)
        return max(judgements, key=lambda judgement: judgement.rel_l2 or 0.0)
