"""All models, and finding one by a name that a user types, by a checkpoint's name, or by its header."""

import dataclasses
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PureWindowsPath

from ...base.errors import unknown_name
from .pictures import PICTURE_MODELS
from .record import MEGAPIXEL, FileName, Header, Model, Variant
from .videos import VIDEO_MODELS

MODELS = {model.id: model for model in (*PICTURE_MODELS, *VIDEO_MODELS)}

# Names of relatives that make other calls. The first list holds even where a model's own pattern fits too.
_OTHER_CALLS = (
    r"layered|scail|wan.*(animate|s2v|dancer|phantom)|humo_|^pid_|_sr_|svdq|nunchaku|pony.*v7|pixart|omni_base"
)
_OTHER_VERSIONS = (
    r"qwen_?image_?(edit_?)?[0-9](?![0-9])|wan_?(2_?[3-9]|[3-9])(?![0-9b])|^(?!.*(14b|1_?3b)).*vace"
    r"|klein|flux_?[3-9](?![0-9])|flux.*(mini|lite)(?![a-z])|chroma"
)

# Parts of an official name that change no call. A start image counts only where an alias says so.
_IDLE_WORDS = ("", r"t2v|ti2v|a?14b|dev|[0-9]{3}p|diffusers", r"[it]2v|ti2v|a?14b|dev|[0-9]{3}p|diffusers")
# Tensors of relatives that make other calls.
_OTHER_VARIANT = re.compile(
    r"casual_audio_encoder|audio_proj\.|face_adapter|patch_embedding_(mask|pose|global)|distilled_guidance_layer"
    r"|dec_net\.|time_text_embed\.addition_t|.*\.time_stack\."
)


def _bare(name: str, idle_words: str = "") -> str:
    words = re.split(r"[\s._()\[\]-]+", name.lower())
    return "".join(word for word in words if not re.fullmatch(idle_words, word))


def _as_variant(model: Model, variant: Variant) -> Model:
    vision = model.vision_tokens if variant.sees_start_image else 0
    default = dataclasses.replace(model.default, refs=(MEGAPIXEL,) * variant.refs, vision=vision)
    return dataclasses.replace(model, default=default, steps=variant.steps or model.steps)


def typed_names() -> Iterator[tuple[str, Model]]:
    for model in MODELS.values():
        yield from ((name, model) for name in (model.name, model.id, *model.aliases.split()))
        yield from ((name, _as_variant(model, one)) for one in model.variants for name in one.names.split())


_BY_BARE_NAME = {_bare(name): model for name, model in typed_names()}


def model_named(name: str) -> Model | None:
    return next(filter(None, (_BY_BARE_NAME.get(_bare(name, idle)) for idle in _IDLE_WORDS)), None)


def find_model(name: str) -> Model:
    model = model_named(name)
    if model is None:
        raise unknown_name("model", name, MODELS)
    return model


def model_by_file_name(file_name: str) -> Model | None:
    """Go by the file's own name, or else by a folder that the user has sorted it into."""
    patterns: list[tuple[FileName, Model | None]] = [(model.file_name, model) for model in reversed(MODELS.values())]
    patterns += [(FileName(_OTHER_CALLS, -1), None), (FileName(_OTHER_VERSIONS, 1), None)]
    patterns.sort(key=lambda entry: entry[0].vagueness)
    for part in reversed(PureWindowsPath(file_name[-300:]).parts):
        words = re.sub(r"[^a-z0-9]+", "_", part.lower())
        for name, model in patterns:
            if re.search(name.pattern, words):
                return model
    return None


def models_by_header(tensors: Mapping[str, Sequence[int]]) -> list[str] | None:
    """Return the likeliest first. It is empty for an unknown relative, and None where the header says nothing."""
    shapes = {re.sub(r"^(model\.)?(diffusion_model\.|net\.)?", "", name): shape for name, shape in tensors.items()}
    if any(map(_OTHER_VARIANT.match, shapes)):
        return []

    def fits(header: Header) -> bool:
        start = f"{header.block_list}."
        blocks = {name.removeprefix(start).partition(".")[0] for name in shapes if name.startswith(start)}
        return len(blocks) == header.blocks and (not header.size or header.size in shapes[header.tensor])

    related = [(header, model.id) for model in MODELS.values() for header in model.headers if header.tensor in shapes]
    fitting = sorted((entry for entry in related if fits(entry[0])), key=lambda entry: entry[0].needs_name)
    clear = [entry for entry in fitting if not entry[0].is_vague]
    return [model_id for _, model_id in clear or fitting] if related else None
