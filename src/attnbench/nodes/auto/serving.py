"""The calls of one forward pass: each goes to its kernel, and is made again if the result is bad."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ...base.text import JsonDict, one_line
from ...diagnosis.rules import is_out_of_memory
from ...measure.environment import error_text
from ...measure.judge import Fault
from ...measure.spot_check import SpotEvidence, inputs_are_finite, judge_spots, output_figures
from ..describe import AttentionCall
from ..interception import OVERRIDE_KEY, AttentionFunction, has_own_kernel, override_of
from .call_site import Site, is_ordinary_call
from .machine import Machine
from .trials import KindTrials, LeftAlone
from .tuning import COMFY_EXACT, CallKind, Tuning

_LONG_CALL_MS = 10.0  # waiting for its check costs nothing, and doing its pass again would cost much


class LayerFault(NamedTuple):
    layer: int
    key: str
    fault: Fault


@dataclass
class SizeState:
    """What one sampling knows about its passes at one size."""

    machine: Machine
    quality: str
    tuning: Tuning
    free_bytes: Callable[[], int]
    sites: dict[tuple[Any, ...], Site | LeftAlone] = field(default_factory=dict)
    compared: set[tuple[int, int, str]] = field(default_factory=set)  # stage, layer and kernel
    largest_errors: dict[tuple[str, str], float] = field(default_factory=dict)  # by kind and kernel
    out_of_memory: set[str] = field(default_factory=set)  # kernels; the next generation may have more room
    left_alone: set[LeftAlone] = field(default_factory=set)
    kinds_by_layer: dict[int, str] = field(default_factory=dict)
    most_layers: int = 0
    has_tuned: bool = False

    def site_of(self, function: AttentionFunction, call: AttentionCall) -> Site | LeftAlone:
        try:
            signature = (function, call.signature())
        except Exception:
            return LeftAlone("not_understood")
        if signature not in self.sites:
            self.sites[signature] = self._new_site(function, call)
        return self.sites[signature]

    def _new_site(self, function: AttentionFunction, call: AttentionCall) -> Site | LeftAlone:
        try:
            if not is_ordinary_call(call):
                return LeftAlone("unusual")
            site = Site(self.machine, self.quality, function, call)
            if site.name not in self.tuning.kinds:
                kind = KindTrials(self.machine, site, call, self.free_bytes()).run()
                if isinstance(kind, LeftAlone):
                    return kind
                self.tuning.kinds[site.name] = kind
                self.plans_changed()
        except Exception as error:
            self.machine.raise_if_fatal(error, ())
            return LeftAlone("error", one_line(error_text(error), 200))
        # Windows would not refuse a kernel that no longer fits, but crawl.
        ours = {*self.tuning.kinds[site.name].ladder("sparse")} & {*site.backends} - {*site.functions}
        self.out_of_memory |= {key for key in ours if site.bytes_for(key) > self.free_bytes()}
        return site

    def ladder(self, site: Site, plan: str, layer: int) -> list[str]:
        """A layer that a sparse kernel fails goes dense. One that a dense kernel fails stays exact."""
        kind, backends = self.tuning.kinds[site.name], self.machine.backends
        keys = [key for key in kind.ladder(plan)[:-1] if key in site.backends]
        if refused := self.tuning.refusals.get(str(layer)):
            is_exact = any(key not in backends or not backends[key].density for key in refused)
            keys = [key for key in keys if key not in refused and (key in kind.exact or not is_exact)]
        return [key for key in keys if key not in self.out_of_memory]

    def plans_changed(self) -> None:
        self.tuning.reopen()
        self.has_tuned = True

    def drop(self, kind: CallKind, key: str, reason: str) -> None:
        kind.left_out[key] = reason
        self.plans_changed()


class ServedPass:
    """With `waits`, each call is judged before the model sees it. Without, the caller asks `first_fault` at the end."""

    def __init__(self, state: SizeState, plan: str, stage: int, waits: bool, suspect: LayerFault | None = None) -> None:
        self._state, self._machine, self._tuning = state, state.machine, state.tuning
        self._plan, self._stage, self._waits, self._suspect = plan, stage, waits, suspect
        self._unread: list[SpotEvidence] = []
        self.layers = 0
        self.used: set[str] = set()
        self.is_typical = True  # nothing was done twice

    def serve(self, function: AttentionFunction, args: tuple[Any, ...], kwargs: JsonDict) -> Any:
        self.layers += 1
        if override := override_of(kwargs):
            return self._under_override(override, function, args, kwargs)
        if has_own_kernel(kwargs):
            self._state.left_alone.add(LeftAlone("own_kernel"))
            return function(*args, **kwargs)
        return self._route(function, *args, **kwargs)

    def _under_override(
        self, override: AttentionFunction, function: AttentionFunction, args: tuple[Any, ...], kwargs: JsonDict
    ) -> Any:
        """Another node's override runs as ever. Where it hands the call on to ComfyUI, we take it."""
        options, handed_on = kwargs["transformer_options"], []

        def take(inner: AttentionFunction, *args: Any, **kwargs: Any) -> Any:
            handed_on.append(inner)
            return self._route(inner, *args, **kwargs)

        @functools.wraps(override)
        def with_ours_behind(inner: AttentionFunction, *args: Any, **kwargs: Any) -> Any:
            ours = functools.wraps(inner)(functools.partial(take, inner))
            return override(ours, *args, **kwargs | {"transformer_options": options})

        output = function(*args, **kwargs | {"transformer_options": options | {OVERRIDE_KEY: with_ours_behind}})
        if not handed_on:
            self._state.left_alone.add(LeftAlone("other_node"))
        return output

    def _route(self, function: AttentionFunction, /, *args: Any, **kwargs: Any) -> Any:
        call = AttentionCall(args, kwargs)
        site = self._state.site_of(function, call)
        if isinstance(site, LeftAlone):
            self._state.left_alone.add(site)
            return function(*args, **kwargs)
        kind, self._state.kinds_by_layer[self.layers] = self._tuning.kinds[site.name], site.name
        for key in self._state.ladder(site, self._plan, self.layers):
            call = call.unpacked(empties_containers=True)
            if (output := self._attempt(site, kind, key, call)) is not None:
                return output
            self.is_typical = False
        return site.functions[COMFY_EXACT](*call.args, **call.kwargs)

    def _attempt(self, site: Site, kind: CallKind, key: str, call: AttentionCall) -> Any:
        """Return None if the next kernel must make the call."""
        backend, layer, suspect = site.backends[key], self.layers, self._suspect
        if suspect and (suspect.layer, suspect.key) == (layer, key):
            return self._refuse(suspect, call)
        compares = backend.density or (self._stage, layer, key) not in self._state.compared
        self.used.add(key)
        try:
            self._machine.note_running(key)
            output = site.attend(key, call)
            self._machine.note_running()
            returned = call.as_returned(output)
            if backend.precision == "exact" and not compares:
                return returned
            operands = call.operands() if compares else None
            figures = output_figures(site.case, operands, output, self._stage)
        except Exception as error:
            self._machine.note_running()
            return self._drop_for(error, kind, key)
        evidence = SpotEvidence(layer, key, backend.precision, figures)
        if not (self._waits or backend.density or kind.call_ms[key] >= _LONG_CALL_MS):
            self._unread.append(evidence)
        elif fault := self._first_fault_in([evidence]):
            return self._refuse(fault, call)
        return returned

    def _drop_for(self, error: Exception, kind: CallKind, key: str) -> None:
        self._machine.raise_if_fatal(error, sorted(self.used))
        if is_out_of_memory(error_text(error)):
            self._state.out_of_memory.add(key)
        else:
            self._state.drop(kind, key, one_line(error_text(error), 200))

    def _refuse(self, found: LayerFault, call: AttentionCall) -> None:
        """No kernel is to blame for what was bad before it ran."""
        if inputs_are_finite(call.operands()):
            self._tuning.refusals.setdefault(str(self.layers), {})[found.key] = found.fault
            self._state.plans_changed()

    def _first_fault_in(self, evidence: list[SpotEvidence]) -> LayerFault | None:
        """What follows a fault had bad inputs, and says nothing."""
        state = self._state
        for (layer, key, *_), judgement in zip(evidence, judge_spots(evidence), strict=True):
            if judgement.fault:
                return LayerFault(layer, key, judgement.fault)
            if judgement.rel_l2 is not None:
                state.compared.add((self._stage, layer, key))
                name = (state.kinds_by_layer[layer], key)
                state.largest_errors[name] = max(judgement.rel_l2, state.largest_errors.get(name, 0.0))
        return None

    def first_fault(self) -> LayerFault | None:
        return self._first_fault_in(self._unread)
