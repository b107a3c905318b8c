"""The result file's vocabulary."""

from collections.abc import Iterator

from ..text import JsonDict

RESULT_FORMAT = 1
CELL_STATUSES = ("ok", "wrong", "unsupported", "oom", "crashed", "timeout")
FAILED_STATUSES = ("wrong", "crashed", "timeout")
CELL_WARNINGS = {
    "noisy": "the times varied by more than 3%; close other programs and run again",
    "throttled": "heat or the power limit cut the card's clock hard; a cooler card is faster",
    "gpu_busy": "another program was using the card; close it and run again",
    "host_bound": "the CPU takes longer to launch the call than the card takes to run it",
    "mutates_input": "the kernel changes its inputs; the other kernels got clean ones",
    "low_accuracy": "relative error above 10%, as 4-bit kernels have; look at your pictures",
}


def row_cells(row: JsonDict) -> Iterator[tuple[str, JsonDict]]:
    """Cells are the only objects in a row."""
    return ((key, value) for key, value in row.items() if isinstance(value, dict))


def pending_keys(document: JsonDict, row: JsonDict) -> list[str]:
    if row.get("skip"):
        return []
    return [key for key, backend in document["backends"].items() if backend["state"] == "ok" and key not in row]
