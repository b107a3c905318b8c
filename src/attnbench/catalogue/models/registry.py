"""All models, and finding one by a name that a user types, by a checkpoint's name, or by its header."""

import dataclasses
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

from ...base.errors import unknown_name
from .pictures import PICTURE_MODELS
from .record import MEGAPIXEL, FileName, Header, Model, Variant
from .videos import VIDEO_MODELS

MODELS = {model.id: model for model in (*PICTURE_MODELS, *VIDEO_MODELS)}

# Names of other models, and of relatives that make other calls. The first list holds even where a model's own
# pattern fits too.
_OTHER_CALLS = (
    r"layered|scail|wan.*(animate|s2v|dancer|phantom)|humo|^pid_|_sr_|pony.*v7|pixart|omni_base|longcat|ovi_video"
    r"|hi_?dream.*[eo]1|radiance|zeta_?chroma"
)
_OTHER_VERSIONS = (
    r"qwen_?image_?(edit_?)?[0-9](?![0-9])|wan_?(2_?[3-9]|[3-9])(?![0-9b])|flux_?[3-9](?![0-9])|flux.*(mini|lite)"
    r"|ltxv|ltx_?video|ltx_?2_?[0-9]_|cascade|kolors|aura_?flow|lumina|mochi|cosmos|svd|sv3d"
    r"|hunyuan(?!_?video)|hunyuan_?video_?(1_[0-46-9]_|[2-9](?![0-9])|.*(foley|avatar|custom))|framepack"
    r"|sd_?3(_?5)?_?medium|sd_?v?2_?[01]|v2_1_(512|768)|unclip|zero123|sdxs|ssd_?1b|omnigen|kandinsky"
)
_UNTOLD_SIZE = r"klein|^(?!.*(14b|1_?3b)).*(?<![a-z])vace"
_SDXL_LINEAGES = FileName(r"pony|illustrious|noob_?ai", 5)
NameReading = Model | Literal["another model", "one of several"]
_NAME_PATTERNS: list[tuple[FileName, NameReading]] = [
    *((model.file_name, model) for model in reversed(MODELS.values())),
    (FileName(_OTHER_CALLS, -1), "another model"),
    (FileName(_UNTOLD_SIZE, 1), "one of several"),
    (FileName(_OTHER_VERSIONS, 1), "another model"),
    (_SDXL_LINEAGES, MODELS["sdxl"]),
]
_NAME_PATTERNS.sort(key=lambda entry: entry[0].vagueness)

# Parts of an official name that change no call. A start image counts only where an alias says so.
_IDLE_WORDS = ("", r"t2v|ti2v|a?14b|dev|[0-9]{3}p|diffusers", r"[it]2v|ti2v|a?14b|dev|[0-9]{3}p|diffusers")
# Tensors of relatives that make other calls.
_OTHER_VARIANT = re.compile(
    r"casual_audio_encoder|audio_proj\.|patch_embedding_(mask|pose|global)|nerf_blocks"
    r"|dec_net\.|time_text_embed\.addition_t|.*\.time_stack\."
)


def popular_models() -> list[Model]:
    """They make up nine tenths of the use of ComfyUI's templates, with SDXL and SD 1.5 for people's own workflows."""
    return sorted((model for model in MODELS.values() if model.popular_rank), key=lambda model: model.popular_rank)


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


def spellings(text: str) -> tuple[str, str]:
    """Both are in lower case, with _ for all punctuation. In the second, a capital starts a word too."""
    split = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", text)
    return re.sub(r"[^a-z0-9]+", "_", text.lower()), re.sub(r"[^a-z0-9]+", "_", split.lower())


def has_words(pattern: str, spelt: Sequence[str]) -> bool:
    """The pattern must fit whole words, so that swan22 is no Wan."""
    whole = rf"(?!(?<=[a-z])[a-z])(?:{pattern})(?!(?<=[a-z][a-z])[a-z])"
    return any(re.search(whole, text) for text in spelt)


def readings_of_name(name: str) -> list[NameReading]:
    """Say what a file's or a folder's own name may mean, the likeliest first."""
    spelt = spellings(name[-200:])
    return [reading for file_name, reading in _NAME_PATTERNS if has_words(file_name.pattern, spelt)]


def names_other_calls(name: str) -> bool:
    """Some of those relatives have the very tensors of a model that is known."""
    return readings_of_name(name)[:1] == ["another model"] and has_words(_OTHER_CALLS, spellings(name[-200:]))


def models_by_header(tensors: Mapping[str, Sequence[int]]) -> list[str] | None:
    """Return the likeliest first. It is empty for an unknown relative, and None where the header says nothing."""
    shapes = {re.sub(r"^(model\.)?(diffusion_model\.|net\.)?", "", name): shape for name, shape in tensors.items()}
    if any(map(_OTHER_VARIANT.match, shapes)):
        return []

    def fits(header: Header) -> bool:
        start = f"{header.block_list}."
        blocks = {name.removeprefix(start).partition(".")[0] for name in shapes if name.startswith(start)}
        return len(blocks) == header.blocks and (not header.size or header.size in shapes[header.tensor])

    headers = [(header, model.id) for model in reversed(MODELS.values()) for header in model.headers]
    related = [entry for entry in headers if entry[0].tensor in shapes]
    fitting = sorted((entry for entry in related if fits(entry[0])), key=lambda entry: entry[0].needs_name)
    clear = [entry for entry in fitting if not entry[0].is_vague]
    return [model_id for _, model_id in clear or fitting] if related else None
