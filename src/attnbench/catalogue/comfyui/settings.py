"""How ComfyUI sets torch up, and the dtype in which it runs a model."""

import re
from collections.abc import Mapping, Sequence

from ..machine import Card
from ..models.record import Model

# Functions of torch.backends.cuda that it calls with True.
TORCH_SWITCHES = ("allow_fp16_bf16_reduction_math_sdp",)
_ALLOCATOR_VARIABLE = "PYTORCH_CUDA_ALLOC_CONF"
# Maxwell, and two cards of the 16 series.
_NO_ASYNC_ALLOCATOR = (
    r"GTX (TITAN X|9[5-8]0|7[45]\d|8[56]0M|16[35]0)|GeForce ([89][1-4]\dM|MX1[13]0)|Quadro [KM]\d|Tesla M"
)
_FP16_ON_WINDOWS_ONLY = r"10[5-8]0|titan x|p[3-6][02]00|p100|p[46]"
_FP16_IS_BROKEN = r"16[356]0|T(500|550|600|1000|1200|2000)|MX[45]50|CMP 30HX"
_AMD_WITHOUT_BF16 = r"gfx(103[0-6]|101[012]|90[06]|803)"


def comfy_environment(
    current: Mapping[str, str], torch_version: str, card_names: Sequence[str], has_memory_limit: bool = False
) -> dict[str, str]:
    """The variables that it sets before torch loads. An allocator that the user has named stays.

    A memory limit needs torch's own allocator: cudaMallocAsync caps what is in use, but not its pool.
    """
    variables = {"TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL": "1"}
    cuda = re.search(r"\+cu([0-9]+)", torch_version)
    is_named = any("backend" in current.get(name, "") for name in (_ALLOCATOR_VARIABLE, "PYTORCH_ALLOC_CONF"))
    if cuda is None or is_named or has_memory_limit:
        return variables
    if int(cuda[1]) >= 130 or not any(re.search(_NO_ASYNC_ALLOCATOR, name) for name in card_names):
        options = (current.get(_ALLOCATOR_VARIABLE), "backend:cudaMallocAsync")
        variables[_ALLOCATOR_VARIABLE] = ",".join(filter(None, options))
    return variables


def spills_when_full(platform_name: str) -> bool:
    """Windows, and WSL on it, put what does not fit the card into system memory, and crawl instead of failing."""
    return re.search("^Windows|microsoft", platform_name, re.IGNORECASE) is not None


def half_dtypes(card: Card, windows: bool) -> tuple[str, ...]:
    """The 16-bit types that it computes in on this card. A CPU stands in for a recent card."""
    if card.kind == "hip" and re.match(_AMD_WITHOUT_BF16, card.architecture):
        return ("fp16",)
    if card.kind != "cuda" or card.capability >= (8, 0):
        return ("fp16", "bf16")
    if card.capability >= (7, 0):
        return () if re.search(_FP16_IS_BROKEN, card.name) else ("fp16",)
    return (
        ("fp16",)
        if windows and card.capability >= (6, 0) and re.search(_FP16_ON_WINDOWS_ONLY, card.name.lower())
        else ()
    )


def model_dtype(model: Model, card: Card, windows: bool) -> str:
    usable = half_dtypes(card, windows)
    return next((dtype for dtype in model.dtypes if dtype in usable), "fp32")
