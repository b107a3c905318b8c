"""From a workflow file to its stages, with all that could not be read or modelled."""

import dataclasses
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from ..base.errors import InputError
from ..base.text import JsonDict
from ..base.units import count_text
from ..catalogue.comfyui.widgets import KernelNode, deciding_node
from ..catalogue.models.generation import (
    Choices,
    Generation,
    Passes,
    refuse_unused_choices,
    resolve_workload,
    size_text,
    stages_of,
    text_tokens_with,
    usual_refs,
    workload_text,
)
from ..catalogue.models.record import Model, Size, Workload
from ..catalogue.notes import Note, noted
from .graph import Graph
from .local_files import LocalFiles, shown_file_name
from .overrides import Overrides, Settings, apply_overrides, assume_the_rest, settings_of
from .rules.record import Surroundings, not_modelled
from .source import read_graph
from .values import Conditioning, ModelChain, Schedule, Unread
from .walk import Reach, evaluate_nodes, find_reach

MAX_SAMPLERS = 64
_SUPPLIED_BY = {
    "model": ("The model", "--model NAME"),
    "size": ("The size", "--size WxH"),
    "frames": ("The number of frames", "--frames N"),
    "seconds": ("The length", "--seconds S"),
    "batch": ("The batch", "--batch N"),
    "refs": ("The size of a reference image", "--input-size WxH"),
    "steps": ("The number of steps", "--steps N"),
    "cfg": ("CFG", "--cfg X"),
}
_JSON_FIELDS = {"size": ("width", "height"), "refs": ()}
_OTHER_AREAS = (0.5, 2.0)


def _option_for(name: str, unread: Unread) -> str:
    return unread.option if unread.option and name == "size" else _SUPPLIED_BY[name][1]


def _scaled(workload: Workload, area: float, step: int) -> Workload:
    def scale(size: Size) -> Size:
        width, height = (side and max(2, round(side * area**0.5 / step)) * step for side in size)
        return width, height

    (width, height), refs = scale(workload.size), tuple(map(scale, workload.refs))
    return dataclasses.replace(workload, width=width, height=height, seconds=workload.seconds * area, refs=refs)


@dataclass(frozen=True)
class SamplerStage:
    settings: Settings
    ref_count: int
    workloads: list[Workload]  # the positive pass, then the negative one if that runs; empty if not known

    @property
    def model(self) -> Model | None:
        model = self.settings.sampling.model
        return model if isinstance(model, Model) else None

    @property
    def chain(self) -> ModelChain:
        return self.settings.sampling.guider.chain

    @property
    def set_in(self) -> KernelNode | None:
        return deciding_node(self.chain.kernel_nodes)

    @property
    def has_assumed_size(self) -> bool:
        return bool(self.settings.assumed.keys() & {"size", "frames", "seconds", "refs"})

    def assumed_values(self) -> Iterator[str]:
        fields = self.as_json()
        texts = {"model": f"the model {fields['model']}", "size": size_text((fields["width"], fields["height"]))}
        texts |= {"frames": f"{fields['frames']} frames", "seconds": f"{fields['seconds']} s", "batch": "batch 1"}
        texts |= {
            "refs": "references of the usual size",
            "steps": f"{fields['steps']} steps",
            "cfg": f"CFG {fields['cfg']}",
        }
        return (text for name, text in texts.items() if name in self.settings.assumed)

    def passes(self, area: float = 1) -> list[Passes]:
        """`area` scales an assumed size."""
        sampling, steps = self.settings.sampling, self.settings.steps
        if self.model is None or isinstance(steps, Unread) or not steps:
            return []
        count = sampling.solver.calls_per_step * steps
        if not isinstance(sampling.schedule, Schedule) or sampling.schedule.finishes:
            count = max(steps, count - sampling.solver.spared_calls)
        model, workloads = self.model, self.workloads
        if area != 1 and self.has_assumed_size:
            workloads = [_scaled(workload, area, model.pixel_step) for workload in workloads]
        if not self.chain.takes_patch_nodes and not self.set_in:
            model = dataclasses.replace(model, patchable=False)
        return [Passes(model, workload, count, workloads.count(workload)) for workload in workloads]

    def as_json(self) -> JsonDict:
        settings = self.settings
        width, height = settings.size if isinstance(settings.size, tuple) else (None, None)
        frames = self.workloads[0].frames or None if self.workloads else settings.frames
        fields: JsonDict = {"model": self.model and self.model.id, "width": width, "height": height, "frames": frames}
        fields |= {"seconds": settings.seconds, "batch": settings.batch}
        fields |= {"refs": None if settings.size is None else self.ref_count}
        fields |= {"steps": settings.steps, "cfg": settings.cfg}
        assumed = {one for name in settings.assumed for one in _JSON_FIELDS.get(name, (name,))}
        fields |= {
            "assumed": [name for name in fields if name in assumed],
            "set_in": self.set_in and self.set_in.as_json(),
        }
        return {name: None if isinstance(value, Unread) else value for name, value in fields.items()}

    def attention_work(self) -> float:
        stages = stages_of(self.passes(), lambda model: model.dtypes[0])
        return sum(case.flops * case.calls for stage in stages for case in stage.cases)


@dataclass
class WorkflowReading:
    name: str
    stages: list[SamplerStage] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)  # these say why a sampler has no answer
    gaps: list[str] = field(default_factory=list)  # there is an answer, but it leaves these out
    notes: list[Note] = field(default_factory=list)
    inputs: dict[str, Size] = field(default_factory=dict)  # these sizes were read from the files
    idle: list[str] = field(default_factory=list)  # samplers that do not run

    @property
    def has_answer(self) -> bool:
        return any(stage.workloads for stage in self.stages)

    @property
    def unknown(self) -> list[str]:
        unread = (
            f"{_SUPPLIED_BY[name][0]} is {'a guess' if name == 'model' else 'assumed'}: {why.reason}. "
            f"{_option_for(name, why)} sets it."
            for stage in self.stages
            for name, why in stage.settings.assumed.items()
        )
        return list(dict.fromkeys([*self.missing, *unread, *self.gaps]))

    def as_json(self) -> JsonDict:
        return {"stages": [stage.as_json() for stage in self.stages], "unknown": self.unknown}

    def _answered_stages(self) -> list[SamplerStage]:
        """An answer holds only for samplers whose kernel is set alike. The heaviest of those get it."""
        groups: dict[object, list[SamplerStage]] = {}
        for stage in filter(lambda stage: stage.workloads, self.stages):
            node = stage.set_in
            groups.setdefault((node.type, node.value) if node and node.menu else None, []).append(stage)
        return max(groups.values(), key=lambda stages: sum(stage.attention_work() for stage in stages))

    def _leading_notes(self, answered: list[SamplerStage]) -> Iterator[Note]:
        for is_known in (False, True):
            others = [stage for stage in self.stages if stage not in answered and bool(stage.workloads) == is_known]
            if others:
                yield noted(
                    "set_elsewhere" if is_known else "unread_sampler",
                    " and ".join(stage.settings.sampling.label for stage in others),
                )
        if values := dict.fromkeys(text for stage in answered for text in stage.assumed_values()):
            options = (_option_for(*pair).split()[0] for stage in answered for pair in stage.settings.assumed.items())
            yield noted("assumed", ", ".join(values), ", ".join(dict.fromkeys(options)))

    def generation(self, dtype_of: Callable[[Model], str], area: float = 1) -> Generation:
        stages = self._answered_stages()
        passes = [one for stage in stages for one in stage.passes(area)]
        steps = sum(stage.settings.steps for stage in stages if isinstance(stage.settings.steps, int))
        kinds = (f"{one.model.id}, {workload_text(one.workload)}, {dtype_of(one.model)}" for one in passes)
        first, *others = dict.fromkeys(kinds)
        models = first + (f", and {count_text(len(others), 'more stage')}" if others else "")
        chains = [stage.chain for stage in stages]
        weights, own_kernels = {chain.weights for chain in chains}, [chain.checkpoint.kernels for chain in chains]
        named = tuple(dict.fromkeys(kernel for kernels in own_kernels for kernel in kernels or ()))
        is_in_doubt = area == 1 and any(stage.has_assumed_size for stage in stages)
        return Generation(
            f"{self.name}: {models}, {count_text(steps, 'step')}",
            stages_of(passes, dtype_of),
            steps,
            [*self._leading_notes(stages), *self.notes],
            gaps=tuple(self.gaps),
            kernel_nodes=tuple(dict.fromkeys(node for chain in chains for node in chain.kernel_nodes)),
            checkpoint_kernels=named or (None if None in own_kernels else ()),
            weights="quantised" if "quantised" in weights else "gguf" if "gguf" in weights else "16-bit",
            takes_auto=not any(chain.is_compiled or chain.is_wrapped for chain in chains),
            other_sizes=tuple(self.generation(dtype_of, other) for other in _OTHER_AREAS if is_in_doubt),
        )


class _StageReader:
    """Reads the stage of a sampler whose model is known."""

    def __init__(self, settings: Settings, model: Model, options: Overrides, reading: WorkflowReading) -> None:
        self._settings, self._model, self._options, self._reading = settings, model, options, reading
        self._latent = settings.sampling.latent

    def _refs(self, conditioning: Conditioning) -> tuple[Size, ...]:
        model, size, refs = self._model, self._settings.size, conditioning.refs
        if model.refs_need_method and not conditioning.has_ref_method:
            refs = ()
        if refs and (not model.takes_refs or (model.default.frames and not model.picture_text)):
            self._reading.gaps.append(not_modelled(f"A reference image for {model.id}"))
            refs = ()
        # A video's keyframes and guides follow its size, also when an option changes that.
        found = [size if model.default.frames and ref == self._latent.size else ref for ref in refs]
        found += [size] * self._latent.guides
        count = self._options.refs if self._options.refs is not None and model.takes_refs else len(found)
        read = [ref for ref in found if isinstance(ref, tuple)]
        if (unread := next((ref for ref in found if isinstance(ref, Unread)), None)) and self._options.refs is None:
            self._settings.assumed["refs"] = unread
        usual = usual_refs(self._options.refs or 1, model, size if isinstance(size, tuple) else None)[0]
        return (*read, *[usual] * count)[:count]

    def _controls(self, conditioning: Conditioning) -> float:
        total, model_id = 0.0, self._model.id
        for file_name, share in conditioning.controls:
            name = shown_file_name(file_name)
            for pattern, size in self._model.controlnets:
                if re.search(pattern, name.lower()):
                    total += share * size
                    self._reading.notes.append(noted("usual_controlnet", name, model_id))
                    break
            else:
                self._reading.gaps.append(not_modelled(f"The ControlNet {name}"))
        return total

    def _workload(self, conditioning: Conditioning, refs: tuple[Size, ...]) -> Workload:
        model, options = self._model, self._options
        text = options.text
        if text is None and (options.refs is None or not model.takes_refs):
            text = text_tokens_with(model, ()) + conditioning.picture_text
        read = {name: getattr(self._settings, name) for name in ("size", "frames", "seconds", "batch")}
        workload, notes = resolve_workload(model, Choices(**read, text=text, refs=refs))
        self._reading.notes += notes
        return dataclasses.replace(
            workload,
            soft_refs=bool(self._latent.soft_guides),
            vision=conditioning.vision_pictures * model.vision_tokens,
            controls=self._controls(conditioning),
            fps=conditioning.fps,
        )

    def stage(self) -> SamplerStage:
        settings, reading, guider = self._settings, self._reading, self._settings.sampling.guider
        sides = [guider.positive]
        if settings.cfg != 1 or (settings.sampling.solver.needs_negative and guider.negative):
            # One ControlNet applied to the positive prompt alone serves both passes.
            negative = guider.negative or guider.positive
            sides.append(dataclasses.replace(negative, controls=negative.controls or guider.positive.controls))
        all_refs = list(map(self._refs, sides))
        reading.gaps += [gap for side in sides for gap in side.gaps]
        if self._latent.soft_guides and self._model.takes_refs:
            reading.notes.append(noted("soft_guides", "; ".join(self._latent.soft_guides[:3])))
        workloads: list[Workload] = []
        try:
            workloads = list(map(self._workload, sides, all_refs))
        except InputError as error:
            reading.missing.append(f"{settings.sampling.label} has a value that cannot be used. {error}")
        return SamplerStage(settings, len(all_refs[0]), workloads)


def _stage_of(settings: Settings, options: Overrides, reading: WorkflowReading) -> SamplerStage:
    sampling = settings.sampling
    if isinstance(sampling.model, Unread):
        reading.missing.append(
            f"The model is not known: {sampling.model.reason}. "
            "Give --model NAME only if it is a version of one that `shapes` lists, such as sdxl."
        )
        return SamplerStage(settings, len(sampling.guider.positive.refs), [])
    if sampling.model_origin == "guess":
        settings.assumed["model"] = Unread(f"it is told from the nodes and folders around {sampling.label}")
    stage = _StageReader(settings, sampling.model, options, reading).stage()
    reading.gaps += [*sampling.guider.chain.gaps, *sampling.solver.gaps, *sampling.latent.gaps]
    return stage


def _evaluated(graph: Graph, world: Surroundings) -> Reach:
    reach = find_reach(evaluate_nodes(graph.values(), world))
    if len(reach.samplers) > MAX_SAMPLERS:
        raise InputError(f"that workflow has more than the limit of {MAX_SAMPLERS} samplers. Mute some, and save it.")
    return reach


def _refuse_unused_options(all_settings: list[Settings], options: Overrides) -> None:
    models = [settings.sampling.model for settings in all_settings]
    if models and not any(isinstance(model, Unread) for model in models):
        refs = ((1, 1),) if options.refs else None
        choices = Choices(options.size, options.frames, options.seconds, refs=refs)
        refuse_unused_choices([model for model in models if isinstance(model, Model)], choices)


def read_workflow(path: Path, options: Overrides, comfyui: Path | None = None) -> WorkflowReading:
    graph, world = read_graph(path), Surroundings(LocalFiles(path, comfyui), options.input_size, options.model)
    reach = _evaluated(graph, world)
    if options.model and all(world.samplings[key].model_origin != "option" for key in reach.samplers):
        world.model_wins = True
        reach = _evaluated(graph, world)
    reading = WorkflowReading(path.name, gaps=reach.gaps, idle=reach.idle)
    reading.inputs = dict(found for key, found in world.inputs_read.items() if key in reach.feeding)
    all_settings = [settings_of(world.samplings[key]) for key in reach.samplers]
    reading.idle += [settings.sampling.label for settings in all_settings if settings.steps == 0]
    all_settings = [settings for settings in all_settings if settings.steps != 0]
    if not all_settings:
        reading.missing.append("No sampler that attnbench can find runs in it.")
    _refuse_unused_options(all_settings, options)
    reading.gaps += apply_overrides(all_settings, options)
    assume_the_rest(all_settings)
    reading.stages = [_stage_of(settings, options, reading) for settings in all_settings]
    lengths = " or ".join(dict.fromkeys(str(stage.workloads[0].text) for stage in reading.stages if stage.workloads))
    if lengths and options.text is None:
        reading.notes.append(noted("text_assumed", lengths))
    reading.gaps, reading.notes = list(dict.fromkeys(reading.gaps)), list(dict.fromkeys(reading.notes))
    return reading
