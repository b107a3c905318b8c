"""From what the user typed to the cases of one generation."""

import dataclasses
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from ...base.errors import InputError
from ...base.units import MIB, count_text
from ..case import Case, checked_case
from ..comfyui.widgets import KernelNode, deciding_node
from ..notes import Note, noted
from .record import MEGAPIXEL, Model, ModelCall, Size, Workload

MAX_SIDE = 16384  # ComfyUI's limit, for pixels and for frames
MAX_SECONDS = 1000
MAX_BATCH = 4096
MAX_REFS = 64

# How a checkpoint stores them. They are taken to be 16-bit unless a workflow says otherwise.
Weights = Literal["16-bit", "gguf", "quantised"]


@dataclass(frozen=True)
class Stage:
    """Steps at one size. Each case's `calls`, and the work outside attention, count all of those steps."""

    cases: list[Case]
    other_flops: float = 0.0  # 0 where the model's size is not known
    other_operations: int = 0
    calls_per_launch: int = 1
    weights_mib: float = 0.0  # the least that its model takes in 16 bits


@dataclass(frozen=True)
class SeenPace:
    """What a capture saw of a generation."""

    step_seconds: float
    gpu: str
    attention: str  # the name of ComfyUI's function; "other" where a node or the checkpoint chose the kernel


@dataclass(frozen=True)
class Generation:
    title: str
    stages: list[Stage]
    steps: int  # 0 where it is not known
    notes: list[Note]
    seen: SeenPace | None = None
    gaps: tuple[str, ...] = ()  # what is left out of it
    kernel_nodes: tuple[KernelNode, ...] = ()
    # Its checkpoints name these; None means that a header was not read.
    checkpoint_kernels: tuple[str, ...] | None = None
    weights: Weights = "16-bit"
    takes_auto: bool = True  # Attention Auto serves neither a compiled model nor a wrapper's
    other_sizes: tuple["Generation", ...] = ()  # where its size is assumed: it at half and at twice the pixels

    @property
    def decider(self) -> KernelNode | None:
        """The node that chooses the kernel, if it has a widget for that."""
        node = deciding_node(self.kernel_nodes)
        return node if node and node.menu else None

    @property
    def cases(self) -> list[Case]:
        return [case for stage in self.stages for case in stage.cases]


@dataclass(frozen=True)
class Passes:
    """The forward passes of one model at one size."""

    model: Model
    workload: Workload
    count: int
    per_step: int = 1  # 2 where a step has a negative pass of the same size


@dataclass(frozen=True)
class Choices:
    """A workload as a user or a workflow gives it. None leaves the model's default."""

    size: Size | None = None
    frames: int | None = None
    seconds: float | None = None
    text: int | None = None
    batch: int | None = None
    refs: tuple[Size, ...] | None = None


def parse_size(text: str, option: str) -> Size:
    match = re.fullmatch(r"\s*([0-9]{1,9})\s*[xX\u00d7*]\s*([0-9]{1,9})\s*", text)
    if not match or not int(match[1]) * int(match[2]):
        raise InputError(f"{option} {text[:40]!r} is not WIDTHxHEIGHT. Example: {option} 1280x720")
    return int(match[1]), int(match[2])


def size_text(size: Size) -> str:
    return f"{size[0]}x{size[1]}"


def snapped_size(size: Size, step: int) -> Size:
    return size[0] // step * step, size[1] // step * step


def _checked_size(size: Size, model: Model, notes: list[Note]) -> Size:
    smallest = 2 * model.pixel_step
    if min(size) < smallest or max(size) > MAX_SIDE:
        raise InputError(f"--size {size_text(size)}: each side must be from {smallest} to {MAX_SIDE} for {model.id}.")
    if (snapped := snapped_size(size, model.pixel_step)) != size:
        notes.append(noted("size_snapped", size_text(size), size_text(snapped), model.id, model.pixel_step))
    return size


def _snap_frames(frames: int, model: Model, notes: list[Note]) -> int:
    if not 1 <= frames <= MAX_SIDE:
        raise InputError(f"--frames must be from 1 to {MAX_SIDE}, not {frames}.")
    excess = (frames - model.first_frames) % model.frame_step
    if not excess:
        return frames
    snapped = frames - excess + (model.frame_step if model.frames_round_up else 0)
    notes.append(noted("frames_snapped", frames, snapped, model.id, model.frame_step, model.first_frames))
    # Formulas round down by themselves, and LTX sizes its audio by the frames asked for.
    return snapped if model.frames_round_up else frames


def refuse_unused_choices(models: Sequence[Model], choices: Choices) -> None:
    """An option that none of these models can use is an error."""
    options = {
        "--size": (choices.size, any(model.default.width for model in models)),
        "--frames": (choices.frames, any(model.default.frames for model in models)),
        "--seconds": (choices.seconds, any(model.default.seconds for model in models)),
        "--refs": (choices.refs or None, any(model.takes_refs for model in models)),
    }
    for option, (given, is_used) in options.items():
        if given is not None and not is_used:
            usable = ", ".join(name for name, (_, is_usable) in options.items() if is_usable)
            message = f"{models[0].id} has no use for {option}. It takes {usable} and --text-tokens."
            if option == "--refs" and models[0].default.frames:
                remedy = f"use {models[0].id}-i2v" if models[0].vision_tokens else "drop it, as its calls are the same"
                message += f" For image-to-video, {remedy}."
            raise InputError(message)


def usual_refs(count: int, model: Model, size: Size | None) -> tuple[Size, ...]:
    """ComfyUI scales a video's references to its frames, and its templates scale a picture's to a megapixel."""
    if count > MAX_REFS:
        raise InputError(f"--refs must be from 0 to {MAX_REFS}, not {count}.")
    return ((size or model.default.size) if model.default.frames else MEGAPIXEL,) * count


def text_tokens_with(model: Model, pictures: Sequence[Size]) -> int:
    """Count its usual text tokens when its text encoder sees these pictures."""
    if model.picture_text is None:
        return model.default.text
    without = model.default.text - sum(map(model.picture_text, model.default.refs))
    return without + sum(map(model.picture_text, pictures))


def resolve_workload(model: Model, choices: Choices) -> tuple[Workload, list[Note]]:
    """The model's default workload with those choices, and a note for each one that was snapped."""
    usual = model.default
    notes: list[Note] = []
    width, height = usual.size if choices.size is None else _checked_size(choices.size, model, notes)
    frames = usual.frames if choices.frames is None else _snap_frames(choices.frames, model, notes)
    if choices.seconds is not None and not 1 <= choices.seconds <= MAX_SECONDS:
        raise InputError(f"--seconds must be from 1 to {MAX_SECONDS}, not {choices.seconds:g}.")
    batch, most = choices.batch or 1, MAX_BATCH if model.takes_batch else 1
    if batch > most:
        raise InputError(f"--batch {batch}: ComfyUI runs {model.id} with a batch of {most} at most.")
    refs = usual.refs if choices.refs is None else choices.refs
    text = choices.text or text_tokens_with(model, refs)
    if not model.observed:
        notes.append(noted("source_only", model.id))
    seconds = choices.seconds or usual.seconds
    return Workload(width, height, frames, seconds, text, batch, refs, vision=usual.vision), notes


def _extent_text(workload: Workload) -> str:
    if workload.seconds:
        return f"{workload.seconds:g} s"
    return size_text(workload.size) + (f", {workload.frames} frames" if workload.frames else "")


def workload_text(workload: Workload) -> str:
    parts = [_extent_text(workload)]
    if workload.batch > 1:
        parts.append(f"batch {workload.batch}")
    if workload.refs:
        sizes = " and ".join(dict.fromkeys(map(size_text, workload.refs)))
        parts.append(f"{count_text(len(workload.refs), 'reference')} of {sizes}")
    if workload.vision:
        parts.append("from an image")
    if workload.controls:
        parts.append("with ControlNet")
    return ", ".join(parts)


def _case_of(call: ModelCall, model: Model, workload: Workload, passes: int, dtype: str) -> Case:
    case = Case(
        workload.batch,
        call.heads,
        call.q_len,
        call.head_dim,
        f"[{model.name}] {call.role} {_extent_text(workload)} {dtype}",
        dtype,
        kv_len=call.kv_len,
        kv_heads=call.kv_heads,
        mask="window" if call.masked else "",
        layout=call.layout,
        merge_heads=True,
        model=model.id,
        calls=call.calls * passes,
        low_precision=model.low_precision and call.low_precision,
        patchable=model.patchable and call.patchable,
    )
    if call.mask_per_key:
        case = dataclasses.replace(case, mask="padding", mask_dtype="additive", mask_shape=(1, 1, 1, call.kv_len))
    if call.masked and call.kv_heads:
        # Few kernels take both, and ComfyUI repeats the keys rather than fall to the slowest one.
        case = dataclasses.replace(case, kv_heads=0, layout="HND:nhd/hnd/hnd")
    return checked_case(case)


def model_cases(model: Model, workload: Workload, passes: int = 1, dtype: str | None = None) -> list[Case]:
    return [_case_of(call, model, workload, passes, dtype or model.dtypes[0]) for call in model.formula(workload)]


def retyped(case: Case, dtype: str) -> Case:
    """Give one of `model_cases` another dtype."""
    return dataclasses.replace(case, dtype=dtype, label=case.label.removesuffix(case.dtype) + dtype)


def _stage(passes: Passes, dtype: str) -> Stage:
    model, workload = passes.model, passes.workload
    cases = model_cases(model, workload, passes.count, dtype)
    # A ControlNet copies some of the model's blocks, and so adds to the rest as it adds to the calls.
    own_calls = sum(call.calls for call in model.formula(dataclasses.replace(workload, controls=0)))
    whole_passes = sum(case.calls for case in cases) / own_calls
    together = passes.per_step if model.batches_cfg else 1
    flops = 2e9 * model.bulk.billion_weights * workload.batch * max(case.seq for case in cases)
    operations = int(model.bulk.operations * whole_passes) // together
    return Stage(cases, flops * whole_passes, operations, together, 2e9 * model.bulk.billion_weights / MIB)


def stages_of(all_passes: Sequence[Passes], dtype_of: Callable[[Model], str]) -> list[Stage]:
    """Passes at one size are one stage, so that their calls are measured once."""
    counts: dict[Passes, int] = {}
    for passes in all_passes:
        alike = dataclasses.replace(passes, count=0)
        counts[alike] = counts.get(alike, 0) + passes.count
    return [_stage(dataclasses.replace(one, count=count), dtype_of(one.model)) for one, count in counts.items()]


def plan_generation(
    model: Model, workload: Workload, dtype: str, steps: int | None = None, cfg: float | None = None
) -> Generation:
    guidance = model.cfg if cfg is None else cfg
    per_step = 1 if guidance == 1 else 2
    total_steps = steps or model.steps
    half_steps = 0 if steps else model.half_size_steps
    passes, notes = [Passes(model, workload, (total_steps - half_steps) * per_step, per_step)], []
    if half_steps:
        width, height = (max(side // 2, model.pixel_step) for side in workload.size)
        half = dataclasses.replace(workload, width=width, height=height, refs=((width, height),) * len(workload.refs))
        passes.append(Passes(model, half, half_steps * per_step, per_step))
        notes.append(noted("half_size_steps", half_steps))
    title = f"{model.id}, {workload_text(workload)}, {count_text(total_steps, 'step')}, CFG {guidance:g}, {dtype}"
    return Generation(title, stages_of(passes, lambda _: dtype), total_steps, notes)
