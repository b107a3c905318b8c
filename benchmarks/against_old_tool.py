"""Speed, repeatability and agreement, beside the old tool on the same card. Needs a GPU and SageAttention 2."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import SCRIPT, show, timed_python
from attnbench.advice.compare import cell_changes
from attnbench.results.reader import read_result

LONG_MS = 2.0
LEADERS_WITHIN = 1.25
ANSWERS_END, ROWS_END = "Ctrl-C stops here", "This card slows down for a moment"


def bare_run(path):
    """Return the seconds until its answers are saved, until its last pass and until its end, and its result."""
    path.unlink(missing_ok=True)
    began = time.perf_counter()
    with subprocess.Popen([sys.executable, SCRIPT, "--out", path], stdout=subprocess.PIPE, text=True) as process:
        lines = [(time.perf_counter() - began, line) for line in process.stdout]
    whole_s = time.perf_counter() - began
    path.with_suffix(".txt").write_text("".join(f"{seconds:6.2f} {line}" for seconds, line in lines))
    answers_s, rows_s = (next((s for s, line in lines if mark in line), whole_s) for mark in (ANSWERS_END, ROWS_END))
    return answers_s, rows_s, whole_s, read_result(path)


def show_share(what, hits, target):
    figure = f"{sum(hits)} of {len(hits)}: {statistics.fmean(hits):.1%}"
    show(f"  {what} (target {target:.0%})", figure, statistics.fmean(hits) >= target)


def show_repeatability(first, second):
    """A cell that is a copy of another counts once. A leader in either run counts as one."""
    pairs, leaders, changed, swapped = [], [], 0, 0
    for rows in zip(first.rows, second.rows, strict=True):
        one, two = cells = [{key: cell for key, cell in row.timed().items() if not cell.same_as} for row in rows]
        winners = [min(timed, key=lambda key: timed[key].rank_ms) for timed in cells]
        for key in one.keys() & two.keys():
            pairs.append((one[key].ranking, two[key].ranking))
            shares = (timed[key].rank_ms / timed[best].rank_ms for timed, best in zip(cells, winners, strict=True))
            if min(shares) <= LEADERS_WITHIN:
                leaders.append(pairs[-1])
        swapped += winners[0] != winners[1]
        changed += not any(timed[winners[0]].ranking.ties_with(timed[winners[1]].ranking) for timed in cells)
    show_share("leaders whose rank_ms is within 3%", [abs(b.ms / a.ms - 1) <= 0.03 for a, b in leaders], 0.95)
    show_share("cells that agree within their errors", [a.ties_with(b) for a, b in pairs], 0.90)
    error = statistics.median(time.error for pair in leaders for time in pair)
    show("  the leaders' median rank_error", f"{error:.2%}")
    show("  rows whose winner changes: ties aside (target 0), and with ties", f"{changed}, {swapped}", not changed)
    verdicts = [change.verdict for *_, change in cell_changes(first, second) if change]
    show("  compare's verdicts", {verdict: verdicts.count(verdict) for verdict in sorted(set(verdicts))})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "old_script", type=Path, nargs="?", help="the old tool's bench_linux.py; without it, ours alone"
    )
    parser.add_argument("--out", type=Path, help="keep the result files and their logs in this folder")
    args = parser.parse_args()
    out, scratch = args.out or Path(tempfile.mkdtemp()), Path(tempfile.mkdtemp())
    out.mkdir(parents=True, exist_ok=True)
    # Caches that are not named start empty: the first run is then a cold one, and warms them for both tools.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    for name in ("PYTHONPYCACHEPREFIX", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH"):
        os.environ.setdefault(name, str(scratch / name))
    runs = [bare_run(out / f"bare_{number}.json") for number in (1, 2)]
    for name, (answers_s, rows_s, whole_s, result) in zip(("first", "second"), runs, strict=True):
        what = f"{result.env.card_title}, {len(result.working)} backends, {name} run: answers, all rows, end"
        show(what, f"{answers_s:.1f} s, {rows_s:.1f} s, {whole_s:.1f} s")
    show_repeatability(runs[0][-1], result)
    if args.old_script is None:
        return

    old_s, _ = timed_python(args.old_script.resolve(), cwd=scratch)
    (out / "old.json").write_bytes(next(scratch.glob("*.json")).read_bytes())
    show("the old tool", f"{old_s:.1f} s")
    for name, seconds, target in (("answers", answers_s, 10), ("rows", rows_s, 4), ("end", whole_s, 4)):
        show(f"  over the second run's {name} (target {target})", f"{old_s / seconds:.2f}x", old_s >= target * seconds)
    changes = cell_changes(read_result(out / "old.json"), result)
    pairs = [(old.median_ms, row.cells[key].median_ms) for row, key, old, change in changes if change]
    gaps = [abs(new / old - 1) for old, new in pairs if old >= LONG_MS]
    figure = f"{statistics.median(gaps):.2%} on {len(gaps)} cells, at most {max(gaps):.1%}"
    show("median_ms against the old tool's, from 2 ms: median gap (target 3%)", figure, statistics.median(gaps) < 0.03)


if __name__ == "__main__":
    main()
