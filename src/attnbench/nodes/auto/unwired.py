"""Attention Auto for every workflow, with no node. It joins each sampling as it starts, so no prompt is changed."""

from __future__ import annotations

import contextlib
import functools
import json
import logging
import os
from collections.abc import Callable
from typing import Any

from ...base.text import JsonDict, one_line
from ...measure.environment import brief_error
from ..display import NodeText, prompt_server, show_out_of_reach
from ..host import comfy_module, own_folder, wrapper_argument
from ..reach import out_of_reach_lines
from .call_site import QUALITIES
from .machine import KernelChoice
from .node import AutoHooks
from .pass_inputs import AUTO_KEY

_VARIABLE, _SETTING = "ATTNBENCH_AUTO", "attnbench.auto"
_SIDEBAR_TEXT = NodeText(None)


def _variable_value() -> str:
    return os.environ.get(_VARIABLE, "").strip(" \"'").lower()  # Windows' `set` keeps quotes and spaces


def unwired_quality() -> str | None:
    """It is None while this is off. The front end saves its setting in the user's folder."""
    quality = _variable_value()
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        if quality not in QUALITIES:
            quality = str(json.loads((own_folder().parent / "default" / "comfy.settings.json").read_bytes())[_SETTING])
    return quality if quality in QUALITIES else None


def _join_sampling(patcher: Any, model_options: JsonDict) -> None:
    """`model_options` are one sampling's own copy. A node that the user wired has put our key there."""
    wrappers = model_options["transformer_options"]["wrappers"]
    if AUTO_KEY in wrappers.get("outer_sample", {}) or model_options is patcher.model_options:
        return
    if quality := unwired_quality():
        hooks = AutoHooks(quality, _SIDEBAR_TEXT, KernelChoice())
        model_options["transformer_options"]["wrappers"] = wrappers | {
            "outer_sample": {AUTO_KEY: [hooks.around_sampling], **wrappers.get("outer_sample", {})},
            "apply_model": {**wrappers.get("apply_model", {}), AUTO_KEY: [hooks.around_pass]},
        }


def _joining(prepare: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(prepare)
    def prepare_and_join(*args: Any, **kwargs: Any) -> Any:
        prepared = prepare(*args, **kwargs)
        try:
            _join_sampling(
                wrapper_argument(args, kwargs, 0, "model"), wrapper_argument(args, kwargs, 2, "model_options")
            )
        except Exception as error:
            _SIDEBAR_TEXT.say(f"Attention Auto changed nothing: it could not start ({brief_error(error)}).")
        return prepared

    return prepare_and_join


@functools.cache
def _hook_samplings() -> None:
    """Every sampler that is built on ComfyUI's own gathers its model's wrappers with this function."""
    helpers = comfy_module("comfy.sampler_helpers")
    helpers.prepare_model_patcher = _joining(helpers.prepare_model_patcher)


def _on_prompt(request: JsonDict) -> JsonDict:
    """ComfyUI stays as it is until a prompt comes while this is on."""
    try:
        if unwired_quality():
            _hook_samplings()
            if text := "\n".join(out_of_reach_lines(request.get("prompt") or {})):
                logging.info("%s", text)
            show_out_of_reach(text, request.get("client_id"))
    except Exception as error:
        logging.warning("Attention Auto cannot serve this prompt without its node (%s).", brief_error(error))
    return request


def watch_prompts() -> None:
    """Of two copies of this file, the first does it."""
    server = prompt_server()
    if not hasattr(server, "add_on_prompt_handler") or getattr(server, "has_attnbench", False):
        return
    server.has_attnbench = True
    server.add_on_prompt_handler(_on_prompt)
    if (value := _variable_value()) in QUALITIES:
        logging.info("Attention Auto (%s) serves every workflow, as %s says.", value, _VARIABLE)
    elif value not in ("", "off", "0"):
        logging.warning("%s=%s is ignored. Set it to exact, balanced or fast.", _VARIABLE, one_line(value, 40))
