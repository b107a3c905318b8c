"""Speed, repeatability and agreement, beside the old tool on the same card. Needs a GPU and SageAttention 2."""

import argparse
import os
import signal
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
OLD_DEFAULT_COUNTS = ("--warmup", "10", "--iters", "50")
DO_BENCH_SHAPES = ((48, 8612), (24, 14489), (32, 14720), (32, 32640), (40, 10200), (40, 18000), (16, 49367))


def default_run(path, *options):
    path.unlink(missing_ok=True)
    seconds, output = timed_python(SCRIPT, "--out", path, *options)
    path.with_suffix(".txt").write_text(output)
    return seconds, read_result(path)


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
    show("  the leaders' median rank_error (target 2%)", f"{error:.2%}", error <= 0.02)
    show("  rows whose winner changes: ties aside (target 0), and with ties", f"{changed}, {swapped}", not changed)
    verdicts = [change.verdict for *_, change in cell_changes(first, second) if change]
    show("  compare's verdicts", {verdict: verdicts.count(verdict) for verdict in sorted(set(verdicts))})


def two_runs(out, name, *options):
    """Returns the seconds of each, and the second result."""
    (first_s, first), (second_s, second) = (default_run(out / f"{name}_{n}.json", *options) for n in (1, 2))
    show(
        f"{first.env.card_title}, {name}, {len(first.working)} backends: two runs", f"{first_s:.1f} s, {second_s:.1f} s"
    )
    show_repeatability(first, second)
    return (first_s, second_s), second


def classic_pass(path):
    """A run of every backend with fixed counts, stopped once the classic kernels are shown. Returns its seconds."""
    path.unlink(missing_ok=True)
    began, lines = time.perf_counter(), []
    command = [sys.executable, SCRIPT, *OLD_DEFAULT_COUNTS, "--out", path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        for line in process.stdout:
            lines.append(line)
            if "The old tool's kernels are done" in line:
                seconds = time.perf_counter() - began
                process.send_signal(signal.SIGTERM)
    path.with_suffix(".txt").write_text("".join(lines))
    print(*(line for line in lines if "will take about" in line), end="")
    return seconds


def do_bench_gaps(run):
    import sageattention
    import torch
    from triton.testing import do_bench

    kernels = {
        "sa2": sageattention.sageattn,
        "sa2_fp8": sageattention.sageattn_qk_int8_pv_fp8_cuda,
        "sdpa": torch.nn.functional.scaled_dot_product_attention,
    }
    rows = {(row.case.heads, row.case.seq): row for row in run.rows}
    for row in map(rows.get, DO_BENCH_SHAPES):
        dtype = torch.float16 if row.case.dtype == "fp16" else torch.bfloat16
        tensors = [torch.randn(shape, dtype=dtype, device="cuda") for shape in row.case.shapes]
        for key, kernel in kernels.items():
            theirs = do_bench(lambda kernel=kernel, tensors=tensors: kernel(*tensors), return_mode="median")
            yield abs(row.cells[key].rank_ms / theirs - 1)


def show_agreement(what, gaps):
    median = statistics.median(gaps)
    figure = f"{median:.2%} on {len(gaps)} cells, at most {max(gaps):.1%}"
    show(f"{what}: median gap (target 3%)", figure, median < 0.03)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("old_script", type=Path, help="the old tool's bench_linux.py")
    parser.add_argument("--out", type=Path, help="keep the result files in this folder")
    args = parser.parse_args()
    out, scratch = args.out or Path(tempfile.mkdtemp()), Path(tempfile.mkdtemp())
    out.mkdir(parents=True, exist_ok=True)
    # Empty caches: the first bare run is the cold one, and warms them for both tools.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.environ.update(
        {name: str(scratch / name) for name in ("PYTHONPYCACHEPREFIX", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")}
    )
    (_, bare_s), _ = two_runs(out, "bare")
    classic_times, classic = two_runs(out, "classic", "--backends", "classic")

    old_s, _ = timed_python(args.old_script.resolve(), cwd=scratch)
    (out / "old.json").write_bytes(next(scratch.glob("*.json")).read_bytes())
    show("the old tool", f"{old_s:.1f} s")
    for name, seconds, target in (("slower classic", max(classic_times), 7), ("warm bare", bare_s, 3)):
        show(f"  over the {name} run (target {target})", f"{old_s / seconds:.2f}x", old_s >= target * seconds)
    changes = cell_changes(read_result(out / "old.json"), classic)
    pairs = [(old.median_ms, row.cells[key].median_ms) for row, key, old, change in changes if change]
    gaps = [abs(new / old - 1) for old, new in pairs if old >= LONG_MS]
    show_agreement("median_ms against the old tool's, from 2 ms", gaps)

    fixed_s = classic_pass(out / "fixed.json")
    figure = f"{fixed_s:.1f} s, {fixed_s / old_s:.2f}"
    show("the classic kernels at the old tool's counts, and over its time (target 1.1)", figure, fixed_s <= 1.1 * old_s)
    show_agreement("rank_ms against do_bench", list(do_bench_gaps(classic)))


if __name__ == "__main__":
    main()
