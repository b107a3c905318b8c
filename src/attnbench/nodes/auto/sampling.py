"""One sampling under Attention Auto: which plan each pass gets, until whole passes have shown the quickest."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from ...base.text import JsonDict
from ...measure.device import system_memory
from ..clock import StepClock
from ..host import comfy_module, model_class_name, raise_if_cancelled
from ..interception import INTERCEPTION
from .call_site import Site
from .machine import Machine
from .serving import ServedPass, SizeState
from .tuning import COMFY_EXACT

WRAPPER_KEY = "attnbench_auto"
_DENSE_SHARE = 0.2  # the first steps lay the picture out; ComfyUI's sparse node has the same default
_FEW_STEPS = 10  # under this, the three steps that are compared weigh so much that another plan may win
_REPEATS_S = 2.0


def can_be_repeated(control: object, options: JsonDict, model_options: JsonDict) -> bool:
    """A UNet uses up its ControlNet's outputs, and a node that caches inside a pass would keep a bad pass's work."""
    wrappers = options.get("wrappers") or {}
    others = [key for kind in ("apply_model", "diffusion_model") for key in wrappers.get(kind) or {}]
    return not (
        control is not None
        or any(not str(key).startswith("attnbench") for key in others)
        or "model_function_wrapper" in model_options
        or any(options.get(name) for name in ("patches", "patches_replace"))
        or any("cache" in str(name) or "state" in str(name) for name in options)
    )


class Sampling:
    def __init__(self, machine: Machine, quality: str, patcher: Any, clock: StepClock, absent: list[str]) -> None:
        """A choice that was made without the `absent` kernels holds only as long as they are."""
        self.machine, self.quality, self.clock, self.patcher = machine, quality, clock, patcher
        self.states: dict[str, SizeState] = {}  # by the latent's shape
        self._timed_prompts: dict[str, object] = {}
        self._idle: set[str] = set()
        self._has_had_a_fault = False
        size = patcher.model_size() if hasattr(patcher, "model_size") else 0
        self._model = f"{model_class_name(patcher)} {size} {quality} {clock.steps < _FEW_STEPS} {absent}"

    def _free_bytes(self) -> int:
        """The patcher's figure includes the weights that ComfyUI would move out of the way."""
        import torch

        device = self.machine.torch_device
        for owner in (self.patcher, comfy_module("comfy.model_management")):
            if hasattr(owner, "get_free_memory"):
                return int(owner.get_free_memory(device))
        return torch.cuda.mem_get_info(device)[0] if self.machine.device.is_gpu else system_memory()[0]

    def _stage(self) -> int:
        step, steps = self.clock.step, self.clock.steps
        return 0 if step < max(1, steps // 2) else 1 if step < steps - 1 else 2

    def _may_be_sparse(self) -> bool:
        return self.clock.step >= _DENSE_SHARE * self.clock.steps

    def run_pass(self, forward: Callable[[], Any], latent: Any, prompt: Any, is_repeatable: bool) -> Any:
        """Passes are compared only on the first pass's prompt, since the negative one may be shorter."""
        size = "x".join(map(str, getattr(latent, "shape", ())))
        if size in self._idle:
            return forward()
        is_first = size not in self.states
        if is_first:
            tuning = self.machine.store.tuning_for(f"{self._model} {size}")
            self.states[size] = SizeState(self.machine, self.quality, tuning, self._free_bytes)
        state, prompt_shape = self.states[size], getattr(prompt, "shape", None)
        is_timed = self._timed_prompts.setdefault(size, prompt_shape) == prompt_shape
        waits = self._has_had_a_fault or not is_repeatable
        one_pass = functools.partial(self._one_pass, forward, state, waits)
        output, seconds = one_pass(is_timed and not is_first)
        # A short sampling ends before the plans have had their passes, so its last one is made again for them.
        if self.clock.step >= self.clock.steps - 1 and is_timed and not waits:
            spent_s, limit_s = 0.0, max(_REPEATS_S, seconds)
            while self._plan_to_time(state) and spent_s + seconds <= limit_s:
                raise_if_cancelled()
                state.compared.clear()
                with self.clock.paused():
                    seconds = one_pass(True)[1]
                spent_s += seconds
        if self.clock.step > 0 and self._has_no_part_in(state):
            self._idle.add(size)
        return output

    def _has_no_part_in(self, state: SizeState) -> bool:
        kinds = state.tuning.kinds.values()
        is_unwatched = all(kind.ladder("before") == [COMFY_EXACT] for kind in kinds)
        has_flag = any(site.flag for site in state.sites.values() if isinstance(site, Site))
        return state.tuning.winner == "before" and bool(kinds) and is_unwatched and not has_flag

    def _plan_to_time(self, state: SizeState) -> str | None:
        wanted = [] if state.tuning.winner else state.tuning.plans_to_time()
        return next((plan for plan in wanted if plan != "sparse" or self._may_be_sparse()), None)

    def _one_pass(self, forward: Callable[[], Any], state: SizeState, waits: bool, is_timed: bool) -> tuple[Any, float]:
        tuning = state.tuning
        timed_plan = self._plan_to_time(state) if is_timed else None
        plan = timed_plan or tuning.winner or (tuning.leader() if tuning.kinds else "dense")
        if plan == "sparse" and not self._may_be_sparse():
            plan = "dense"
        state.has_tuned |= tuning.winner is None and bool(tuning.kinds)
        times, began = tuning.pass_seconds, self.clock.now()
        served = ServedPass(state, plan, self._stage(), waits)
        output = self._served(forward, served)
        if suspect := served.first_fault():
            del output
            # A new kind of call may have been left alone for its bad tensors.
            state.sites = {signature: site for signature, site in state.sites.items() if isinstance(site, Site)}
            self._has_had_a_fault, served = True, ServedPass(state, plan, self._stage(), True, suspect)
            output = self._served(forward, served)
        seconds = self.clock.now() - began
        # A cache node may skip some layers, or all.
        state.most_layers = max(state.most_layers, served.layers if is_timed else 1)
        is_whole = served.layers == state.most_layers and served.is_typical and not suspect
        # The winner's later passes count too: they hold the checks, and the clock that lasting load leaves the card.
        counts = timed_plan or (is_timed and state.has_tuned and plan == tuning.winner)
        if counts and is_whole and times is tuning.pass_seconds:
            times.setdefault(plan, []).append(seconds)
        tuning.settle()
        return output, seconds

    def _served(self, forward: Callable[[], Any], served: ServedPass) -> Any:
        """A fault on the card shows some time after the call that caused it."""
        try:
            with INTERCEPTION.served_by(served.serve):
                output = forward()
            self.clock.now()
        except Exception as error:
            self.machine.raise_if_fatal(error, sorted(served.used))
            raise
        return output
