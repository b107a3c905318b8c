"""Nodes and links that the editor does not draw: the inside of a group node, and Anything Everywhere's links."""

import itertools
import re
from collections.abc import Iterator, Mapping

from ..base.text import JsonDict
from .values import Unread

SUBGRAPH_INPUTS, SUBGRAPH_OUTPUTS = "-10", "-20"
LinkStart = tuple[str, int]  # a node's id, and its output
_LARGEST_GROUP = 300  # slots or widgets; matching them takes the square of that


def slots_of(node: JsonDict, side: str = "inputs") -> list[JsonDict]:
    return node.get(side) or []


def _value_kinds(values: list[object]) -> list[bool]:
    return [isinstance(value, str) for value in values]


def _members_widgets(members: list[JsonDict], shown: list[object]) -> Iterator[list[object]]:
    """A group shows its members' widgets in a row. Their own values are those of the day when it was made."""
    own = [values if isinstance(values := member.get("widgets_values"), list) else [] for member in members]
    is_whole_row, remaining = _value_kinds(shown) == _value_kinds(list(itertools.chain(*own))), iter(shown)
    for values in own:
        if is_whole_row:
            yield list(itertools.islice(remaining, len(values)))
        elif any(shown[start : start + len(values)] == values for start in range(len(shown))):
            yield values
        else:  # a number in the row could be any member's
            lost = Unread("it is one of a group node's widgets, which cannot be told apart")
            yield [value if isinstance(value, str) and value in shown else lost for value in values]


def _matched(outer: list[JsonDict], inner: dict[tuple[int, int], JsonDict]) -> Iterator[tuple[int, tuple[int, int]]]:
    """Pair a group's slots with its members'. Where a name repeats, the group puts the member's title before it."""
    for place, slot in enumerate(outer[:_LARGEST_GROUP]):
        for key, candidate in itertools.islice(inner.items(), _LARGEST_GROUP):
            names = filter(None, (candidate.get("name"), candidate.get("label")))
            if any(f" {slot['name']}".endswith(f" {name}") for name in names):
                del inner[key]
                yield place, key
                break


def group_as_subgraph(host: JsonDict, group: JsonDict) -> JsonDict:
    """A member's id is its index. A link is (origin, its output, target, its input), with no origin from outside."""
    members = {member.get("index", place): member for place, member in enumerate(group["nodes"])}
    links = [tuple(link[:4]) for link in group.get("links") or [] if link[0] is not None]

    def free_slots(side: str, taken: set[tuple[object, ...]]) -> dict[tuple[int, int], JsonDict]:
        slots = {(key, n): slot for key, member in members.items() for n, slot in enumerate(slots_of(member, side))}
        return {place: slot for place, slot in slots.items() if place not in taken}

    shared_outputs = {tuple(output[:2]) for output in group.get("external") or [] if isinstance(output[0], int)}
    inner_outputs = {link[:2] for link in links} - shared_outputs
    inputs = _matched(slots_of(host), free_slots("inputs", {link[2:] for link in links}))
    outputs = _matched(slots_of(host, "outputs"), free_slots("outputs", inner_outputs))
    links += [(SUBGRAPH_INPUTS, place, *target) for place, target in inputs]
    links += [(*origin, SUBGRAPH_OUTPUTS, place) for place, origin in outputs]
    link_into = {link[2:]: number for number, link in enumerate(links)}
    shown = values[:_LARGEST_GROUP] if isinstance(values := host.get("widgets_values"), list) else []
    nodes = [
        member
        | {"id": key, "widgets_values": widgets}
        | {"inputs": [slot | {"link": link_into.get((key, n))} for n, slot in enumerate(slots_of(member))]}
        for (key, member), widgets in zip(members.items(), _members_widgets([*members.values()], shown), strict=True)
    ]
    return {"nodes": nodes, "inputs": slots_of(host), "links": [[number, *link] for number, link in enumerate(links)]}


def _sole_broadcasts(nodes: Mapping[str, JsonDict], origins: Mapping[object, LinkStart]) -> dict[str, LinkStart]:
    """The keys are types of links. Prompts Everywhere sends two of one type, to inputs of these names."""
    sent: dict[str, set[LinkStart]] = {}
    for node in nodes.values():
        if re.search(r"Everywhere", node["type"]) and not node.get("mode"):
            for place, slot in enumerate(slots_of(node)):
                if (origin := origins.get(slot.get("link"))) and origin[0] in nodes:
                    outputs = slots_of(nodes[origin[0]], "outputs")[origin[1] :]
                    kind = str((outputs[0] if outputs else slot).get("type"))
                    kind = ("positive", "negative")[bool(place)] if node["type"].startswith("Prompts") else kind
                    sent.setdefault(kind, set()).add(origin)
    return {kind: found.pop() for kind, found in sent.items() if len(found) == 1}


def broadcast_links(
    data: JsonDict, nodes: Mapping[str, JsonDict], origins: Mapping[object, LinkStart]
) -> dict[tuple[str, int], LinkStart]:
    """Give the origin for each input that is fed without a link. Later versions of that pack save these."""
    if saved := (data.get("extra") or {}).get("ue_links"):
        return {
            (str(link["downstream"]), link["downstream_slot"]): (str(link["upstream"]), link["upstream_slot"])
            for link in saved
        }
    sent = _sole_broadcasts(nodes, origins)
    return {
        (key, place): origin
        for key, node in nodes.items()
        for place, slot in enumerate(slots_of(node))
        if (origin := sent.get(slot["name"]) or sent.get(str(slot.get("type"))))
        if origin[0] != key and not slot.get("widget") and "Everywhere" not in node["type"]
    }
