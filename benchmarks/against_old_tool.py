"""Speed, steadiness and agreement, beside the old tool on the same card. Needs a GPU and SageAttention 2."""

import argparse
import statistics
import tempfile
from pathlib import Path

from common import OLD_BACKENDS, SCRIPT, show, timed_python
from attnbench.analysis.compare import cell_changes
from attnbench.results.reader import read_result

LONG_MS = 2.0
DO_BENCH_SHAPES = ((48, 8612), (24, 14489), (32, 14720), (32, 32640), (40, 10200), (40, 18000), (16, 49367))


def default_run(path, *options, more_path=None):
    path.unlink(missing_ok=True)
    seconds, output = timed_python(SCRIPT, "--out", path, *options, more_path=more_path)
    path.with_suffix(".txt").write_text(output)
    return seconds, read_result(path)


def cell_pairs(first, second):
    return [(old, row.cells[key]) for row, key, old, change in cell_changes(first, second) if change]


def show_steadiness(first, second):
    gaps = sorted(abs(new.gpu_ms / old.gpu_ms - 1) for old, new in cell_pairs(first, second))
    close = sum(gap <= 0.03 for gap in gaps)
    show("two runs: cells whose gpu_ms is within 3% (target 90%)", f"{close} of {len(gaps)}", close >= 0.9 * len(gaps))
    show("  the gap's median and 90th percentile", f"{statistics.median(gaps):.2%}, {gaps[len(gaps) * 9 // 10]:.2%}")
    verdicts = [change.verdict for *_, change in cell_changes(first, second) if change]
    show("  cells that compare calls the same", f"{verdicts.count('same')} of {len(verdicts)}")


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
            yield abs(row.cells[key].gpu_ms / theirs - 1)


def show_agreement(what, gaps):
    median = statistics.median(gaps)
    show(
        f"{what}: median gap (target 3%)", f"{median:.2%} on {len(gaps)} cells, at most {max(gaps):.1%}", median < 0.03
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("old_script", type=Path, help="the old tool's bench_linux.py")
    parser.add_argument("--out", type=Path, help="keep the result files in this folder")
    parser.add_argument("--more-path", help="added to PYTHONPATH for the run with every backend")
    parser.add_argument("--warm", action="store_true", help="the compile caches are warm already")
    args = parser.parse_args()
    out = args.out or Path(tempfile.mkdtemp())
    out.mkdir(parents=True, exist_ok=True)
    three = ("--backends", ",".join(OLD_BACKENDS))
    if not args.warm:
        timed_python(SCRIPT, "--profile-once", more_path=args.more_path)

    first_s, first = default_run(out / "first.json", *three)
    second_s, second = default_run(out / "second.json", *three)
    show(f"{first.card_title}: two default runs of three backends", f"{first_s:.1f} s, {second_s:.1f} s")
    show_steadiness(first, second)

    old_folder = Path(tempfile.mkdtemp())
    old_s, _ = timed_python(args.old_script.resolve(), cwd=old_folder)
    old_file = next(old_folder.glob("*.json"))
    (out / "old.json").write_bytes(old_file.read_bytes())
    ratio = old_s / max(first_s, second_s)
    show("the old tool, and its time over our slower run's (target 5)", f"{old_s:.1f} s, {ratio:.1f}x", ratio >= 5)
    pairs = cell_pairs(read_result(old_file), second)
    gaps = [abs(new.median_ms / old.median_ms - 1) for old, new in pairs if old.median_ms >= LONG_MS]
    show_agreement("median_ms against the old tool's, from 2 ms", gaps)

    every_s, every = default_run(out / "every.json", more_path=args.more_path)
    share = f"{every_s:.1f} s, {every_s / old_s:.2f}"
    show(
        f"all {len(every.backend_keys)} backends, and that over the old tool's time (target 1)", share, every_s < old_s
    )
    show_agreement("gpu_ms against do_bench", list(do_bench_gaps(second)))


if __name__ == "__main__":
    main()
