"""What flows along a workflow's wires, as far as attention depends on it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, TypeVar

from ..catalogue.comfyui.widgets import KernelNode
from ..catalogue.models.generation import Weights
from ..catalogue.models.record import Model, Size
from .local_files import Checkpoint, weights_by_name

MEGAPIXEL_AREA = 1024 * 1024  # ComfyUI's nodes count it so
ModelOrigin = Literal["header", "name", "guess", "option"]
_Known = TypeVar("_Known")


class Unread(Exception):
    """Stands in for a value that cannot be read, and matters only if a sampler needs that value."""

    def __init__(self, reason: str, option: str = "") -> None:
        super().__init__(reason)
        self.reason, self.option = reason, option  # the option that supplies it, if not the usual one


def known(value: _Known | Unread) -> _Known:
    if isinstance(value, Unread):
        raise value.with_traceback(None)
    return value


def attempt(read: Callable[[], _Known]) -> _Known | Unread:
    try:
        return read()
    except Unread as unread:
        return unread


def joined(earlier: tuple[_Known, ...], new: _Known) -> tuple[_Known, ...]:
    """Add an item unless it is a repeat, or the list is too long to be read."""
    return tuple(dict.fromkeys((*earlier, new)))[:50]


@dataclass(frozen=True)
class Extent:
    """Pictures, a video or a latent. Sizes are in pixels."""

    size: Size | Unread
    frames: int | Unread = 1  # for pictures, this is their number; 0 where a node does not say
    batch: int | Unread = 1
    seconds: float | Unread = 0
    fps: float | Unread = 0
    cell: int = 0  # pixels to a side of a latent's cell; 0 means the model's own
    is_empty: bool = False  # a sampler then fits it to the model's cells
    guides: int = 0  # frames that were added to the latent
    soft_guides: tuple[str, ...] = ()  # the nodes whose guides are weakened, which takes a mask
    zoom: float = 1  # it has grown by this much since its size became Unread
    gaps: tuple[str, ...] = ()

    def picture_count(self) -> int:
        return known(self.frames) * known(self.batch)

    def resized(self, new_size: Callable[[], Size]) -> Extent:
        size = attempt(new_size)
        if isinstance(size, Unread):
            size = Unread(size.reason, size.option)  # another object, as it is another size
        return dataclasses.replace(self, size=size, zoom=1)

    def zoomed(self, factor: float, cell: int = 1) -> Extent:
        if isinstance(self.size, Unread):
            return dataclasses.replace(self, zoom=self.zoom * factor)
        width, height = (round(side // cell * factor) * cell for side in self.size)
        return dataclasses.replace(self, size=(width, height))


@dataclass(frozen=True)
class Conditioning:
    refs: tuple[Size | Unread, ...] = ()
    has_ref_method: bool = False
    picture_text: int = 0  # tokens that pictures add to the text
    vision_pictures: int = 0
    vace_inputs: int = 0  # VACE runs its own blocks once for each
    controls: tuple[tuple[str, float], ...] = ()  # a ControlNet's file, and the share of the steps that it runs
    fps: float = 25
    gaps: tuple[str, ...] = ()  # what changes the work and is not modelled


@dataclass(frozen=True)
class ModelChain:
    """A checkpoint, and the patches between it and a sampler."""

    file_name: str | Unread
    checkpoint: Checkpoint = field(default_factory=Checkpoint)
    kernel_nodes: tuple[KernelNode, ...] = ()
    gaps: tuple[str, ...] = ()
    is_cast: bool = False  # its loader converts the weights to 8 bits
    is_compiled: bool = False
    is_wrapped: bool = False  # its pack has attention code of its own
    takes_patch_nodes: bool = True
    windows: str = ""  # the node that cuts a video into windows

    @property
    def weights(self) -> Weights:
        named = weights_by_name(self.file_name) if isinstance(self.file_name, str) else "16-bit"
        return "quantised" if named == "16-bit" and (self.is_cast or self.checkpoint.is_quantised) else named


_Gapped = TypeVar("_Gapped", Extent, Conditioning, ModelChain)


def with_gap(value: _Gapped, gap: str) -> _Gapped:
    return dataclasses.replace(value, gaps=joined(value.gaps, gap))


@dataclass(frozen=True)
class Guider:
    chain: ModelChain
    positive: Conditioning
    negative: Conditioning | None
    cfg: float | Unread


@dataclass(frozen=True)
class Schedule:
    steps: int
    finishes: bool = True  # it ends with no noise left


@dataclass(frozen=True)
class Solver:
    calls_per_step: int = 1
    spared_calls: int = 0  # as it nears the end of the noise, it takes plainer steps
    needs_negative: bool = False  # even at CFG 1
    gaps: tuple[str, ...] = ()


@dataclass(frozen=True)
class SamplerInputs:
    """All that reaches one sampler."""

    label: str
    model: Model | Unread
    model_origin: ModelOrigin
    guider: Guider
    solver: Solver
    schedule: Schedule | Unread
    latent: Extent
    works_on_parts: bool = False  # it samples tiles or faces of a picture


@dataclass(frozen=True)
class Opaque:
    """The output of a node without a rule. Its kind is not known, so it offers what it would pass on as each.

    That makes it a pipe too: such a node hands on whatever it got from another, unless it has its own.
    """

    label: str
    guider: Guider
    latent: Extent
    picture: Extent
    schedule: Schedule | Unread
    solver: Solver | None
