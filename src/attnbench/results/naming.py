"""A result file's name."""

import math
import re

MARKETED_SIZES = (
    1,
    2,
    3,
    4,
    5,
    6,
    8,
    10,
    11,
    12,
    16,
    20,
    22,
    24,
    32,
    40,
    48,
    64,
    72,
    80,
    94,
    96,
    128,
    141,
    144,
    180,
    192,
    256,
    288,
)
_NAME_RULES = (
    (r"\((?:r|tm)\)", ""),
    (r"nvidia\s*(?:geforce\s*(?:rtx)?)?", ""),
    (r"\bti super\b", "ti_super"),
    (r"\bgpu\b", ""),
    (r"[^a-z0-9._]+", "-"),
    (r"\.\.+", "."),
)
_WINDOWS_DEVICE = re.compile(r"(?:con|prn|aux|nul|com\d|lpt\d)\.")


def marketed_gb(total_mib: int) -> int:
    """The size on the box. Cards report up to 9% less (error correction, reserved memory), or a little more."""
    gib = total_mib / 1024
    size = next((size for size in MARKETED_SIZES if size * 1024 + 32 >= total_mib), None)
    return size if size is not None and gib >= 0.89 * size else max(1, math.ceil(gib - 0.05))


def result_file_name(gpu_name: str, total_mib: int) -> str:
    """`<gpu>-<vram>.json`, safe on every system."""
    name = gpu_name.lower()
    for pattern, replacement in _NAME_RULES:
        name = re.sub(pattern, replacement, name)
    name = name[:100].strip("-._") or "gpu"
    if _WINDOWS_DEVICE.match(name):
        name = name.replace(".", "-")
    return f"{name}-{marketed_gb(total_mib)}.json"
