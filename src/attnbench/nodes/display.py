"""Showing a node's text. node.js keeps it for the workflow that was run, whichever tab is open."""

import contextlib
import logging
from typing import Any

from .host import comfy_module

_TEXT_EVENT = "attnbench.text"


def _prompt_server() -> Any:
    return getattr(getattr(comfy_module("server"), "PromptServer", None), "instance", None)


def generation_id() -> object:
    """All samplers of one queued prompt get the same id."""
    return getattr(_prompt_server(), "last_prompt_id", None)


def _sampler_id() -> str:
    """Name the node that ComfyUI is running. That is empty for a prompt that no browser sent."""
    return str(getattr(_prompt_server(), "last_node_id", None) or "")


def _workflow_id() -> str:
    with contextlib.suppress(AttributeError, LookupError, TypeError):
        running, *_ = _prompt_server().prompt_queue.currently_running.values()
        return str(running[3]["extra_pnginfo"]["workflow"]["id"])
    return ""


def show_on_node(text: str, node_id: object) -> None:
    with contextlib.suppress(AttributeError):
        server = _prompt_server()
        server.send_sync(
            _TEXT_EVENT, {"text": text, "node": str(node_id), "workflow": _workflow_id()}, server.client_id
        )


class NodeText:
    """One node's text in a generation. Each sampler that it serves has a paragraph."""

    def __init__(self, node_id: object) -> None:
        self._node_id = node_id
        self._generation: object = None
        self._by_sampler: dict[str, str] = {}

    def say(self, text: str) -> None:
        """It replaces what was said about the sampler that is running."""
        logging.info("%s", text)
        if self._generation != generation_id():
            self._generation, self._by_sampler = generation_id(), {}
        self._by_sampler[_sampler_id()] = text
        paragraphs = [f"Sampler #{sampler}\n{said}" for sampler, said in self._by_sampler.items()]
        show_on_node("\n\n".join(paragraphs) if len(paragraphs) > 1 else text, self._node_id)
