"""Runs side by side. The first is the reference."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..backends.registry import BACKENDS
from ..text import JsonDict
from .runs import Run, SlimCell, SlimRow, best_kernel, geometric_mean

BEST_OF_EACH = "best"
# Between two runs a time moves by more than its own samples show.
_SAME_WITHIN = {"gpu_ms": 0.04, "median_ms": 0.07}
_HOST_JITTER_MS = 0.15
_COMPARED_ENV = (
    "gpu",
    "vram_gb",
    "driver",
    "power_limit_w",
    "torch",
    "cuda_rt",
    "cudnn",
    "triton",
    "sageattention",
    "sageattn3",
    "python",
    "platform",
    "cpu",
)
OLD_FILE_NOTE = (
    "the old tool checked no output; its gains are over an unknown SDPA kernel, which can be far slower than "
    "ComfyUI's default; its sa3 times are kernel-only"
)


@dataclass(slots=True)
class Change:
    speedup: float
    basis: str
    verdict: str


def compare_cells(reference: SlimCell | None, cell: SlimCell | None) -> Change | None:
    if (
        not (reference and cell and reference.status == cell.status == "ok")
        or reference.kernel_only != cell.kernel_only
    ):
        return None
    if reference.gpu_ms and cell.gpu_ms:
        basis, speedup, jitter = "gpu_ms", reference.gpu_ms / cell.gpu_ms, 0.0
    else:
        basis, speedup = "median_ms", reference.median_ms / cell.median_ms
        jitter = min(0.4, _HOST_JITTER_MS / min(reference.median_ms, cell.median_ms))
    # A single sample says nothing of its noise; assume plenty.
    doubt = (
        2 * math.hypot(0.1 if reference.noise is None else reference.noise, 0.1 if cell.noise is None else cell.noise)
        + jitter
    )
    if "gpu_busy" in reference.warnings + cell.warnings:
        doubt = math.inf
    gap, margin = abs(math.log(speedup)), _SAME_WITHIN[basis]
    verdict = "same" if gap <= margin else "unclear" if gap <= margin + doubt else "faster" if speedup > 1 else "slower"
    return Change(speedup, basis, verdict)


def paired_rows(reference: Run, run: Run) -> Iterator[tuple[SlimRow | None, SlimRow]]:
    by_key = {row.key: row for row in reference.rows}
    return ((by_key.get(row.key), row) for row in run.rows)


def cell_changes(reference: Run, run: Run) -> Iterator[tuple[SlimRow, str, SlimCell | None, Change | None]]:
    """For each cell of `run`: its row, its backend, the reference's cell and the change."""
    for before, row in paired_rows(reference, run):
        for key, cell in row.cells.items():
            old = before.cells.get(key) if before and run is not reference else None
            yield row, key, old, compare_cells(old, cell)


def _best_cell(row: SlimRow) -> SlimCell | None:
    """Chosen by the time that is then compared."""
    steady = (cell for cell in row.cells.values() if cell.is_steady)
    return min(steady, key=lambda cell: cell.gpu_ms or cell.median_ms, default=None)


def _ratio_entries(reference: Run, run: Run) -> Iterator[tuple[bool, JsonDict]]:
    """Each entry, and whether it compares each card's best kernel rather than one backend."""
    changes: dict[tuple[str | None, str | None], list[Change]] = {}
    for before, row in paired_rows(reference, run):
        if before is None:
            continue
        pairs = [
            (None, _best_cell(before), _best_cell(row)),
            *((k, before.cells.get(k), c) for k, c in row.cells.items()),
        ]
        for key, old, new in pairs:
            if change := compare_cells(old, new):
                for model in (None, before.model):
                    changes.setdefault((model, key), []).append(change)
    for (model, key), group in changes.items():
        entry: JsonDict = {
            "file": run.name,
            **({} if model is None else {"model": model}),
            "backend": key or BEST_OF_EACH,
        }
        entry.update(rows=len(group), speedup=geometric_mean([change.speedup for change in group]))
        if model is None:
            entry["verdicts"] = {v: sum(c.verdict == v for c in group) for v in ("faster", "slower", "same", "unclear")}
        yield key is None, entry


def environment_differences(reference: Run, run: Run) -> dict[str, list[object]]:
    facts = [
        {
            **{
                f"{key} version": state.get("version")
                for key, state in side.backends.items()
                if not (key in BACKENDS and BACKENDS[key].package.version_is_in_env)
            },
            **{name: side.env.get(name) for name in _COMPARED_ENV},
        }
        for side in (reference, run)
    ]
    names = dict.fromkeys([*_COMPARED_ENV, *facts[0], *facts[1]])
    return {
        name: [facts[0].get(name), facts[1].get(name)] for name in names if facts[0].get(name) != facts[1].get(name)
    }


def compare_runs(runs: Sequence[Run]) -> JsonDict:
    reference = runs[0]
    comparison: JsonDict = {"reference": reference.name, "summary": [], "models": [], "best_against_best": []}
    for run in runs[1:]:
        for is_best, entry in _ratio_entries(reference, run):
            comparison["best_against_best" if is_best else "models" if "model" in entry else "summary"].append(entry)
    comparison["files"] = [
        {
            "file": run.name,
            "card": run.card,
            "complete": run.complete,
            "unchecked": run.is_old,
            **({"note": OLD_FILE_NOTE} if run.is_old else {}),
            "differences": environment_differences(reference, run),
            "best": {
                model: best and {"backend": best.backend, "gain": best.gain, "rows": best.rows}
                for model, rows in run.by_model().items()
                for best in (best_kernel(rows),)
            },
        }
        for run in runs
    ]
    return comparison
