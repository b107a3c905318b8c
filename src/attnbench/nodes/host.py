"""What the nodes ask of the ComfyUI that they run in. A script that imports them may have no server."""

import contextlib
import gc
import re
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

# ComfyUI calls these after a node has failed, so that the next one starts clean.
_CLEAN_UPS = (
    ("comfy.model_management", "reset_cast_buffers"),
    ("comfy.model_prefetch", "cleanup_prefetch_queues"),
    ("comfy_aimdo.model_vbar", "vbars_reset_watermark_limits"),
    ("comfy.model_management", "unload_all_models"),
    ("comfy.model_management", "soft_empty_cache"),
)


def comfy_module(name: str) -> Any:
    """Return None if it is not loaded."""
    return sys.modules.get(name)


def own_folder() -> Path:
    """It lies in ComfyUI's user folder, which outlives updates."""
    return Path(getattr(comfy_module("folder_paths"), "get_user_directory", tempfile.gettempdir)(), "attnbench")


def raise_if_cancelled() -> None:
    if management := comfy_module("comfy.model_management"):
        management.throw_exception_if_processing_interrupted()


def is_cancellation(error: BaseException) -> bool:
    """In older versions it is an ordinary Exception, which a broad handler would swallow."""
    return type(error).__name__ == "InterruptProcessingException"


def clean_up_after_failure() -> None:
    """Each version of ComfyUI has some of these functions, and dynamic VRAM's work only while it is on."""
    gc.collect()
    for module, name in _CLEAN_UPS:
        with contextlib.suppress(Exception):
            getattr(comfy_module(module), name)()


def outside_memory_plan() -> contextlib.AbstractContextManager[Any]:
    """ComfyUI's memory compiler replays a block's allocations. Ours vary, and a kernel's first call keeps some."""
    return getattr(comfy_module("comfy.model_prefetch"), "pause_malloc_graph", contextlib.nullcontext)()


def model_class_name(patcher: Any) -> str:
    return re.sub(r"\W", "", type(getattr(patcher, "model", patcher)).__name__, flags=re.ASCII)


def wrapper_argument(args: tuple[Any, ...], kwargs: dict[str, Any], place: int, name: str) -> Any:
    return args[place] if len(args) > place else kwargs.get(name)


def with_wrappers(model: Any, key: str, around_sampling: Callable[..., Any], around_pass: Callable[..., Any]) -> Any:
    """Return a clone. Of two nodes with one key, the later holds."""
    clone = model.clone()
    for kind, wrapper in (("outer_sample", around_sampling), ("apply_model", around_pass)):
        clone.wrappers.get(kind, {}).pop(key, None)
        clone.add_wrapper_with_key(kind, key, wrapper)
    return clone
