"""Whether a result file is valid and fit to share. No advice is given from one that is damaged."""

import collections
import math
import statistics
from collections.abc import Iterator
from typing import Any

from ..base.privacy import has_home_folder, without_personal_details
from ..base.text import JsonDict
from ..catalogue.case import Case
from ..catalogue.limits import ACCURACY_LIMITS, LIMIT_SLACK
from ..results.cells import CELL_WARNINGS, Cell, FailedCell, TimedCell, ranking_of
from ..results.result import MethodRecord, Result

_LOOSEST_REL_L2 = ACCURACY_LIMITS["4-bit"].rel_l2 * max(LIMIT_SLACK.values())
_PERSONAL_KEYS = ("host", "hostname", "host_name", "user", "username", "user_name", "home", "serial", "uuid")
_KEYS_OF_OK = ("gpu_ms", "peak_vram_mib", "extra_vram_mib", "warnings")  # even where they are null or empty
_NOISY_SHARE = 0.25


def _cell_damage(cell: TimedCell, total_mib: float) -> Iterator[str]:
    # A wall time adds the launch and the wait to the card's time; these bounds are far outside that.
    shortest, longest = (cell.median_ms - cell.host_ms - 1) / 4, 4 * cell.median_ms + 1
    far = f"far from the {cell.median_ms:g} ms of its samples"
    if cell.queued_ms is not None and not shortest <= cell.queued_ms <= longest:
        yield f"queued_ms is {cell.queued_ms:g}, {far}"
    for name, card_ms in (("gpu_ms", cell.gpu_ms), ("rank_ms", cell.rank_ms)):
        if card_ms and (card_ms > longest or (card_ms < shortest and "host_bound" not in cell.warnings)):
            yield f"{name} is {card_ms:g}, {far}"
    for name, part_ms in (("launch_ms", cell.launch_ms), ("kernel_only_ms", cell.kernel_only_ms)):
        if part_ms and part_ms > longest:
            yield f"{name} is {part_ms:g}, {far}"
    if (cell.extra_vram_mib or 0) > total_mib:
        yield f"extra_vram_mib is {cell.extra_vram_mib:g}, more than the card has"
    if cell.rel_l2 is None or cell.cosine is None or cell.rel_l2 > _LOOSEST_REL_L2 or not 0.8 <= cell.cosine <= 1:
        yield "it is ok, but its accuracy is missing or past every limit"


def damage_in(result: Result) -> Iterator[str]:
    for row in result.rows:
        for key, cell in row.timed().items():
            faults = () if result.is_old else _cell_damage(cell, result.env.total_mib)
            yield from (f"{row.case.label}, {key}: {fault}" for fault in faults)


def _cell_faults(cell: Cell, case: Case, method: MethodRecord) -> Iterator[str]:
    if isinstance(cell, FailedCell):
        if not cell.error:
            yield f"a {cell.status} cell must have an error"
        return
    samples = cell.samples_ms
    if not samples or cell.queued_ms is None:
        yield "samples_ms or queued_ms is missing"
        return
    derived = {
        "median_ms": statistics.median(samples),
        "mean_ms": statistics.fmean(samples),
        "min_ms": min(samples),
        "max_ms": max(samples),
        "stdev_ms": statistics.stdev(samples) if len(samples) > 1 else 0.0,
        "tflops": case.flops / statistics.median(samples) / 1e9,
    }
    if cell.rank_samples_ms:
        derived["rank_ms"], derived["rank_error"] = ranking_of(cell.rank_samples_ms, cell.turns)
    elif cell.rank_ms or cell.rank_error is not None or "error_target" in (method.budget or {}):
        yield "rank_samples_ms is missing"
    for name, value in derived.items():
        saved = getattr(cell, name)
        rounding = 6e-5 if name == "rank_error" else 2e-5  # it is saved with one digit fewer
        if saved is None or not math.isclose(saved, value, rel_tol=2e-3, abs_tol=rounding):
            yield f"{name} is {saved}, but its samples give {value:.5g}"
    if method.iters is not None and len(samples) != method.iters:
        yield f"{len(samples)} samples, but the method says {method.iters}"
    least_share = 0 if "host_bound" in cell.warnings else 0.5
    for name, card_ms in (("gpu_ms", cell.gpu_ms), ("rank_ms", cell.rank_ms)):
        if card_ms and cell.median_ms > 20 and not least_share < card_ms / cell.median_ms < 2:
            yield f"{name} is {card_ms:g}, far from the {cell.median_ms:g} ms of its samples"
    if unknown := set(cell.warnings) - set(CELL_WARNINGS):
        yield f"unknown warnings: {', '.join(sorted(unknown))}"


def _missing_facts(result: Result) -> Iterator[str]:
    """What another person needs to repeat the run."""
    facts = {
        "tool.version": result.tool.get("version"),
        "tool.sha256": result.tool.get("sha256"),
        "method.seed": result.method.seed,
        "method.thresholds": result.method.thresholds,
        "method.elapsed_s": result.method.elapsed_s,
        **{f"env.{name}": getattr(result.env, name) or None for name in ("python", "torch", "platform")},
    }
    return (f"{name} is missing" for name, value in facts.items() if value is None)


def _personal_details(value: Any, where: str) -> Iterator[str]:
    if isinstance(value, dict):
        for key, inner in value.items():
            if key.lower() in _PERSONAL_KEYS and not isinstance(inner, dict):
                yield f"{where}{key} is a personal detail; attnbench never writes it"
            elif not key.endswith("samples_ms"):
                yield from _personal_details(inner, f"{where}{key}.")
    elif isinstance(value, list):
        for index, inner in enumerate(value):
            yield from _personal_details(inner, f"{where}{index}.")
    elif isinstance(value, str):
        is_free_text = where.endswith((".error.", ".reason."))
        if has_home_folder(value) or (is_free_text and without_personal_details(value) != value):
            yield f"{where[:-1]} holds a home folder or another path, a user name or a host name"


def check_result(document: JsonDict, result: Result) -> tuple[list[str], list[str]]:
    """Return the faults that make a file unfit to share, and remarks. `document` still has any unknown keys."""
    faults = list(_personal_details(document, ""))
    if result.is_old:
        return [*faults, "the old tool wrote it, so no output was checked; it still compares. Run attnbench."], []
    faults += [*_missing_facts(result), *damage_in(result)]
    for row, saved in zip(result.rows, document["configs"], strict=True):
        for key, cell in row.cells.items():
            found = [f"{name} is missing" for name in _KEYS_OF_OK if cell.status == "ok" and name not in saved[key]]
            found += _cell_faults(cell, row.case, result.method)
            faults += [f"{row.case.label}, {key}: {fault}" for fault in found]
    timed = [cell for row in result.rows for cell in row.timed().values()]
    warnings, measured = collections.Counter[str](name for cell in timed for name in cell.warnings), len(timed)
    absent = sum(map(len, result.pending_cells().values()))
    if absent or not result.complete:
        faults.append(f"it is not complete ({absent} cells are missing). Finish it with --resume.")
    elif not measured:
        faults.append("it has no measured cell")
    if warnings["gpu_busy"]:
        faults.append(f"{warnings['gpu_busy']} cells are gpu_busy: {CELL_WARNINGS['gpu_busy']}")
    if warnings["noisy"] > max(2, _NOISY_SHARE * measured) and not result.env.is_cpu:
        faults.append(f"{warnings['noisy']} of {measured} cells are noisy: {CELL_WARNINGS['noisy']}")
    remarks = [f"{warnings[name]} of {measured} cells are {name}" for name in ("noisy", "throttled") if warnings[name]]
    return list(dict.fromkeys(faults)), remarks
