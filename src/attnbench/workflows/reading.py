"""From a workflow file to its stages, with all that could not be read or modelled."""

import dataclasses
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ..base.errors import InputError
from ..base.text import JsonDict
from ..base.units import count_text
from ..catalogue.models.generation import (
    Choices,
    Generation,
    KernelNode,
    Passes,
    refuse_unused_choices,
    resolve_workload,
    stages_of,
    text_tokens_with,
    usual_refs,
    workload_text,
)
from ..catalogue.models.record import Model, Size, Workload
from ..catalogue.notes import Note, noted
from .graph import Graph
from .local_files import LocalFiles, shown_file_name
from .overrides import Overrides, Settings, apply_overrides, settings_of
from .rules.record import Surroundings, not_modelled
from .source import read_graph
from .values import Conditioning, Schedule, Unread
from .walk import Reach, evaluate_nodes, find_reach

MAX_SAMPLERS = 64
_SUPPLIED_BY = {
    "model": ("The model", "--model NAME only if it is a version of one that `shapes` lists, such as sdxl"),
    "size": ("The size", "--size WxH"),
    "frames": ("The number of frames", "--frames N"),
    "seconds": ("The length", "--seconds S"),
    "batch": ("The batch", "--batch N"),
    "refs": ("The size of a reference image", "--refs N"),
    "steps": ("The number of steps", "--steps N"),
    "cfg": ("CFG", "--cfg X"),
}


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
    def passes(self) -> list[Passes]:
        sampling, steps = self.settings.sampling, self.settings.steps
        if self.model is None or isinstance(steps, Unread) or not steps:
            return []
        count = sampling.solver.calls_per_step * steps
        if not isinstance(sampling.schedule, Schedule) or sampling.schedule.finishes:
            count = max(steps, count - sampling.solver.spared_calls)
        return [Passes(self.model, workload, count, self.workloads.count(workload)) for workload in self.workloads]

    def as_json(self) -> JsonDict:
        settings = self.settings
        width, height = settings.size if isinstance(settings.size, tuple) else (None, None)
        frames = self.workloads[0].frames or None if self.workloads else settings.frames
        fields: JsonDict = {"model": self.model and self.model.id, "width": width, "height": height, "frames": frames}
        fields |= {"seconds": settings.seconds, "batch": settings.batch}
        fields |= {"refs": None if settings.size is None else self.ref_count}
        fields |= {"steps": settings.steps, "cfg": settings.cfg}
        return {name: None if isinstance(value, Unread) else value for name, value in fields.items()}


@dataclass
class WorkflowReading:
    name: str
    stages: list[SamplerStage] = field(default_factory=list)
    missing: dict[str, str] = field(default_factory=dict)  # a sentence, and the value that it is about
    gaps: list[str] = field(default_factory=list)  # there is an answer, but it leaves these out
    notes: list[Note] = field(default_factory=list)
    inputs: dict[str, Size] = field(default_factory=dict)  # these sizes were read from the files
    idle: list[str] = field(default_factory=list)  # samplers that do not run
    is_model_given: bool = False

    @property
    def unknown(self) -> list[str]:
        return [*self.missing, *self.gaps]

    @property
    def kernel_nodes(self) -> tuple[KernelNode, ...]:
        chains = (stage.settings.sampling.guider.chain for stage in self.stages)
        return tuple(dict.fromkeys(node for chain in chains for node in chain.kernel_nodes))

    @property
    def checkpoint_kernels(self) -> tuple[str, ...] | None:
        found = [stage.settings.sampling.guider.chain.checkpoint.kernels for stage in self.stages]
        named = tuple(dict.fromkeys(kernel for kernels in found for kernel in kernels or ()))
        return named or (None if None in found else ())

    def lacks(self, name: str, unread: Unread) -> None:
        what, option = _SUPPLIED_BY[name]
        if unread.option and name in ("size", "refs"):
            what, option = "The size", unread.option
        self.missing[f"{what} is not known: {unread.reason}. Give {option}."] = name

    def as_json(self) -> JsonDict:
        return {"stages": [stage.as_json() for stage in self.stages], "unknown": self.unknown}

    def generation(self, dtype_of: Callable[[Model], str]) -> Generation:
        passes = [one for stage in self.stages for one in stage.passes]
        steps = sum(stage.settings.steps for stage in self.stages if isinstance(stage.settings.steps, int))
        kinds = (f"{one.model.id}, {workload_text(one.workload)}, {dtype_of(one.model)}" for one in passes)
        first, *others = dict.fromkeys(kinds)
        models = first + (f", and {count_text(len(others), 'more stage')}" if others else "")
        chains = [stage.settings.sampling.guider.chain for stage in self.stages]
        weights = {chain.weights for chain in chains}
        return Generation(
            f"{self.name}: {models}, {count_text(steps, 'step')}",
            stages_of(passes, dtype_of),
            steps,
            self.notes,
            gaps=tuple(self.gaps),
            kernel_nodes=self.kernel_nodes,
            checkpoint_kernels=self.checkpoint_kernels,
            weights="quantised" if "quantised" in weights else "gguf" if "gguf" in weights else "16-bit",
            is_compiled=any(chain.is_compiled for chain in chains),
        )


class _StageReader:
    """Reads the stage of a sampler whose model is known."""

    def __init__(self, settings: Settings, model: Model, options: Overrides, reading: WorkflowReading) -> None:
        self._settings, self._model, self._options, self._reading = settings, model, options, reading
        self._latent = settings.sampling.latent

    def _refs(self, conditioning: Conditioning) -> Sequence[Size | Unread | None]:
        model, size, refs = self._model, self._settings.size, conditioning.refs
        if model.refs_need_method and not conditioning.has_ref_method:
            refs = ()
        if refs and (not model.takes_refs or (model.default.frames and not model.picture_text)):
            self._reading.gaps.append(not_modelled(f"A reference image for {model.id}"))
            refs = ()
        # A video's keyframes and guides follow its size, also when an option changes that.
        found = [size if model.default.frames and ref == self._latent.size else ref for ref in refs]
        found += [size] * self._latent.guides
        if self._options.refs is None or not model.takes_refs:
            return found
        usual = usual_refs(self._options.refs, model, size if isinstance(size, tuple) else None)
        return [*(ref for ref in found if isinstance(ref, tuple)), *usual][: self._options.refs]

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
            soft_refs=self._latent.soft_guides,
            vision=conditioning.vision_pictures * model.vision_tokens,
            controls=self._controls(conditioning),
            fps=conditioning.fps,
        )

    def stage(self) -> SamplerStage:
        settings, reading, guider = self._settings, self._reading, self._settings.sampling.guider
        if isinstance(settings.batch, Unread) and isinstance(self._latent.size, Unread):
            settings.batch = 1
            reading.notes.append(noted("batch_assumed"))
        sides = [guider.positive]
        if settings.cfg != 1 or (settings.sampling.solver.needs_negative and guider.negative):
            # One ControlNet applied to the positive prompt alone serves both passes.
            negative = guider.negative or guider.positive
            sides.append(dataclasses.replace(negative, controls=negative.controls or guider.positive.controls))
        all_refs = [self._refs(side) for side in sides]
        needed = [(name, getattr(settings, name)) for name in ("size", "frames", "seconds", "batch")]
        follows_size = settings.size if self._model.default.frames else None
        needed += [("refs", ref) for refs in all_refs for ref in refs if ref is not follows_size]
        lacking = [(name, value) for name, value in needed if isinstance(value, Unread)]
        for name, unread in lacking:
            reading.lacks(name, unread)
        reading.gaps += [gap for side in sides for gap in side.gaps]
        sizes = [tuple(ref for ref in refs if isinstance(ref, tuple)) for refs in all_refs]
        workloads: list[Workload] = []
        try:
            workloads = [] if lacking else list(map(self._workload, sides, sizes))
        except InputError as error:
            reading.missing[f"{settings.sampling.label} has a value that cannot be used. {error}"] = "size"
        return SamplerStage(settings, len(all_refs[0]), workloads)


def _stage_of(settings: Settings, options: Overrides, reading: WorkflowReading) -> SamplerStage:
    sampling = settings.sampling
    if isinstance(sampling.model, Unread):
        reading.lacks("model", sampling.model)
        return SamplerStage(settings, len(sampling.guider.positive.refs), [])
    stage = _StageReader(settings, sampling.model, options, reading).stage()
    for name in ("steps", "cfg"):
        if isinstance(value := getattr(settings, name), Unread):
            reading.lacks(name, value)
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
    if options.model and all(world.samplings[key].guider.chain.checkpoint.model for key in reach.samplers):
        world.model_wins = True
        reach = _evaluated(graph, world)
    reading = WorkflowReading(path.name, gaps=reach.gaps, idle=reach.idle, is_model_given=world.model_wins)
    reading.inputs = dict(found for key, found in world.inputs_read.items() if key in reach.feeding)
    all_settings = [settings_of(world.samplings[key]) for key in reach.samplers]
    reading.idle += [settings.sampling.label for settings in all_settings if settings.steps == 0]
    all_settings = [settings for settings in all_settings if settings.steps != 0]
    if not all_settings:
        reading.missing["No sampler that attnbench can read runs in it: it reads KSampler and SamplerCustom."] = "model"
    _refuse_unused_options(all_settings, options)
    reading.gaps += apply_overrides(all_settings, options)
    reading.stages = [_stage_of(settings, options, reading) for settings in all_settings]
    lengths = " or ".join(dict.fromkeys(str(stage.workloads[0].text) for stage in reading.stages if stage.workloads))
    if lengths and options.text is None:
        reading.notes.append(noted("text_assumed", lengths))
    reading.gaps, reading.notes = list(dict.fromkeys(reading.gaps)), list(dict.fromkeys(reading.notes))
    return reading
