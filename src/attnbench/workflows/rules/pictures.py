"""Rules for the size and number of pictures."""

import dataclasses
import math
import re

from ...catalogue.models.generation import snapped_size
from ...catalogue.models.record import Size
from ..local_files import Footage, shown_file_name
from ..values import MEGAPIXEL_AREA, Extent, Unread, attempt, known
from .record import NodeInputs, Outputs, RuleBook

PICTURE_RULES = RuleBook()
PICTURE_RULES.passes_on("LTXVPreprocess Canny ImageInvert ImageBlur ImageSharpen ImageQuantize ImageAddNoise", "image")
PICTURE_RULES.passes_on("JoinImageWithAlpha SplitImageWithAlpha ImageToMask", "image")
PICTURE_RULES.passes_on("MaskToImage InvertMask GrowMask", "mask")
PICTURE_RULES.passes_on("ImageCompositeMasked", "destination")
PICTURE_RULES.passes_on("ImageBlend", "image1")
PICTURE_RULES.passes_on("SaveImage SaveImageAdvanced PreviewImage CreateVideo", "images")

_KONTEXT_SIDES = (672, 688, 720, 752, 800, 832, 880, 944, 1024, 1104, 1184, 1248, 1328, 1392, 1456, 1504, 1568)
# The widgets that follow each choice of the node "Resize Image/Mask".
RESIZE_WIDGETS = {
    "scale dimensions": "width height",
    "scale by multiplier": "multiplier",
    "scale longer dimension": "longer_size",
    "scale shorter dimension": "shorter_size",
    "scale width": "width",
    "scale height": "height",
    "scale total pixels": "megapixels",
    "scale to multiple": "multiple",
}


def scaled_size(size: Size, factor: float, multiple: int = 1) -> Size:
    width, height = (max(1, round(side * factor / multiple)) * multiple for side in size)
    return width, height


def with_area(size: Size, pixels: float, multiple: int = 1) -> Size:
    return scaled_size(size, math.sqrt(pixels / (size[0] * size[1])), multiple)


def fitted_size(picture: Extent, width: int, height: int) -> Size:
    """A side of 0 keeps the proportions."""
    if width and height:
        return width, height
    size = known(picture.size)
    return scaled_size(size, width / size[0] or height / size[1] or 1)


def _loaded(inputs: NodeInputs, name: str, is_video: bool) -> Extent:
    found, shown = inputs.world.files.footage(name, is_video), shown_file_name(name)
    named = "an input file" if shown == "a file" else f"the input {shown}"
    why = f"it depends on {named}, {found if isinstance(found, str) else 'which does not give it'}"
    size: Size | Unread = inputs.world.input_size or Unread(why, "--input-size WxH")
    if isinstance(found, Footage) and isinstance(size, Unread):
        size, inputs.world.inputs_read[inputs.node.id] = found.size, (shown, found.size)
    if isinstance(found, Footage) and found.frames:
        return Extent(size, found.frames, fps=found.fps)
    return Extent(size, Unread(why), fps=Unread(why)) if is_video else Extent(size)


@PICTURE_RULES.rule("LoadImage LoadImageOutput LoadImageMask", "image")
def _loaded_picture(inputs: NodeInputs) -> Outputs:
    return [_loaded(inputs, inputs.of("image", str), is_video=False)] * 2


@PICTURE_RULES.rule("LoadVideo", "file")
def _loaded_video(inputs: NodeInputs) -> Outputs:
    return [_loaded(inputs, inputs.of("file", str), is_video=True)]


@PICTURE_RULES.rule("GetVideoComponents")
def _video_parts(inputs: NodeInputs) -> Outputs:
    video = inputs.extent("video")
    return [video, Unread(f"it depends on the sound from {inputs.label}"), video.fps or inputs.unusable("frame rate")]


@PICTURE_RULES.rule("EmptyImage", "width height batch_size")
def _empty_picture(inputs: NodeInputs) -> Outputs:
    return [Extent(attempt(inputs.size), attempt(lambda: inputs.whole("batch_size", 1)))]


def _measures(picture: Extent) -> list[object]:
    count = attempt(picture.picture_count)
    return [*([picture.size] * 2 if isinstance(picture.size, Unread) else picture.size), count]


@PICTURE_RULES.rule("GetImageSize")
def _picture_size(inputs: NodeInputs) -> Outputs:
    return _measures(inputs.extent("image"))


@PICTURE_RULES.rule("GetImageSizeAndCount")
def _picture_and_size(inputs: NodeInputs) -> Outputs:
    return [inputs.extent("image"), *_measures(inputs.extent("image"))]


@PICTURE_RULES.rule("ImageScale", "_ width height")
def _scaled_to(inputs: NodeInputs) -> Outputs:
    picture = inputs.extent("image")
    return [picture.resized(lambda: fitted_size(picture, inputs.whole("width"), inputs.whole("height")))]


@PICTURE_RULES.rule("ImageScaleBy", "_ scale_by")
def _scaled_by(inputs: NodeInputs) -> Outputs:
    return [inputs.extent("image").zoomed(inputs.number("scale_by"))]


@PICTURE_RULES.rule("ImageScaleToTotalPixels", "_ megapixels resolution_steps")
def _scaled_to_area(inputs: NodeInputs) -> Outputs:
    picture, pixels = inputs.extent("image"), inputs.number("megapixels") * MEGAPIXEL_AREA
    return [picture.resized(lambda: with_area(known(picture.size), pixels, inputs.whole("resolution_steps", 1)))]


@PICTURE_RULES.rule("ImageScaleToMaxDimension", "_ largest_size")
def _scaled_to_side(inputs: NodeInputs) -> Outputs:
    picture, side = inputs.extent("image"), inputs.whole("largest_size")
    return [picture.resized(lambda: scaled_size(known(picture.size), side / max(known(picture.size))))]


@PICTURE_RULES.rule("ResizeAndPadImage", "target_width target_height")
def _padded_to(inputs: NodeInputs) -> Outputs:
    return [inputs.extent("image").resized(lambda: inputs.size("target_width", "target_height"))]


@PICTURE_RULES.rule("FluxKontextImageScale")
def _scaled_for_kontext(inputs: NodeInputs) -> Outputs:
    picture = inputs.extent("image")

    def nearest() -> Size:
        width, height = known(picture.size)
        sizes = zip(_KONTEXT_SIDES, reversed(_KONTEXT_SIDES), strict=True)
        return min(sizes, key=lambda size: abs(width / height - size[0] / size[1]))

    return [picture.resized(nearest)]


def _size_after_resize(inputs: NodeInputs, picture: Extent) -> Size:
    def setting(name: str) -> float:
        return inputs.number(f"resize_type.{name}")

    choice = inputs.of("resize_type", str)
    if choice == "match size":
        return known(inputs.extent("resize_type.match").size)
    if choice in ("scale dimensions", "scale width", "scale height"):
        sides = [int(setting(side)) if side in RESIZE_WIDGETS[choice] else 0 for side in ("width", "height")]
        return fitted_size(picture, *sides)
    if choice not in RESIZE_WIDGETS:
        raise inputs.unusable("resize_type")
    size, amount = known(picture.size), setting(RESIZE_WIDGETS[choice])
    if choice == "scale total pixels":
        return with_area(size, int(amount * MEGAPIXEL_AREA))
    if choice == "scale to multiple":
        return snapped_size(size, int(amount)) if 1 < amount <= min(size) else size
    side = {"scale longer dimension": max(size), "scale shorter dimension": min(size)}.get(choice, 1)
    return scaled_size(size, amount / side)


@PICTURE_RULES.rule("ResizeImageMaskNode", "resize_type")
def _resized(inputs: NodeInputs) -> Outputs:
    picture = inputs.extent("input")
    return [picture.resized(lambda: _size_after_resize(inputs, picture))]


@PICTURE_RULES.rule("ImageResizeKJv2", "width height _ keep_proportion _ _ divisible_by")
def _resized_by_kjnodes(inputs: NodeInputs) -> Outputs:
    picture = inputs.extent("image")

    def new_size() -> Size:
        mode, (width, height) = inputs.of("keep_proportion", str), inputs.size()
        if mode == "resize":
            old = known(picture.size)
            width, height = scaled_size(old, min(width / old[0], height / old[1]))
        elif mode not in ("stretch", "crop"):
            raise Unread(f"{inputs.label} is in a mode that attnbench cannot read")
        return snapped_size((width, height), max(1, inputs.whole("divisible_by")))

    resized = picture.resized(new_size)
    return [resized, *_measures(resized)[:2]]


@PICTURE_RULES.rule("ImagePadForOutpaint", "left top right bottom")
def _outpainted(inputs: NodeInputs) -> Outputs:
    picture = inputs.extent("image")
    wider, taller = inputs.whole("left") + inputs.whole("right"), inputs.whole("top") + inputs.whole("bottom")
    return [picture.resized(lambda: (known(picture.size)[0] + wider, known(picture.size)[1] + taller))] * 2


@PICTURE_RULES.rule("ImageStitch", "direction match_image_size spacing_width")
def _stitched(inputs: NodeInputs) -> Outputs:
    first = inputs.extent("image1")

    def whole_size() -> Size:
        order = 1 if inputs.of("direction", str) in ("left", "right") else -1
        along, across = known(first.size)[::order]
        other_along, other_across = known(inputs.extent("image2").size)[::order]
        if inputs.number("match_image_size"):
            other_along, other_across = int(across * other_along / other_across), across
        along += other_along + inputs.whole("spacing_width") + inputs.whole("spacing_width") % 2
        return (along, max(across, other_across)) if order == 1 else (max(across, other_across), along)

    return [first.resized(whole_size) if inputs.has("image2") else first]


@PICTURE_RULES.rule("UpscaleModelLoader LatentUpscaleModelLoader", "model_name")
def _upscaler_factor(inputs: NodeInputs) -> Outputs:
    name = shown_file_name(inputs.of("model_name", str))
    factor = re.search(r"(?<![0-9.])([1248]|1\.5)x|x([1248](?:\.5)?)(?![0-9])", name.lower())
    if factor is None or "temporal" in name.lower():
        raise Unread(f"the name {name} does not say how much it enlarges")
    return [float(factor[1] or factor[2])]


@PICTURE_RULES.rule("ImageUpscaleWithModel")
def _upscaled(inputs: NodeInputs) -> Outputs:
    return [inputs.extent("image").zoomed(inputs.number("upscale_model"))]


def part_of_batch(inputs: NodeInputs, count: int | Unread) -> int:
    length, start = inputs.whole("length"), int(inputs.number("batch_index"))
    if length == 1:
        return 1
    start += known(count) if start < 0 else 0
    return min(length, max(1, known(count) - max(0, start)))


@PICTURE_RULES.rule("ImageFromBatch", "batch_index length")
def _some_pictures(inputs: NodeInputs) -> Outputs:
    pictures = inputs.extent("image")
    count = attempt(pictures.picture_count)
    return [dataclasses.replace(pictures, frames=attempt(lambda: part_of_batch(inputs, count)), batch=1)]


@PICTURE_RULES.rule("RepeatImageBatch", "amount")
def _repeated_pictures(inputs: NodeInputs) -> Outputs:
    pictures = inputs.extent("image")
    return [dataclasses.replace(pictures, frames=attempt(lambda: known(pictures.frames) * inputs.whole("amount")))]


@PICTURE_RULES.rule("BatchImagesNode ImageBatch")
def _batched_pictures(inputs: NodeInputs) -> Outputs:
    parts = [inputs.extent(name) for name in inputs.group("images") or ("image1", "image2")]
    count = attempt(lambda: sum(part.picture_count() for part in parts))
    return [dataclasses.replace(parts[0], frames=count, batch=1)]
