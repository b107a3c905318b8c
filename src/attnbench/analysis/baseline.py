"""What a result's gains are over, when that is not what it recorded or not what it measured."""

import dataclasses

from ..backends.registry import BACKENDS
from ..policy.attention import DEFAULT_CANDIDATES, Defaults, sdpa_order_for
from ..policy.version import ComfyUI
from ..results.result import Result, Row


def _is_ruled_out(key: str, result: Result, row: Row) -> bool:
    state, cell = result.backends.get(key), row.cells.get(key)
    if (state and state.state == "unsupported") or (cell and cell.status == "unsupported"):
        return True
    if row.case.dtype == "fp32":
        return key != "sdpa_efficient"
    return not BACKENDS[key].runs_on(result.card) or (key == "sdpa_flash" and bool(row.case.mask))


def _ordered_sdpa(result: Result, row: Row, comfyui: ComfyUI) -> str:
    """The first kernel in ComfyUI's order that the file does not rule out."""
    bare = row.cells.get("sdpa")
    for name in sdpa_order_for(comfyui, result.card, row.case):
        key = f"sdpa_{name}"
        if key not in BACKENDS or (bare and bare.ran == key):
            break
        if not _is_ruled_out(key, result, row):
            return key
    return "sdpa"


def rows_under(result: Result, comfyui: ComfyUI) -> list[Row]:
    """Its rows, with that ComfyUI's defaults. The old tool's files do not say which kernel SDPA took."""
    if result.is_old or comfyui.sdpa_order == result.comfyui.sdpa_order:
        return result.rows
    return [
        dataclasses.replace(row, defaults=row.defaults.with_sdpa(_ordered_sdpa(result, row, comfyui)))
        for row in result.rows
    ]


def measured_defaults(row: Row) -> Defaults:
    """Where a default has no cell, the nearest exact kernel that has one stands in."""

    def measured(key: str) -> str:
        return next((other for other in (key, row.defaults.sdpa, *DEFAULT_CANDIDATES) if other in row.cells), key)

    return Defaults(measured(row.defaults.kernel), measured(row.defaults.sdpa))
