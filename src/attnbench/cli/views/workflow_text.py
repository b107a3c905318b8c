"""What was read from a workflow."""

from ...base.text import JsonDict, one_line
from ...base.units import count_text
from ...catalogue.models.generation import Generation, size_text, workload_text
from ...workflows.local_files import shown_file_name
from ...workflows.reading import SamplerStage, WorkflowReading
from ...workflows.values import ModelOrigin, Unread
from .console import wrapped
from .notes import USE_THE_NODES, note_texts
from .wording import decider_sentence

_ORIGIN_TEXTS: dict[ModelOrigin, str] = {
    "header": "{}, by its header",
    "name": "{}, by its name",
    "guess": "guessed to be {}, from the nodes and folders around it",
    "option": "taken as {}, as --model says",
}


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
    assumed = f" (assumed: {', '.join(stage.assumed_values())})" if stage.settings.assumed else ""
    return f"{stage.settings.sampling.label}: {', '.join(filter(None, parts))}{assumed}"


def _checkpoint_text(stage: SamplerStage) -> str:
    chain = stage.chain
    if isinstance(chain.file_name, Unread):
        return ""
    text = f"Checkpoint {shown_file_name(chain.file_name)}"
    if stage.model:
        text += f": {_ORIGIN_TEXTS[stage.settings.sampling.model_origin].format(stage.model.id)}"
    if chain.checkpoint.kernels:
        text += f". It names its own kernel: {', '.join(chain.checkpoint.kernels)}"
    return text


def reading_lines(reading: WorkflowReading) -> list[str]:
    facts = [*map(_stage_text, reading.stages)]
    nodes = dict.fromkeys(node for stage in reading.stages for node in stage.chain.kernel_nodes)
    facts += dict.fromkeys(map(_checkpoint_text, reading.stages))
    facts += [f"Input {name}: {size_text(size)}, from the file" for name, size in reading.inputs.items()]
    facts += [f"Attention node: {node.label}" + (f", set to {node.value}" if node.value else "") for node in nodes]
    facts += [f"{label} does not run, and is not counted" for label in reading.idle]
    return [one_line(f"Read from {reading.name}"), *(line for fact in facts if fact for line in wrapped(fact, "  "))]


def unknown_lines(reading: WorkflowReading) -> list[str]:
    """Our nodes are no remedy for a model that they cannot reach."""
    deciders = [stage.set_in for stage in reading.stages if stage.set_in and stage.set_in.menu]
    sentences = [*reading.unknown, *dict.fromkeys(map(decider_sentence, deciders) if reading.missing else ())]
    if (reading.missing or reading.gaps) and not any(stage.chain.is_wrapped for stage in reading.stages):
        sentences.append(USE_THE_NODES)
    return [line for sentence in sentences for line in wrapped(sentence)]


def makers_advice(generation: Generation) -> JsonDict | None:
    """This is the answer where a loader offers only kernels of its own, as `advise --json` prints it."""
    node = generation.decider
    if not (node and node.menu and (value := node.menu.makers_choice)):
        return None
    is_kept, assumed = node.value == value, [note for note in generation.notes if note.kind == "assumed"]
    step = f"{'Keep' if is_kept else 'Set'} {node.menu.widget} = {value}."
    why = "attnbench cannot time that pack's kernels; by its makers' account, this one is the quickest."
    return {
        "workload": generation.title,
        "verdict": "keep_setting" if is_kept else "use_setting",
        **dict.fromkeys(("baseline", "best", "with_node", "predicted_step_s")),
        "advice": " ".join([*note_texts(assumed), decider_sentence(node), step, why]),
        "instructions": [] if is_kept else [step],
        "step_gain_is": "unknown",
        **{name: [] for name in ("options", "untested", "notes", "note_codes")},
    }
