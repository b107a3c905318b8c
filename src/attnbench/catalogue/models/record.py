"""What a model's record is made of, and the arithmetic that the models' formulas share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

Size = tuple[int, int]  # width and height, in pixels
MEGAPIXEL: Size = (1024, 1024)


FP16_FIRST, BF16_FIRST, BF16_ONLY = ("fp16", "bf16"), ("bf16", "fp16"), ("bf16",)


@dataclass(frozen=True)
class Workload:
    """What the user asks a model for. A field that the model does not use is 0."""

    width: int = 0
    height: int = 0
    frames: int = 0
    seconds: float = 0
    text: int = 0
    batch: int = 1
    refs: tuple[Size, ...] = ()  # pictures whose tokens join the sequence, as the model gets them
    soft_refs: bool = False  # LTX weakens such a picture with a mask
    vision: int = 0  # tokens of a start image, from a CLIP vision model
    controls: float = 0  # ControlNets; one that runs for half of the steps is 0.5
    fps: float = 25

    @property
    def size(self) -> Size:
        return self.width, self.height


@dataclass(frozen=True)
class ModelCall:
    role: str
    heads: int
    head_dim: int
    calls: int
    q_len: int
    kv_len: int
    layout: str
    masked: bool = False
    mask_per_key: bool = False  # every query has the same mask
    kv_heads: int = 0  # 0: as many as `heads`
    low_precision: bool = True
    patchable: bool = True


Formula = Callable[[Workload], list[ModelCall]]


@dataclass(frozen=True)
class Bulk:
    """A forward pass outside attention, as benchmarks/observe_calls.py counts it in ComfyUI's code."""

    billion_weights: float  # a token of the longest call meets so many
    operations: int  # the host launches so many


class FileName(NamedTuple):
    """A pattern for whole words in the name of a checkpoint, in lower case and with _ for all punctuation.

    Where a name fits several models, the least vague pattern wins, and then the later record. Relatives that are not in
    the catalogue have a vagueness of 1, so a pattern of 0 must fit its own model alone.
    """

    pattern: str
    vagueness: int = 0


class Header(NamedTuple):
    """What marks a model among the tensors of a safetensors file."""

    tensor: str
    size: int  # one of that tensor's dimensions, or 0 for any
    block_list: str
    blocks: int
    is_vague: bool = False  # relatives have these tensors too, so any other model's header wins
    needs_name: bool = False  # another model has the same header, and is taken unless the file's name says otherwise


class Variant(NamedTuple):
    """Names for a model with other defaults."""

    names: str
    refs: int = 0
    sees_start_image: bool = False
    steps: int = 0


@dataclass(frozen=True)
class Model:
    id: str
    name: str
    formula: Formula
    default: Workload
    steps: int
    cfg: float
    dtypes: tuple[str, ...]  # the 16-bit types that ComfyUI allows it, the preferred one first
    bulk: Bulk
    file_name: FileName = field(compare=False)
    headers: tuple[Header, ...] = field(compare=False)
    aliases: str = field(default="", compare=False)  # other names that people type, with spaces between them
    popular_rank: int = field(default=0, compare=False)  # a run with no options answers for these first, in this order
    variants: tuple[Variant, ...] = ()
    pixel_step: int = 8  # the latent drops any remainder
    frame_step: int = 4  # frame counts are first_frames + k * frame_step
    first_frames: int = 1
    frames_round_up: bool = False
    half_size_steps: int = 0  # so many of the default steps run at half the size
    batches_cfg: bool = False  # its text has one length, so both passes of a step are launched as one
    low_precision: bool = True
    patchable: bool = True
    observed: bool = True  # False: read from ComfyUI's source, and its operations taken to be Klein's for each block
    takes_refs: bool = False
    refs_need_method: bool = False  # ComfyUI ignores its references until a node names a method for them
    picture_text: Callable[[Size], int] | None = None  # what a picture that its text encoder sees adds to the text
    vision_tokens: int = 0  # each picture from a CLIP vision model adds these; 0 where it ignores them
    takes_batch: bool = True
    controlnets: tuple[tuple[str, float], ...] = ()  # a pattern for a name, and that size against the formula's


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def patch_count(sizes: Sequence[Size], latent: int = 8, patch: int = 2) -> int:
    return sum(ceil_div(width // latent, patch) * ceil_div(height // latent, patch) for width, height in sizes)


def cell_count(sizes: Sequence[Size], cell: int = 16) -> int:
    return patch_count(sizes, cell, 1)


def self_attention(role: str, heads: int, calls: int, length: int, layout: str, head_dim: int = 128) -> ModelCall:
    return ModelCall(role, heads, head_dim, calls, length, length, layout)


def self_and_cross(suffix: str, heads: int, head_dim: int, calls: int, length: int, text: int) -> list[ModelCall]:
    return [
        ModelCall(f"self{suffix}", heads, head_dim, calls, length, length, "NHD"),
        ModelCall(f"cross{suffix}", heads, head_dim, calls, length, text, "NHD"),
    ]


def two_streams(heads: int, double: int, single: int, fused: int, length: int) -> list[ModelCall]:
    return [
        self_attention("joint-double", heads, double, length, "HND"),
        self_attention("joint-single", heads, single, length, f"HND:hnd/hnd/fused{fused}"),
    ]
