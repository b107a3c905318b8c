"""How many of people's own workflows `advise FILE` answers, and whether the front end's command wires them.

Give it a folder with one folder for each repository. Every JSON file in those that is a workflow counts.
"""

import argparse
import collections
import json
import random
import re
import tempfile
from pathlib import Path

from common import ROOT, show
from attnbench.workflows.graph import is_api_form
from attnbench.workflows.overrides import Overrides
from attnbench.workflows.reading import read_workflow
from attnbench.workflows.source import read_graph
from template_coverage import ask

RESULTS = ROOT / "results"
# It gives the workflow as it is loaded, after the command, and after one undo.
WIRE_AND_UNDO = """async ([workflow, name]) => {
  await ("nodes" in workflow ? app.loadGraphData(workflow, true, true, name) : app.loadApiJson(workflow, name));
  const saved = async (command) => {
    if (command) await app.extensionManager.command.execute(command);
    await new Promise((done) => setTimeout(done, 400));
    // A node whose pack is absent would be saved as it was loaded, with its old links.
    for (const node of [app.graph, ...app.graph.subgraphs.values()].flatMap((graph) => graph.nodes)) {
      node.last_serialization?.inputs?.forEach((input, slot) => (input.link = node.inputs[slot]?.link));
    }
    delete app.graph.extra?.ue_links; // Anything Everywhere would write these anew
    return JSON.stringify(app.graph.serialize());
  };
  await saved();
  app.extensionManager.workflow.activeWorkflow.changeTracker.checkState();
  return [await saved(), await saved("attnbench.addAuto"), await saved("Comfy.Undo")];
}"""


def is_workflow(path):
    try:
        data = json.loads(path.read_bytes())
    except ValueError:
        return False
    return isinstance(data, dict) and (is_api_form(data) or ("nodes" in data and "links" in data))


def drawn_files(folder, most):
    """So many from each repository, so that a large one does not decide the figure."""
    for repository in sorted(filter(Path.is_dir, folder.iterdir())):
        files = list(filter(is_workflow, sorted(repository.rglob("*.json"))))
        yield from sorted(random.Random(0).sample(files, min(most, len(files))))


def stage_text(stage):
    values = [f"{stage[name]}{'?' * (name in stage['assumed'])}" for name in stage if name not in ("assumed", "set_in")]
    return " ".join(value for value in values if value != "None") + (f" {stage['set_in']}" if stage["set_in"] else "")


def measure_answers(files, result, verbose):
    outcomes = collections.Counter()
    for path in files:
        answer = ask(path, "--from", result)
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
            reading = ask(path, "--dry-run")
            stages = "" if isinstance(reading, str) else "; ".join(dict.fromkeys(map(stage_text, reading["stages"])))
            reason = " ".join(answer.rpartition(" yet.")[2].split())[:130] if isinstance(answer, str) else ""
            print(f"{path}: {stages} {reason}")
    answered = sum(count for outcome, count in outcomes.items() if outcome.startswith("an answer"))
    share = answered / len(files)
    show(f"files with an answer, of {len(files)}", f"{answered}, {share:.0%}", share >= 0.75)
    for outcome, count in outcomes.most_common():
        show(f"  {outcome}", count)


def has_model_link(graph, key):
    """It has one itself, or the guider or pipe that brings its model has."""
    types = {wire.node: graph[key].link_types[name] for name, wire in graph[key].wires.items()}
    carriers = [origin for origin, kind in types.items() if re.search("GUIDER|PIPE|CONTEXT|TUPLE", kind)]
    return "MODEL" in map(graph[key].link_types.get, graph[key].wires) or any(
        has_model_link(graph, origin) for origin in carriers
    )


def wiring_outcome(before, wired, undone):
    """The reader of workflows is the judge: it shares no code with the command."""
    old, new = (read_workflow(path, Overrides()).stages for path in (before, wired))
    graph = read_graph(before)
    linked = {node.label for node in graph.values() if has_model_link(graph, node.id)}
    chains = [stage.chain for stage in new if stage.settings.sampling.label in linked]
    if not chains:
        return "no MODEL link leads to a sampler that runs"
    if not all(any(node.type == "AttentionAuto" for node in chain.kernel_nodes) for chain in chains):
        return "FAILED: a sampler lacks the node"
    if sorted(str(stage.as_json()) for stage in old) != sorted(str(stage.as_json()) for stage in new):
        return "FAILED: it changed what is sampled"
    wires = [{key: node.wires for key, node in nodes.items()} for nodes in (graph, read_graph(undone))]
    return "wired, and undone in one step" if wires[0] == wires[1] else "FAILED: one undo did not restore it"


def measure_wiring(files, server):
    from browser import front_end

    outcomes = collections.Counter()
    with front_end(server) as page, tempfile.TemporaryDirectory() as folder:
        states = [Path(folder, f"{name}.json") for name in ("before", "wired", "undone")]
        for number, path in enumerate(files):
            texts = page.evaluate(WIRE_AND_UNDO, [json.loads(path.read_bytes()), str(number)])
            for state, text in zip(states, texts, strict=True):
                state.write_text(text, "utf-8")
            outcome = wiring_outcome(*states)
            outcomes[outcome] += 1
            if not outcome.startswith("wired"):
                print(f"{path}: {outcome}", flush=True)
    for outcome, count in outcomes.most_common():
        show(f"the command: {outcome}", count, False if outcome.startswith("FAILED") else None)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--most", type=int, default=8, help="files to draw from each repository")
    parser.add_argument("--result", type=Path, default=RESULTS / "h200-141.json")
    parser.add_argument("--server", metavar="URL", help="a running ComfyUI that has attnbench")
    parser.add_argument("--verbose", action="store_true", help="print each file's stages; ? marks what is assumed")
    arguments = parser.parse_args()
    files = list(drawn_files(arguments.folder, arguments.most))
    measure_answers(files, arguments.result, arguments.verbose)
    if arguments.server:
        measure_wiring(files, arguments.server)


if __name__ == "__main__":
    main()
