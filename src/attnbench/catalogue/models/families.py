"""Guessing a fine-tune's model from what stands around it in a workflow, where its name does not tell."""

import math
import re
from collections.abc import Sequence
from pathlib import PureWindowsPath
from typing import Literal, NamedTuple

from .record import Model, Size
from .registry import MODELS, has_words, readings_of_name, spellings

# A text encoder's loader with its widgets, any node's type, a file that a node names, or the checkpoint's own name.
CluePlace = Literal["encoder", "node", "file", "checkpoint"]
_LARGEST_SD15_PIXELS = 768 * 768


class Clue(NamedTuple):
    place: CluePlace
    pattern: str
    models: str  # the likeliest first; none means a model that the catalogue lacks


_WAN = "wan2.2 wan2.1 wan2.2-5b wan2.1-1.3b wan2.1-vace wan2.1-vace-1.3b wan2.2-animate"
_FLUX2 = "flux2-klein-9b flux2-klein-4b flux2"
_OLD_UNETS = "sdxl sd15"
# The first node or encoder that is found names the candidates, and each later clue narrows them if it can.
_CLUES = (
    Clue("node", r"wan.*(animate_?2|sound|s2v|phantom|hu_?mo|scail|dancer|ovi)|layered|cascade|svd|un_?clip", ""),
    Clue("node", r"wan.*animate", "wan2.2-animate"),
    Clue("encoder", r"umt5", _WAN),
    Clue("encoder", r"t5.*_flux$|text_encoder_loader.*flux", "flux1"),
    Clue("encoder", r"qwen_?2_?5_?vl.*_qwen_image$", "qwen-image qwen-image-edit"),
    Clue("encoder", r"qwen_?3_?4b.*_lumina2$", "z-image"),
    Clue("encoder", r"qwen_?3_?4b.*_flux2$", "flux2-klein-4b"),
    Clue("encoder", r"qwen_?3_?8b.*_flux2$", "flux2-klein-9b"),
    Clue("encoder", r"mistral.*_flux2$", "flux2"),
    Clue("encoder", r"qwen_?3_?0_?6b", "anima"),
    Clue("encoder", r"gemma_?3_?12b", "ltx-2.3 ltx-2"),
    Clue("encoder", r"krea2$", "krea2"),
    Clue("encoder", r"minimax_?h3", "minimax-h3"),
    Clue("encoder", r"hunyuan_video_15$", "hunyuanvideo-1.5"),
    Clue("encoder", r"llava_llama3.*_hunyuan_video$", "hunyuanvideo-1"),
    Clue("encoder", r"t5.*_chroma$", "chroma1"),
    Clue("encoder", r"sdxl$", "sdxl"),
    Clue("encoder", r"safetensors|gguf", ""),
    Clue("node", r"wan22_image_to_video_latent", "wan2.2-5b"),
    Clue("node", r"wan.*vace", "wan2.1-vace wan2.1-vace-1.3b"),
    Clue("node", r"wan", _WAN),
    Clue("node", r"text_encode_qwen_image_edit", "qwen-image-edit"),
    Clue("node", r"flux2", _FLUX2),
    Clue("node", r"flux", "flux1"),
    Clue("node", r"mini_?max_?h3", "minimax-h3"),
    Clue("node", r"ltxv_?concat_?av", "ltx-2.3 ltx-2"),
    Clue("node", r"sdxl", "sdxl"),
    Clue("node", r"^empty_(?!latent_image$).*latent|model_sampling_(sd3|aura|continuous)|.*to_video", ""),
    Clue("node", r"checkpoint|(a1111|full|comfy|efficient)_loader", _OLD_UNETS),
    Clue("checkpoint", r"klein", "flux2-klein-9b flux2-klein-4b"),
    Clue("checkpoint", r"1_?3b", "wan2.1-1.3b wan2.1-vace-1.3b"),
    Clue("checkpoint", r"wan_?2_?1", "wan2.1 wan2.1-vace"),
    Clue("checkpoint", r"(high|low)(_?noise)?|14b", "wan2.2 wan2.1 wan2.1-vace"),
    Clue("checkpoint", r"realistic_?vision|absolute_?reality|epi_?c_?realism|majic_?mix|rev_?animated|meina", "sd15"),
    Clue("file", r"sd_?v?1(_?5|$)|vae_ft_(mse|ema)|kl_f8|control_v11|(512|640|768)_?x_?(512|640|768)", "sd15"),
    Clue("file", r"sd_?xl|pony|illustrious", "sdxl"),
)


def clues_in(place: CluePlace, text: str) -> frozenset[Clue]:
    spelt = spellings(text[-300:])
    return frozenset(clue for clue in _CLUES if clue.place == place and has_words(clue.pattern, spelt))


def _candidates(file_name: PureWindowsPath, clues: frozenset[Clue]) -> list[str]:
    clues |= clues_in("checkpoint", file_name.name)
    found = [clue for clue in _CLUES if clue in clues]
    readings = [reading for folder in reversed(file_name.parts[:-1]) for reading in readings_of_name(folder)[:1]]
    by_folder = [[reading.id] for reading in readings if isinstance(reading, Model)]
    by_nodes = [clue.models.split() for clue in found if clue.place in ("encoder", "node")]
    candidates = next(iter(by_nodes + by_folder), [])
    for group in by_nodes + by_folder + [clue.models.split() for clue in found]:
        candidates = [name for name in candidates if name in group] or candidates
    return candidates


def _named_model(named: list[Model], encoded_for: Sequence[str], candidates: list[str]) -> tuple[Model, bool] | None:
    """Makers give one name to a line of several kinds, and Anima's is a common word."""
    vagueness, fitting = named[0].file_name.vagueness, [model for model in named if model.id in encoded_for]
    if fitting:
        return fitting[0] if vagueness > 0 else named[0], False
    unet = next((model for model in named if model.id in _OLD_UNETS.split()), None)
    if unet and vagueness > 0 and not named[0].id.startswith("sd"):
        return unet if unet.id in candidates else named[0], True
    if named[0].id == "anima" and {*candidates} & {*_OLD_UNETS.split()}:
        return None
    return named[0], bool(encoded_for and vagueness > 2)


def model_by_surroundings(file_name: str, clues: frozenset[Clue], size: Size | None) -> tuple[Model | None, bool]:
    """Return the model, and whether it is a guess. It is none where the name tells it and the text encoder agrees."""
    path = PureWindowsPath(file_name[-300:])
    readings = readings_of_name(re.sub(r"(?i)\.(safetensors|gguf|ckpt)$", "", path.name))
    candidates = _candidates(path, clues)
    if readings and isinstance(readings[0], Model):
        encoded_for = [name for clue in clues if clue.place == "encoder" for name in clue.models.split()]
        if found := _named_model([one for one in readings if isinstance(one, Model)], encoded_for, candidates):
            return found
    if "another model" in readings or candidates == _WAN.split():
        return None, False
    if candidates == _OLD_UNETS.split():
        candidates = [] if size is None else ["sd15" if math.prod(size) <= _LARGEST_SD15_PIXELS else "sdxl"]
    return (MODELS[candidates[0]], True) if candidates else (None, False)
