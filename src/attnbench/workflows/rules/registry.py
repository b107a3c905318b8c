"""Every rule, and the walk that applies them."""

from collections.abc import Iterable, Sequence

from ..graph import GraphNode, Wire
from ..values import Opaque, Unread
from .conditioning import CONDITIONING_RULES
from .latents import LATENT_RULES
from .models import MODEL_RULES, opaque_output
from .numbers import NUMBER_RULES
from .pictures import PICTURE_RULES, RESIZE_WIDGETS
from .record import NodeInputs, Outputs, Surroundings
from .samplers import SAMPLER_RULES

NODE_RULES = NUMBER_RULES | PICTURE_RULES | LATENT_RULES | CONDITIONING_RULES | MODEL_RULES | SAMPLER_RULES


def widget_names_of(node_type: str, values: Sequence[object]) -> list[str]:
    names = NODE_RULES[node_type].widgets if node_type in NODE_RULES else []
    if node_type == "ResizeImageMaskNode" and values:
        return [*names, *(f"resize_type.{name}" for name in RESIZE_WIDGETS.get(str(values[0]), "").split())]
    return names


def _outputs_of(inputs: NodeInputs) -> Outputs | Opaque | Unread:
    """One value stands for every output."""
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
