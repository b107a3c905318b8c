"""Applying every rule to a graph, and finding which samplers ComfyUI would run."""

import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from ..catalogue.models.families import Clue, clues_in
from .graph import GraphNode, Wire
from .rules.any_node import any_nodes_output, sampler_widget_names, video_widget_names
from .rules.conditioning import CONDITIONING_RULES
from .rules.latents import LATENT_RULES
from .rules.models import MODEL_RULES
from .rules.numbers import NUMBER_RULES, chosen_input
from .rules.pictures import PICTURE_RULES, RESIZE_WIDGETS
from .rules.record import MODEL_FILE, NodeInputs, Surroundings, not_modelled
from .rules.samplers import SAMPLER_RULES
from .values import Unread, attempt

NODE_RULES = NUMBER_RULES | PICTURE_RULES | LATENT_RULES | CONDITIONING_RULES | MODEL_RULES | SAMPLER_RULES
_OUTPUT_NODE = re.compile(r"(?i)save|preview|videocombine|compare")
_REPEATING_NODE = re.compile(r"Loop|(?<!From)List|Rebatch")
_PROMPT_INPUTS = {"positive", "text_embeds", "image_embeds"}
_CARRIES_CLUES = re.compile(r"(?i)model|clip$|t5|vae|control_net|cond|pos|neg|latent|samples|embeds|guider|sigmas")
# These need no rule, but the editor saves their widgets without names.
_WIDGET_NAMES = {
    "WanVideoSampler": "steps cfg _ _ _ _ _ _ denoise_strength _ _ start_step end_step",
    "WanVideoSamplerv2": "cfg",
    "WanVideoSchedulerv2": "_ steps _ start_step end_step",
    **dict.fromkeys(("WanVideoEmptyEmbeds", "WanVideoImageToVideoEncode", "WanVideoVACEEncode"), "width height length"),
    "HyVideoSampler": "width height length steps",
    "LTXAddVideoICLoRAGuideAdvanced": "_ _ _ _ _ _ _ attention_strength",
}


def widget_names_of(node_type: str, values: Sequence[object], saved_names: Sequence[str]) -> list[str]:
    if node_type not in NODE_RULES:
        known_names = [*saved_names] or _WIDGET_NAMES.get(node_type, "").split()
        return known_names or sampler_widget_names(node_type, values) or video_widget_names(node_type, values)
    names = NODE_RULES[node_type].widgets
    if node_type == "ResizeImageMaskNode" and values:
        return [*names, *(f"resize_type.{name}" for name in RESIZE_WIDGETS.get(str(values[0]), "").split())]
    return names


def _outputs_of(inputs: NodeInputs) -> object:
    """Any value but a list stands for every output."""
    rule = NODE_RULES.get(inputs.node.type)
    try:
        return list(rule.evaluate(inputs)) if rule else any_nodes_output(inputs)
    except Unread as unread:
        return unread
    except (ArithmeticError, ValueError):  # such as a side of 0
        return Unread(f"the values of {inputs.label} give no result")


def _clues_of(inputs: NodeInputs, evaluated: Mapping[str, NodeInputs]) -> frozenset[Clue]:
    """They follow the model, its prompts and its latent, but not pictures, nor what an earlier sampler made."""
    node, texts = inputs.node, inputs.texts().values()
    clues = clues_in("node", node.type)
    if re.search(r"(?i)(clip|textencoder)_?loader", node.type):
        clues |= clues_in("encoder", " ".join(text[:100] for text in texts if text not in ("default", "cpu")))
    for text in texts:
        if MODEL_FILE.fullmatch(text) or re.fullmatch(r"[0-9]{3,4} ?x ?[0-9]{3,4}|SD ?(XL|1|1\.?5)", text):
            clues |= clues_in("file", text)
    pipes = inputs.linked("pipe")
    wires = [wire for name, wire in node.wires.items() if name in pipes or _CARRIES_CLUES.search(name)]
    return clues.union(*(evaluated[w.node].clues for w in wires if pipes or w.node not in inputs.world.samplings))


def evaluate_nodes(nodes: Iterable[GraphNode], world: Surroundings) -> dict[str, NodeInputs]:
    """`nodes` are in running order. The samplers among them end up in `world`."""
    outputs: dict[str, object] = {}
    evaluated: dict[str, NodeInputs] = {}

    def value_of(given: object) -> object:
        if not isinstance(given, Wire):
            return given
        found = outputs[given.node]
        if not isinstance(found, list):
            return found
        if 0 <= given.slot < len(found):
            return found[given.slot]
        return Unread(f"it comes from an output of {evaluated[given.node].label} that attnbench cannot read")

    for node in nodes:
        inputs = NodeInputs(node, {name: value_of(given) for name, given in node.inputs.items()}, world)
        inputs.clues, evaluated[node.id] = _clues_of(inputs, evaluated), inputs
        outputs[node.id] = _outputs_of(inputs)
    return evaluated


@dataclass(frozen=True)
class Reach:
    samplers: list[str]  # ids, in running order
    idle: list[str]  # labels of those that do not run
    gaps: list[str]
    feeding: set[str]  # the nodes that those samplers need


def _needed(nodes: Mapping[str, NodeInputs], ends: Iterable[str], passes_doubtful_switches: bool) -> set[str]:
    needed = set(ends)
    for inputs in reversed(list(nodes.values())):
        if inputs.node.id not in needed:
            continue
        wires = inputs.node.wires
        if re.search(r"(?i)switch|ifelse", inputs.node.type):
            choice = attempt(functools.partial(chosen_input, inputs))
            if not isinstance(choice, Unread) and inputs.node.type in NODE_RULES:
                wires = {name: wire for name, wire in wires.items() if name in ("switch", choice)}
            elif not passes_doubtful_switches:
                wires = {}
        needed.update(wire.node for wire in wires.values())
    return needed


def _runs_a_model(inputs: NodeInputs) -> bool:
    wired = set(inputs.node.wires)
    return bool(("model" in wired and wired & _PROMPT_INPUTS) or "dit" in wired)


def _gaps(nodes: Mapping[str, NodeInputs], running: set[str], counted: list[str], feeding: set[str]) -> Iterable[str]:
    for key, inputs in nodes.items():
        kind = inputs.node.type
        if kind in NODE_RULES or key not in running or key in counted:
            continue
        if _runs_a_model(inputs) or key in inputs.world.samplings:
            yield not_modelled(inputs.label)
        elif _REPEATING_NODE.search(kind) and (key in feeding or "Loop" in kind):
            yield f"{inputs.label} may run a sampler several times, and it is counted once."


def find_reach(nodes: Mapping[str, NodeInputs]) -> Reach:
    """A node runs if an output needs it. Only the server knows which nodes are outputs, so this goes by their names."""
    samplers = [key for key, inputs in nodes.items() if key in inputs.world.samplings]
    sources = {wire.node for inputs in nodes.values() for wire in inputs.node.wires.values()}
    outputs = [key for key, inputs in nodes.items() if _OUTPUT_NODE.search(inputs.node.type)]
    other_ends = [key for key, inputs in nodes.items() if key not in sources and inputs.node.type not in NODE_RULES]
    surely = _needed(nodes, outputs, passes_doubtful_switches=False)
    running = _needed(nodes, outputs + other_ends, passes_doubtful_switches=True)
    if running.isdisjoint(samplers):  # a part of a workflow, without its outputs
        running = surely = set(nodes)
    counted = [key for key in samplers if key in running]
    counted = [key for key in counted if not nodes[key].world.samplings[key].works_on_parts] or counted
    doubtful = [key for key in counted if key not in surely] if len(counted) > 1 else []
    gaps = [
        f"{nodes[key].label} is counted, but whether it runs depends on a node that cannot be read." for key in doubtful
    ]
    feeding = _needed(nodes, counted, passes_doubtful_switches=True)
    gaps += _gaps(nodes, running, counted, feeding)
    return Reach(counted, [nodes[key].label for key in samplers if key not in running], gaps, feeding)
