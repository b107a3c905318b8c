"""Which model a checkpoint holds, by its header or else by its name."""

import dataclasses
import importlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

from ..workloads.generation import Weights
from ..workloads.models import MODELS, Model

# The first that matches counts. Names are in lower case, with _ for all punctuation.
_NAME_PATTERNS = (
    (r"layered|scail|wan.*(animate|s2v|dancer|phantom)|humo_|^pid_|_sr_|svdq|nunchaku|pony.*v7|pixart|omni_base", ""),
    (r"minimax_?h3|fasth3", "minimax-h3"),
    (r"ltx_?2_?5(?![0-9b])", "ltx-2.5"),
    (r"ltx_?2_?3(?![0-9b])", "ltx-2.3"),
    (r"ltx_?2(?![0-9b]|_[0-9]_)", "ltx-2"),
    (r"qwen_?image_?(edit_?)?2_?1(?![0-9])", "qwen-image-2.1"),
    (r"qwen_?image_?(edit_?)?[0-9](?![0-9])", ""),
    (r"(qwen|firered).*edit", "qwen-image-edit"),
    (r"qwen_?image|qwen_rapid", "qwen-image"),
    (r"(?<![a-z])z_?image|(?<![a-z])zit(?![a-z])", "z-image"),
    (r"wan_?(2_?[3-9]|[3-9])(?![0-9b])", ""),
    (r"vace.*1_?3b|1_?3b.*vace", "wan2.1-vace-1.3b"),
    (r"vace.*14b|14b.*vace", "wan2.1-vace"),
    (r"vace", ""),
    (r"wan.*1_?3b", "wan2.1-1.3b"),
    (r"wan.*(?<![0-9])5b|wan.*ti2v", "wan2.2-5b"),
    (r"wan_?2_?2", "wan2.2"),
    (r"wan_?2_?1.*14b", "wan2.1"),
    (r"hunyuan_?video_?1_?5", "hunyuanvideo-1.5"),
    (r"ace_?step.*1_?5.*xl", "ace-step-1.5-xl"),
    (r"ace_?step.*1_?5", "ace-step-1.5"),
    (r"flux_?3.*klein", "flux3-klein"),
    (r"klein.*9b|9b.*klein", "flux2-klein-9b"),
    (r"klein.*4b|4b.*klein", "flux2-klein-4b"),
    (r"klein|flux_?[3-9](?![0-9])|flux.*(mini|lite)(?![a-z])|chroma", ""),
    (r"flux_?2(?![0-9])", "flux2"),
    (r"krea_?2(?![0-9])", "krea2"),
    (r"flux|kontext", "flux1"),
    (r"sd_?3_?5_?large", "sd35-large"),
    (r"ernie_?image", "ernie-image"),
    (r"xl_?refiner", "sdxl-refiner"),
    (r"sd_?xl|(?<!x)xl(_|$|v?[0-9])|pony|illustrious|noobai", "sdxl"),
    (r"(?<![a-z])anima(?![a-z])", "anima"),
    (r"sd_?v?1_?5(?![0-9])|v1_5_(pruned|inpainting)|dreamshaper_8", "sd15"),
)

_UNET_TEXT_KEYS = "middle_block.1.transformer_blocks.0.attn2.to_k.weight"
_FLUX2_MARK = "double_stream_modulation_img.lin.weight"
_ACE_MARK = "encoder.lyric_encoder.layers.0.input_layernorm.weight"
# Models that make the same calls; a tensor that marks them; one of its sizes, or 0; a list of blocks; its length.
_HEADER_MARKS = (
    ("sd15", _UNET_TEXT_KEYS, 768, "middle_block.1.transformer_blocks", 1),
    ("sdxl", _UNET_TEXT_KEYS, 2048, "middle_block.1.transformer_blocks", 10),
    ("sdxl-refiner", _UNET_TEXT_KEYS, 1536, "middle_block.1.transformer_blocks", 4),
    ("sd35-large", "joint_blocks.0.context_block.attn.qkv.weight", 0, "joint_blocks", 38),
    ("flux1", "vector_in.in_layer.weight", 3072, "single_blocks", 38),
    ("flux2", _FLUX2_MARK, 0, "single_blocks", 48),
    ("flux2-klein-9b", _FLUX2_MARK, 0, "single_blocks", 24),
    ("flux2-klein-4b", _FLUX2_MARK, 0, "single_blocks", 20),
    ("flux3-klein", "emb_in.image.weight", 3072, "single_blocks", 28),
    ("z-image", "cap_embedder.1.weight", 3840, "layers", 30),
    ("qwen-image qwen-image-edit", "txt_norm.weight", 3584, "transformer_blocks", 60),
    ("qwen-image-2.1", "txt_in.text_norm.weight", 0, "transformer_blocks", 32),
    ("ernie-image", "layers.0.mlp.linear_fc2.weight", 0, "layers", 36),
    ("anima", "llm_adapter.blocks.0.cross_attn.q_proj.weight", 0, "blocks", 28),
    ("krea2", "txtfusion.projector.weight", 0, "blocks", 28),
    ("ltx-2.3 ltx-2 ltx-2.5", "audio_adaln_single.linear.weight", 0, "transformer_blocks", 48),
    ("wan2.1-vace", "vace_patch_embedding.weight", 5120, "vace_blocks", 8),
    ("wan2.1-vace-1.3b", "vace_patch_embedding.weight", 1536, "vace_blocks", 15),
    ("wan2.1", "img_emb.proj.3.bias", 5120, "blocks", 40),
    ("wan2.2 wan2.1", "head.modulation", 5120, "blocks", 40),
    ("wan2.2-5b", "head.modulation", 3072, "blocks", 30),
    ("wan2.1-1.3b", "head.modulation", 1536, "blocks", 30),
    ("hunyuanvideo-1.5", "txt_in.individual_token_refiner.blocks.0.norm1.weight", 0, "double_blocks", 54),
    ("minimax-h3", "video_patch_proj.weight", 0, "blocks", 50),
    ("ace-step-1.5", _ACE_MARK, 0, "decoder.layers", 24),
    ("ace-step-1.5-xl", _ACE_MARK, 0, "decoder.layers", 32),
)
# Tensors of relatives that make other calls.
_OTHER_VARIANT = re.compile(
    r"casual_audio_encoder|audio_proj\.|face_adapter|patch_embedding_(mask|pose|global)|distilled_guidance_layer"
    r"|dec_net\.|time_text_embed\.addition_t|.*\.time_stack\."
)
_OWN_KERNEL_KEY = ".comfy_attention.config"


@dataclass(frozen=True)
class Checkpoint:
    model: Model | None = None
    by_header: bool = False
    kernels: tuple[str, ...] | None = None  # that it names for its own layers; None if its header was not read
    is_quantised: bool = False  # by its header


def weights_by_name(file_name: str) -> Weights:
    name = PureWindowsPath(file_name[-300:]).name.lower()
    if name.endswith(".gguf"):
        return "gguf"
    return "quantised" if re.search(r"fp[48]|int[48]|nf4|e4m3|e5m2|w[48]a\d", name) else "16-bit"


def model_by_name(file_name: str) -> Model | None:
    """By the file's own name, or else by a folder that the user has sorted it into."""
    for part in reversed(PureWindowsPath(file_name[-300:]).parts):
        words = re.sub(r"[^a-z0-9]+", "_", part.lower())
        for pattern, model_id in _NAME_PATTERNS:
            if re.search(pattern, words):
                return MODELS.get(model_id)
    return None


def models_by_header(tensors: Mapping[str, Sequence[int]]) -> list[str] | None:
    """Empty for a relative of the catalogue's models that is not among them. None where the header says nothing."""
    shapes = {re.sub(r"^(model\.)?(diffusion_model\.|net\.)?", "", name): shape for name, shape in tensors.items()}
    if any(map(_OTHER_VARIANT.match, shapes)):
        return []
    related = [entry for entry in _HEADER_MARKS if entry[1] in shapes]
    for ids, mark, size, block_list, length in related:
        start = f"{block_list}."
        blocks = {name.removeprefix(start).partition(".")[0] for name in shapes if name.startswith(start)}
        if len(blocks) == length and (not size or size in shapes[mark]):
            return ids.split()
    return [] if related else None


def _read_header(path: Path) -> tuple[dict[str, list[int]], Checkpoint]:
    """The tensors' shapes, and all that it says but its model."""
    with importlib.import_module("safetensors").safe_open(path, "numpy") as file:
        names = file.keys()
        shapes = {name: file.get_slice(name).get_shape() for name in names}
        dtypes = {file.get_slice(name).get_dtype() for name in names if name.endswith(".weight")}
        configs = [name for name in names if name.endswith(_OWN_KERNEL_KEY)]
        text = b" ".join(file.get_slice(name)[: min(1000, shapes[name][0])].tobytes() for name in configs)
    kernels = dict.fromkeys(name.decode() for name in re.findall(rb'"attention":\s*"(\w{1,40})"', text))
    own_kernels = tuple(kernels or ["a kernel of its own"] if configs else [])
    return shapes, Checkpoint(kernels=own_kernels, is_quantised=bool(dtypes - {"F16", "BF16", "F32", "F64"}))


def identify_checkpoint(file_name: str, path: Path | None) -> Checkpoint:
    named = model_by_name(file_name)
    if path is None:
        return Checkpoint(named)
    try:
        shapes, header = _read_header(path)
    except Exception:  # GGUF, a pickle, half a download, or no such library
        return Checkpoint(named)
    ids = models_by_header(shapes)
    if ids is None:
        return dataclasses.replace(header, model=named)
    model = named if named and named.id in ids else MODELS[ids[0]] if ids else None
    return dataclasses.replace(header, model=model, by_header=True)
