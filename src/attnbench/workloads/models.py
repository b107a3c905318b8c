"""The model catalogue."""

import dataclasses
import re
from collections.abc import Callable
from dataclasses import dataclass

from ..errors import unknown_name
from .formulas import (
    Formula,
    Size,
    Workload,
    ace_calls,
    anima_calls,
    ernie_calls,
    flux1_calls,
    flux2_calls,
    flux3_calls,
    hunyuan_calls,
    krea_calls,
    ltx_calls,
    minimax_calls,
    minimax_picture_text,
    qwen21_calls,
    qwen_calls,
    sd35_calls,
    unet_calls,
    wan_calls,
    z_image_calls,
)

MEGAPIXEL: Size = (1024, 1024)
CLIP_VISION_TOKENS = 257
_SIGLIP_TOKENS = 729
QWEN_PICTURE_TEXT = 196  # of any size: it is scaled to about 384x384 first


@dataclass(frozen=True)
class Bulk:
    """A forward pass outside attention, as benchmarks/observe_calls.py counts it in ComfyUI's code."""

    billion_weights: float  # that a token of the longest call meets
    operations: int  # that the host launches


@dataclass(frozen=True)
class Model:
    id: str
    name: str
    formula: Formula
    default: Workload
    steps: int
    cfg: float
    dtypes: tuple[str, ...]  # the 16-bit types that ComfyUI allows it, the preferred one first
    bulk: Bulk
    pixel_step: int = 8  # the latent drops any remainder
    frame_step: int = 4  # frame counts are first_frames + k * frame_step
    first_frames: int = 1
    frames_round_up: bool = False
    half_size_steps: int = 0  # of the default steps, those that run at half the size
    batches_cfg: bool = False  # its text has one length, so both passes of a step are launched as one
    low_precision: bool = True
    patchable: bool = True
    observed: bool = True  # False: read from ComfyUI's source, and its operations taken to be Klein's for each block
    takes_refs: bool = False
    picture_text: Callable[[Size], int] | None = None  # what a picture that its text encoder sees adds to the text
    vision_tokens: int = 0  # of each picture from a CLIP vision model; 0 where it ignores them
    takes_batch: bool = True


def _image(text: int, side: int = 1024) -> Workload:
    return Workload(side, side, text=text)


def _qwen_picture_text(size: Size) -> int:
    return QWEN_PICTURE_TEXT


_SONG = Workload(seconds=120, text=400)
_LTX_CLIP = Workload(1280, 720, 126, text=1024)
_WAN_CLIP = Workload(832, 480, 81, text=512)
_SD15 = unet_calls(
    ("high", 1, 8, 40, 5, 2), ("mid", 2, 8, 80, 5, 2), ("low", 4, 8, 160, 5, 2), ("core", 8, 8, 160, 1, 1)
)
_SDXL = unet_calls(("high", 2, 10, 64, 10, 4), ("low", 4, 20, 64, 60, 30))
_REFINER = unet_calls(("high", 2, 12, 64, 20, 0), ("low", 4, 24, 64, 20, 0), ("core", 8, 24, 64, 4, 0))

_FP16_FIRST, _BF16_FIRST, _BF16_ONLY = ("fp16", "bf16"), ("bf16", "fp16"), ("bf16",)


def _ltx(model_id: str) -> Model:
    model = Model(model_id, model_id.upper(), ltx_calls, _LTX_CLIP, 11, 1, _BF16_ONLY, Bulk(13.07, 22518))
    return dataclasses.replace(model, pixel_step=32, frame_step=8, half_size_steps=8, takes_refs=True)


# fmt: off
MODELS = {model.id: model for model in (
    Model("sd15", "SD 1.5", _SD15, _image(77, 512),
          20, 8, _FP16_FIRST, Bulk(0.08, 1637), batches_cfg=True),
    Model("sdxl", "SDXL-1.0", _SDXL, _image(77),
          25, 7, _FP16_FIRST, Bulk(0.73, 5419), batches_cfg=True),
    Model("sdxl-refiner", "SDXL Refiner", _REFINER, _image(77),
          5, 8, _FP16_FIRST, Bulk(0.74, 3647), batches_cfg=True),
    Model("sd35-large", "SD3.5-Large", sd35_calls, _image(154),
          20, 4, _FP16_FIRST, Bulk(2.70, 5206), batches_cfg=True),
    Model("flux1", "Flux.1-Dev (Kontext, Krea)", flux1_calls, _image(256),
          20, 1, _BF16_FIRST, Bulk(6.46, 4248), takes_refs=True),
    Model("flux2", "Flux.2-Dev", flux2_calls(48, 8, 48), _image(512),
          20, 1, _BF16_FIRST, Bulk(27.49, 3117), pixel_step=16, takes_refs=True),
    Model("flux2-klein-9b", "Flux.2-Dev (Klein 9B)", flux2_calls(32, 8, 24), _image(512),
          20, 5, _BF16_FIRST, Bulk(6.99, 2085), pixel_step=16, takes_refs=True),
    Model("flux2-klein-4b", "Flux.2 Klein 4B", flux2_calls(24, 5, 20), _image(512),
          20, 5, _BF16_FIRST, Bulk(3.07, 1586), pixel_step=16, takes_refs=True),
    Model("z-image", "Z-Image (Turbo)", z_image_calls, _image(32),
          8, 1, _BF16_FIRST, Bulk(5.66, 3163)),
    Model("qwen-image", "Qwen-Image-2512", qwen_calls, _image(89, 1328),
          50, 4, _BF16_ONLY, Bulk(6.80, 9095), takes_refs=True, picture_text=_qwen_picture_text),
    Model("qwen-image-edit", "Qwen-Image-Edit-2511", qwen_calls, Workload(1024, 1024, text=220, refs=(MEGAPIXEL,)),
          40, 4, _BF16_ONLY, Bulk(6.80, 9133), takes_refs=True, picture_text=_qwen_picture_text),
    Model("ernie-image", "ERNIE-Image (Turbo)", ernie_calls, _image(256),
          20, 4, _BF16_ONLY, Bulk(7.85, 2745), pixel_step=16, patchable=False),
    Model("anima", "Anima", anima_calls, _image(512),
          30, 4, _BF16_FIRST, Bulk(1.66, 4078), batches_cfg=True),
    _ltx("ltx-2"),
    _ltx("ltx-2.3"),
    _ltx("ltx-2.5"),
    Model("wan2.1", "Wan2.1 14B", wan_calls(40, 40), _WAN_CLIP,
          20, 6, _FP16_FIRST, Bulk(11.99, 4747), vision_tokens=CLIP_VISION_TOKENS),
    Model("wan2.1-1.3b", "Wan2.1 1.3B", wan_calls(12, 30), _WAN_CLIP,
          30, 6, _FP16_FIRST, Bulk(1.25, 3597), vision_tokens=CLIP_VISION_TOKENS),
    Model("wan2.1-vace", "Wan2.1 VACE 14B", wan_calls(40, 40 + 8), _WAN_CLIP,
          20, 6, _FP16_FIRST, Bulk(14.62, 5677), takes_refs=True),
    Model("wan2.1-vace-1.3b", "Wan2.1 VACE 1.3B", wan_calls(12, 30 + 15), _WAN_CLIP,
          20, 6, _FP16_FIRST, Bulk(1.92, 5377), takes_refs=True),
    Model("wan2.2", "Wan2.2", wan_calls(40, 40), Workload(640, 640, 81, text=512),
          20, 3.5, _FP16_FIRST, Bulk(11.99, 4747)),
    Model("wan2.2-5b", "Wan2.2 5B", wan_calls(24, 30, 16), Workload(1280, 704, 121, text=512),
          20, 5, _FP16_FIRST, Bulk(4.35, 3597), pixel_step=16),
    Model("hunyuanvideo-1.5", "HunyuanVideo-1.5", hunyuan_calls, Workload(1280, 720, 121, text=77),
          20, 6, _FP16_FIRST, Bulk(2.72, 6658), pixel_step=16, vision_tokens=_SIGLIP_TOKENS),
    Model("ace-step-1.5", "ACE-Step-1.5", ace_calls(16, 24), _SONG,
          8, 1, _BF16_ONLY, Bulk(1.19, 5464), low_precision=False, patchable=False),
    Model("ace-step-1.5-xl", "ACE-Step-1.5 XL", ace_calls(32, 32), _SONG,
          50, 7, _BF16_ONLY, Bulk(2.45, 6724), low_precision=False, patchable=False),
    Model("minimax-h3", "MiniMax H3", minimax_calls, Workload(864, 480, 124, text=256),
          20, 1, _BF16_ONLY, Bulk(19.27, 5651), pixel_step=32, frame_step=17, first_frames=5, frames_round_up=True,
          takes_refs=True, picture_text=minimax_picture_text, takes_batch=False),
    Model("qwen-image-2.1", "Qwen-Image-2.1", qwen21_calls, _image(256),
          25, 1, _BF16_ONLY, Bulk(6.98, 2100), pixel_step=16, observed=False, takes_refs=True),
    Model("krea2", "Krea 2", krea_calls, _image(256),
          8, 1, _BF16_FIRST, Bulk(12.29, 3558), takes_refs=True),
    Model("flux3-klein", "FLUX 3 Klein", flux3_calls, _image(320),
          50, 3.5, _BF16_FIRST, Bulk(4.00, 2100), pixel_step=16, observed=False, takes_refs=True),
)}
# fmt: on


def _variant(model_id: str, refs: int = 0, sees_start_image: bool = False) -> Model:
    model = MODELS[model_id]
    vision = model.vision_tokens if sees_start_image else 0
    return dataclasses.replace(
        model, default=dataclasses.replace(model.default, refs=(MEGAPIXEL,) * refs, vision=vision)
    )


# The names that people use. Case and punctuation do not count.
ALIASES = {
    "sd1 stable-diffusion-1.5": MODELS["sd15"],
    "pony illustrious noobai sdxl-1.0": MODELS["sdxl"],
    "sd3.5": MODELS["sd35-large"],
    "flux flux-dev flux1-dev flux-krea flux1-krea flux-fill flux1-fill": MODELS["flux1"],
    "flux-kontext flux1-kontext kontext": _variant("flux1", refs=1),
    "flux-schnell flux1-schnell": dataclasses.replace(MODELS["flux1"], steps=4),
    "flux2-dev": MODELS["flux2"],
    "klein-9b": MODELS["flux2-klein-9b"],
    "klein-4b": MODELS["flux2-klein-4b"],
    "z-image-turbo zit": MODELS["z-image"],
    "qwen qwen-image-2512": MODELS["qwen-image"],
    "qwen-edit qwen-image-edit-2509 qwen-image-edit-2511": MODELS["qwen-image-edit"],
    "wan2.1-14b wan2.1-t2v": MODELS["wan2.1"],
    "wan2.1-i2v": _variant("wan2.1", sees_start_image=True),
    "wan2.1-1.3b-i2v": _variant("wan2.1-1.3b", sees_start_image=True),
    "vace wan-vace wan2.1-vace-14b": MODELS["wan2.1-vace"],
    "wan2.2-14b wan2.2-t2v wan2.2-i2v": MODELS["wan2.2"],
    "hunyuan-1.5": MODELS["hunyuanvideo-1.5"],
    "hunyuanvideo-1.5-i2v": _variant("hunyuanvideo-1.5", sees_start_image=True),
    "h3": MODELS["minimax-h3"],
}


# Parts of an official name that change no call. A start image counts only where an alias says so.
_IDLE_WORDS = ("", r"t2v|ti2v|a?14b|dev|[0-9]{3}p|diffusers", r"[it]2v|ti2v|a?14b|dev|[0-9]{3}p|diffusers")


def _bare(name: str, idle_words: str = "") -> str:
    words = re.split(r"[\s._()\[\]-]+", name.lower())
    return "".join(word for word in words if not re.fullmatch(idle_words, word))


_BY_BARE_NAME = {_bare(model.name): model for model in MODELS.values()}
_BY_BARE_NAME |= {_bare(name): model for names, model in (MODELS | ALIASES).items() for name in names.split()}


def model_named(name: str) -> Model | None:
    return next(filter(None, (_BY_BARE_NAME.get(_bare(name, idle)) for idle in _IDLE_WORDS)), None)


def find_model(name: str) -> Model:
    model = model_named(name)
    if model is None:
        raise unknown_name("model", name, MODELS)
    return model
