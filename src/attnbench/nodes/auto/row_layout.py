"""Where a call's text, audio and reference rows lie. They are so few that a check of all rows would miss them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from ...base.text import JsonDict
from ...catalogue.case import Case
from ...measure.spot_check import RowGroup
from .pass_inputs import PassInputs

_TEXT_ROWS, _AUDIO_ROWS, _REFERENCE_ROWS = "the text rows", "the audio rows", "the reference rows"
_H3_SEGMENTS = {"text": _TEXT_ROWS, "audio": _AUDIO_ROWS, "video": ""}


class RowLayout(NamedTuple):
    groups: Sequence[RowGroup] = ()
    first_rows: int = 0  # the groups take this many rows before the picture's,
    last_rows: int = 0  # and this many after them
    patch: int = 0  # a row of the picture is this many cells of the latent wide and high; 0 where that is not known


def row_layout(case: Case, options: JsonDict, inputs: PassInputs) -> RowLayout:
    """`options` are the call's own."""
    try:
        return _layout_in(case.seq, options, inputs) if case.key_len == case.seq else RowLayout()
    except (AttributeError, LookupError, TypeError, ValueError):  # a later ComfyUI may say it in another way
        return RowLayout(first_rows=case.seq)


def rows_of_latent(shape: Sequence[int], patch: int) -> int:
    *frames, height, width = shape[2:]
    return math.prod(frames) * math.ceil(height / patch) * math.ceil(width / patch)


def _layout_in(seq: int, options: JsonDict, inputs: PassInputs) -> RowLayout:
    h3 = options.get("minimax_h3_layout") or inputs.conditions.get("minimax_payload", {}).get("layout")
    if h3 is not None:
        return _h3_layout(h3.segments) if h3.seq_len == seq else RowLayout()
    shape, end = inputs.stream_shapes()[0], seq - sum(options.get("reference_image_num_tokens") or ())
    patch = next((patch for patch in (1, 2) if len(shape) >= 4 and rows_of_latent(shape, patch) <= end), 0)
    if not patch:
        return RowLayout()
    text, whole = options.get("img_slice") or (0, 0)
    text = text if whole == seq else 0
    unnamed = end - text - rows_of_latent(shape, patch)
    if (guides := inputs.conditions.get("keyframe_idxs")) is not None:  # LTX's references are the end of its latent
        end = max(text, end - guides.shape[2])
    # Models put the rows that ComfyUI does not name at either end, so both ends count.
    unnamed = max(0, min(unnamed, (end - text) // 2))
    groups = [
        RowGroup(_TEXT_ROWS, 0, text),
        RowGroup("the first rows", text, text + unnamed),
        RowGroup("the last rows", end - unnamed, end),
        RowGroup(_REFERENCE_ROWS, end, seq),
    ]
    return RowLayout([one for one in groups if one.start < one.stop], text + unnamed, seq - end + unnamed, patch)


def _h3_layout(segments: list[tuple[int, int, str]]) -> RowLayout:
    named = itertools.groupby(segments, lambda segment: _H3_SEGMENTS.get(segment[2], _REFERENCE_ROWS))
    runs = [(name, list(run)) for name, run in named]
    groups = [RowGroup(name, run[0][0], run[-1][1]) for name, run in runs if run[0][0] < run[-1][1]]
    (video,) = (group for group in groups if not group.name)
    return RowLayout([group for group in groups if group.name], video.start, groups[-1].stop - video.stop, 2)
