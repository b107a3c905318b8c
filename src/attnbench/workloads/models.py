"""The model catalogue: from a workload's size to the attention calls of one forward pass."""

from collections.abc import Callable
from dataclasses import dataclass

from ..errors import unknown_name


@dataclass(frozen=True)
class Workload:
    """What the user asks a model for. A field that the model does not use is 0."""

    width: int = 0
    height: int = 0
    frames: int = 0
    seconds: float = 0
    text: int = 0


@dataclass(frozen=True)
class ModelCall:
    role: str
    heads: int
    head_dim: int
    calls: int
    q_len: int
    kv_len: int
    layout: str
    masked: bool = False


Formula = Callable[[Workload], list[ModelCall]]


@dataclass(frozen=True)
class Bulk:
    """A forward pass outside attention, as benchmarks/model_sizes.py counts it in ComfyUI's code."""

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
    bulk: Bulk | None
    pixel_step: int = 8  # the latent drops any remainder
    frame_step: int = 4  # frame counts are first_frames + k * frame_step
    first_frames: int = 1
    frames_round_up: bool = False
    half_size_steps: int = 0  # of the default steps, those that run at half the size
    batches_cfg: bool = False  # its text has one length, so both passes of a step are launched as one
    low_precision: bool = True
    patchable: bool = True
    observed: bool = True  # False: read from ComfyUI's source, never seen running


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def _round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def _patches(w: Workload, latent: int = 8, patch: int = 2) -> int:
    return ceil_div(w.width // latent, patch) * ceil_div(w.height // latent, patch)


def _grid(w: Workload, cell: int = 16) -> int:
    return _patches(w, cell, 1)


def _latent_frames(w: Workload, step: int = 4) -> int:
    return (w.frames - 1) // step + 1


def _square(role: str, heads: int, calls: int, length: int, layout: str, head_dim: int = 128) -> ModelCall:
    return ModelCall(role, heads, head_dim, calls, length, length, layout)


def _sdxl_calls(w: Workload) -> list[ModelCall]:
    high, low = _patches(w), _patches(w, patch=4)
    return [
        ModelCall("self-high", 10, 64, 10, high, high, "NHD"),
        ModelCall("cross-high", 10, 64, 10, high, w.text, "NHD"),
        ModelCall("self-low", 20, 64, 60, low, low, "NHD"),
        ModelCall("cross-low", 20, 64, 60, low, w.text, "NHD"),
    ]


def _joint(heads: int, calls: int, layout: str, image: Callable[[Workload], int], head_dim: int = 128) -> Formula:
    return lambda w: [_square("joint", heads, calls, image(w) + w.text, layout, head_dim)]


def _two_streams(heads: int, double: int, single: int, fused: int, length: int) -> list[ModelCall]:
    return [
        _square("joint-double", heads, double, length, "HND"),
        _square("joint-single", heads, single, length, f"HND:hnd/hnd/fused{fused}"),
    ]


def _flux1_calls(w: Workload) -> list[ModelCall]:
    return _two_streams(24, 19, 38, 7, _patches(w) + w.text)


def _flux2(heads: int, double: int, single: int) -> Formula:
    return lambda w: _two_streams(heads, double, single, 9, _grid(w) + max(512, w.text))


def _z_image_calls(w: Workload) -> list[ModelCall]:
    text, image, layout = _round_up(w.text, 32), _round_up(_patches(w), 32), "HND:nhd/nhd/nhd"
    return [
        _square("text", 30, 2, text, layout),
        _square("image", 30, 2, image, layout),
        _square("joint", 30, 30, image + text, layout),
    ]


def _with_reference_image(w: Workload) -> int:
    return _patches(w) + 4096


def _ltx_calls(w: Workload) -> list[ModelCall]:
    video = _latent_frames(w, 8) * _grid(w, 32)
    audio = w.frames  # 25 audio tokens a second, at 25 frames a second
    text = _round_up(max(1024, w.text), 128)
    return [
        ModelCall("self", 32, 128, 48, video, video, "NHD"),
        ModelCall("cross", 32, 128, 48, video, text, "NHD"),
        ModelCall("audio-self", 32, 64, 48, audio, audio, "NHD"),
        ModelCall("audio-cross", 32, 64, 48, audio, text, "NHD"),
        ModelCall("audio-to-video", 32, 64, 48, video, audio, "NHD"),
        ModelCall("video-to-audio", 32, 64, 48, audio, video, "NHD"),
    ]


def _wan(heads: int, blocks: int, latent: int) -> Formula:
    def calls(w: Workload) -> list[ModelCall]:
        video = _latent_frames(w) * _patches(w, latent)
        return [
            ModelCall("self", heads, 128, blocks, video, video, "NHD"),
            ModelCall("cross", heads, 128, blocks, video, w.text, "NHD"),
        ]

    return calls


def _hunyuan_calls(w: Workload) -> list[ModelCall]:
    return [
        _square("text", 16, 2, w.text, "HND:fused3/fused3/fused3"),
        _square("joint", 16, 54, _latent_frames(w) * _grid(w) + w.text, "HND"),
    ]


def _ace(heads: int, blocks: int) -> Formula:
    def calls(w: Workload) -> list[ModelCall]:
        latent, layout = round(25 * w.seconds), "HND:nhd/hnd/hnd"
        audio = ceil_div(latent, 2)
        lyrics = max(1, w.text - 74)  # the text is a caption of 74 tokens, then the lyrics
        return [
            _square("lyric-encoder", 16, 8, lyrics, layout),
            _square("timbre-encoder", 16, 4, latent, layout),
            ModelCall("self-window", heads, 128, blocks // 2, audio, audio, layout, masked=True),
            ModelCall("cross", heads, 128, blocks, audio, w.text + 1, layout),
            _square("self", heads, blocks // 2, audio, layout),
        ]

    return calls


def _minimax_tokens(w: Workload) -> int:
    return (5 * ((w.frames - 5) // 17) + 2) * _grid(w, 32) + 2 * round(40 * w.frames / 24)


def _qwen21_calls(w: Workload) -> list[ModelCall]:
    return [ModelCall("joint", 32, 128, 32, _grid(w), _grid(w) + w.text, "NHD")]


def _krea_calls(w: Workload) -> list[ModelCall]:
    return [_square("text", 20, 2, w.text, "HND:hnd/hnd/nhd"), _square("joint", 48, 28, _patches(w) + w.text, "HND")]


def _flux3_calls(w: Workload) -> list[ModelCall]:
    return [_square("image", 24, 5, _grid(w), "NHD"), _square("joint", 24, 28, _grid(w) + w.text, "NHD")]


def _image(text: int, side: int = 1024) -> Workload:
    return Workload(side, side, text=text)


_SONG = Workload(seconds=120, text=400)

_FP16_FIRST, _BF16_FIRST, _BF16_ONLY = ("fp16", "bf16"), ("bf16", "fp16"), ("bf16",)

# fmt: off
MODELS = {model.id: model for model in (
    Model("sdxl", "SDXL-1.0", _sdxl_calls, _image(77),
          25, 7, _FP16_FIRST, Bulk(0.73, 5419), batches_cfg=True),
    Model("sd35-large", "SD3.5-Large", _joint(38, 38, "NHD", _patches, 64), _image(154),
          20, 4, _FP16_FIRST, Bulk(2.70, 5206), batches_cfg=True),
    Model("flux1", "Flux.1-Dev (Kontext, Krea)", _flux1_calls, _image(256),
          20, 1, _BF16_FIRST, Bulk(6.46, 4248)),
    Model("flux2", "Flux.2-Dev", _flux2(48, 8, 48), _image(512),
          20, 1, _BF16_FIRST, Bulk(27.49, 3117), pixel_step=16),
    Model("flux2-klein-9b", "Flux.2-Dev (Klein 9B)", _flux2(32, 8, 24), _image(512),
          20, 5, _BF16_FIRST, Bulk(6.99, 2085), pixel_step=16),
    Model("flux2-klein-4b", "Flux.2 Klein 4B", _flux2(24, 5, 20), _image(512),
          20, 5, _BF16_FIRST, Bulk(3.07, 1586), pixel_step=16),
    Model("z-image", "Z-Image (Turbo)", _z_image_calls, _image(32),
          8, 1, _BF16_FIRST, Bulk(5.66, 3163)),
    Model("qwen-image", "Qwen-Image-2512", _joint(24, 60, "HND", _patches), _image(89, 1328),
          50, 4, _BF16_ONLY, Bulk(6.80, 9095)),
    Model("qwen-image-edit", "Qwen-Image-Edit-2511", _joint(24, 60, "HND", _with_reference_image), _image(220),
          40, 4, _BF16_ONLY, Bulk(6.80, 9133)),
    Model("ernie-image", "ERNIE-Image (Turbo)", _joint(32, 36, "NHD", _grid), _image(256),
          20, 4, _BF16_ONLY, Bulk(7.85, 2745), pixel_step=16, patchable=False),
    Model("ltx-2.3", "LTX-2.3", _ltx_calls, Workload(1280, 720, 126, text=1024),
          11, 1, _BF16_ONLY, Bulk(13.07, 22518), pixel_step=32, frame_step=8, half_size_steps=8),
    Model("wan2.2", "Wan2.2", _wan(40, 40, 8), Workload(640, 640, 81, text=512),
          20, 3.5, _FP16_FIRST, Bulk(11.99, 4747)),
    Model("wan2.2-5b", "Wan2.2 5B", _wan(24, 30, 16), Workload(1280, 704, 121, text=512),
          20, 5, _FP16_FIRST, Bulk(4.35, 3597), pixel_step=16),
    Model("hunyuanvideo-1.5", "HunyuanVideo-1.5", _hunyuan_calls, Workload(1280, 720, 121, text=77),
          20, 6, _FP16_FIRST, Bulk(2.72, 6658), pixel_step=16),
    Model("ace-step-1.5", "ACE-Step-1.5", _ace(16, 24), _SONG,
          8, 1, _BF16_ONLY, Bulk(1.19, 5464), low_precision=False, patchable=False),
    Model("ace-step-1.5-xl", "ACE-Step-1.5 XL", _ace(32, 32), _SONG,
          50, 7, _BF16_ONLY, Bulk(2.45, 6724), low_precision=False, patchable=False),
    Model("minimax-h3", "MiniMax H3", _joint(56, 50, "HND:fused3/fused3/fused3", _minimax_tokens),
          Workload(864, 480, 124, text=256), 20, 1, _BF16_ONLY, Bulk(19.27, 5651),
          pixel_step=32, frame_step=17, first_frames=5, frames_round_up=True, observed=False),
    Model("qwen-image-2.1", "Qwen-Image-2.1", _qwen21_calls, _image(256),
          25, 1, _BF16_ONLY, None, pixel_step=16, observed=False),
    Model("krea2", "Krea 2", _krea_calls, _image(256),
          8, 1, _BF16_FIRST, Bulk(12.29, 3558), observed=False),
    Model("flux3-klein", "FLUX 3 Klein", _flux3_calls, _image(320),
          50, 3.5, _BF16_FIRST, None, pixel_step=16, observed=False),
)}
# fmt: on


def find_model(name: str) -> Model:
    model = MODELS.get(name.strip().lower())
    if model is None:
        raise unknown_name("model", name, MODELS)
    return model
