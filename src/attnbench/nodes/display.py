"""Showing a node's text. node.js keeps it for the workflow that was run, whichever tab is open."""

import contextlib
import logging
from typing import Any

from ..base.text import JsonDict
from .host import comfy_module

_TEXT_EVENT = "attnbench.text"


def prompt_server() -> Any:
    return getattr(getattr(comfy_module("server"), "PromptServer", None), "instance", None)


def generation_id() -> object:
    """All samplers of one queued prompt get the same id."""
    return getattr(prompt_server(), "last_prompt_id", None)


def _sampler_id() -> str:
    """Name the node that ComfyUI is running. That is empty for a prompt that no browser sent."""
    return str(getattr(prompt_server(), "last_node_id", None) or "")


def _running_item() -> Any:
    return next(iter(prompt_server().prompt_queue.currently_running.values()), None)


def running_prompt() -> JsonDict:
    with contextlib.suppress(AttributeError, LookupError, TypeError):
        return dict(_running_item()[2])
    return {}


def _workflow_id() -> str:
    with contextlib.suppress(AttributeError, LookupError, TypeError):
        return str(_running_item()[3]["extra_pnginfo"]["workflow"]["id"])
    return ""


def show_on_node(text: str, node_id: object, markdown: str = "") -> None:
    """The text of no node, None, goes to the front end's sidebar."""
    with contextlib.suppress(AttributeError):
        server, node = prompt_server(), None if node_id is None else str(node_id)
        event = {"text": text, "markdown": markdown, "node": node, "workflow": _workflow_id()}
        server.send_sync(_TEXT_EVENT, event, server.client_id)


def show_out_of_reach(text: str, client_id: object) -> None:
    prompt_server().send_sync("attnbench.reach", {"text": text}, client_id)


class NodeText:
    """One node's text in a generation. Each sampler that it serves has a paragraph."""

    def __init__(self, node_id: object) -> None:
        self._node_id = node_id
        self._generation: object = None
        self._by_sampler: dict[str, tuple[str, str]] = {}

    def say(self, text: str, markdown: str = "") -> None:
        """It replaces what was said about the sampler that is running."""
        logging.info("%s", text)
        if self._generation != generation_id():
            self._generation, self._by_sampler = generation_id(), {}
        self._by_sampler[_sampler_id()] = text, markdown
        paragraphs = [f"Sampler #{sampler}\n{said}" for sampler, (said, _) in self._by_sampler.items()]
        blocks = "\n\n".join(block for _, block in self._by_sampler.values() if block)
        show_on_node("\n\n".join(paragraphs) if len(paragraphs) > 1 else text, self._node_id, blocks)
