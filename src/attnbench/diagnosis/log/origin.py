"""Where an error in a log came from: whose frames these are, and whether they are attention's."""

import re
from typing import NamedTuple

from ...catalogue.kernels.record import Suspect
from ..suspects import suspect_in
from .events import LogEvent

_OWNER_IN_FRAME = re.compile(r'File "[^"]*?(?:(?:site|dist)-packages|(custom_nodes))[\\/]+(\w[\w.-]*)')
_COMFYUI_FRAME = re.compile(r'File "[^"]*(?:[\\/]comfy(?:_\w+)?[\\/][^"]*|\b(?:execution|nodes|main|server))\.py')
_ABOUT_ATTENTION = re.compile(
    r"(?<![\w.-])(?:attention|attn)\b(?![.-]\w)|att(?:ention|n)\w*\(\)|unsupported head_?dim|head_?dim should be",
    re.IGNORECASE,
)
_FAILED_IMPORT = re.compile(r"\b[Ii]mport|No module named")
_NAMED_IN_MESSAGE = re.compile(r"while importing (\w+)|(?:site|dist)-packages[\\/]+(\w+)")
_ATTENTION_FRAME = re.compile(r'(?:[\\/]attention\.py", line \d+,? in (?!forward)|,? in \w*att(?:ention|n))')
_ATTENTION_PACK = re.compile(r"att(?:ention|n)|(?<![a-z])sage", re.IGNORECASE)
_OUTER_FRAME = re.compile(r'\b(?:execution|main)\.py"')


class Owner(NamedTuple):
    """A Python package, a node pack, or ComfyUI itself."""

    name: str
    is_node_pack: bool = False

    @property
    def title(self) -> str:
        return f"the custom node {self.name}" if self.is_node_pack else self.name


def owners_of(event: LogEvent) -> list[Owner]:
    """Name the owners of its frames, the innermost first."""
    owners = []
    for frame in reversed(event.frames):
        if found := _OWNER_IN_FRAME.match(frame):
            owners.append(Owner(found[2], True) if found[1] else Owner(found[2].removesuffix(".py")))
        elif _COMFYUI_FRAME.match(frame):
            owners.append(Owner("ComfyUI"))
    if event.pack:
        owners.append(Owner(event.pack, True))
    if not owners and (named := _NAMED_IN_MESSAGE.search("\n".join(event.heads))):
        owners.append(Owner(named[1] or named[2]))
    return list(dict.fromkeys(owners))


def suspect_of_event(event: LogEvent) -> Suspect | None:
    """The frames outrank the message, since xformers and torch raise FlashAttention's errors as their own."""
    text, frames = "\n".join(event.heads), event.frames[::-1]
    places = (text, *frames) if _FAILED_IMPORT.search(text) else (*frames, text)
    return next(filter(None, map(suspect_in, places)), None)


def _files(event: LogEvent) -> list[str]:
    return [frame for frame in event.frames if frame.startswith("File")]


def is_in_attention(event: LogEvent) -> bool:
    """Go by its words, its node pack, and its innermost frame outside torch and Triton."""
    if event.pack:
        return _ATTENTION_PACK.search(event.pack) is not None
    own = [frame for frame in _files(event) if not re.search(r"-packages[\\/]+(?:torch|triton)[\\/]", frame)]
    is_in_pack = any(owner.is_node_pack and _ATTENTION_PACK.search(owner.name) for owner in owners_of(event)[:1])
    is_in_frame = any(map(_ATTENTION_FRAME.search, own[-1:]))
    return is_in_pack or is_in_frame or _ABOUT_ATTENTION.search("\n".join(event.heads)) is not None


def is_shown_elsewhere(event: LogEvent) -> bool:
    """Its stack is whole, and never goes through a model's sampling, where a kernel's fault can surface anywhere."""
    if event.pack or event.heads[0].startswith("Failed to validate"):
        return True
    files = _files(event)
    has_start = event.has_traceback_line or any(map(_OUTER_FRAME.search, files[:1]))
    has_end = bool(files and event.heads[-1]) and not _OUTER_FRAME.search(files[-1])
    return has_start and has_end and not event.was_sampling and owners_of(event)[:1] != [Owner("triton")]
