"""From a workflow file, in any of its forms, to its graph."""

from pathlib import Path
from typing import Any

from ..base.errors import InputError
from ..base.text import os_reason, parse_json, read_text_file
from .editor_form import graph_from_editor
from .graph import Graph, graph_from_api, in_running_order, is_api_form
from .png import png_size, png_text
from .walk import widget_names_of

WORKFLOW_LIMIT_MIB = 32
_HOW_TO_EXPORT = "Open the workflow in ComfyUI, choose Export in its menu, and give that file."


def _workflow_text(path: Path) -> str:
    try:
        is_png = png_size(path) is not None
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: cannot be read ({os_reason(error)}). Check the path.") from None
    if is_png:
        # The first is what ran. The second may hold later edits.
        text = png_text(path, "prompt", WORKFLOW_LIMIT_MIB) or png_text(path, "workflow", WORKFLOW_LIMIT_MIB)
        if text is None:
            raise InputError(
                f"{path}: this PNG holds no workflow. Websites, chats and editors remove it. "
                f"Give the picture as ComfyUI saved it. Or: {_HOW_TO_EXPORT}"
            )
        return text
    if path.suffix.lower() in (".png", ".jpg", ".jpeg", ".webp", ".gif", ".mp4", ".webm", ".mov", ".flac", ".mp3"):
        raise InputError(f"{path}: only a JSON file or a true PNG can be read. {_HOW_TO_EXPORT}")
    return read_text_file(path, WORKFLOW_LIMIT_MIB)


def _graph_of(data: Any) -> Graph:
    if isinstance(data, dict):
        # A request to the server wraps it.
        for inner in (data, data.get("prompt"), data.get("workflow")):
            if isinstance(inner, dict) and isinstance(inner.get("nodes"), list):
                return graph_from_editor(inner, widget_names_of)
            if isinstance(inner, dict) and is_api_form(inner):
                return graph_from_api(inner)
    raise InputError(
        f"not a ComfyUI workflow. {_HOW_TO_EXPORT} A result file goes after --from, and a capture after --replay."
    )


def read_graph(path: Path) -> Graph:
    data = parse_json(_workflow_text(path), path, allow_nan=True)  # ComfyUI writes NaN for a node that always runs
    try:
        return in_running_order(_graph_of(data))
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError):
        raise InputError(f"{path}: its nodes or links are damaged. {_HOW_TO_EXPORT}") from None
