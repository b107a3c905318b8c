"""Bringing the old tool's two schemas into today's form."""

import math
import re

from ..base.text import JsonDict
from ..catalogue.machine import marketed_gb
from .serial import row_cells

# The old tool rounded memory to a power of two. These cards' true sizes tell what it was.
OLD_CARD_SIZES = (
    (r"RTX (3090|4090)( Ti| D)?$|RTX A5000$|RTX A5500$|TITAN RTX$|A10G?$|A30$|L4$|RTX 4500 Ada Generation$", (24,)),
    (r"RTX 5090 Laptop GPU$|RTX PRO 4000 Blackwell$|RX 7900 XTX$|Tesla P40$", (24,)),
    (r"RTX (3080 Ti|4070|4070 Ti|4070 SUPER|5070|4080 Laptop GPU|5070 Ti Laptop GPU)$", (12,)),
    (r"RTX 3060$", (8, 12)),
    (r"RTX 3080$", (10, 12)),
    (r"RTX 2060$|RTX A2000$", (6, 12)),
    (r"RTX 3050$", (6, 8)),
    (r"RTX 3050 Laptop GPU$", (4, 6)),
    (r"RTX (3060|4050) Laptop GPU$|RTX 3050 6GB Laptop GPU$|GTX 1660( Ti| SUPER)?$", (6,)),
    (r"GTX 1080 Ti$", (11,)),
    (r"RTX 2080 Ti$", (11, 22)),
    (r"RTX A4500$|RTX 4000 (SFF )?Ada Generation$|RX 7900 XT$", (20,)),
    (r"RTX A6000$|RTX 6000 Ada Generation$|A40$|L40S?$|L20$", (48,)),
    (r"A100[- ](SXM4-|PCIE-)?40GB$", (40,)),
    (r"A100[- ](SXM4-)?80GB( PCIe)?$|H100 (80GB HBM3|PCIe)$|H800$", (80,)),
    (r"H100 NVL$", (94,)),
    (r"RTX PRO 6000 Blackwell", (96,)),
    (r" H200( NVL)?$", (141,)),
    (r" B200$", (180,)),
)
OLD_ERROR_STATUSES = (
    (r"out of memory|OutOfMemory|^OOM|GB VRAM", "oom"),
    (r"^timeout", "timeout"),
    (r"only supports|requires hd|not aligned|^seq \d+ <|Unsupported", "unsupported"),
)


def _true_size(env: JsonDict, schema: int) -> int | float | None:
    reported = env.get("vram_gb")
    if not isinstance(reported, int | float) or not 0 < reported < 1e6:
        return None
    if schema == 1:
        return marketed_gb(int((reported - 0.05) * 1e9 / 2**20))
    sizes = next((sizes for pattern, sizes in OLD_CARD_SIZES if re.search(pattern, str(env.get("gpu")))), ())
    # A card reports from 92% of its size to all of it, and either end may be what was rounded.
    fitting = [size for size in sizes if reported in [2 ** round(math.log2(size * share)) for share in (0.92, 1)]]
    return fitting[0] if len(fitting) == 1 else reported


def _upgrade_cell(key: str, cell: JsonDict) -> JsonDict:
    error = cell.get("error") or cell.get("skip")
    if error or "median_ms" not in cell:
        text = str(error or "the old tool saved no time")
        status = next((status for pattern, status in OLD_ERROR_STATUSES if re.search(pattern, text)), "crashed")
        return {"status": status, "error": text}
    return {**cell, "status": "ok", "unchecked": True, **({"kernel_only": True} if key == "sa3" else {})}


def upgrade_old_result(document: JsonDict) -> JsonDict:
    env = dict(document.get("env") or {})
    schema = 1 if "flash_sdpa" in env or (env and "compute_cap" not in env and not _is_whole(env)) else 2
    size = _true_size(env, schema)
    if size != env.get("vram_gb"):
        env.update(vram_gb_reported=env.get("vram_gb"), vram_gb=size)
    renamed = {"sa2": "sa1"} if str(env.get("sageattention")).startswith("1.") else {}
    rows = []
    for row in document["configs"]:
        cells = {renamed.get(key, key): _upgrade_cell(key, cell) for key, cell in row_cells(row)}
        plain = {key: value for key, value in row.items() if not isinstance(value, dict)}
        skip = {} if cells or row.get("skip") else {"skip": "the old tool saved nothing for this row"}
        rows.append({**plain, "baseline": "sdpa", **skip, **cells})
    keys = dict.fromkeys(key for row in rows for key, _ in row_cells(row))
    backends = {key: {"state": "ok", "version": None, "reason": None} for key in keys}
    return {"format": 0, "old_schema": schema, "complete": True, "env": env, "backends": backends, "configs": rows}


def _is_whole(env: JsonDict) -> bool:
    size = env.get("vram_gb")
    return not isinstance(size, float) or size.is_integer()
