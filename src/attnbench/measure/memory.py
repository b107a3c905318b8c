"""Will this kernel fit? Answered before the call, from small probes."""

from __future__ import annotations

import dataclasses
import gc
from collections.abc import Callable
from typing import Any

from ..backends.record import Backend, LoadedKernel
from ..workloads.case import Case, call_key
from ..workloads.layout import input_bytes, output_bytes
from .calls import KernelCall
from .device import Device
from .growth import PROBE_STEPS, fit_growth, growth_bound, longest_side, shrunk_case, worst_case_bytes
from .inputs import Inputs

PROBE_BASE = 512
LONG_PROBE = 10240


def kind_of_call(case: Case) -> tuple[Any, ...]:
    """What decides the code that a backend runs, apart from sizes."""
    features = (case.causal, case.mask, bool(case.lengths), case.backward, case.key_heads == case.heads)
    return (case.dtype, case.head_dim, case.value_dim, *features)


class MemoryPredictor:
    def __init__(self, device: Device, announce: Callable[[str], None]) -> None:
        self._device, self._announce = device, announce
        self._probes: dict[tuple[Any, ...], int] = {}
        self._largest_seen: dict[tuple[Any, ...], tuple[Case, int]] = {}

    def remember(self, backend: Backend, case: Case, peak_bytes: int) -> None:
        kind = (backend.key, kind_of_call(case))
        if kind not in self._largest_seen or case.pairs > self._largest_seen[kind][0].pairs:
            self._largest_seen[kind] = (case, peak_bytes)

    def surely_fits(self, backend: Backend, case: Case, room: int) -> bool:
        """Without a probe: even quadratic growth, from nothing or from an earlier row, leaves room."""
        seen = self._largest_seen.get((backend.key, kind_of_call(case)))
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
