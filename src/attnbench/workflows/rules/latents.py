"""Rules for latents, and for the nodes that make one along with its conditioning."""

import dataclasses
import functools

from ..values import Extent, Unread, attempt, joined, known, with_gap
from .pictures import fitted_size, part_of_batch
from .record import NodeInputs, Outputs, RuleBook, not_modelled

LATENT_RULES = RuleBook()
LATENT_RULES.passes_on("SetLatentNoiseMask LatentFlip LatentMultiply LatentApplyOperation", "samples")
LATENT_RULES.passes_on("LTXVImgToVideoInplace", "latent")
LATENT_RULES.passes_on("LTXVConcatAVLatent", "video_latent")
LATENT_RULES.passes_on("LTXVSeparateAVLatent", "av_latent")

_VIDEO_WIDGETS = "width height length batch_size"


def empty_latent(inputs: NodeInputs, cell: int = 0) -> Extent:
    frames = attempt(lambda: inputs.whole("length", 1, least=1))
    batch = attempt(lambda: inputs.whole("batch_size", 1, least=1))
    return Extent(attempt(inputs.size), frames, batch, cell=cell, is_empty=True)


def _empty(cell: int, inputs: NodeInputs) -> Outputs:
    return [empty_latent(inputs, cell)]


LATENT_RULES.rule("EmptyLatentImage EmptySD3LatentImage", "width height batch_size")(functools.partial(_empty, 8))
LATENT_RULES.rule("EmptyFlux2LatentImage", "width height batch_size")(functools.partial(_empty, 16))
LATENT_RULES.rule("EmptyHunyuanLatentVideo", _VIDEO_WIDGETS)(functools.partial(_empty, 8))
LATENT_RULES.rule("EmptyHunyuanVideo15Latent", _VIDEO_WIDGETS)(functools.partial(_empty, 16))
LATENT_RULES.rule("EmptyLTXVLatentVideo", _VIDEO_WIDGETS)(functools.partial(_empty, 32))
LATENT_RULES.rule("EmptyMiniMaxH3LatentAV", "width height length")(functools.partial(_empty, 0))


@LATENT_RULES.rule("EmptyAceStep1.5LatentAudio", "seconds batch_size")
def _empty_sound(inputs: NodeInputs) -> Outputs:
    batch = attempt(lambda: inputs.whole("batch_size", 1, least=1))
    return [Extent(inputs.unusable("size"), batch=batch, seconds=attempt(lambda: inputs.number("seconds")))]


@LATENT_RULES.rule("VAEEncode VAEEncodeTiled VAEEncodeForInpaint")
def _encoded(inputs: NodeInputs) -> Outputs:
    return [dataclasses.replace(inputs.extent("pixels"), cell=0, is_empty=False, guides=0)]


LATENT_RULES.passes_on("VAEDecode VAEDecodeTiled", "samples")


@LATENT_RULES.rule("InpaintModelConditioning InstructPixToPixConditioning")
def _encoded_with_conditioning(inputs: NodeInputs) -> Outputs:
    return [inputs.conditioning("positive"), inputs.conditioning("negative"), *_encoded(inputs)]


@LATENT_RULES.rule("LatentUpscale", "_ width height")
def _latent_scaled_to(inputs: NodeInputs) -> Outputs:
    """It takes every latent for one of 8 pixels to a cell."""
    latent, width, height = inputs.extent("samples"), inputs.whole("width"), inputs.whole("height")
    if not width and not height:
        return [latent]
    return [dataclasses.replace(latent.resized(lambda: fitted_size(latent, width, height)), cell=8)]


@LATENT_RULES.rule("LatentUpscaleBy", "_ scale_by")
def _latent_scaled_by(inputs: NodeInputs) -> Outputs:
    latent = inputs.extent("samples")
    return [latent.zoomed(inputs.number("scale_by"), latent.cell or 8)]


@LATENT_RULES.rule("LTXVLatentUpsampler")
def _latent_upsampled(inputs: NodeInputs) -> Outputs:
    return [inputs.extent("samples").zoomed(inputs.number("upscale_model"), 32)]


@LATENT_RULES.rule("RepeatLatentBatch", "amount")
def _repeated_latent(inputs: NodeInputs) -> Outputs:
    latent = inputs.extent("samples")
    return [dataclasses.replace(latent, batch=attempt(lambda: known(latent.batch) * inputs.whole("amount", least=1)))]


@LATENT_RULES.rule("LatentFromBatch", "batch_index length")
def _part_of_latent(inputs: NodeInputs) -> Outputs:
    latent = inputs.extent("samples")
    return [dataclasses.replace(latent, batch=attempt(lambda: part_of_batch(inputs, latent.batch)))]


@LATENT_RULES.rule("Wan22ImageToVideoLatent", _VIDEO_WIDGETS)
def _wan_5b_latent(inputs: NodeInputs) -> Outputs:
    latent = empty_latent(inputs, 16)
    return [latent if inputs.has("start_image") else dataclasses.replace(latent, batch=1)]


@LATENT_RULES.rule("WanImageToVideo WanFirstLastFrameToVideo WanFunInpaintToVideo WanFunControlToVideo", _VIDEO_WIDGETS)
@LATENT_RULES.rule("Wan22FunControlToVideo WanCameraImageToVideo WanVaceToVideo", _VIDEO_WIDGETS)
@LATENT_RULES.rule("HunyuanVideo15ImageToVideo LTXVImgToVideo WanAnimateToVideo", _VIDEO_WIDGETS)
def _image_to_video(inputs: NodeInputs) -> Outputs:
    """A start image or a control video goes into the latent's channels, and adds no token. A reference adds a frame."""
    seen = sum(map(inputs.has, ("clip_vision_output", "clip_vision_start_image", "clip_vision_end_image")))
    guides = int(inputs.has("reference_image") or inputs.has("ref_image"))
    latent = dataclasses.replace(empty_latent(inputs), guides=guides)
    vace_inputs = inputs.conditioning("positive").vace_inputs + (inputs.node.type == "WanVaceToVideo")
    if vace_inputs > 1:
        latent = with_gap(latent, not_modelled(f"A second VACE input, {inputs.label},"))
    prompts = [
        inputs.conditioning(name, vision_pictures=seen, vace_inputs=vace_inputs) for name in ("positive", "negative")
    ]
    return [*prompts, latent, guides]


@LATENT_RULES.rule("WanCameraEmbedding", "_ width height length")
def _camera_path(inputs: NodeInputs) -> Outputs:
    return ["camera", *map(inputs.values.get, ("width", "height", "length"))]


@LATENT_RULES.rule("TrimVideoLatent", "trim_amount")
def _trimmed(inputs: NodeInputs) -> Outputs:
    latent = inputs.extent("samples")
    frames = attempt(lambda: known(latent.frames) - 4 * (inputs.whole("trim_amount") - latent.guides))
    return [dataclasses.replace(latent, frames=frames, guides=0)]


@LATENT_RULES.rule("LTXVAddGuide LTXVAddGuideAdvanced", "_ strength")
def _guided(inputs: NodeInputs) -> Outputs:
    latent, frames = inputs.extent("latent"), inputs.extent("image").frames
    if isinstance(frames, Unread) or inputs.has("iclora_parameters"):
        latent, frames = with_gap(latent, not_modelled(f"The video in {inputs.label}")), 1
    if attempt(lambda: inputs.number("strength")) != 1 or inputs.has("attention_mask"):
        latent = dataclasses.replace(latent, soft_guides=joined(latent.soft_guides, inputs.label))
    latent = dataclasses.replace(latent, guides=latent.guides + (max(1, frames) - 1) // 8 + 1)
    return [inputs.conditioning("positive"), inputs.conditioning("negative"), latent]


@LATENT_RULES.rule("LTXVCropGuides")
def _without_guides(inputs: NodeInputs) -> Outputs:
    latent = dataclasses.replace(inputs.extent("latent"), guides=0, soft_guides=())
    return [inputs.conditioning("positive"), inputs.conditioning("negative"), latent]
