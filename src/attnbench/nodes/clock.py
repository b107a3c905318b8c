"""Where a sampling stands, and how long its steps take."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Iterator
from typing import Any


class StepClock:
    """A pass is one forward call of the model. A step has one or more."""

    def __init__(self, sigmas: Any, device: Any = None) -> None:
        self._sigmas: list[float] = [] if sigmas is None else sigmas.tolist()
        self.steps, self.step = max(0, len(self._sigmas) - 1), 0
        self._pass_ends: list[float] = []
        self._latent_device = device
        self._paused_s = 0.0

    def now(self) -> float:
        """Wait until the card has done what it was given, and read the clock."""
        import torch

        if getattr(self._latent_device, "type", "") == "cuda":
            torch.cuda.current_stream(self._latent_device).synchronize()
        return time.perf_counter() - self._paused_s

    def find_step(self, sigma: Any) -> None:
        with contextlib.suppress(AttributeError, RuntimeError, TypeError):
            now = float(sigma.max()) * 1.0001
            self.step = max(0, min(self.steps - 1, sum(earlier > now for earlier in self._sigmas)))

    @contextlib.contextmanager
    def timing_pass(self, latent: Any, sigma: Any) -> Iterator[None]:
        self._latent_device = getattr(latent, "device", None)
        self.find_step(sigma)
        yield
        self._pass_ends.append(self.now())

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        began = self.now()
        try:
            yield
        finally:
            self._paused_s += self.now() - began

    def step_seconds(self) -> float | None:
        """This is ComfyUI's s/it, or None before the second step has ended. The first step loads the model."""
        passes_per_step = len(self._pass_ends) / (self.step + 1)
        ends = self._pass_ends[max(0, math.ceil(passes_per_step) - 1) :]
        return (ends[-1] - ends[0]) / (len(ends) - 1) * passes_per_step if len(ends) > 1 else None
