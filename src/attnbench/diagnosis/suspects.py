"""The kernels that an error can point to, and how to do without each."""

import re
from dataclasses import dataclass

from ..backends.record import Backend


@dataclass(frozen=True)
class Suspect:
    name: str  # a log's `active_backend`
    title: str
    distribution: str
    traces: str  # in a message or a stack frame, but not in the name of someone's folder
    flag: str
    turn_off: str


_OWN_WORD = r"(?<![\w-])"
# The first match wins: sparse kernels and comfy-kitchen's have SageAttention in their names.
SUSPECTS = (
    Suspect(
        "sparse",
        "Sparse attention",
        "",
        r"(?<![a-z])(?:sol[_-]?att(?:ention|n)|sparse[ _]?(?:sage)?att(?:ention|n)|spas_sage|sparge|radial[ _]att)",
        "",
        "Bypass the node for sparse attention, such as Model Sparse Attention, or set it to a dense mode.",
    ),
    Suspect(
        "comfy_kitchen",
        "Comfy Kitchen attention",
        "comfy-kitchen",
        r"kitchen attention|attention_comfy_kitchen|int8_attention|comfy_kitchen[\\/.]\w*attention"
        r"|sage_sdpa|\bsage_attn: |quant_(?:qk_per_thread|v)_int8",
        "--use-ck-attention",
        'Remove --use-ck-attention, and set any ModelAttentionBackend node to "pytorch attention".',
    ),
    Suspect(
        "sage3",
        "SageAttention 3",
        "sageattn3",
        rf"{_OWN_WORD}(?:sageattn3|SageAttention3|attention3_sage|fp4(?:attn|quant)_cuda)",
        "",
        "In the Sage node, set sage_attention to auto, which is SageAttention 2.",
    ),
    Suspect(
        "sage",
        "SageAttention",
        "sageattention",
        rf"{_OWN_WORD}(?:sage ?attention(?![\w-])|_?sageattn|attention_sage|_qattn|_fused\b|SM\d+ kernel|q_int8\b)"
        r"|Input tensors must be in dtype of torch\.float16",
        "--use-sage-attention",
        "Remove --use-sage-attention from ComfyUI's command line, and bypass any Sage node (or set its mode to sdpa).",
    ),
    Suspect(
        "xformers",
        "xformers",
        "xformers",
        rf"{_OWN_WORD}(?:xformers(?![\w-])|memory_efficient_attention|attention_xformers)",
        "",
        "Start ComfyUI with --use-pytorch-cross-attention, or uninstall xformers.",
    ),
    Suspect(
        "flash",
        "FlashAttention",
        "flash-attn",
        rf"{_OWN_WORD}(?:flash[ _-]?att(?:ention|n)|attention_flash|flash_fwd)",
        "--use-flash-attention",
        "Remove --use-flash-attention from ComfyUI's command line, and set any node's attention to sdpa.",
    ),
    Suspect(
        "pytorch",
        "PyTorch's attention (SDPA)",
        "torch",
        r"scaled_dot_product|attention_pytorch|No available kernel|aotriton|cudnn[_ ]frontend",
        "",
        "Start ComfyUI with --use-split-cross-attention in place of any other attention flag.",
    ),
)
SUSPECTS_BY_NAME = {suspect.name: suspect for suspect in SUSPECTS}


def suspect_in(text: str) -> Suspect | None:
    return next((suspect for suspect in SUSPECTS if re.search(suspect.traces, text, re.IGNORECASE)), None)


def suspect_of(backend: Backend | None) -> Suspect:
    """For a kernel that the benchmark itself called. None is a user's own."""
    distributions = backend.package.distributions if backend else ()
    for suspect in SUSPECTS:
        if suspect.distribution in distributions:
            return suspect
    title = backend.title if backend else "The kernel"
    return Suspect("", title, next(iter(distributions), ""), "", "", "Leave it out.")
