"""One attention call, described without tensors."""

import dataclasses
import functools
import json
import math
import re
from dataclasses import dataclass
from typing import Any

from ..base.errors import InputError
from ..base.text import JsonDict

DTYPE_BYTES = {"fp16": 2, "bf16": 2, "fp32": 4}
MASK_KINDS = ("window", "padding")
INPUT_KINDS = ("normal", "outlier-k", "large-v", "peaked")
MAX_DIMENSION = 2**31 - 1
MAX_PACKED_SEQUENCES = 4096

DTYPE_NAMES = {"float16": "fp16", "half": "fp16", "bfloat16": "bf16", "float32": "fp32", "float": "fp32"}
_MEMORY = r"(?:hnd|nhd|fused[1-9][0-9]?)"
_LAYOUT = re.compile(rf"(HND|NHD)(:{_MEMORY}/{_MEMORY}/{_MEMORY})?")
_SHAPE = re.compile(r"([0-9]{1,12})x([0-9]{1,12})x([0-9]{1,12})x([0-9]{1,12})(?::(.+))?")

# These fields describe a row; the others define the call, and rows are matched on them.
DESCRIPTIVE_FIELDS = ("label", "model", "calls", "low_precision", "patchable", "samples")
OLD_ROW_FIELDS = ("label", "batch", "heads", "seq", "head_dim", "dtype")


@dataclass(frozen=True)
class Case:
    batch: int
    heads: int
    seq: int
    head_dim: int
    label: str = ""
    dtype: str = "fp16"
    # For these three, 0 means "as the query".
    kv_len: int = 0
    kv_heads: int = 0
    v_dim: int = 0
    causal: bool = False
    mask: str = ""
    mask_dtype: str = ""  # "bool" or "additive"; by default additive for a window and bool for padding
    mask_shape: tuple[int, ...] = ()
    lengths: tuple[int, ...] = ()  # packed sequences, which add up to seq
    layout: str = "HND"
    strides: tuple[int, ...] = ()  # q, k and v have these where no layout fits; a last stride of 1 may be left out
    inputs: str = "normal"
    merge_heads: bool = False  # the call includes the model's reshape to (batch, tokens, heads * dim)
    backward: bool = False
    scale: float = 0.0  # the softmax scale; 0 means 1 / sqrt(head_dim)
    model: str = ""
    calls: int = 0
    low_precision: bool = True  # False where the model refuses low-precision kernels
    patchable: bool = True  # False where the model ignores patch nodes
    samples: tuple[str, ...] = ()  # names of captured tensors to judge accuracy on

    @property
    def key_len(self) -> int:
        return self.kv_len or self.seq

    @property
    def key_heads(self) -> int:
        return self.kv_heads or self.heads

    @property
    def value_dim(self) -> int:
        return self.v_dim or self.head_dim

    @property
    def softmax_scale(self) -> float:
        return self.scale or float(self.head_dim**-0.5)

    @property
    def token_major(self) -> bool:
        """Whether the caller passes (batch, tokens, heads, dim)."""
        return self.layout.startswith("NHD")

    @property
    def shapes(self) -> list[tuple[int, int, int, int]]:
        """The shapes of q, k and v, each as (batch, heads, tokens, dim)."""
        return [
            (self.batch, self.heads, self.seq, self.head_dim),
            (self.batch, self.key_heads, self.key_len, self.head_dim),
            (self.batch, self.key_heads, self.key_len, self.value_dim),
        ]

    @functools.cached_property
    def pairs(self) -> int:
        """The number of query-key pairs over all heads."""
        per_head = sum(n * n for n in self.lengths) if self.lengths else self.seq * self.key_len
        return self.batch * self.heads * per_head

    @functools.cached_property
    def tokens(self) -> int:
        """The number of query and key rows over all heads."""
        return self.batch * (self.heads * self.seq + self.key_heads * self.key_len)

    @functools.cached_property
    def flops(self) -> float:
        """There are two matrix products, and five more in the backward pass. A causal call does half of each."""
        forward = 2.0 * self.pairs * (self.head_dim + self.value_dim)
        backward = 2.0 * self.pairs * (3 * self.head_dim + 2 * self.value_dim) if self.backward else 0.0
        return (forward + backward) / (2 if self.causal else 1)

    @property
    def shape_text(self) -> str:
        length = f"{self.seq}" if self.key_len == self.seq else f"{self.seq}/{self.key_len}"
        return f"{self.batch}x{self.heads}x{length}x{self.head_dim}"


_CASE_DEFAULTS = {field.name: field.default for field in dataclasses.fields(Case)}
CASE_FIELDS = tuple(_CASE_DEFAULTS)
OPTIONAL_CALL_DEFAULTS = {
    name: default for name, default in _CASE_DEFAULTS.items() if name not in OLD_ROW_FIELDS + DESCRIPTIVE_FIELDS
}


@functools.lru_cache(maxsize=4096)
def call_key(case: Case) -> tuple[Any, ...]:
    """Two cases that make the same call have the same key, whatever their labels."""
    return tuple(getattr(case, name) for name in CASE_FIELDS if name not in DESCRIPTIVE_FIELDS)


def dtype_name(value: object) -> str:
    name = str(value).strip().lower().removeprefix("torch.")
    name = DTYPE_NAMES.get(name, name)
    if name not in DTYPE_BYTES:
        raise InputError(f"dtype {str(value)[:40]!r} is not one of {', '.join(DTYPE_BYTES)}")
    return name


def is_count(value: object, least: int = 1, most: int = MAX_DIMENSION) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and least <= value <= most


def _check_field_types(case: Case) -> None:
    for name, default in _CASE_DEFAULTS.items():
        value = getattr(case, name)
        if default is dataclasses.MISSING:
            valid, expected = is_count(value), f"a whole number from 1 to {MAX_DIMENSION}"
        elif isinstance(default, bool):
            valid, expected = isinstance(value, bool), "true or false"
        elif isinstance(default, int):
            valid, expected = is_count(value, 0), "a positive whole number"
        elif isinstance(default, float):
            valid, expected = type(value) in (int, float) and 0 <= value < 1e6, "a positive number"
        elif isinstance(default, str):
            valid, expected = isinstance(value, str), "text"
        elif name == "samples":
            valid, expected = isinstance(value, tuple) and all(isinstance(v, str) for v in value), "a list of names"
        else:
            least = 0 if name == "strides" else 1
            valid = isinstance(value, tuple) and all(is_count(v, least, 2**48) for v in value)
            expected = "a list of positive whole numbers"
        if not valid:
            raise InputError(f"{name} must be {expected}, not {repr(value)[:40]}")


def _check_consistency(case: Case) -> None:
    full_mask = (case.batch, case.heads, case.seq, case.key_len)
    mask_fits = len(case.mask_shape) == 4 and all(n in (1, m) for n, m in zip(case.mask_shape, full_mask, strict=True))
    faults = (
        (case.heads % case.key_heads, f"heads ({case.heads}) must be a multiple of kv_heads ({case.key_heads})"),
        (case.mask and case.mask not in MASK_KINDS, f"mask must be {' or '.join(MASK_KINDS)}, not {case.mask[:40]!r}"),
        (case.mask_dtype not in ("", "bool", "additive"), "mask_dtype must be bool or additive"),
        (case.mask_shape and not mask_fits, f"mask_shape must broadcast to {list(full_mask)}"),
        (case.inputs not in INPUT_KINDS, f"inputs must be one of {', '.join(INPUT_KINDS)}"),
        (not _LAYOUT.fullmatch(case.layout), "layout must be HND, NHD or a form like HND:hnd/nhd/fused3"),
        (len(case.strides) not in (0, 9, 12), "strides must hold nine numbers, or twelve"),
        (case.causal and case.key_len != case.seq, "causal needs equal query and key lengths; drop kv_len"),
        (case.causal and case.mask, "a case is causal or masked, not both"),
        (len(case.lengths) > MAX_PACKED_SEQUENCES, f"lengths holds more than {MAX_PACKED_SEQUENCES} sequences"),
        (case.lengths and sum(case.lengths) != case.seq, f"lengths add up to {sum(case.lengths)}, but seq is not that"),
        (
            case.lengths and (case.batch > 1 or case.mask or case.key_len != case.seq),
            "packed lengths need batch 1, no mask and no kv_len",
        ),
    )
    for is_fault, message in faults:
        if is_fault:
            raise InputError(message)


def _default_label(case: Case) -> str:
    features = (
        case.key_heads != case.heads and f"{case.key_heads} key heads",
        case.value_dim != case.head_dim and f"value dim {case.value_dim}",
        case.causal and "causal",
        case.mask and f"{case.mask} mask",
        case.lengths and f"{len(case.lengths)} packed",
        case.layout != "HND" and not case.lengths and case.layout,
        case.inputs != "normal" and case.inputs,
    )
    return " ".join(["[custom]", case.shape_text, *(str(f) for f in features if f), dtype_name(case.dtype)])


def checked_case(case: Case) -> Case:
    """The case in its one canonical spelling, or an InputError that says what is wrong."""
    _check_field_types(case)
    _check_consistency(case)
    return dataclasses.replace(
        case,
        dtype=dtype_name(case.dtype),
        kv_len=0 if case.kv_len == case.seq else case.kv_len,
        kv_heads=0 if case.kv_heads == case.heads else case.kv_heads,
        v_dim=0 if case.v_dim == case.head_dim else case.v_dim,
        scale=0.0 if math.isclose(case.scale, case.head_dim**-0.5, rel_tol=1e-6) else float(case.scale),
        layout="NHD" if case.lengths else case.layout,
        label=case.label or _default_label(case),
    )


def case_to_row(case: Case) -> JsonDict:
    """The old tool's keys, and any other field that is not at its default."""
    row = {name: getattr(case, name) for name in OLD_ROW_FIELDS}
    for name, default in _CASE_DEFAULTS.items():
        value = getattr(case, name)
        if name not in row and value != default:
            row[name] = list(value) if isinstance(value, tuple) else value
    return row


@functools.lru_cache(maxsize=4096)  # hundreds of files repeat the same few rows
def _case_from_text(fields: str) -> Case:
    """Text is the key because, unlike the values, it tells 1 from true and from 1.0."""
    given: JsonDict = {name: tuple(v) if isinstance(v, list) else v for name, v in json.loads(fields).items()}
    return checked_case(Case(**given))


def case_from_row(row: JsonDict) -> Case:
    missing = [name for name in ("batch", "heads", "seq", "head_dim") if name not in row]
    if missing:
        raise InputError(f"{', '.join(missing)} missing")
    return _case_from_text(json.dumps({name: value for name, value in row.items() if name in _CASE_DEFAULTS}))


def parse_shape(text: str) -> Case:
    match = _SHAPE.fullmatch(text.strip().lower().replace("\u00d7", "x"))
    if not match:
        raise InputError(f"--shape {text[:60]!r} is not BxHxSxD[:fp16|bf16]. Example: --shape 1x24x4352x128:bf16")
    batch, heads, seq, head_dim = map(int, match.groups()[:4])
    try:
        return checked_case(Case(batch, heads, seq, head_dim, dtype=match[5] or "fp16"))
    except InputError as error:
        raise InputError(f"--shape {text[:60]}: {error}") from None


def label_group(label: str) -> str:
    """The model in a label of the form "[Model] text"."""
    match = re.match(r"\s*\[([^\]]+)\]", label)
    return match[1] if match else "other"
