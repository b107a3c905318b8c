"""Rules for what a prompt brings with it: reference images and ControlNets."""

import dataclasses
import math
from collections.abc import Callable, Sequence

from ...catalogue.models.generation import MAX_REFS
from ...catalogue.models.pictures import QWEN_PICTURE_TEXT
from ...catalogue.models.record import Size
from ...catalogue.models.videos import minimax_picture_text
from ..values import MEGAPIXEL_AREA, Conditioning, Extent, Unread, attempt, known, with_gap
from .latents import empty_latent
from .pictures import scaled_size, with_area
from .record import NodeInputs, Outputs, RuleBook, not_modelled

CONDITIONING_RULES = RuleBook()
CONDITIONING_RULES.passes_on(
    "ConditioningZeroOut FluxGuidance FluxDisableGuidance ConditioningMultiply", "conditioning"
)
CONDITIONING_RULES.passes_on("unCLIPConditioning", "conditioning")
CONDITIONING_RULES.passes_on("ConditioningConcat ConditioningAverage", "conditioning_to")


def _sizes(inputs: NodeInputs, names: Sequence[str], scale: Callable[[Size], Size]) -> tuple[Size | Unread, ...]:
    def one(name: str) -> Size | Unread:
        return attempt(lambda: scale(known(inputs.extent(name).size)))

    return tuple(one(name) for name in names if inputs.has(name))


def _with_refs(conditioning: Conditioning, refs: Sequence[Size | Unread], picture_text: int = 0) -> Conditioning:
    refs = (*conditioning.refs, *refs)
    if len(refs) > MAX_REFS:
        raise Unread(f"it has more than {MAX_REFS} reference images")
    return dataclasses.replace(conditioning, refs=refs, picture_text=conditioning.picture_text + picture_text)


@CONDITIONING_RULES.rule("ReferenceLatent")
def _reference(inputs: NodeInputs) -> Outputs:
    return [_with_refs(inputs.conditioning("conditioning"), _sizes(inputs, ["latent"], lambda size: size))]


@CONDITIONING_RULES.rule("FluxKontextMultiReferenceLatentMethod")
def _reference_method(inputs: NodeInputs) -> Outputs:
    return [inputs.conditioning("conditioning", has_ref_method=True)]


@CONDITIONING_RULES.rule("ReferenceMultiLatent", "resolution resolution.megapixels")
def _several_references(inputs: NodeInputs) -> Outputs:
    def scale(size: Size) -> Size:
        if inputs.of("resolution", str) == "resize":
            return with_area(size, inputs.number("resolution.megapixels") * MEGAPIXEL_AREA, 16)
        return size

    refs = _sizes(inputs, inputs.group("images"), scale) if inputs.has("vae") else ()
    latent = Extent(refs[0] if refs else inputs.unusable("image"))
    return [*(_with_refs(inputs.conditioning(name), refs) for name in ("positive", "negative")), latent]


@CONDITIONING_RULES.rule("TextEncodeQwenImageEdit")
def _qwen_edit(inputs: NodeInputs) -> Outputs:
    refs = _sizes(inputs, ["image"], lambda size: with_area(size, MEGAPIXEL_AREA))
    return [Conditioning(refs if inputs.has("vae") else (), picture_text=len(refs) * MEGAPIXEL_AREA // 28**2)]


@CONDITIONING_RULES.rule("TextEncodeQwenImageEditPlus")
def _qwen_edit_plus(inputs: NodeInputs) -> Outputs:
    refs = _sizes(inputs, ["image1", "image2", "image3"], lambda size: with_area(size, MEGAPIXEL_AREA, 8))
    return [Conditioning(refs if inputs.has("vae") else (), picture_text=len(refs) * QWEN_PICTURE_TEXT)]


@CONDITIONING_RULES.rule("TextEncodeQwenImage21", "_ _ resolution")
def _qwen21(inputs: NodeInputs) -> Outputs:
    def scale(size: Size) -> Size:
        return with_area(size, inputs.whole("resolution") ** 2 or size[0] * size[1], 32)

    refs = _sizes(inputs, inputs.group("images"), scale)
    conditioning = _with_refs(Conditioning(), refs if inputs.has("vae") else ())
    return [conditioning, conditioning, Extent(refs[0] if refs else inputs.unusable("image"))]


def _seen_by_minimax(refs: Sequence[Size | Unread]) -> Conditioning:
    text = sum(minimax_picture_text(size) for size in refs if not isinstance(size, Unread))
    return _with_refs(Conditioning(), refs, text)


@CONDITIONING_RULES.rule("MiniMaxH3ImageToVideo", "_ width height length")
def _minimax_keyframes(inputs: NodeInputs) -> Outputs:
    latent = empty_latent(inputs)
    return [_seen_by_minimax([latent.size for name in ("first_frame", "last_frame") if inputs.has(name)]), latent]


@CONDITIONING_RULES.rule("MiniMaxH3ReferenceToVideo", "_ width height length ref_image_size")
def _minimax_references(inputs: NodeInputs) -> Outputs:
    def scale(size: Size) -> Size:
        if inputs.values.get("ref_image_size", "match") == "match":
            return scaled_size(size, min(1, math.sqrt(math.prod(inputs.size()) / math.prod(size))), 32)
        return scaled_size(size, min(1, 2048 / min(size)), 32)

    conditioning = _seen_by_minimax(_sizes(inputs, inputs.group("ref_images"), scale))
    if inputs.group("ref_videos") or inputs.group("ref_audios"):
        conditioning = with_gap(conditioning, not_modelled(f"A video or sound in {inputs.label}"))
    return [conditioning, empty_latent(inputs)]


@CONDITIONING_RULES.rule("MiniMaxH3AddGuide")
def _minimax_guide(inputs: NodeInputs) -> Outputs:
    conditioning, frames = inputs.conditioning("positive"), inputs.extent("image").frames
    if inputs.has("audio") or isinstance(frames, Unread) or frames >= 5:
        return [with_gap(conditioning, not_modelled(f"A video or sound in {inputs.label}"))]
    return [_with_refs(conditioning, [inputs.extent("latent").size])]


@CONDITIONING_RULES.rule("LTXVConditioning", "frame_rate")
def _frame_rate(inputs: NodeInputs) -> Outputs:
    rate = attempt(lambda: inputs.number("frame_rate"))
    # It sets only the length of the sound, which is under 1% of the work.
    fps = 25 if isinstance(rate, Unread) or rate < 1 else rate
    return [inputs.conditioning(name, fps=fps) for name in ("positive", "negative")]


@CONDITIONING_RULES.rule("ControlNetLoader DiffControlNetLoader", "control_net_name")
def _controlnet_file(inputs: NodeInputs) -> Outputs:
    return [inputs.of("control_net_name", str)]


CONDITIONING_RULES.passes_on("SetUnionControlNetType", "control_net")


@CONDITIONING_RULES.rule("ControlNetApply", "strength")
@CONDITIONING_RULES.rule(
    "ControlNetApplyAdvanced ControlNetInpaintingAliMamaApply", "strength start_percent end_percent"
)
def _controlled(inputs: NodeInputs) -> Outputs:
    share = min(1, inputs.number("end_percent", 1) - inputs.number("start_percent", 0))
    added = ((inputs.of("control_net", str), share),) if inputs.number("strength") and share > 0 else ()
    names = ["conditioning"] if inputs.has("conditioning") else ["positive", "negative"]
    return [inputs.conditioning(name, controls=(inputs.conditioning(name).controls + added)[:50]) for name in names]
