"""From the form that ComfyUI's editor saves to the flat graph, as its front end does before a run."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ..base.errors import InputError
from ..base.text import JsonDict
from .graph import MAX_NODES, MAX_VALUES, Graph, GraphNode, Wire, cycle_error, too_many_nodes, too_many_values
from .hidden_parts import SUBGRAPH_INPUTS, SUBGRAPH_OUTPUTS, LinkStart, broadcast_links, group_as_subgraph, slots_of

MAX_SUBGRAPH_DEPTH = 16
_MAX_LINK_STEPS = 500_000
_MUTED, _BYPASSED = 2, 4
_SETTERS, _GETTERS = ("SetNode", "easy setNode"), ("GetNode", "easy getNode")
_EDITOR_ONLY = ("Reroute", "Reroute (rgthree)", "PrimitiveNode", *_SETTERS, *_GETTERS)
_AFTER_A_SEED = ("fixed", "increment", "decrement", "randomize")
_NOTHING = object()

# A node's type, its widgets' values and any names in the file give the widgets' names, as far as they are known.
WidgetNames = Callable[[str, Sequence[object], Sequence[str]], Sequence[str]]


class _Canvas:
    """The top level, or a subgraph's definition."""

    def __init__(self, data: JsonDict) -> None:
        self.nodes: dict[str, JsonDict] = {str(node["id"]): node for node in data["nodes"]}
        self.input_names: list[str] = [slot["name"] for slot in data.get("inputs") or []]
        self.origins: dict[object, LinkStart] = {}
        self.output_links: dict[int, object] = {}
        fields = ("id", "origin_id", "origin_slot", "target_id", "target_slot")
        for link in filter(None, data.get("links") or []):
            link_id, origin, origin_slot, target, target_slot = (
                [link[name] for name in fields] if isinstance(link, dict) else link[:5]
            )
            if origin_slot is not None:  # the editor keeps a link that comes from nowhere
                self.origins[link_id] = str(origin), int(origin_slot)
            if str(target) == SUBGRAPH_OUTPUTS:
                self.output_links[target_slot] = link_id
        self.setters = {_first_value(node): node for node in self.nodes.values() if node["type"] in _SETTERS}
        self.size = sum(map(_size_of, self.nodes.values()))
        self._add_broadcasts(data)
        # The editor gives a widget to each of a subgraph's inputs that leads to one.
        promoted = {
            self.origins.get(slot.get("link"))
            for node in self.nodes.values()
            for slot in slots_of(node)
            if slot.get("widget")
        }
        self.widget_names = [name for n, name in enumerate(self.input_names) if (SUBGRAPH_INPUTS, n) in promoted]

    def _add_broadcasts(self, data: JsonDict) -> None:
        for (key, place), origin in broadcast_links(data, self.nodes, self.origins).items():
            for slot in slots_of(self.nodes.get(key, {}))[place : place + 1]:
                if slot.get("link") not in self.origins:
                    slot["link"], self.origins[key, place] = (key, place), origin


class _Scope:
    """One use of a canvas."""

    def __init__(self, canvas: _Canvas, parent: _Scope | None = None, host: JsonDict | None = None) -> None:
        self.canvas, self.parent, self.host = canvas, parent, host or {}
        self.prefix: str = f"{parent.prefix}{self.host['id']}:" if parent else ""
        self.children: dict[str, _Scope] = {}
        self.host_links = {slot["name"]: slot.get("link") for slot in slots_of(self.host)}
        self.host_values = self._host_values()

    def _host_values(self) -> dict[tuple[str, str], object]:
        """The keys are an inner node's id and a widget's name. The id is -1 for an input of the subgraph."""
        properties = self.host.get("properties") or {}
        names = self.host.get("widgets_values_named") or self.canvas.widget_names
        places = properties.get("proxyWidgets") or [("-1", name) for name in names]
        saved = self.host.get("widgets_values") if not self.host.get("type", "").startswith("workflow") else None
        values = zip(places, saved if isinstance(saved, list) else [], strict=False)
        return {(str(place[0]), place[1]): value for place, value in values if value is not None}


def _size_of(node: JsonDict) -> int:
    parts = [*map(node.get, ("inputs", "outputs", "widgets_values", "widgets_values_named"))]
    parts.append((node.get("properties") or {}).get("proxyWidgets"))
    return sum(len(part) for part in parts if isinstance(part, list | dict))


def _first_value(node: JsonDict) -> object:
    return (node.get("widgets_values") or [None])[0]


def _first_link(node: JsonDict) -> object:
    return next((slot.get("link") for slot in slots_of(node)), None)


def _saved_widget_names(node: JsonDict, values: Sequence[object]) -> list[str]:
    """Later editors list every widget among the inputs, but for the one that follows a seed."""
    listed = [str(slot["name"]) for slot in slots_of(node) if slot.get("widget")]
    is_named = [value not in _AFTER_A_SEED for value in values]
    remaining = iter(listed)
    return [next(remaining) if named else "_" for named in is_named] if len(listed) == sum(is_named) else []


def _types_fit(first: object, second: object) -> bool:
    ours, theirs = (set(str(kind or "*").lower().split(",")) for kind in (first, second))
    return "*" in ours | theirs or bool(ours & theirs)


def _bypassing_link(node: JsonDict, slot: int, wanted: object) -> object:
    """Take the input opposite the output if its type fits, else the first of that type, else the first that fits."""
    inputs, outputs = slots_of(node), node.get("outputs") or []
    given = outputs[slot].get("type") if slot < len(outputs) else wanted
    fitting = [one for one in inputs if _types_fit(one.get("type"), given) and _types_fit(one.get("type"), wanted)]
    opposite = [one for one in inputs[slot : slot + 1] if one in fitting]
    exact = [one for one in inputs if one.get("type") == wanted]
    return next((one.get("link") for one in (*opposite, *exact, *fitting)), None)


def _subgraphs_in(data: JsonDict) -> Iterator[JsonDict]:
    for subgraph in (data.get("definitions") or {}).get("subgraphs") or []:
        yield subgraph
        yield from _subgraphs_in(subgraph)


class _Flattener:
    def __init__(self, data: JsonDict, widget_names: WidgetNames) -> None:
        self._widget_names = widget_names
        self._subgraphs = {subgraph["id"]: _Canvas(subgraph) for subgraph in _subgraphs_in(data)}
        self._groups = (data.get("extra") or {}).get("groupNodes") or {}
        self._running: list[tuple[_Scope, JsonDict]] = []
        self._node_count = self._value_count = self._link_steps = 0
        self._expand(_Scope(_Canvas(data)), 0)

    def _inside_of(self, node: JsonDict) -> _Canvas | None:
        group = re.match(r"workflow[>/]", node["type"]) and self._groups.get(node["type"][len("workflow>") :])
        return _Canvas(group_as_subgraph(node, group)) if group else self._subgraphs.get(node["type"])

    def _expand(self, scope: _Scope, depth: int) -> None:
        if depth > MAX_SUBGRAPH_DEPTH:
            raise InputError(
                f"its subgraphs hold one another, or nest deeper than the limit of {MAX_SUBGRAPH_DEPTH}. Unpack some."
            )
        self._node_count += len(scope.canvas.nodes)
        if self._node_count > MAX_NODES:
            raise too_many_nodes()
        self._value_count += scope.canvas.size
        if self._value_count > MAX_VALUES:
            raise too_many_values()
        for node_id, node in scope.canvas.nodes.items():
            if node.get("mode") in (_MUTED, _BYPASSED) or node["type"] in _EDITOR_ONLY:
                continue
            if inside := self._inside_of(node):
                scope.children[node_id] = _Scope(inside, scope, node)
                self._expand(scope.children[node_id], depth + 1)
            else:
                self._running.append((scope, node))

    def _follow(self, scope: _Scope, link: object, wanted: object) -> object:
        """A Wire from a node that runs, a widget's value, or _NOTHING."""
        value, seen = _NOTHING, set()
        while link in scope.canvas.origins:
            node_id, slot = scope.canvas.origins[link]
            if (scope, link) in seen:
                raise cycle_error(scope.prefix + node_id)
            seen.add((scope, link))
            self._link_steps += 1
            if self._link_steps > _MAX_LINK_STEPS:
                raise too_many_nodes()
            node = scope.canvas.nodes.get(node_id)
            if node_id == SUBGRAPH_INPUTS and scope.parent:
                name = scope.canvas.input_names[slot]
                value = scope.host_values.get(("-1", name), value)
                scope, link = scope.parent, scope.host_links.get(name)
            elif node is None or node.get("mode") == _MUTED:
                break
            elif node.get("mode") == _BYPASSED:
                link = _bypassing_link(node, slot, wanted)
            elif node_id in scope.children:
                scope = scope.children[node_id]
                link = scope.canvas.output_links.get(slot)
            elif node["type"] == "PrimitiveNode":
                return _first_value(node)
            elif node["type"] in _GETTERS:
                while _first_value(node) not in scope.canvas.setters and scope.parent:
                    scope = scope.parent
                link = _first_link(scope.canvas.setters.get(_first_value(node), {}))
            elif node["type"] in _EDITOR_ONLY:
                link = _first_link(node)
            else:
                return Wire(scope.prefix + node_id, slot)
        return value

    def _node(self, scope: _Scope, node: JsonDict) -> GraphNode:
        saved: Any = node.get("widgets_values") or []
        if not isinstance(saved, dict):
            names = self._widget_names(node["type"], saved, _saved_widget_names(node, saved))
            named = {place: name for place, name in enumerate(names) if name != "_"}
            saved = {named.get(place, f"#{place}"): one for place, one in enumerate(saved) if one not in _AFTER_A_SEED}
        saved = (node.get("widgets_values_named") or {}) | saved  # later editors also save the names
        inputs = {name: scope.host_values.get((str(node["id"]), name), value) for name, value in saved.items()}
        for slot in slots_of(node):
            if (source := self._follow(scope, slot.get("link"), slot.get("type"))) is not _NOTHING:
                inputs[str(slot["name"])] = source
        types = {str(slot["name"]): str(slot.get("type") or "*") for slot in slots_of(node)}
        return GraphNode(f"{scope.prefix}{node['id']}", str(node["type"]), inputs, types)

    def graph(self) -> Graph:
        return {node.id: node for node in (self._node(*placed) for placed in self._running)}


def graph_from_editor(data: JsonDict, widget_names: WidgetNames) -> Graph:
    return _Flattener(data, widget_names).graph()
