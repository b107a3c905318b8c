"""How much of the official templates' usage `advise FILE` answers, and whether it reads both forms of one alike.

The templates are in the package comfyui-workflow-templates-json, under templates/. Its index has their usage.
"""

import argparse
import collections
import contextlib
import io
import json
import re
import tempfile
import time
from pathlib import Path

from common import ROOT, show
from attnbench.catalogue.models.registry import MODELS
from attnbench.cli import main as attnbench

INPUT_SIZE = ("--input-size", "1216x832")
RESULT = ROOT / "results" / "special" / "h100-80gb-hbm3-80_comfyui.json"
EXPORT = """async (workflow) => {
  await app.loadGraphData(workflow);
  return (await app.graphToPrompt()).output;
}"""


def nodes_of(workflow):
    subgraphs = (workflow.get("definitions") or {}).get("subgraphs", [])
    own = [node for canvas in (workflow, *subgraphs) for node in canvas.get("nodes", [])]
    return [node for node in own if node["type"] not in {subgraph["id"] for subgraph in subgraphs}]


def sampler_templates(folder):
    """Each one's path and usage, the most used first."""
    index = json.loads((folder / "index.json").read_bytes())
    usage = {folder / f"{one['name']}.json": one.get("usage", 0) for group in index for one in group["templates"]}
    return {
        path: usage[path]
        for path in sorted(filter(Path.exists, usage), key=usage.get, reverse=True)
        if any(
            node["type"].startswith(("KSampler", "SamplerCustom")) for node in nodes_of(json.loads(path.read_bytes()))
        )
    }


def ask(*arguments):
    """The answer, or the refusal's text. A traceback ends the benchmark."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = attnbench(["advise", *map(str, arguments), "--json"])
    return err.getvalue() if status else json.loads(out.getvalue())


def read(path):
    answer = ask(path, "--dry-run", *INPUT_SIZE)
    return {"stages": [], "unknown": [answer]} if isinstance(answer, str) else answer


def measure_coverage(templates, verbose):
    total, whole, answered, reasons = sum(templates.values()), [], [], collections.Counter()
    slowest = unexplained = popular = 0
    for path, usage in templates.items():
        began = time.perf_counter()
        reading = read(path)
        slowest = max(slowest, time.perf_counter() - began)
        models = [MODELS.get(stage["model"]) for stage in reading["stages"]]
        popular += usage if models and all(model and model.popular_rank for model in models) else 0
        is_refused = isinstance(ask(path, "--from", RESULT, *INPUT_SIZE), str)
        if reading["unknown"]:
            reason = re.match(r"[A-Za-z ]+ is (not known|assumed|a guess)|No sampler|", reading["unknown"][0])[0]
            reasons[reason or "a node is not modelled"] += usage
        elif reading["stages"] and all(stage["model"] and stage["steps"] for stage in reading["stages"]):
            whole.append(usage)
            answered += [] if is_refused else [usage]
        else:
            unexplained += 1
        if verbose:
            stages = [" ".join(str(value) for value in stage.values()) for stage in reading["stages"]]
            print(f"{usage / total:6.1%} {path.stem}: {'; '.join(stages)}", *reading["unknown"], sep="\n         ")
    share = sum(whole) / total
    show(
        f"a whole answer, of {len(templates)} templates and of their usage", f"{len(whole)}, {share:.1%}", share >= 0.8
    )
    show(f"  and advice from {RESULT.name}", f"{len(answered)}, {sum(answered) / total:.1%}")
    show(
        "usage of the models that a bare run answers for (target 90%)", f"{popular / total:.1%}", popular >= 0.9 * total
    )
    for reason, usage in reasons.most_common():
        show(f"  not whole: {reason}", f"{usage / total:.1%}")
    show("not whole, with no reason named", unexplained, not unexplained)
    show("the slowest reading, ms", f"{1000 * slowest:.0f}")


def compare_forms(templates, server):
    from browser import front_end

    agreeing = []
    with front_end(server) as page, tempfile.TemporaryDirectory() as folder:
        known = set(page.evaluate("Object.keys(LiteGraph.registered_node_types)"))
        for path in templates:
            workflow = json.loads(path.read_bytes())
            if all(node["type"] in known for node in nodes_of(workflow)):
                exported = Path(folder, path.name)
                exported.write_text(json.dumps(page.evaluate(EXPORT, workflow)))
                ours, theirs = read(path), read(exported)
                agreeing.append(ours["stages"] == theirs["stages"] and len(ours["unknown"]) == len(theirs["unknown"]))
                if not agreeing[-1]:
                    print(f"{path.stem} differs", ours, theirs, sep="\n  ", flush=True)
    show("the same stages from both forms, of the 25 most used", sum(agreeing[:25]), sum(agreeing[:25]) == 25)
    show(f"  of all {len(agreeing)} whose nodes that ComfyUI knows", sum(agreeing))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("templates", type=Path, help="the folder of comfyui-workflow-templates-json with index.json")
    parser.add_argument("--server", metavar="URL", help="a running ComfyUI, whose front end exports the API form")
    parser.add_argument("--verbose", action="store_true", help="print each template's stages and reasons")
    arguments = parser.parse_args()
    templates = sampler_templates(arguments.templates)
    measure_coverage(templates, arguments.verbose)
    if arguments.server:
        compare_forms(templates, arguments.server)


if __name__ == "__main__":
    main()
