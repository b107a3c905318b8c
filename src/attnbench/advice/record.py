"""An answer for one generation, as typed facts."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from ..base.text import JsonDict
from ..catalogue.case import Case
from ..catalogue.comfyui.routing import Defaults, Setting, default_is_sub_quadratic
from ..catalogue.comfyui.version import ComfyUI
from ..catalogue.kernels.registry import BACKENDS
from ..catalogue.models.generation import Generation
from ..results.cells import CheckedCell, FailedCell, TimedCell
from ..results.result import Result, Row
from .options import Option, with_stress

# What a step's gain is worth. It rests on 16-bit weights that fit the card, unless the user's own s/it is known.
StepGain = Literal["expected", "at_most", "unknown"]


Verdict = Literal[
    "use_node", "use_setting", "keep_default", "keep_setting", "too_large", "no_default", "nothing_works", "too_far"
]


@dataclass(frozen=True)
class Advice:
    generation: Generation
    result: Result
    comfyui: ComfyUI
    defaults: Defaults  # ComfyUI's own, for the heaviest call
    options: list[Option]  # the quickest first
    sparse: list[Option]  # these are never ranked
    baseline: Option  # the default, or the kernel that stands in for it
    best: Option | None  # it needs no node of ours
    with_node: Option | None  # Attention Auto is here only where it beats `best`
    doubtful_cells: list[tuple[Row, str]]  # measured ones, whose intervals could change the answer
    offered: dict[str, Setting]  # this ComfyUI would run these backends for this workload, tested or not
    untested: list[str]
    interpolated: list[Case]
    total_s: float | None  # the whole generation with the baseline, where that is known
    step_seconds: float | None  # the default's s/it, as the user gave it or a capture saw it
    card_mib: float | None
    room_mib: float | None  # what ComfyUI leaves of it
    at_other_sizes: tuple["Advice | None", ...] = ()  # None where the rows are too far from that size
    without_widget: Option | None = None  # it beats all that the deciding widget offers

    @property
    def keeps_baseline(self) -> bool:
        return self.best is not None and self.best.backend == self.baseline.backend

    @property
    def keeps_default(self) -> bool:
        """Whether the best setting without our node is to set nothing."""
        return self.keeps_baseline and not self.default_is_sub_quadratic

    @property
    def verdict(self) -> Verdict:
        if self.best is None:
            return (
                "too_large" if self.baseline.fits is False else "no_default" if self.lacks_default else "nothing_works"
            )
        if self.generation.decider and self.keeps_baseline:
            return "keep_setting"
        return "use_node" if self.with_node else "keep_default" if self.keeps_default else "use_setting"

    @property
    def is_given(self) -> bool:
        """Whether it tells a user what to do."""
        return self.verdict not in ("no_default", "nothing_works")

    @property
    def recommended(self) -> list[Option]:
        """What it tells a user to turn on."""
        return [option for option in (self.with_node, None if self.keeps_baseline else self.best) if option]

    @property
    def rivals(self) -> list[Option]:
        """The settings that were tested: for each package its flag, or else its quickest mode."""
        by_package: dict[str, Option] = {}
        for option in sorted(self.options, key=lambda option: not option.setting.switch.flag):
            if option.selectable and option.status != "untested" and option.backend != self.baseline.backend:
                package = BACKENDS[option.backend].package.name if option.backend in BACKENDS else option.backend
                by_package.setdefault(package, option)
        return list(by_package.values())

    @property
    def assumes_plain_weights(self) -> bool:
        return bool(self.recommended) and self.step_gain_is == "expected" and not self.follows_given_step

    @property
    def has_auto_node(self) -> bool:
        return {node.type for node in self.generation.kernel_nodes} == {"AttentionAuto"}

    @property
    def is_over_old_sdpa(self) -> bool:
        """The old tool did not measure ComfyUI's default, and its SDPA may be slower."""
        return self.result.is_old

    @property
    def lead(self) -> Option | None:
        return self.with_node or self.best

    @property
    def is_in_doubt(self) -> bool:
        cells = (row.cells[key] for row, key in self.doubtful_cells)
        return any(isinstance(cell, TimedCell) and not cell.is_steady for cell in cells)

    def node_facts(self) -> JsonDict | None:
        return {"backend": self.with_node.backend, "step_gain": self.with_node.step_gain} if self.with_node else None

    @property
    def follows_given_step(self) -> bool:
        """This is also false where attention alone would take longer than the step that was given."""
        given_s = (self.step_seconds or 0.0) * self.generation.steps
        return self.baseline.attention_s is not None and given_s > self.baseline.attention_s

    @property
    def step_gain_is(self) -> StepGain:
        if self.total_s is None:
            return "unknown"
        if self.is_over_old_sdpa:
            return "at_most"
        if self.follows_given_step:
            return "expected"
        if self.generation.weights == "gguf":  # unpacking them only adds to the rest of a step
            return "at_most"
        weights_mib = max(stage.weights_mib for stage in self.generation.stages)
        are_too_large = self.room_mib is not None and weights_mib > self.room_mib
        return "unknown" if are_too_large or self.generation.weights == "quantised" else "expected"

    @property
    def has_stand_in(self) -> bool:
        return self.baseline.backend != self.defaults.kernel and not self.generation.decider

    @property
    def lacks_default(self) -> bool:
        return self.baseline.status == "untested" or self.has_stand_in

    @property
    def default_is_sub_quadratic(self) -> bool:
        return default_is_sub_quadratic(self.result.env, self.defaults) and not self.generation.decider


def has_own_kernels(generation: Generation, comfyui: ComfyUI) -> bool:
    """Whether its checkpoint names a kernel for some layers, and that ComfyUI obeys."""
    return bool(generation.checkpoint_kernels) and comfyui.checkpoints_may_choose


def with_probes(
    advice: Advice, large_values: Mapping[str, CheckedCell | FailedCell], predicted_mib: dict[str, float]
) -> Advice:
    """Add what only a machine at hand can tell. It does not change the choice."""

    def probed(option: Option) -> Option:
        key = option.backend
        stressed = with_stress(option, [large_values[key]] if key in large_values else [])
        return dataclasses.replace(stressed, predicted_vram_mib=predicted_mib.get(key))

    return dataclasses.replace(
        advice,
        options=list(map(probed, advice.options)),
        baseline=probed(advice.baseline),
        best=advice.best and probed(advice.best),
        with_node=advice.with_node and probed(advice.with_node),
    )
