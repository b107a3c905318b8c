"""What a rule for one type of node is given."""

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from ...catalogue.models.record import Model, Size
from ..graph import GraphNode
from ..local_files import Checkpoint, LocalFiles, identify_checkpoint
from ..values import Conditioning, Extent, ModelChain, Opaque, SamplerInputs, Unread, attempt, known

_Kind = TypeVar("_Kind")
_LARGEST_VALUE = 10**9


@dataclass
class Surroundings:
    """What rules may ask of the world outside the workflow, and what they found."""

    files: LocalFiles
    input_size: Size | None = None
    given_model: Model | None = None
    model_wins: bool = False  # also over a checkpoint that is recognised
    checkpoints: dict[str, Checkpoint] = field(default_factory=dict)
    inputs_read: dict[str, tuple[str, Size]] = field(default_factory=dict)  # by node
    samplings: dict[str, SamplerInputs] = field(default_factory=dict)

    def checkpoint(self, file_name: str) -> Checkpoint:
        if file_name not in self.checkpoints:
            self.checkpoints[file_name] = identify_checkpoint(file_name, self.files.checkpoint(file_name))
        return self.checkpoints[file_name]


def not_modelled(label: str) -> str:
    return f"{label} may change the work, and is not modelled."


class NodeInputs:
    """A node's values, checked as they are asked for. No message repeats one: it could be a prompt."""

    def __init__(self, node: GraphNode, values: Mapping[str, object], world: Surroundings) -> None:
        self.node, self.label, self.values, self.world = node, node.label, values, world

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
            raise Unread(f"it comes from {value.label}, which attnbench cannot read")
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
        found = attempt(lambda: self.of(name, Extent))
        return Extent(found, found, found, found, found) if isinstance(found, Unread) else found

    def chain(self, name: str = "model") -> ModelChain:
        if isinstance(value := self.values.get(name), Opaque):
            return value.chain
        found = attempt(lambda: self.of(name, ModelChain))
        return ModelChain(found) if isinstance(found, Unread) else found

    def conditioning(self, name: str, **changes: object) -> Conditioning:
        value = self.values.get(name)
        found = value.conditioning if isinstance(value, Opaque) else attempt(lambda: self.of(name, Conditioning))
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
