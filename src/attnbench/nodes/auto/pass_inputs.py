"""Telling, before a pass runs, which calls it will make. Passes that are alike in this share a tuning."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from ...base.text import JsonDict
from ..host import model_class_name, wrapper_argument
from ..interception import INTERCEPTION, selected_function
from .store import digest_of

AUTO_KEY = "attnbench_auto"
_DEEPEST = 4
_MARKED_WEIGHTS, _MARKED_VALUES = 16, 64


def _leaves(value: object, depth: int = 0) -> Iterator[Any]:
    if isinstance(value, dict | list | tuple):
        if depth < _DEEPEST:
            for item in value.values() if isinstance(value, dict) else value:
                yield from _leaves(item, depth + 1)
    else:
        yield value


def _function_names(value: object) -> list[str]:
    functions = [selected_function(leaf) or leaf for leaf in _leaves(value) if callable(leaf)]
    return sorted({getattr(function, "__qualname__", type(function).__qualname__) for function in functions})


def model_setup(patcher: Any) -> str:
    """Two checkpoints of one architecture and weight type make the same calls, with any LoRA."""
    replaced = [patch for name, patch in patcher.object_patches.items() if name.startswith("diffusion_model")]
    return f"{model_class_name(patcher)} {patcher.model_size()} {_function_names(replaced)}"


def weights_mark(patcher: Any) -> str:
    """Tell two checkpoints of one architecture apart, such as Wan 2.2's. ComfyUI keeps what a LoRA changes."""
    with contextlib.suppress(AttributeError, RuntimeError, TypeError):
        vectors = [(name, weight) for name, weight in patcher.model.named_parameters() if weight.ndim == 1]
        some = vectors[:: len(vectors) // _MARKED_WEIGHTS + 1]
        originals = [patcher.backup[name].weight if name in patcher.backup else weight for name, weight in some]
        return digest_of([weight[:_MARKED_VALUES].bfloat16().tolist() for weight in originals])
    return ""


class PassInputs(NamedTuple):
    latent: Any
    sigma: Any
    control: object
    options: JsonDict
    conditions: JsonDict  # the model's own further arguments

    @staticmethod
    def of(args: tuple[Any, ...], kwargs: JsonDict) -> PassInputs:
        names = ("x", "t", "c_concat", "c_crossattn", "control", "transformer_options")
        latent, sigma, _, _, control, options = (wrapper_argument(args, kwargs, *pair) for pair in enumerate(names))
        conditions = {name: value for name, value in kwargs.items() if name not in names and value is not None}
        return PassInputs(latent, sigma, control, options or {}, conditions)

    def setup(self) -> str:
        """It leaves the prompt's length out, and the patches' settings."""
        patches = [sorted(map(str, self.options)), _function_names(self.options), self.control is not None]
        return f"{len(self.latent)} {sorted(self.conditions)} {patches} {_function_names(INTERCEPTION.functions())}"

    def size(self) -> int:
        """Reference pictures add tokens too. They have four dimensions or more, and prompts have fewer."""
        pictures = [leaf for leaf in _leaves(self.conditions) if getattr(leaf, "ndim", 0) >= 4]
        return sum(tensor.numel() for tensor in (self.latent, *pictures))

    def stream_shapes(self) -> list[tuple[int, ...]]:
        """A model for video with sound gets both in one flat latent, the video first."""
        return [tuple(shape) for shape in self.conditions.get("latent_shapes") or [self.latent.shape]]

    def streams(self, latent: Any) -> list[Any]:
        shapes = self.stream_shapes()
        parts = latent.flatten(1).float().split([math.prod(shape[1:]) for shape in shapes], dim=1)
        return [part.unflatten(1, shape[1:]) for part, shape in zip(parts, shapes, strict=True)]

    def can_be_repeated(self, model_options: JsonDict) -> bool:
        """A UNet uses up its ControlNet's outputs, and other nodes' patches may count passes or cache them."""
        wrappers = self.options.get("wrappers") or {}
        return not (
            self.control is not None
            or any(key != AUTO_KEY for kind in ("apply_model", "diffusion_model") for key in wrappers.get(kind) or {})
            or "model_function_wrapper" in model_options
            or any(self.options.get(name) for name in ("patches", "patches_replace"))
            or any("cache" in str(name) or "state" in str(name) for name in self.options)
        )
