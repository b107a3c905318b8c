"""Reading a capture, or the old logger's console lines, as the calls of a generation."""

import dataclasses
import importlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..base.errors import InputError
from ..base.text import JsonDict, parse_json, read_text_file
from ..catalogue.case import Case, call_key, case_from_row, checked_case, is_count
from ..catalogue.models.generation import Generation, SeenPace, Stage
from ..catalogue.notes import Note, noted
from .case_files import MAX_CASES

_SAFETENSORS_DTYPES = {"F16": "fp16", "BF16": "bf16", "F32": "fp32"}
CAPTURE_KIND = "attnbench-capture"
CAPTURE_FORMAT = 1
_REPLAY_LIMIT_MIB = 32
_LOGGER_LINE = re.compile(
    r"\[ATTN LOGGER[^\]\n]{0,40}\]\s*heads=\s*([0-9]{1,9})\s+hd=\s*([0-9]{1,9})"
    r"\s+seq=\s*([0-9]{1,9})\s+dtype=\s*([\w.]+)"
)


@dataclass(frozen=True)
class TensorEntry:
    dtype: str
    shape: tuple[int, ...]


def read_tensor_index(path: Path) -> dict[str, TensorEntry]:
    """Raises ImportError where the library is absent."""
    safetensors = importlib.import_module("safetensors")
    try:
        with safetensors.safe_open(path, "numpy") as file:  # "pt" would import torch into the supervisor
            names = file.keys()
            parts = {name: file.get_slice(name) for name in names}
            return {
                name: TensorEntry(_SAFETENSORS_DTYPES[part.get_dtype()], tuple(part.get_shape()))
                for name, part in parts.items()
            }
    except (safetensors.SafetensorError, KeyError, OSError) as error:
        raise InputError(f"damaged, or not the tensors of this capture ({error})") from None


def sample_case(case: Case, name: str, index: dict[str, TensorEntry]) -> Case:
    """The call that a saved sample makes: as its row's, but with the few heads and the tokens that were kept."""
    if not all(f"{name}.{part}" in index for part in "qkv"):
        raise InputError(f"the tensors of sample {name[:40]!r} are missing")
    q, k, v = (index[f"{name}.{part}"] for part in "qkv")
    mismatch = InputError(f"the tensors of sample {name[:40]!r} do not match their call")
    if len(q.shape) != 4 or len(k.shape) != 4:
        raise mismatch
    batch, heads, seq, _ = q.shape
    sample = dataclasses.replace(
        case,
        batch=batch,
        heads=heads,
        seq=seq,
        kv_heads=0,
        kv_len=k.shape[2],
        mask_shape=(),
        layout=case.layout[:3],
        strides=(),
        backward=False,
        samples=(),
    )
    if sample.shapes != [q.shape, k.shape, v.shape] or {q.dtype, k.dtype, v.dtype} != {case.dtype}:
        raise mismatch
    return checked_case(sample)


def _logger_generation(text: str, path: Path) -> Generation:
    cases = {}
    for match in _LOGGER_LINE.finditer(text):
        heads, head_dim, seq = map(int, match.groups()[:3])
        try:
            case = checked_case(Case(1, heads, seq, head_dim, dtype=match[4], calls=1))
        except InputError as error:
            raise InputError(f"{path}, line {text.count(chr(10), 0, match.start()) + 1}: {error}") from None
        cases[call_key(case)] = dataclasses.replace(case, label=f"[logged] {case.shape_text} {case.dtype}")
    if not cases:
        raise InputError(
            f"{path}: neither a capture nor a log with [ATTN LOGGER] lines. "
            "Give the .json file that the Attention Capture node wrote."
        )
    return Generation(path.name, [Stage(list(cases.values()))], 0, [noted("logger_lines")])


def _captured_cases(data: Any) -> list[Case]:
    if not isinstance(data, dict) or data.get("kind") != CAPTURE_KIND:
        raise InputError("not a capture. Give the .json file that the Attention Capture node wrote.")
    version, calls = data.get("format"), data.get("calls")
    if is_count(version, CAPTURE_FORMAT + 1):
        raise InputError(f"capture format {version} is newer than this attnbench reads. Update attnbench.")
    if not is_count(version) or not isinstance(calls, list) or not calls or not is_count(data.get("steps"), 0):
        raise InputError("the capture is damaged: its format, steps or calls are missing. Capture again.")
    cases = []
    for number, call in enumerate(calls, 1):
        try:
            if not isinstance(call, dict) or not is_count(call.get("calls")):
                raise InputError("it has no count above zero")
            cases.append(case_from_row(call))
        except InputError as error:
            raise InputError(f"the capture is damaged at call {number}: {error}. Capture again.") from None
    return cases


def _why_tensors_are_unusable(tensors: Path, cases: Sequence[Case]) -> Note | None:
    if not tensors.is_file():
        return noted("tensors_absent", tensors.name)
    try:
        index = read_tensor_index(tensors)
        for case in cases:
            for sample in case.samples:
                sample_case(case, sample, index)
    except ImportError:
        return noted("tensors_need_library")
    except InputError as error:
        raise InputError(f"{tensors}: {error}. Capture again, or delete it.") from None
    return None


def _seen_pace(data: JsonDict) -> SeenPace | None:
    seconds = data.get("step_seconds")
    if isinstance(seconds, int | float) and 0 < seconds < 1e6:
        return SeenPace(seconds, str(data.get("gpu")), str(data.get("attention")))
    return None


def _capture_generation(text: str, path: Path, tensor_files: list[str]) -> Generation:
    data = parse_json(text, path)
    try:
        cases, notes = _captured_cases(data), []
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    if data.get("finished") is False:
        notes.append(noted("stopped_early", path.name))
    if is_count(data.get("unrecorded_calls")):
        notes.append(noted("unrecorded_calls", data["unrecorded_calls"], path.name))
    if data.get("sparse_node") is True:
        notes.append(noted("sparse_node"))
    if is_count(data.get("own_kernel_calls")):
        notes.append(noted("own_kernel_calls", data["own_kernel_calls"], path.name))
    prefix = None
    if any(case.samples for case in cases):
        name = data.get("tensors")
        if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]{0,200}\.safetensors", name):
            raise InputError(f"{path}: the capture is damaged: `tensors` must name a file beside it. Capture again.")
        tensors = path.with_name(name)
        if obstacle := _why_tensors_are_unusable(tensors, cases):
            notes.append(obstacle)
        else:
            prefix = f"{len(tensor_files)}:"
            tensor_files.append(str(tensors.resolve()))
    cases = [dataclasses.replace(c, samples=tuple(prefix + s for s in c.samples) if prefix else ()) for c in cases]
    return Generation(path.name, [Stage(cases)], data["steps"], notes, _seen_pace(data))


def _pace_of_all(parts: Sequence[Generation]) -> SeenPace | None:
    seen = [(part.steps, part.seen) for part in parts if part.seen and part.steps]
    if len(seen) < len(parts) or len({(pace.gpu, pace.attention) for _, pace in seen}) > 1:
        return None
    mean = sum(steps * pace.step_seconds for steps, pace in seen) / sum(steps for steps, _ in seen)
    return dataclasses.replace(seen[0][1], step_seconds=mean)


def read_replay(paths: Sequence[Path]) -> tuple[Generation, tuple[str, ...]]:
    """These files' calls as one generation (each sampler writes a capture), and their tensor files."""
    tensor_files: list[str] = []
    parts = []
    for path in paths:
        if path.suffix == ".safetensors":
            raise InputError(f"{path}: these are a capture's tensors. Give the .json file beside it.")
        text = read_text_file(path, _REPLAY_LIMIT_MIB)
        is_capture = text.lstrip().startswith("{") and not _LOGGER_LINE.search(text)
        parts.append(_capture_generation(text, path, tensor_files) if is_capture else _logger_generation(text, path))
    merged: dict[tuple[Any, ...], Case] = {}
    for case in (case for part in parts for case in part.cases):
        key = (call_key(case), case.low_precision, case.patchable)
        if earlier := merged.get(key):
            case = dataclasses.replace(
                earlier, calls=earlier.calls + case.calls, samples=earlier.samples + case.samples
            )
        merged[key] = case
    if len(merged) > MAX_CASES:
        raise InputError(f"{paths[0]}: more than the limit of {MAX_CASES} distinct calls. Replay a shorter workflow.")
    notes = list(dict.fromkeys(note for part in parts for note in part.notes))
    title = " + ".join(part.title for part in parts)
    stage, steps = Stage(list(merged.values())), sum(part.steps for part in parts)
    return Generation(title, [stage], steps, notes, _pace_of_all(parts)), tuple(tensor_files)
