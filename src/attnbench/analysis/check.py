"""Is a result file valid, and fit to share?"""

import collections
import math
import statistics
from collections.abc import Iterator
from typing import Any

from ..measure.limits import ACCURACY_LIMITS, LIMIT_SLACK
from ..results.document import CELL_WARNINGS, row_cells
from ..results.reader import is_number
from ..text import JsonDict, has_home_folder, without_personal_details
from ..workloads.case import Case, case_from_row

_REQUIRED = {
    "tool": ("version", "sha256"),
    "method": ("seed", "thresholds", "elapsed_s"),
    "env": ("python", "torch", "gpu", "vram_gb", "total_mib", "platform"),
}
_OK_CELL_KEYS = (
    "mean_ms",
    "min_ms",
    "max_ms",
    "stdev_ms",
    "tflops",
    "samples_ms",
    "gpu_ms",
    "queued_ms",
    "peak_vram_mib",
    "extra_vram_mib",
    "cosine",
    "rel_l2",
    "warnings",
)
_PERSONAL_KEYS = ("host", "hostname", "host_name", "user", "username", "user_name", "home", "serial", "uuid")
_NOISY_SHARE = 0.25


def _cell_faults(cell: JsonDict, case: Case, iters: object) -> Iterator[str]:
    if cell["status"] != "ok":
        if "median_ms" in cell or not isinstance(cell.get("error"), str) or not cell["error"]:
            yield f"a {cell['status']} cell must have an error and no median_ms"
        return
    if missing := [name for name in _OK_CELL_KEYS if name not in cell]:
        yield f"{', '.join(missing)} missing"
        return
    samples = cell["samples_ms"]
    if not isinstance(samples, list) or not samples or not all(is_number(s) and s > 0 for s in samples):
        yield "samples_ms is not a list of times"
        return
    derived = {
        "median_ms": statistics.median(samples),
        "mean_ms": statistics.fmean(samples),
        "min_ms": min(samples),
        "max_ms": max(samples),
        "stdev_ms": statistics.stdev(samples) if len(samples) > 1 else 0.0,
        "tflops": case.flops / statistics.median(samples) / 1e9,
    }
    for name, value in derived.items():
        if not is_number(cell[name]) or not math.isclose(cell[name], value, rel_tol=2e-3, abs_tol=2e-5):
            yield f"{name} is {cell[name]}, but its samples give {value:.5g}"
    if iters is not None and len(samples) != iters:
        yield f"{len(samples)} samples, but the method says {iters}"
    least_share = 0 if "host_bound" in cell["warnings"] else 0.5
    if cell["gpu_ms"] and cell["median_ms"] > 20 and not least_share < cell["gpu_ms"] / cell["median_ms"] < 2:
        yield f"gpu_ms is {cell['gpu_ms']}, far from the {cell['median_ms']} ms of its samples"
    loosest = ACCURACY_LIMITS["4-bit"].rel_l2 * max(LIMIT_SLACK.values())
    if cell["rel_l2"] is None or cell["cosine"] is None or cell["rel_l2"] > loosest or cell["cosine"] < 0.8:
        yield "it is ok, but its accuracy is missing or past every limit"
    if cell.get("error"):
        yield "an ok cell has an error"
    if unknown := set(cell["warnings"]) - set(CELL_WARNINGS):
        yield f"unknown warnings: {', '.join(sorted(unknown))}"


def _personal_details(value: Any, where: str) -> Iterator[str]:
    if isinstance(value, dict):
        for key, inner in value.items():
            if key.lower() in _PERSONAL_KEYS and not isinstance(inner, dict):
                yield f"{where}{key} is a personal detail; attnbench never writes it"
            elif key != "samples_ms":
                yield from _personal_details(inner, f"{where}{key}.")
    elif isinstance(value, list):
        for index, inner in enumerate(value):
            yield from _personal_details(inner, f"{where}{index}.")
    elif isinstance(value, str):
        is_free_text = where.endswith((".error.", ".reason."))
        if has_home_folder(value) or (is_free_text and without_personal_details(value) != value):
            yield f"{where[:-1]} holds a home folder, a user name or a host name"


def check_result(document: JsonDict) -> tuple[list[str], list[str]]:
    """Faults, which make the file unfit to share, and remarks."""
    faults = list(_personal_details(document, ""))
    if document["format"] == 0:
        return [*faults, "the old tool wrote it, so no output was checked; it still compares. Run attnbench."], []
    for section, names in _REQUIRED.items():
        faults += [f"{section}.{name} is missing" for name in names if name not in document[section]]
    working = [key for key, state in document["backends"].items() if state.get("state") == "ok"]
    warnings: collections.Counter[str] = collections.Counter()
    measured = absent = 0
    for row in document["configs"]:
        case = case_from_row(row)
        absent += 0 if row.get("skip") else sum(key not in row for key in working)
        for key, cell in row_cells(row):
            faults += [f"{case.label}, {key}: {f}" for f in _cell_faults(cell, case, document["method"].get("iters"))]
            if cell["status"] == "ok":
                measured += 1
                warnings.update(cell.get("warnings", ()))
    if absent or document.get("complete") is not True:
        faults.append(f"it is not complete ({absent} cells are missing). Finish it with --resume.")
    elif not measured:
        faults.append("it has no measured cell")
    if warnings["gpu_busy"]:
        faults.append(f"{warnings['gpu_busy']} cells are gpu_busy: {CELL_WARNINGS['gpu_busy']}")
    if warnings["noisy"] > max(2, _NOISY_SHARE * measured) and document["env"].get("device") != "cpu":
        faults.append(f"{warnings['noisy']} of {measured} cells are noisy: {CELL_WARNINGS['noisy']}")
    remarks = [f"{warnings[name]} of {measured} cells are {name}" for name in ("noisy", "throttled") if warnings[name]]
    return faults, remarks
