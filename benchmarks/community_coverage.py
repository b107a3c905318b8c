"""How many of people's own workflows `advise FILE` answers, and whether the front end's command wires them.

Give it a folder with one folder for each repository. Every JSON file in those that is a workflow counts.
"""

import argparse
import collections
import contextlib
import io
import json
import random
import re
from pathlib import Path

from common import ROOT, show
from attnbench.cli import main as attnbench

RESULTS = ROOT / "results"


def is_workflow(path):
    try:
        data = json.loads(path.read_bytes())
    except ValueError:
        return False
    is_api_form = isinstance(data, dict) and any(isinstance(one, dict) and "class_type" in one for one in data.values())
    return is_api_form or (isinstance(data, dict) and "nodes" in data and "links" in data)


def drawn_files(folder, most):
    """So many from each repository, so that a large one does not decide the figure."""
    for repository in sorted(filter(Path.is_dir, folder.iterdir())):
        files = list(filter(is_workflow, sorted(repository.rglob("*.json"))))
        yield from sorted(random.Random(0).sample(files, min(most, len(files))))


def ask(*arguments):
    """The answer, or the refusal's text. A traceback ends the benchmark."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = attnbench(["advise", *map(str, arguments), "--json"])
    return err.getvalue() if status else json.loads(out.getvalue())


def stage_text(stage):
    values = [f"{stage[name]}{'?' * (name in stage['assumed'])}" for name in stage if name not in ("assumed", "set_in")]
    return " ".join(value for value in values if value != "None") + (f" {stage['set_in']}" if stage["set_in"] else "")


def measure_answers(files, result, verbose):
    outcomes = collections.Counter()
    for path in files:
        reading, answer = ask(path, "--dry-run"), ask(path, "--from", result)
        if isinstance(answer, str):
            cause = re.search(r"The model is not known|No sampler|cannot be used|row near|$", answer)[0]
            outcome = f"no answer: {cause or 'refused'}"
        elif not all(stage["model"] for stage in answer["stages"]):
            outcome = "a part of an answer, which does not count: one sampler's model is not known"
        else:
            is_assumed = any(stage["assumed"] for stage in answer["stages"])
            outcome = "an answer, with assumed values" if is_assumed else "an answer, with every value read"
        outcomes[outcome] += 1
        if verbose:
            stages = "" if isinstance(reading, str) else "; ".join(dict.fromkeys(map(stage_text, reading["stages"])))
            reason = " ".join(answer.rpartition(" yet.")[2].split())[:130] if isinstance(answer, str) else ""
            print(f"{path}: {stages} {reason}")
    answered = sum(count for outcome, count in outcomes.items() if outcome.startswith("an answer"))
    share = answered / len(files)
    show(f"files with an answer, of {len(files)}", f"{answered}, {share:.0%}", share >= 0.75)
    for outcome, count in outcomes.most_common():
        show(f"  {outcome}", count)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--most", type=int, default=8, help="files to draw from each repository")
    parser.add_argument("--result", type=Path, default=RESULTS / "h200-141.json")
    parser.add_argument("--verbose", action="store_true", help="print each file's stages; ? marks what is assumed")
    arguments = parser.parse_args()
    files = list(drawn_files(arguments.folder, arguments.most))
    measure_answers(files, arguments.result, arguments.verbose)


if __name__ == "__main__":
    main()
