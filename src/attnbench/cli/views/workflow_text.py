"""What was read from a workflow."""

from ...base.text import one_line
from ...base.units import count_text
from ...catalogue.models.generation import size_text, workload_text
from ...workflows.local_files import shown_file_name
from ...workflows.reading import SamplerStage, WorkflowReading
from ...workflows.values import Unread
from .console import wrapped
from .notes import USE_THE_NODES


def _stage_text(stage: SamplerStage) -> str:
    fields, solver = stage.as_json(), stage.settings.sampling.solver
    parts = [fields["model"] or "an unknown model"]
    if stage.workloads:
        parts.append(workload_text(stage.workloads[0]))
    elif stage.settings.size is not None:
        parts.append(f"{fields['width']}x{fields['height']}" if fields["width"] else "size unknown")
        parts.append(fields["frames"] and f"{fields['frames']} frames")
    parts.append("steps unknown" if fields["steps"] is None else count_text(fields["steps"], "step"))
    parts.append("CFG unknown" if fields["cfg"] is None else f"CFG {fields['cfg']:g}")
    if solver.calls_per_step > 1 or (fields["cfg"] == 1 and len(stage.workloads) > 1):
        parts.append(f"{solver.calls_per_step * len(stage.workloads)} passes a step with this sampler")
    return f"{stage.settings.sampling.label}: {', '.join(filter(None, parts))}"


def _checkpoint_text(stage: SamplerStage, is_model_given: bool) -> str:
    chain = stage.settings.sampling.guider.chain
    if isinstance(chain.file_name, Unread):
        return ""
    text = f"Checkpoint {shown_file_name(chain.file_name)}"
    if stage.model and (is_model_given or not chain.checkpoint.model):
        text += f": taken as {stage.model.id}, as --model says"
    elif stage.model:
        text += f": {stage.model.id}, by its {'header' if chain.checkpoint.by_header else 'name'}"
    if chain.checkpoint.kernels:
        text += f". It names its own kernel: {', '.join(chain.checkpoint.kernels)}"
    return text


def reading_lines(reading: WorkflowReading) -> list[str]:
    facts = [*map(_stage_text, reading.stages)]
    facts += dict.fromkeys(_checkpoint_text(stage, reading.is_model_given) for stage in reading.stages)
    facts += [f"Input {name}: {size_text(size)}, from the file" for name, size in reading.inputs.items()]
    facts += [f"Attention node: {node.label}" for node in reading.kernel_nodes]
    facts += [f"{label} does not run, and is not counted" for label in reading.idle]
    return [one_line(f"Read from {reading.name}"), *(line for fact in facts if fact for line in wrapped(fact, "  "))]


def unknown_lines(reading: WorkflowReading) -> list[str]:
    sentences = [*reading.unknown, USE_THE_NODES] if reading.unknown else []
    return [line for sentence in sentences for line in wrapped(sentence)]
