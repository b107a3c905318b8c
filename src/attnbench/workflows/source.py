"""From a workflow file, in any of its forms, to its graph."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ..base.errors import InputError
from ..base.text import JsonDict, os_reason, parse_json, read_text_file
from ..base.units import MIB
from .editor_form import graph_from_editor
from .graph import Graph, graph_from_api, in_running_order, is_api_form
from .media import PICTURE_SUFFIXES, VIDEO_SUFFIXES, media_tags
from .png import png_size, png_text, workflow_too_large
from .walk import widget_names_of

WORKFLOW_LIMIT_MIB = 32
_HOW_TO_EXPORT = "Open the workflow in ComfyUI, choose Export in its menu, and give that file."
# The first is what ran. The second may hold later edits. An older VideoHelperSuite puts both into the third.
_TAGS = ("prompt", "workflow", "comment")


def _parsed(text: str, path: Path) -> Any:
    return parse_json(text, path, allow_nan=True)  # ComfyUI writes NaN for a node that always runs


def _workflows_in(data: Any, path: Path) -> Iterator[JsonDict]:
    """A request to the server wraps a workflow, and some nodes save one as JSON within JSON."""
    if isinstance(data, str) and data.lstrip().startswith(("{", '"')):
        yield from _workflows_in(_parsed(data, path), path)
    elif isinstance(data, dict) and (isinstance(data.get("nodes"), list) or is_api_form(data)):
        yield data
    elif isinstance(data, dict):
        for tag in _TAGS[:2]:
            yield from _workflows_in(data.get(tag), path)


def _embedded_workflow(texts: Iterable[str | None], path: Path) -> JsonDict:
    for text in filter(None, texts):
        if len(text) > WORKFLOW_LIMIT_MIB * MIB:
            raise workflow_too_large(path, WORKFLOW_LIMIT_MIB)
        for workflow in _workflows_in(text, path):
            return workflow
    raise InputError(
        f"{path}: this file holds no workflow. Websites, chats and editors remove it. "
        f"Give the file as ComfyUI saved it. Or: {_HOW_TO_EXPORT}"
    )


def _workflow_of(path: Path) -> JsonDict:
    try:
        is_png = png_size(path) is not None
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: cannot be read ({os_reason(error)}). Check the path.") from None
    if is_png:
        return _embedded_workflow((png_text(path, tag, WORKFLOW_LIMIT_MIB) for tag in _TAGS), path)
    if path.suffix.lower() in PICTURE_SUFFIXES + VIDEO_SUFFIXES:
        return _embedded_workflow(map(media_tags(path).get, _TAGS), path)
    for workflow in _workflows_in(_parsed(read_text_file(path, WORKFLOW_LIMIT_MIB), path), path):
        return workflow
    raise InputError(
        f"{path}: not a ComfyUI workflow. {_HOW_TO_EXPORT} "
        "A result file goes after --from, and a capture after --replay."
    )


def read_graph(path: Path) -> Graph:
    data = _workflow_of(path)
    try:
        is_editor_form = isinstance(data.get("nodes"), list)
        return in_running_order(graph_from_editor(data, widget_names_of) if is_editor_form else graph_from_api(data))
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError):
        raise InputError(f"{path}: its nodes or links are damaged. {_HOW_TO_EXPORT}") from None
