"""How long a slow card's owner waits: the whole tool on a stand-in card, with a virtual clock and an old file's speeds.

That file has no time for some kernels. The slowest case is assumed: each exact one is as slow as its SDPA, and each
other one ties with SageAttention of the same precision, so that few leave the race.
The clock counts the kernels' calls, the rests, the fp64 reference and the check's passes over memory. The host's work
is added as it was measured beside an H100, with warm caches. Whether these cards' clocks have dips is not known.
"""

import argparse
import dataclasses
import itertools
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from common import ROOT, show
from attnbench.catalogue.layout import output_bytes
from attnbench.measure import calls, judge
from attnbench.measure.process import row
from attnbench.results.reader import read_result

sys.path.insert(0, str(ROOT / "tests" / "helpers"))
import card_profiles

START_S, ROW_S = 9.0, 0.25
REFERENCE_ROWS = 128
TARGET_S = 90
# From the makers' data: fp64 TFLOPS, and GB/s.
CARDS = {"NVIDIA GeForce RTX 5060 Ti": (0.37, 448), "NVIDIA GeForce RTX 3050 Laptop GPU": (0.086, 192)}
CLOCK = Path("clock.txt")


def profile_of(old):
    def tflops(key):
        return statistics.median(one.case.flops / one.cells[key].median_ms / 1e9 for one in timed if key in one.timed())

    timed, capability = [one for one in old.rows if one.timed()], old.env.card.capability
    rates = {"sdpa": tflops("sdpa"), "sa": tflops("sa2"), "ck": tflops("sa2")}
    packages = card_profiles.PROFILES["5090" if capability >= (12, 0) else "4060"].packages
    arch = "sm{}{}".format(*capability)
    return card_profiles.Profile(old.env.gpu, 1024 * old.env.vram_gb, capability, rates, packages, sage_arch=arch)


def pretend(old_file, has_dips):
    """Each process of the run calls this first. A worker notes the clock after each row."""
    old = read_result(Path(old_file))
    card_profiles.PROFILES["slow"] = dataclasses.replace(profile_of(old), has_dips=has_dips)
    fp64_tflops, gigabytes_per_s = CARDS[old.env.gpu]
    run, expected_output, results = row.RowMeasurement.run, judge.expected_output, calls.KernelCall.results

    def costed_run(measurement):
        gpu, case = measurement._device, measurement._case
        reference_ms = case.flops * min(1, REFERENCE_ROWS / case.seq) / fp64_tflops / 1e9
        check_ms = 3 * output_bytes(case) / gigabytes_per_s / 1e6
        judge.expected_output = lambda *arguments: (gpu.work(reference_ms), expected_output(*arguments))[1]
        calls.KernelCall.results = lambda *arguments: (gpu.work(check_ms), results(*arguments))[1]
        gpu.synchronize()
        began_ms = gpu.host_ms
        run(measurement)
        gpu.synchronize()
        with CLOCK.open("a") as clock:
            print(measurement._index, (gpu.host_ms - began_ms) / 1000, file=clock)

    row.RowMeasurement.run = costed_run


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("old_files", type=Path, nargs="+", help=f"the old tool's results on: {', '.join(CARDS)}")
    for old_file, has_dips in itertools.product(parser.parse_args().old_files, (False, True)):
        folder = Path(tempfile.mkdtemp())
        card_profiles.PROFILES["slow"] = profile_of(read_result(old_file))
        setup = f"import slow_card\nslow_card.pretend({str(old_file.resolve())!r}, {has_dips})"
        env = card_profiles.install_machine("slow", folder / "site", setup)
        subprocess.run([sys.executable, "-m", "attnbench"], cwd=folder, env=env, check=True, stdout=subprocess.DEVNULL)
        result, lines = read_result(next(folder.glob("*.json"))), (folder / CLOCK).read_text().splitlines()
        jobs = [(result.rows[int(line.split()[0])].for_answers, float(line.split()[1]) + ROW_S) for line in lines]
        first_standard = [for_answers for for_answers, _ in jobs].index(False)
        answers_s, whole_s = (START_S + sum(seconds for _, seconds in part) for part in (jobs[:first_standard], jobs))
        card = f"{result.env.card_title}, {len(result.working)} backends" + ", with dips" * has_dips
        show(
            f"{card}: answers (target {TARGET_S} s), end", f"{answers_s:.0f} s, {whole_s:.0f} s", answers_s <= TARGET_S
        )


if __name__ == "__main__":
    main()
