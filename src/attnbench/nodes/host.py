"""What the nodes ask of the ComfyUI that they run in. A script that imports them may have no server."""

import contextlib
import logging
import re
import sys
import tempfile
from pathlib import Path
from typing import Any


def comfy_module(name: str) -> Any:
    """Return None if it is not loaded."""
    return sys.modules.get(name)


def own_folder() -> Path:
    """It lies in ComfyUI's user folder, which outlives updates."""
    return Path(getattr(comfy_module("folder_paths"), "get_user_directory", tempfile.gettempdir)(), "attnbench")


def _prompt_server() -> Any:
    return getattr(getattr(comfy_module("server"), "PromptServer", None), "instance", None)


def generation_id() -> object:
    """All samplers of one queued prompt get the same id."""
    return getattr(_prompt_server(), "last_prompt_id", None)


def show_on_node(text: str, node_id: object) -> None:
    """The id of a node in a subgraph is a path, such as 5:2. Each subgraph around it shows the text too."""
    path = str(node_id).split(":")
    for depth in range(len(path)):
        with contextlib.suppress(Exception):
            _prompt_server().send_progress_text(text, ":".join(path[: depth + 1]))


def tell_user(text: str, node_id: object) -> None:
    logging.info("%s", text)
    show_on_node(text, node_id)


def raise_if_cancelled() -> None:
    if management := comfy_module("comfy.model_management"):
        management.throw_exception_if_processing_interrupted()


def is_cancellation(error: BaseException) -> bool:
    """In older versions it is an ordinary Exception, which a broad handler would swallow."""
    return type(error).__name__ == "InterruptProcessingException"


def model_class_name(patcher: Any) -> str:
    return re.sub(r"\W", "", type(getattr(patcher, "model", patcher)).__name__, flags=re.ASCII)


def wrapper_argument(args: tuple[Any, ...], kwargs: dict[str, Any], place: int, name: str) -> Any:
    return args[place] if len(args) > place else kwargs.get(name)
