"""Whether a kernel will fit. A few small probes answer that before the call."""

import dataclasses
import gc
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ..catalogue.case import Case, call_key
from ..catalogue.kernels.record import Backend, LoadedKernel
from ..catalogue.layout import input_bytes, mask_dimensions, output_bytes
from .calls import KernelCall
from .device import Device
from .inputs import Inputs

PROBE_STEPS = (2, 3, 4, 5)  # probe lengths, in units of a base length
KERNEL_TILE = 128
PROBE_BASE = 512
LONG_PROBE = 10240


@dataclass(frozen=True)
class Growth:
    constant: float
    linear: float
    quadratic: float

    def bytes_at(self, length: float) -> int:
        return max(0, round(self.constant + self.linear * length + self.quadratic * length * length))


def fit_growth(points: Sequence[tuple[int, int]]) -> Growth:
    """Fit (length, bytes) from four probes, shortest first."""
    slopes = [(y1 - y0) / (x1 - x0) for (x0, y0), (x1, y1) in itertools.pairwise(points)]
    curves = [(slopes[i + 1] - slopes[i]) / (points[i + 2][0] - points[i][0]) for i in range(len(slopes) - 1)]
    (before, _), (last, last_bytes) = points[-2:]
    # A workspace that changes with size also bends the line, but not twice by the same amount.
    if min(*slopes, *curves) > 0 and min(curves) > 0.6 * max(curves):
        quadratic = curves[-1]
        linear = slopes[-1] - quadratic * (before + last)
        return Growth(last_bytes - linear * last - quadratic * last * last, linear, quadratic)
    if min(slopes) > 0.8 * max(slopes):
        return Growth(last_bytes - slopes[-1] * last, slopes[-1], 0.0)
    return Growth(0.0, min(size / length for length, size in points), 0.0)


def longest_side(case: Case) -> int:
    return max(case.seq, case.key_len)


def shrunk_case(case: Case, length: int, keep_below: int) -> Case:
    """The same call with its longest side near `length`. A short side, such as the text's, stays as it is."""

    def shrink(side: int) -> int:
        if side <= keep_below:
            return side
        # Kernels pad, and copy, by the remainder of a tile: keep whether there is one.
        remainder = 0 if side % KERNEL_TILE == 0 else 8 if side % 8 == 0 else 1
        return max(1, round(side * length / longest_side(case) / KERNEL_TILE)) * KERNEL_TILE + remainder

    lengths = tuple(max(1, part * length // case.seq) for part in case.lengths)
    seq = sum(lengths) or shrink(case.seq)
    keys = shrink(case.kv_len) if case.kv_len else seq
    full_mask = (case.batch, case.heads, seq, keys)
    mask = tuple(full if size > 1 else 1 for size, full in zip(mask_dimensions(case), full_mask, strict=True))
    return dataclasses.replace(
        case,
        seq=seq,
        kv_len=0 if keys == seq else keys,
        lengths=lengths,
        mask_shape=mask if case.mask_shape else (),
        strides=(),
        label="",
        inputs="normal",
        samples=(),
    )


def growth_bound(known: Case, known_bytes: int, case: Case) -> float:
    """The most that `case` can need if `known` needed `known_bytes`, whichever way the kernel grows."""
    return known_bytes * max(1.0, case.pairs / known.pairs, case.tokens / known.tokens)


def worst_case_bytes(case: Case) -> int:
    """Allow for four fp32 score matrices, and eight fp32 copies of the inputs."""
    return 16 * case.pairs + 32 * case.tokens * max(case.head_dim, case.value_dim)


def features_of(case: Case) -> tuple[Any, ...]:
    """What decides the code that a backend runs, apart from sizes."""
    features = (case.causal, case.mask, bool(case.lengths), case.backward, case.key_heads == case.heads)
    return (case.dtype, case.head_dim, case.value_dim, *features)


class MemoryPredictor:
    def __init__(self, device: Device, announce: Callable[[str], None]) -> None:
        self._device, self._announce = device, announce
        self._probes: dict[tuple[Any, ...], int] = {}
        self._largest_seen: dict[tuple[Any, ...], tuple[Case, int]] = {}

    def remember(self, backend: Backend, case: Case, peak_bytes: int) -> None:
        kind = (backend.key, features_of(case))
        if kind not in self._largest_seen or case.pairs > self._largest_seen[kind][0].pairs:
            self._largest_seen[kind] = (case, peak_bytes)

    def surely_fits(self, backend: Backend, case: Case, room: int) -> bool:
        """No probe is needed if even quadratic growth, from nothing or from an earlier row, leaves room."""
        seen = self._largest_seen.get((backend.key, features_of(case)))
        return worst_case_bytes(case) <= room or (seen is not None and 2 * growth_bound(*seen, case) <= room)

    def predict(self, kernel: LoadedKernel, case: Case, budget: int) -> int:
        """The kernel's peak bytes above its inputs, output included."""
        return max(self._from_probes(kernel, case, budget), kernel.bind(case).least_bytes)

    def _from_probes(self, kernel: LoadedKernel, case: Case, budget: int) -> int:
        room = budget - input_bytes(case)
        if not self._device.is_gpu:
            # Probes are slow on a CPU. What a second head adds to the first settles most rows.
            few_heads = (dataclasses.replace(case, batch=1, heads=n, kv_heads=0, mask_shape=()) for n in (1, 2))
            one, two = (self._fit(kernel, few, PROBE_BASE // 2, budget) for few in few_heads)
            estimate = one + max(two - one, output_bytes(case) // (case.batch * case.heads)) * (
                case.batch * case.heads - 1
            )
            if estimate <= room:
                return estimate
        base = PROBE_BASE
        while base > 128 and worst_case_bytes(shrunk_case(case, base * PROBE_STEPS[-1], 0)) > 2 * budget:
            base //= 2
        estimate = self._fit(kernel, case, base, budget)
        # A chunked kernel is quadratic only up to its chunk: before refusing a cell, look at longer probes.
        while estimate > room and 2 * base * PROBE_STEPS[-1] <= longest_side(case) / 2:
            longest_probe = shrunk_case(case, base * PROBE_STEPS[-1], base * PROBE_STEPS[0])
            if 4 * self._probe(kernel, longest_probe) > min(budget / 4, 2**31):
                break
            base *= 2
            estimate = self._fit(kernel, case, base, budget)
        return estimate

    def _fit(self, kernel: LoadedKernel, case: Case, base: int, budget: int) -> int:
        if longest_side(case) <= base * PROBE_STEPS[-1]:
            return self._probe(kernel, dataclasses.replace(case, samples=()))
        probes = [shrunk_case(case, base * step, base * PROBE_STEPS[0]) for step in PROBE_STEPS]
        points = [(longest_side(probe), self._probe(kernel, probe)) for probe in probes]
        growth = fit_growth(points)
        # Scratch buffers that stop growing at some size inflate a short probe's slope; one longer probe corrects it.
        longer = shrunk_case(case, min(longest_side(case), LONG_PROBE), base * PROBE_STEPS[0])
        is_cheap = not growth.quadratic and growth.bytes_at(LONG_PROBE) + input_bytes(longer) < budget / 3
        if is_cheap and self._device.is_gpu and longest_side(longer) > points[-1][0]:
            return self._probe(kernel, longer) * longest_side(case) // longest_side(longer)
        return growth.bytes_at(longest_side(case))

    def _probe(self, kernel: LoadedKernel, case: Case) -> int:
        key = (kernel.backend.key, call_key(case))
        if key not in self._probes:
            gc.collect()  # a bound call can refer to itself, and so keep the last probe's inputs
            call = KernelCall(kernel, Inputs(case, self._device.name, 0))
            self._announce(kernel.backend.key)
            self._probes[key] = self._device.peak_of(call.run)[1] or 0
            self._device.synchronize()
        return self._probes[key]
