"""Applying every rule to a graph, and finding which samplers ComfyUI would run."""

import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from .graph import GraphNode, Wire
from .rules.conditioning import CONDITIONING_RULES
from .rules.latents import LATENT_RULES
from .rules.models import MODEL_RULES, opaque_output
from .rules.numbers import NUMBER_RULES, chosen_input
from .rules.pictures import PICTURE_RULES, RESIZE_WIDGETS
from .rules.record import NodeInputs, Outputs, Surroundings, not_modelled
from .rules.samplers import SAMPLER_RULES, SAMPLER_TYPES
from .values import Opaque, Unread, attempt

NODE_RULES = NUMBER_RULES | PICTURE_RULES | LATENT_RULES | CONDITIONING_RULES | MODEL_RULES | SAMPLER_RULES
_OUTPUT_NODE = re.compile(r"(?i)save|preview|videocombine|compare")
_REPEATING_NODE = re.compile(r"Loop|(?<!From)List|Rebatch")
_PROMPT_INPUTS = {"positive", "text_embeds", "image_embeds"}
_BUNDLED_INPUTS = {"guider", "basic_pipe", "pipe", "dit"}


def widget_names_of(node_type: str, values: Sequence[object]) -> list[str]:
    names = NODE_RULES[node_type].widgets if node_type in NODE_RULES else []
    if node_type == "ResizeImageMaskNode" and values:
        return [*names, *(f"resize_type.{name}" for name in RESIZE_WIDGETS.get(str(values[0]), "").split())]
    return names


def _outputs_of(inputs: NodeInputs) -> Outputs | Opaque | Unread:
    """A single value stands for every output."""
    if inputs.node.type not in NODE_RULES:
        return opaque_output(inputs)
    try:
        return NODE_RULES[inputs.node.type].evaluate(inputs)
    except Unread as unread:
        return unread
    except (ArithmeticError, ValueError):  # such as a side of 0
        return Unread(f"the values of {inputs.label} give no result")


def evaluate_nodes(nodes: Iterable[GraphNode], world: Surroundings) -> dict[str, NodeInputs]:
    """`nodes` are in running order. The samplers among them end up in `world`."""
    outputs: dict[str, Outputs | Opaque | Unread] = {}
    evaluated: dict[str, NodeInputs] = {}

    def value_of(given: object) -> object:
        if not isinstance(given, Wire):
            return given
        found = outputs[given.node]
        if isinstance(found, Opaque | Unread):
            return found
        if 0 <= given.slot < len(found):
            return found[given.slot]
        return Unread(f"it comes from an output of {evaluated[given.node].label} that attnbench cannot read")

    for node in nodes:
        evaluated[node.id] = NodeInputs(node, {name: value_of(given) for name, given in node.inputs.items()}, world)
        outputs[node.id] = _outputs_of(evaluated[node.id])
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
    return bool(("model" in wired and wired & _PROMPT_INPUTS) or wired & _BUNDLED_INPUTS)


def _gaps(nodes: Mapping[str, NodeInputs], running: set[str], feeding: set[str]) -> Iterable[str]:
    for key, inputs in nodes.items():
        kind = inputs.node.type
        if kind.startswith(("workflow>", "workflow/")) or re.search(r"(?i)everywhere", kind):
            yield f"{inputs.label} hides nodes or links. Choose Export (API) in ComfyUI, and give that file."
        elif kind in NODE_RULES or key not in running:
            continue
        elif _runs_a_model(inputs):
            yield not_modelled(inputs.label)
        elif _REPEATING_NODE.search(kind) and (key in feeding or "Loop" in kind):
            yield f"{inputs.label} may run a sampler several times, and it is counted once."


def find_reach(nodes: Mapping[str, NodeInputs]) -> Reach:
    """A node runs if an output needs it. Only the server knows which nodes are outputs, so this goes by their names."""
    samplers = [key for key, inputs in nodes.items() if inputs.node.type in SAMPLER_TYPES]
    sources = {wire.node for inputs in nodes.values() for wire in inputs.node.wires.values()}
    outputs = [key for key, inputs in nodes.items() if _OUTPUT_NODE.search(inputs.node.type)]
    other_ends = [key for key, inputs in nodes.items() if key not in sources and inputs.node.type not in NODE_RULES]
    surely = _needed(nodes, outputs, passes_doubtful_switches=False)
    running = _needed(nodes, outputs + other_ends, passes_doubtful_switches=True)
    if running.isdisjoint(samplers):  # a part of a workflow, without its outputs
        running = surely = set(nodes)
    counted = [key for key in samplers if key in running]
    doubtful = [key for key in counted if key not in surely] if len(counted) > 1 else []
    gaps = [
        f"{nodes[key].label} is counted, but whether it runs depends on a node that cannot be read." for key in doubtful
    ]
    feeding = _needed(nodes, counted, passes_doubtful_switches=True)
    gaps += _gaps(nodes, running, feeding)
    return Reach(counted, [nodes[key].label for key in samplers if key not in running], gaps, feeding)
