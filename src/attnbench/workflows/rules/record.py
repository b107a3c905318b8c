"""What a rule for one type of node is given."""

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from ...catalogue.models.families import Clue
from ...catalogue.models.record import Model, Size
from ..graph import GraphNode
from ..local_files import LocalFiles
from ..values import Conditioning, Extent, ModelChain, Opaque, SamplerInputs, Schedule, Unread, attempt, known

_Kind = TypeVar("_Kind")
_LARGEST_VALUE = 10**9
MODEL_FILE = re.compile(r"(?i).{1,300}\.(safetensors|sft|gguf|ckpt|pth?)")
# For each type of link: what it is called in the editor's form, and what inputs for it are called in the other.
_LINK_NAMES = {
    "model": (
        r"(WANVIDEO|HYVIDEO)?MODEL",
        r"((base|opt|optional|diffusion|input|high|low)_?)?model_?([0-9ab]|opt|override|pass|(high|low)(_noise)?)?",
    ),
    "latent": (r"LATENT|WANVIDIMAGE_EMBEDS", r".*(latent|samples).*|(image_)?embeds"),
    "picture": (r"IMAGE|VIDEO", r"(?!.*(latent|embeds)).*(image|pixels|video).*"),
    "prompt": (r"CONDITIONING", r"(opt_)?(pos(itive)?|neg(ative)?|cond(itioning)?_?[0-9]?)|neg_conditioning"),
    "pipe": (r".*(PIPE|RGTHREE_CONTEXT|TUPLE|BUS|SAMPLER_ARGS).*", r".*(pipe|tuple|bus|ctx|sampler_inputs).*|context"),
}


@dataclass
class Surroundings:
    """What rules may ask of the world outside the workflow, and what they found."""

    files: LocalFiles
    input_size: Size | None = None
    given_model: Model | None = None
    model_wins: bool = False  # also over a checkpoint that is recognised
    guesses: dict[str, Model] = field(default_factory=dict)  # by file; its first sampler has the truest size
    inputs_read: dict[str, tuple[str, Size]] = field(default_factory=dict)  # by node
    samplings: dict[str, SamplerInputs] = field(default_factory=dict)


def not_modelled(label: str) -> str:
    return f"{label} may change the work, and is not modelled."


def comes_from(label: str) -> Unread:
    return Unread(f"it comes from {label}, which attnbench cannot read")


def unread_extent(why: Unread) -> Extent:
    return Extent(why, why, why, why, why)


class NodeInputs:
    """A node's values, checked as they are asked for. No message repeats one: it could be a prompt."""

    def __init__(self, node: GraphNode, values: Mapping[str, object], world: Surroundings) -> None:
        self.node, self.label, self.values, self.world = node, node.label, values, world
        self.clues: frozenset[Clue] = frozenset()  # to the family of its model

    def linked(self, kind: str) -> list[str]:
        """Name the inputs that have a link of that kind."""
        link_type, usual_name = _LINK_NAMES[kind]

        def fits(name: str) -> bool:
            stated = self.node.link_types.get(name, "*")[:60]
            return bool(
                re.fullmatch(usual_name, name[:60].lower()) if stated == "*" else re.fullmatch(link_type, stated)
            )

        return list(filter(fits, self.node.wires))

    def first(self, names: str) -> str:
        """Name the first of those that it has, or else the first. A link wins, as a widget beside it is stale."""
        present = sorted(filter(self.has, names.split()), key=lambda name: name not in self.node.wires)
        return next(iter(present), names.split()[0])

    def texts(self) -> dict[str, str]:
        return {name: value for name, value in self.values.items() if isinstance(value, str)}

    def has(self, name: str) -> bool:
        return self.values.get(name) is not None

    def group(self, name: str) -> list[str]:
        """The inputs of a list that grows, by their numbers."""
        names = [key for key in self.values if key.startswith(f"{name}.") and self.has(key)]
        return sorted(names, key=lambda key: (len(key), key))

    def unusable(self, name: str) -> Unread:
        return Unread(f"{self.label} has no usable {name[:40]}")

    def of(self, name: str, kind: type[_Kind]) -> _Kind:
        value = known(self.values.get(name))
        if isinstance(value, kind):
            return value
        if isinstance(value, Opaque):
            raise comes_from(value.label)
        raise self.unusable(name)

    def number(self, name: str, default: float | None = None) -> float:
        value = self.values.get(name)
        if value is None and default is not None:
            return default
        if isinstance(value, str) and re.fullmatch(r"-?[0-9]{1,9}(\.[0-9]{1,20})?", value):  # the server allows this
            return float(value) if "." in value else int(value)
        number = value if isinstance(value, int) else self.of(name, float)
        if not abs(number) < _LARGEST_VALUE:  # NaN fails this too
            raise self.unusable(name)
        return number

    def whole(self, name: str, default: int | None = None, least: int = 0) -> int:
        number = int(self.number(name, default))
        if number < least:
            raise self.unusable(name)
        return number

    def size(self, width: str = "width", height: str = "height") -> Size:
        return self.whole(width, least=1), self.whole(height, least=1)

    def extent(self, name: str) -> Extent:
        if isinstance(value := self.values.get(name), Opaque):
            return value.latent if name in self.linked("latent") else value.picture
        found = attempt(lambda: self.of(name, Extent))
        return unread_extent(found) if isinstance(found, Unread) else found

    def schedule(self, name: str = "sigmas") -> Schedule:
        return known(value.schedule) if isinstance(value := self.values.get(name), Opaque) else self.of(name, Schedule)

    def chain(self, name: str = "model") -> ModelChain:
        if isinstance(value := self.values.get(name), Opaque):
            return value.guider.chain
        found = attempt(lambda: self.of(name, ModelChain))
        return ModelChain(found) if isinstance(found, Unread) else found

    def conditioning(self, name: str, **changes: object) -> Conditioning:
        value = self.values.get(name)
        found = attempt(lambda: self.of(name, Conditioning))
        if isinstance(value, Opaque):
            found = (value.guider.negative if "neg" in name else None) or value.guider.positive
        if isinstance(found, Unread):
            found = Conditioning(gaps=(f"What a prompt brings with it is not known: {found.reason}.",))
        return dataclasses.replace(found, **changes)  # type: ignore[arg-type]


Outputs = Sequence[object]
Evaluate = Callable[[NodeInputs], Outputs]


@dataclass(frozen=True)
class NodeRule:
    widgets: list[str]  # the editor saves them in this order
    evaluate: Evaluate


class RuleBook(dict[str, NodeRule]):
    def rule(self, types: str, widgets: str = "") -> Callable[[Evaluate], Evaluate]:
        """Both have spaces between the names; in a type, ~ stands for a space. A widget that is not used is _."""

        def add(evaluate: Evaluate) -> Evaluate:
            self.update({name.replace("~", " "): NodeRule(widgets.split(), evaluate) for name in types.split()})
            return evaluate

        return add

    def passes_on(self, types: str, name: str) -> None:
        """Add nodes whose first output is, for attention, the same as that input."""
        self.rule(types)(lambda inputs: [inputs.values.get(name)])
