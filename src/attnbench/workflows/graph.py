"""A workflow as ComfyUI's server gets it: flat, with named inputs."""

import graphlib
from dataclasses import dataclass, field, replace

from ..base.errors import InputError
from ..base.text import JsonDict, one_line

MAX_NODES = 10_000
MAX_VALUES = 200_000  # widgets, inputs and outputs, with every subgraph unpacked


@dataclass(frozen=True)
class Wire:
    node: str
    slot: int


@dataclass(frozen=True)
class GraphNode:
    id: str
    type: str
    inputs: dict[str, object]  # a widget's value, or a Wire
    link_types: dict[str, str] = field(default_factory=dict)  # by input; only the editor's form has them

    @property
    def label(self) -> str:
        """It never holds the node's title, which can be a prompt."""
        return f"{one_line(self.type, 60)} (node {one_line(self.id, 40)})"

    @property
    def wires(self) -> dict[str, Wire]:
        return {name: value for name, value in self.inputs.items() if isinstance(value, Wire)}


Graph = dict[str, GraphNode]


def too_many_nodes() -> InputError:
    return InputError(f"it has more than the limit of {MAX_NODES} nodes. Save the part with the samplers by itself.")


def too_many_values() -> InputError:
    return InputError(
        f"with its subgraphs unpacked, it has more than the limit of {MAX_VALUES} widgets and links. "
        "Save the part with the samplers by itself."
    )


def cycle_error(node_id: object) -> InputError:
    return InputError(f"its links form a cycle at node {one_line(node_id, 40)}, so ComfyUI cannot run it. Remove one.")


def is_api_form(data: JsonDict) -> bool:
    return any(isinstance(node, dict) and "class_type" in node for node in data.values())


def graph_from_api(data: JsonDict) -> Graph:
    def wire_or_value(value: object) -> object:
        if isinstance(value, list) and len(value) == 2 and type(value[0]) in (str, int) and type(value[1]) is int:
            return Wire(str(value[0]), value[1])
        return value

    if len(data) > MAX_NODES:
        raise too_many_nodes()
    if sum(len(node.get("inputs", {})) for node in data.values() if isinstance(node, dict)) > MAX_VALUES:
        raise too_many_values()
    return {
        # The front end exports a node that is not installed without its type.
        node_id: GraphNode(
            node_id,
            str(node.get("class_type") or "A missing node"),
            {name: wire_or_value(value) for name, value in node.get("inputs", {}).items()},
        )
        for node_id, node in data.items()
        if isinstance(node, dict)
    }


def in_running_order(graph: Graph) -> Graph:
    """Put each node after those that feed it. A wire from an absent node, such as a muted one, is dropped."""
    nodes = {}
    for node in graph.values():
        loose = {name for name, wire in node.wires.items() if wire.node not in graph}
        nodes[node.id] = replace(node, inputs={name: value for name, value in node.inputs.items() if name not in loose})
    # Sorted, so that every form of one workflow lists its samplers in the same order.
    sources = {key: sorted(wire.node for wire in nodes[key].wires.values()) for key in sorted(nodes)}
    try:
        return {key: nodes[key] for key in graphlib.TopologicalSorter(sources).static_order()}
    except graphlib.CycleError as error:
        raise cycle_error(error.args[1][0]) from None
