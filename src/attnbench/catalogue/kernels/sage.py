"""SageAttention 1, 2 and 3."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib.util
import inspect
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ...base.text import JsonDict
from ..case import Case
from ..layout import output_bytes
from ..machine import Card
from .record import (
    NOT_IN_THIS_BUILD,
    WORD_START,
    Backend,
    BoundKernel,
    CallStyle,
    FailureSeen,
    Limits,
    Node,
    NotInstalledError,
    Operands,
    Package,
    Suspect,
    Switch,
    UnsupportedError,
    bind_packed,
    given_scale,
    long_offset_fault,
    token_major,
)

_SAGE_FP8 = "sageattn_qk_int8_pv_fp8_cuda"
_SAGE_FP16 = "sageattn_qk_int8_pv_fp16_cuda"
_SAGE_TRITON = "sageattn_qk_int8_pv_fp16_triton"
_SAGE_MODE_ARGUMENTS = ("pv_accum_dtype", "qk_quant_gran", "quantization_backend", "smooth_k", "smooth_v")
_TAKES_NO_SCALE = "sageattn of a fork without sm_scale"
_SAGE1 = Package(
    "SageAttention 1",
    ("sageattention",),
    ("sageattention",),
    "doctor prints the commands for your Python and card",
    version_is_in_env=True,
)
_SAGE2 = dataclasses.replace(
    _SAGE1,
    name="SageAttention 2",
    source="on Windows from a wheel at github.com/woct0rdho/SageAttention, on Linux from the source at "
    "github.com/thu-ml/SageAttention (PyPI has version 1 only); doctor prints the exact commands",
)
_SAGE3 = Package(
    "SageAttention 3",
    ("sageattn3",),
    ("sageattn3",),
    "the source is in github.com/thu-ml/SageAttention, under sageattention3_blackwell",
    version_is_in_env=True,
)

_SAGE3_SUSPECT = Suspect(
    "sage3",
    "SageAttention 3",
    traces=rf"{WORD_START}(?:sageattn3|SageAttention3|attention3_sage|fp4(?:attn|quant)_cuda)",
    turn_off="In the Sage node, set sage_attention to auto, which is SageAttention 2.",
    distribution="sageattn3",
    module="sageattn3",
    start_word="sageattn3",
    fallback_line="Unsupported Headdim",
    vagueness=2,
)
_SAGE_SUSPECT = Suspect(
    "sage",
    "SageAttention",
    traces=rf"{WORD_START}(?:sage ?attention(?![\w-])|_?sageattn|attention_sage|_qattn|_fused\b|SM\d+ kernel|q_int8\b)"
    r"|Input tensors must be in dtype of torch\.float16",
    turn_off="Remove --use-sage-attention from ComfyUI's command line, and bypass any Sage node (or set its mode to "
    "sdpa).",
    distribution="sageattention",
    flag="--use-sage-attention",
    module="sageattention",
    start_word="sage",
    node_line="Using sage attention mode: |Patching comfy attention to use|Applying .{1,40} Sage Attention Patch",
    fallback_line="Error running sage ?attention",
    vagueness=3,
)


def _sage_node(value: str) -> Switch:
    return Switch(node=Node("Patch Sage Attention KJ", f"sage_attention = {value}", "KJNodes"), low_precision=True)


_SAGE_FLAG = dataclasses.replace(_sage_node("auto"), flag=_SAGE_SUSPECT.flag, falls_back=True)


def _is_sage2(package: Any) -> bool:
    # Metadata can be left over from another install; the entry points cannot.
    return any(hasattr(package, name) for name in (_SAGE_FP8, _SAGE_FP16, _SAGE_TRITON))


def _load_sage1(card: Card) -> Any:
    if _has_sage2_files():
        raise NotInstalledError("the installed SageAttention is version 2")
    package = importlib.import_module("sageattention")
    if _is_sage2(package):
        raise NotInstalledError("the installed SageAttention is version 2")
    return _with_entry(package, "sageattn")


def _has_sage2_files() -> bool:
    """Tell the version without importing, so that a broken version 2 is not reported twice."""
    spec = importlib.util.find_spec("sageattention")
    folders = spec.submodule_search_locations if spec else None
    return any(any(Path(folder).glob(pattern)) for folder in folders or () for pattern in ("_fused*", "_qattn*"))


def _with_entry(package: Any, entry: str) -> Any:
    if not hasattr(package, entry):
        raise ImportError(f"cannot import name '{entry}' from '{package.__name__}'")
    return package


def _dispatcher_extensions(card: Card) -> tuple[str, ...]:
    if card.kind == "hip":
        return ()
    if card.kind == "cpu":
        return ("_qattn_sm80", "_qattn_sm89", "_qattn_sm90")
    if card.capability == (9, 0):
        return ("_qattn_sm90",)
    if card.capability >= (8, 9):
        return ("_qattn_sm89",)
    # On 8.6 upstream takes Triton and a fork takes the sm80 kernel: only the real call can tell.
    return ("_qattn_sm80",) if card.capability == (8, 0) else ()


def _load_sage2(entry: str, extension: str, oldest: tuple[int, int], card: Card) -> Any:
    package = importlib.import_module("sageattention")
    if hasattr(package, "sageattn") and not (_is_sage2(package) or _has_sage2_files()):
        raise NotInstalledError("the installed SageAttention is version 1, which is all that PyPI has")
    if getattr(_with_entry(package, entry), entry) is None:  # a fork's placeholder
        raise UnsupportedError(NOT_IN_THIS_BUILD)
    needed: tuple[str, ...] = (extension,) if extension else ()
    if entry == "sageattn" and getattr(package, _SAGE_FP8, True) is not None:
        needed = _dispatcher_extensions(card)
    # The package swallows these modules' import errors, and later blames the card.
    for name in (f"sageattention.{module}" for module in needed):
        try:
            importlib.import_module(name)
        except ModuleNotFoundError as error:
            if error.name == name and _only_some_builds_run(entry, card):
                raise UnsupportedError(NOT_IN_THIS_BUILD) from None
            if error.name != name or card.capability >= oldest:
                raise
    return package


def _only_some_builds_run(entry: str, card: Card) -> bool:
    """The Windows fork builds its fp16 kernel for RTX 30 alone. Forks run the Triton kernel on ROCm."""
    if entry == _SAGE_FP16:
        return card.capability >= (8, 9)
    return entry != _SAGE_FP8 and card.kind == "hip"


def _describe_sage_call(name: str, function: Any, given: JsonDict) -> str:
    defaults = {key: parameter.default for key, parameter in inspect.signature(function).parameters.items()}
    effective = {key: given.get(key, defaults[key]) for key in _SAGE_MODE_ARGUMENTS if key in defaults}
    usual = {"smooth_k": True, "smooth_v": False}
    shown = [f"{key}={value}" for key, value in effective.items() if usual.get(key) != value]
    return f"{name}({', '.join(shown)})"


@contextlib.contextmanager
def _watch_sage_dispatch(sageattn: Any, seen: list[str]) -> Iterator[None]:
    """Note which entry `sageattn` hands the call to: forks choose differently."""
    namespace = getattr(inspect.unwrap(sageattn), "__globals__", {})
    entries = {name: value for name, value in namespace.items() if name.startswith("sageattn_qk") and callable(value)}

    def spy(name: str, *args: Any, **kwargs: Any) -> Any:
        seen.append(_describe_sage_call(name, entries[name], kwargs))
        return entries[name](*args, **kwargs)

    namespace.update({name: functools.partial(spy, name) for name in entries})
    try:
        yield
    finally:
        namespace.update(entries)


def _bind_sage(entry: str, mode: JsonDict, package: Any, case: Case, style: CallStyle) -> BoundKernel:
    options = {"is_causal": case.causal, **given_scale(case, "sm_scale")}
    if case.lengths and package.sageattn_varlen is None:
        raise UnsupportedError("this build of SageAttention has no packed variable lengths")
    if case.lengths:
        return BoundKernel(bind_packed(package.sageattn_varlen, case, **options), lambda operands: "sageattn_varlen")
    function, is_flag = getattr(package, entry), entry == "sageattn"
    options.update(mode, tensor_layout="NHD" if case.token_major else "HND")
    if is_flag and not style.sage_smooths_keys:
        options["smooth_k"] = False  # version 1 obeys this; version 2 ignores it
    parameters = inspect.signature(function).parameters
    if case.mask and "attn_mask" not in parameters:
        raise UnsupportedError(f"{entry} accepts a mask and silently drops it")
    takes_scale = any(name == "sm_scale" or one.kind is one.VAR_KEYWORD for name, one in parameters.items())
    if case.scale and not takes_scale:
        raise UnsupportedError("this build of SageAttention takes no softmax scale")
    # Only a model's call goes through ComfyUI; a bare shape keeps its grouped heads.
    repeats = case.heads // case.key_heads if is_flag and style.sage_gets_repeated_keys and case.merge_heads else 1
    is_nhd = case.token_major

    def attend(operands: Operands) -> Any:
        q, k, v = token_major(operands) if is_nhd else (operands.q, operands.k, operands.v)
        if repeats > 1:
            k, v = (tensor.repeat_interleave(repeats, 2 if is_nhd else 1) for tensor in (k, v))
        mask = {"attn_mask": operands.mask} if case.mask else {}
        out = function(q, k, v, **options, **mask)
        return out.transpose(1, 2) if is_nhd else out

    if not is_flag:
        return BoundKernel(attend, lambda operands: _describe_sage_call(entry, function, options))
    if not takes_scale:
        return BoundKernel(attend, lambda operands: _TAKES_NO_SCALE)
    if repeats > 1:
        return BoundKernel(attend, lambda operands: "sageattn on repeated key heads")
    return BoundKernel(attend, watch_dispatch=functools.partial(_watch_sage_dispatch, function))


def _sage2_fp16_fault(case: Case) -> FailureSeen | None:
    """It multiplies the unwritten rest of its tile of values by zero, and so returns any NaN that lay there."""
    if case.key_len < 64:
        return FailureSeen("wrong", "it is known to give NaN with fewer than 64 keys")
    return long_offset_fault(case)


def _sage1_fault(case: Case) -> FailureSeen | None:
    """It pads the keys to a multiple of 64. Beyond a twentieth, that shrinks its output by more than 3%."""
    if -case.key_len % 64 > case.key_len / 20:
        return FailureSeen("wrong", f"it is known to be wrong with {case.key_len} keys, since it counts their padding")
    return None


def _sage3_block_mean_fault(case: Case) -> FailureSeen | None:
    reason = "it is known to crash on a call this large, whose correction buffer passes 2^31 elements"
    return FailureSeen("crashed", reason) if _sage3_correction_elements(case) >= 2**31 else None


def _sage2(key: str, title: str, entry: str, switch: Switch, **mode: str) -> Backend:
    extension, oldest, needs = {
        _SAGE_FP8: ("_qattn_sm89", (8, 9), "NVIDIA RTX 40 or newer"),
        _SAGE_FP16: ("_qattn_sm80", (8, 0), "NVIDIA RTX 30 or newer"),
    }.get(entry, ("", (7, 5), "NVIDIA RTX 30 or newer (RTX 20 with a fork)"))

    other_switches = {
        # ComfyUI's flag passes sm_scale, so it would fall back on every call.
        "sa2": (_TAKES_NO_SCALE, _sage_node("auto")),
        # Before 2.2 the default is the plain mode, and the node's ++ mode returns unwritten memory.
        "sa2_fp8": (r"^2\.[01]\.|=fp32\+fp32", _sage_node(_SAGE_FP8)),
    }
    return Backend(
        key=key,
        title=title,
        package=_SAGE2,
        precision="8-bit",
        load=functools.partial(_load_sage2, entry, extension, oldest),
        bind=functools.partial(_bind_sage, entry, mode),
        needs=needs,
        runs_on=lambda card: card.capability >= oldest,
        some_builds_run_on=functools.partial(_only_some_builds_run, entry),
        # Forks differ on masks and on head dims above 128: the call itself settles both.
        limits=Limits(mask=True, packed=not extension),
        switch=switch,
        other_switch=other_switches.get(key),
        memory_in_outputs=4.5,
        mode_of="" if switch.flag else "sa2",
        entry=entry,
        known_fault=_sage2_fp16_fault if entry == _SAGE_FP16 else long_offset_fault,
        comfy_function="attention_sage" if switch.flag else "",
        suspect=_SAGE_SUSPECT,
    )


def _load_sage3(card: Card) -> Any:
    return _with_entry(importlib.import_module("sageattn3"), "sageattn3_blackwell")


def _sage3_kernel_only(case: Case, per_block_mean: bool, operands: Operands) -> Callable[[], object]:
    api = importlib.import_module("sageattn3.api")
    q, k, v, delta_s = api.preprocess_qkv(operands.q, operands.k, operands.v, per_block_mean)
    packed = api.scale_and_quant_fp4(q), api.scale_and_quant_fp4_permute(k), api.scale_and_quant_fp4_transpose(v)
    return functools.partial(
        api.blockscaled_fp4_attn, *packed, delta_s, case.key_len, case.causal, per_block_mean, case.dtype == "bf16"
    )


def _sage3_correction_elements(case: Case) -> int:
    query_blocks, key_blocks = -(-case.seq // 128), -(-case.key_len // 128)
    return case.batch * case.heads * query_blocks * key_blocks * 128


def _sage3_correction_bytes(case: Case, copies: bool) -> int:
    """From about 50,000 tokens, its memory peaks while `delta_s` goes from 16 to 32 bits."""
    is_padded = case.seq % 128 or case.key_len % 128
    held = (3 if copies else 0) + (3 if is_padded else 1)  # copies of q, k and v
    return 6 * _sage3_correction_elements(case) + held * output_bytes(case)


def _bind_sage3(mode: JsonDict, copies_nhd: bool, package: Any, case: Case, style: CallStyle) -> BoundKernel:
    function = package.sageattn3_blackwell
    default = inspect.signature(function).parameters.get("per_block_mean")
    per_block_mean = mode.get("per_block_mean", default.default if default else True)
    copies = copies_nhd and case.token_major

    def attend(operands: Operands) -> Any:
        tensors = (operands.q, operands.k, operands.v)
        return function(*(t.contiguous() if copies else t for t in tensors), is_causal=case.causal, **mode)

    ran = f"sageattn3_blackwell(per_block_mean={per_block_mean})" + (" on copies" if copies else "")
    kernel_only = functools.partial(_sage3_kernel_only, case, per_block_mean)
    least_bytes = _sage3_correction_bytes(case, copies) if per_block_mean and case.key_len >= case.seq else 0
    return BoundKernel(attend, lambda operands: ran, prepare_kernel_only=kernel_only, least_bytes=least_bytes)


def _sage3(key: str, title: str, switch: Switch, **mode: bool) -> Backend:
    return Backend(
        key=key,
        title=title,
        package=_SAGE3,
        precision="4-bit",
        load=_load_sage3,
        # ComfyUI's own wrapper, which passes no mode, copies token-major inputs first.
        bind=functools.partial(_bind_sage3, mode, not mode),
        needs="NVIDIA RTX 50 (compute capability 12.0 or 12.1)",
        runs_on=lambda card: card.capability in ((12, 0), (12, 1)),
        limits=Limits(head_dims=(64, 128), gqa=False, own_scale=False),
        switch=switch,
        memory_in_outputs=5.0,
        known_fault=_sage3_block_mean_fault if mode.get("per_block_mean", True) else lambda case: None,
        may_change_inputs=True,
        may_conflict=True,
        comfy_function="" if mode else "attention3_sage",
        suspect=_SAGE3_SUSPECT,
    )


SAGE_BACKENDS = (
    _sage2("sa2", "SageAttention 2", "sageattn", _SAGE_FLAG),
    _sage2("sa2_fp8", "SageAttention 2 fp8", _SAGE_FP8, _sage_node(f"{_SAGE_FP8}++")),
    _sage2("sa2_fp16_cuda", "SageAttention 2 fp16 CUDA", _SAGE_FP16, _sage_node(_SAGE_FP16), pv_accum_dtype="fp32"),
    _sage2("sa2_fp16_triton", "SageAttention 2 fp16 Triton", _SAGE_TRITON, _sage_node(_SAGE_TRITON)),
    _sage2("sa2_fp8_fp32", "SageAttention 2 fp8, fp32", _SAGE_FP8, _sage_node(_SAGE_FP8), pv_accum_dtype="fp32+fp32"),
    _sage2("sa2_fp8_fp16", "SageAttention 2++", _SAGE_FP8, _sage_node(f"{_SAGE_FP8}++"), pv_accum_dtype="fp32+fp16"),
    Backend(
        key="sa1",
        title="SageAttention 1",
        package=_SAGE1,
        precision="8-bit",
        load=_load_sage1,
        bind=functools.partial(_bind_sage, "sageattn", {}),
        needs="a GPU that Triton supports",
        runs_on=lambda card: card.kind != "cpu",
        limits=Limits(fp32=True, head_dims=(64, 96, 128), mask=True, packed=True),
        switch=_SAGE_FLAG,
        memory_in_outputs=3.0,
        replaced_by="sa2",
        known_fault=_sage1_fault,
        may_change_inputs=True,
        comfy_function="attention_sage",
        suspect=_SAGE_SUSPECT,
    ),
    # No node selects ComfyUI's own wrapper, but this setting runs the same kernel.
    _sage3("sa3", "SageAttention 3", _sage_node("sageattn3_per_block_mean")),
    _sage3(
        "sa3_per_block_mean", "SageAttention 3, block mean", _sage_node("sageattn3_per_block_mean"), per_block_mean=True
    ),
    _sage3("sa3_global_mean", "SageAttention 3, one mean", _sage_node("sageattn3"), per_block_mean=False),
)
