"""Getting between a model and ComfyUI's attention function.

An attention override would miss the models that do not pass it on, switch off a checkpoint's own kernel, and make
ComfyUI unpack its containers. So each module's own name for the function is replaced, for as long as it is needed.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from ..base.text import JsonDict

ATTENTION_MODULE = "comfy.ldm.modules.attention"
OVERRIDE_KEY = "optimized_attention_override"
_ATTENTION_NAMES = ("optimized_attention", "optimized_attention_masked")

AttentionFunction = Callable[..., Any]
CallHandler = Callable[[AttentionFunction, tuple[Any, ...], JsonDict], Any]


@functools.lru_cache(maxsize=1)
def _modules_with_attention(module_count: int) -> list[str]:
    """ComfyUI loads thousands of modules, so they are searched only when their number has changed."""
    modules = [(name, module) for name, module in list(sys.modules.items()) if isinstance(module, type(sys))]
    return [name for name, module in modules if not vars(module).keys().isdisjoint(_ATTENTION_NAMES)]


def _attention_bindings() -> Iterator[tuple[JsonDict, str]]:
    core = vars(sys.modules.get(ATTENTION_MODULE, sys))
    functions = [core.get(name) for name in _ATTENTION_NAMES]
    for module_name in _modules_with_attention(len(sys.modules)):
        namespace = vars(sys.modules.get(module_name, sys))
        for name in _ATTENTION_NAMES:
            value = namespace.get(name)
            if callable(value) and (module_name.startswith("comfy.ldm.") or any(value is f for f in functions)):
                yield namespace, name


def is_comfyuis(function: Any) -> bool:
    """Another pack's function may have taken the name of ComfyUI's, or be inside ComfyUI's own wrapper."""
    source = getattr(getattr(function, "__code__", None), "co_filename", None)
    is_from_core = source == sys.modules[ATTENTION_MODULE].__file__
    return is_from_core and (not hasattr(function, "__wrapped__") or is_comfyuis(function.__wrapped__))


def selected_function(override: Any) -> AttentionFunction | None:
    """The override of ComfyUI's node ModelAttentionBackend only calls one of ComfyUI's own functions."""
    if "set_model_optimized_attention." in getattr(override, "__qualname__", "") and not hasattr(
        override, "__wrapped__"
    ):
        return next(
            (cell.cell_contents for cell in override.__closure__ or () if is_comfyuis(cell.cell_contents)), None
        )
    return None


class _ThisThread(threading.local):
    is_inside_call = False
    server: CallHandler | None = None


class Interception:
    """One set of hooks for all nodes, so that their order in a workflow does not matter."""

    def __init__(self) -> None:
        self._observers: list[CallHandler] = []
        self._thread = _ThisThread()
        self._originals: dict[AttentionFunction, AttentionFunction] = {}
        self._users = 0

    def _hook_for(self, original: AttentionFunction) -> AttentionFunction:
        import torch

        thread, observers, is_compiling = self._thread, self._observers, torch.compiler.is_compiling

        @functools.wraps(original)
        def hook(*args: Any, **kwargs: Any) -> Any:
            # An override or a fall-back may come by again, within the same call.
            if (not observers and (is_compiling() or thread.server is None)) or thread.is_inside_call:
                return original(*args, **kwargs)
            thread.is_inside_call = True
            try:
                for observe in observers:
                    observe(original, args, kwargs)
                return thread.server(original, args, kwargs) if thread.server else original(*args, **kwargs)
            finally:
                thread.is_inside_call = False

        self._originals[hook] = original
        return hook

    @contextlib.contextmanager
    def installed(self, observer: CallHandler | None = None) -> Iterator[None]:
        """`observer` sees every call before it is made."""
        bindings, modules = [] if self._users else list(_attention_bindings()), len(sys.modules)
        self._users += 1
        try:
            if observer:
                self._observers.append(observer)
            hook_for = functools.cache(self._hook_for)
            for namespace, name in bindings:
                namespace[name] = hook_for(namespace[name])
            yield
        finally:
            self._users -= 1
            if observer:
                self._observers.remove(observer)
            if not self._users:
                if len(sys.modules) != modules:  # a module first imported during the sampling has copied a hook
                    bindings += _attention_bindings()
                for namespace, name in bindings:
                    namespace[name] = self._originals.get(namespace[name], namespace[name])
                self._originals.clear()

    @contextlib.contextmanager
    def served_by(self, server: CallHandler) -> Iterator[None]:
        """It makes this thread's calls, in place of ComfyUI's function."""
        self._thread.server = server
        try:
            with self.installed():
                yield
        finally:
            self._thread.server = None

    def functions(self) -> list[AttentionFunction]:
        """These are what the models call when no hook is installed."""
        bound = {namespace[name] for namespace, name in _attention_bindings()}
        return [self._originals.get(function, function) for function in bound]

    @property
    def is_served(self) -> bool:
        return self._thread.server is not None


INTERCEPTION = Interception()


def has_own_kernel(kwargs: JsonDict) -> bool:
    """After ComfyUI 0.33, a checkpoint can name a kernel for a layer."""
    return getattr(kwargs.get("preferred_attention"), "function", None) is not None


def override_of(kwargs: JsonDict) -> AttentionFunction | None:
    return (kwargs.get("transformer_options") or {}).get(OVERRIDE_KEY)
