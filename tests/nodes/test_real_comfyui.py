"""The nodes, and the rules for reading workflows, against a real ComfyUI server on loopback and its front end."""

import itertools
import json
import os
import re
import shutil
import subprocess
import sys

import pytest

from attnbench.catalogue.models.registry import MODELS
from attnbench.workflows.graph import graph_from_api, in_running_order
from attnbench.workflows.local_files import LocalFiles
from attnbench.workflows.overrides import Overrides
from attnbench.workflows.png import png_text
from attnbench.workflows.reading import read_workflow
from attnbench.workflows.rules.pictures import RESIZE_WIDGETS
from attnbench.workflows.rules.record import Surroundings
from attnbench.workflows.walk import NODE_RULES, evaluate_nodes
from browser import front_end
from comfy_server import ComfyServer
from small_workflows import api_workflow, ksampler, node
from support import HELPERS, ROOT, SCRIPT, only_result, run_tool, wait_for

COMFYUI = os.environ.get("ATTNBENCH_COMFYUI")
pytestmark = pytest.mark.skipif(not COMFYUI, reason="set ATTNBENCH_COMFYUI to the path of a ComfyUI checkout")
STEPS = 4


@pytest.fixture(scope="module", params=[["pack"], ["script"], ["pack", "script"]], ids=" and ".join)
def server(tmp_path_factory, request):
    base = tmp_path_factory.mktemp("comfyui")
    (base / "custom_nodes").mkdir()
    shutil.copy(HELPERS / "tiny_models.py", base / "custom_nodes")
    if "script" in request.param:
        shutil.copy(SCRIPT, base / "custom_nodes")
    if "pack" in request.param:
        shutil.copytree(ROOT, base / "custom_nodes" / "attnbench", ignore=shutil.ignore_patterns(".*"))
    with ComfyServer(os.environ.get("ATTNBENCH_COMFYUI_PYTHON", sys.executable), COMFYUI, base, "--cpu") as server:
        server.wait_until_up()
        yield server


once = pytest.mark.parametrize("server", [["script"]], indirect=True, ids=["script"])


def latent_digest(server, family, node=None, seed=1, before=None, **inputs):
    """`before` is a node between the model and ours."""

    def sampler(model):
        settings = {
            "seed": seed,
            "steps": STEPS,
            "cfg": 3.0,
            "sampler_name": "euler",
            "scheduler": "simple",
            "denoise": 1,
        }
        wires = {"model": model, "positive": ["1", 1], "negative": ["1", 2], "latent_image": ["1", 3]}
        return {"class_type": "KSampler", "inputs": settings | wires}

    graph = {
        "1": {"class_type": "TinyModel", "inputs": {"family": family}},
        "2": {"class_type": node or "AttentionCapture", "inputs": {"model": ["5" if before else "1", 0], **inputs}},
        "3": sampler(["2", 0] if node else ["1", 0]),
        "4": {"class_type": "LatentDigest", "inputs": {"latent": ["3", 0]}},
    }
    return server.run(graph | ({"5": before} if before else {}))["4"]["digest"]


@pytest.mark.parametrize(("family", "blocks", "patchable"), [("flux", 5, True), ("ernie", 3, False)])
def test_capture_and_replay(server, tmp_path, family, blocks, patchable):
    captured = latent_digest(server, family, "AttentionCapture", name=f"tiny-{family}", save_tensors=True)
    assert captured == latent_digest(server, family)
    path = server.base / "output" / "attnbench" / f"capture-tiny-{family}.json"
    capture = json.loads(path.read_text())
    assert f"advise --replay {path}" in server.log()
    assert (capture["steps"], capture["passes"]) == (STEPS, 2 * STEPS)
    assert sum(call["calls"] for call in capture["calls"]) == 2 * STEPS * blocks
    assert {(call["seq"], call.get("patchable", True)) for call in capture["calls"]} == {
        (276, patchable),
        (263, patchable),
    }
    assert len({sample["step"] for sample in capture["samples"].values()}) == STEPS

    run_tool("--replay", path, cwd=tmp_path)
    cells = [row["sdpa"] for row in only_result(tmp_path)["configs"]]
    assert [(cell["status"], cell["accuracy_on"]) for cell in cells] == [("ok", "captured")] * len(capture["calls"])
    answer = json.loads(run_tool("advise", "--replay", path, "--json", cwd=tmp_path).stdout)
    assert answer["best"] == "sdpa" and answer["predicted_step_s"] == pytest.approx(capture["step_seconds"], rel=0.01)


@pytest.mark.parametrize("family", ["flux", "ernie"])
def test_attention_auto_tunes_once_and_then_repeats_its_picture(server, family):
    # Another seed in between, or ComfyUI would answer from its own cache.
    digests = [latent_digest(server, family, "AttentionAuto", seed, quality="balanced") for seed in (1, 2, 1, 2)]
    assert digests[1] == digests[3] != digests[2]
    last = server.log().rpartition("Attention Auto (balanced)")[2]
    assert "Attention takes" in last and not re.search("Tuned|may differ|left as they are", last)


@once
@pytest.mark.parametrize(
    "cache",
    [None, node("EasyCache", model=["1", 0], reuse_threshold=0.0, start_percent=0.0, end_percent=1.0, verbose=False)],
)
def test_a_fault_in_a_later_generation_starts_the_real_sampler_again(server, cache):
    latent_digest(server, "flux", "FaultyAuto", before=cache, bad_call=0)
    repaired = latent_digest(server, "flux", "FaultyAuto", before=cache, bad_call=13)
    assert "the sampling was started again" in server.log().rpartition("Attention Auto (balanced)")[2]
    assert repaired == latent_digest(server, "flux", "FaultyAuto", before=cache, bad_call=0)


@once
def test_comfyuis_own_backend_node_is_served(server):
    backend = node("ModelAttentionBackend", model=["1", 0], attention="pytorch attention")
    latent_digest(server, "flux", "AttentionAuto", before=backend, quality="exact")
    last = server.log().rpartition("Attention Auto (exact)")[2]
    assert " tokens: " in last and "left as they are" not in last


@pytest.mark.parametrize(
    ("family", "groups", "layers"),
    [
        ("h3", [("text", 20), ("reference", 36), ("audio", 18)], 3),
        ("kontext", [("first", 20), ("last", 20), ("reference", 36)], 5),
    ],
)
def test_fast_plans_with_kitchens_own_sparse_attention(tmp_path, family, groups, layers):
    python = os.environ.get("ATTNBENCH_COMFYUI_PYTHON", sys.executable)
    if subprocess.run([python, "-c", "from comfy_kitchen import sol_attn_is_available"]).returncode:
        pytest.skip("ComfyUI's Python needs comfy-kitchen 0.2.33 or later")
    (tmp_path / "custom_nodes").mkdir()
    for script in (SCRIPT, HELPERS / "tiny_models.py"):
        shutil.copy(script, tmp_path / "custom_nodes")
    wires = {"model": ["2", 0], "positive": ["1", 1], "negative": ["1", 2], "latent_image": ["1", 3]}
    graph = {"1": node("TinyModel", family=family), "2": node("SparseAuto", model=["1", 0], max_error=6.0)}
    with ComfyServer(python, COMFYUI, tmp_path, "--cpu") as server:
        server.wait_until_up()
        for seed in (1, 2):
            sampler = ksampler(steps=STEPS, scheduler="simple", cfg=1.0, seed=seed, **wires)
            server.run(graph | {"3": sampler, "4": node("TensorShape", value=["3", 0])})
    last = server.log().rpartition("Attention Auto (fast)")[2]
    assert f"groups: {groups}" in server.log() and "s were saved" in last and "failed there" not in last
    assert float(re.search(rf"of {layers} layers \w+ sparse, in 2 steps.* off by ([\d.]+)%", last)[1]) <= 6


@once
def test_a_workflow_from_before_max_error_gets_its_default(page):
    saved = json.loads((ROOT / "example_workflows" / "Attention Auto.json").read_text())
    assert [one["widgets_values"] for one in saved["nodes"] if one["type"] == "AttentionAuto"] == [["balanced"]]
    page.evaluate("(saved) => app.loadGraphData(saved)", saved)
    inputs = page.evaluate("async () => (await app.graphToPrompt()).output[2].inputs")
    assert (inputs["quality"], inputs["max_error"]) == ("balanced", 6)


BUILD_GRAPH = """async (inSubgraph) => {
  app.graph.clear();
  const add = (type, x, y) => app.graph.add(Object.assign(LiteGraph.createNode(type), { pos: [x, y] }));
  const model = add("TinyModel", 80, 150);
  const [auto, capture] = [add("AttentionAuto", 380, 150), add("AttentionCapture", 380, 500)];
  const [sampler, digest] = [add("KSampler", 900, 150), add("LatentDigest", 900, 500)];
  model.connect(0, auto, 0), auto.connect(0, capture, 0), capture.connect(0, sampler, 0), sampler.connect(0, digest, 0);
  for (const slot of [1, 2, 3]) model.connect(slot, sampler, slot);
  sampler.widgets[0].value = 100 + inSubgraph;
  for (const node of inSubgraph ? [auto, capture] : []) {
    const place = [...node.pos];
    app.graph.convertToSubgraph(new Set([node])).node.pos = place;
  }
  Object.assign(app.canvas.ds, { scale: 1, offset: [0, 0] });
  app.extensionManager.workflow.activeWorkflow.changeTracker.checkState();
}"""
# The copy has the same ids, as when one picture is dropped on ComfyUI twice.
OPEN_A_COPY = "app.loadGraphData(JSON.parse(JSON.stringify(app.graph.serialize())), true, true, 'copy')"
CHANGE_AND_UNDO = """async () => {
  const tracker = app.extensionManager.workflow.activeWorkflow.changeTracker, count = app.graph.nodes.length;
  app.graph.add(LiteGraph.createNode("LatentDigest"));
  tracker.checkState();
  await tracker.undo();
  if (app.graph.nodes.length !== count) throw new Error("nothing was undone");
}"""
SELECT_A_NEW_NODE = """(type) => {
  app.graph.clear();
  Object.assign(app.canvas.ds, { scale: 1, offset: [0, 0] });
  app.canvas.selectItems([app.graph.add(Object.assign(LiteGraph.createNode(type), { pos: [300, 300] }))]);
}"""
ADD_A_SAMPLER = """() => {
  const find = (type) => app.graph.findNodesByType(type)[0];
  const [sampler, wait] = ["KSampler", "WaitForFile"].map((type) => app.graph.add(LiteGraph.createNode(type)));
  find("TinyModel").connect(3, wait, 0), wait.connect(0, find("KSampler"), 3), find("KSampler").connect(0, sampler, 3);
  find("AttentionCapture").connect(0, sampler, 0), sampler.connect(0, find("LatentDigest"), 0);
  for (const slot of [1, 2]) find("TinyModel").connect(slot, sampler, slot);
  find("KSampler").widgets[0].value = 200;
  app.extensionManager.workflow.activeWorkflow.changeTracker.checkState();
}"""


@pytest.fixture
def page(server):
    with front_end(server.address) as page:
        yield page


def wait_on(page, condition):
    """The page's requests go through only while it is asked something."""
    wait_for(lambda: page.evaluate("true") and condition())


def generate(server, page):
    finished = server.log().count("Prompt executed")
    page.evaluate("app.queuePrompt(0)")
    wait_on(page, lambda: server.log().count("Prompt executed") > finished)


def texts_on(page):
    page.wait_for_timeout(1000)
    return sorted(page.locator("textarea[readonly]:visible").evaluate_all("boxes => boxes.map((box) => box.value)"))


@pytest.mark.parametrize("in_subgraph", [False, True])
def test_the_front_end_shows_whole_messages_and_keeps_them_for_their_tab(page, tmp_path, in_subgraph):
    page.evaluate(BUILD_GRAPH, in_subgraph)
    page.evaluate("app.queuePrompt(0)")
    page.get_by_role("button", name="Copy the command").click(timeout=180_000)
    auto, capture = texts = texts_on(page)
    page.screenshot(path=tmp_path / "nodes.png")
    assert page.evaluate("navigator.clipboard.readText()").split()[2:4] == ["advise", "--replay"]
    assert auto.startswith("Attention Auto (balanced)") and capture.startswith("Attention Capture saved")
    boxes = page.locator("textarea[readonly]:visible")
    assert all(boxes.evaluate_all("boxes => boxes.map((box) => box.scrollHeight <= box.clientHeight)"))
    assert "--replay" not in page.evaluate("JSON.stringify(app.graph.serialize())")
    page.evaluate(OPEN_A_COPY)
    assert not any(texts_on(page))
    page.locator(".workflow-tab").first.click()
    assert texts_on(page) == texts
    page.evaluate(CHANGE_AND_UNDO)
    assert texts_on(page) == texts


@once
def test_a_result_lands_on_the_tab_that_was_run_with_each_samplers_text(server, page):
    page.evaluate(BUILD_GRAPH, False)
    page.evaluate(ADD_A_SAMPLER)
    finished, hold = server.log().count("Prompt executed"), server.base / "hold"
    hold.touch()
    page.evaluate("app.queuePrompt(0)")
    page.evaluate(OPEN_A_COPY)
    hold.unlink()
    wait_for(lambda: server.log().count("Prompt executed") > finished)
    assert texts_on(page) == ["", ""]
    page.locator(".workflow-tab").first.click()
    capture, auto = texts_on(page)
    assert len(re.findall(r"^Sampler #\d+\nAttention Auto", auto, re.MULTILINE)) == 2 and "from 2 samplers" in capture


@pytest.mark.parametrize("server", [["pack"]], indirect=True, ids=["pack"])
@pytest.mark.parametrize("kind", ["AttentionAuto", "AttentionCapture"])
def test_the_help_fits_the_info_panel(page, tmp_path, kind):
    page.evaluate(SELECT_A_NEW_NODE, kind)
    page.get_by_test_id("info-button").click()
    step = page.get_by_text("Wire it between the model and the sampler, after")
    step.wait_for()
    page.screenshot(path=tmp_path / "help.png")
    assert step.evaluate("step => (help = step.closest('div')) && help.scrollWidth <= help.clientWidth")


BUILD_UNWIRED = """() => {
  app.graph.clear();
  const add = (type, x, y) => app.graph.add(Object.assign(LiteGraph.createNode(type), { pos: [x, y] }));
  const [model, shift] = [add("TinyModel", 80, 400), add("ModelSamplingSD3", 80, 700)];
  const samplers = [500, 900, 1300].map((x) => add("KSampler", x, 400));
  const [guider, scheduler] = [add("BasicGuider", 500, 800), add("BasicScheduler", 900, 800)];
  model.connect(0, shift, 0), model.connect(0, guider, 0), model.connect(0, scheduler, 0);
  for (const [place, sampler] of samplers.entries()) {
    model.connect(0, sampler, 0), model.connect(1, sampler, 1), model.connect(2, sampler, 2);
    place ? samplers[place - 1].connect(0, sampler, 3) : model.connect(3, sampler, 3);
    sampler.widgets.find((widget) => widget.name === "steps").value = 4;
  }
  samplers[2].connect(0, add("LatentDigest", 1700, 400), 0);
  const own = add("AttentionAuto", 80, 0);
  own.widgets[0].value = "exact";
  model.connect(0, own, 0), own.connect(0, samplers[2], 0);
  for (const sampler of samplers.slice(1)) app.graph.convertToSubgraph(new Set([sampler]));
  // A workflow that a script wrote can have these two faults.
  app.graph.state.lastLinkId = 0;
  scheduler.disconnectInput(0), (scheduler.inputs[0].link = guider.inputs[0].link);
  app.extensionManager.workflow.activeWorkflow.changeTracker.checkState();
}"""
BUILD_PIPES = """() => {
  app.graph.clear();
  const add = (type) => app.graph.add(LiteGraph.createNode(type));
  const [loader, piped, optional] = ["PipeLoader", "PipeSampler", "PipeSampler"].map(add);
  const [model, shift] = ["TinyModel", "ModelSamplingSD3"].map(add);
  model.mode = 2, shift.mode = 4; // muted, and bypassed
  loader.connect(0, piped, 0), loader.connect(0, optional, 0);
  model.connect(0, shift, 0), shift.connect(0, optional, 1);
}"""
FED_BY = """async () => {
  const prompt = (await app.graphToPrompt()).output, source = (node) => prompt[node.inputs.model[0]];
  const takers = Object.values(prompt).filter((node) => node.inputs.model && node.class_type !== "AttentionAuto");
  return takers.map((node) => `${node.class_type} ${source(node).inputs.quality ?? "-"}`).sort();
}"""


@once
def test_the_command_wires_every_sampler_and_guider_as_one_step(server, page, tmp_path):
    page.evaluate(BUILD_UNWIRED)
    before = page.evaluate(FED_BY)
    for said in ("was added 3 times", "is wired already"):
        page.evaluate("app.extensionManager.command.execute('attnbench.addAuto')")
        page.get_by_text(said).wait_for()
    assert page.evaluate(FED_BY) == [
        *("BasicGuider balanced", "BasicScheduler -"),
        *("KSampler balanced", "KSampler balanced", "KSampler exact", "ModelSamplingSD3 -"),
    ]
    page.screenshot(path=tmp_path / "wired.png")
    for command, expected in (("Undo", before), ("Redo", page.evaluate(FED_BY))):
        page.evaluate(f"app.extensionManager.command.execute('Comfy.{command}')")
        page.wait_for_timeout(1000)
        assert page.evaluate(FED_BY) == expected
    said = server.log().count("Attention Auto (")
    generate(server, page)
    assert server.log().count("Attention Auto (") == said + 3


@once
def test_the_command_leaves_an_input_that_gets_no_model_and_names_a_pipe(page):
    page.evaluate(BUILD_PIPES)
    page.evaluate("app.extensionManager.command.execute('attnbench.addAuto')")
    page.get_by_text("PipeLoader (node 1) sends its model through a pipe").wait_for()
    assert page.evaluate("app.graph.findNodesByType('AttentionAuto').length") == 0


@once
def test_the_command_names_the_widget_of_a_wrapper(page):
    page.evaluate("app.graph.clear(), void app.graph.add(LiteGraph.createNode('WanVideoModelLoader'))")
    page.locator("#graph-canvas").click(button="right", position={"x": 900, "y": 600})
    page.get_by_text("Add Attention Auto to this workflow").click()
    page.get_by_text("Its widget attention_mode decides, and is set to sdpa").wait_for()
    assert page.evaluate("app.graph.nodes.length") == 1


@once
def test_the_setting_serves_a_workflow_and_shows_its_result(server, page, tmp_path):
    page.evaluate(BUILD_UNWIRED)
    page.get_by_role("button", name="Attention Auto").first.click()
    choice = page.get_by_label("Attention Auto for every workflow")
    assert choice.input_value() == "off"
    try:
        choice.select_option("balanced")
        wait_on(page, lambda: server.ask("settings").get("attnbench.auto") == "balanced")
        generate(server, page)
        generate(server, page)
        page.get_by_text("See attnbench in the sidebar").first.wait_for()
        on_node, in_sidebar = texts_on(page)
        page.screenshot(path=tmp_path / "sidebar.png")
        assert on_node.startswith("Attention Auto (exact)") and in_sidebar.count("Attention Auto (balanced)") == 2
        assert "Attention takes" in in_sidebar
        choice.locator("../..").get_by_role("button", name="Copy as Markdown").click()
        block = page.evaluate("navigator.clipboard.readText()")
        assert all(f"\n- {name}: " in block for name in ("Card", "Model", "Size", "Kernels", "Result"))
        assert str(server.base.parent) not in block
    finally:
        choice.select_option("off")
        wait_on(page, lambda: server.ask("settings").get("attnbench.auto") == "off")


def test_the_variable_serves_a_prompt_and_leaves_no_trace_in_its_picture(tmp_path, monkeypatch):
    (tmp_path / "custom_nodes").mkdir()
    for script in (SCRIPT, HELPERS / "tiny_models.py"):
        shutil.copy(script, tmp_path / "custom_nodes")
    monkeypatch.setenv("ATTNBENCH_AUTO", "Balanced ")
    wires = {"model": ["1", 0], "positive": ["1", 1], "negative": ["1", 2], "latent_image": ["1", 3]}
    graph = {
        "1": node("TinyModel", family="flux"),
        "2": ksampler(steps=STEPS, scheduler="simple", **wires),
        "3": node("LatentAsPicture", latent=["2", 0]),
        "4": node("SaveImage", images=["3", 0], filename_prefix="made"),
        "5": node("WanVideoModelLoader", attention_mode="sdpa"),
    }
    with ComfyServer(os.environ.get("ATTNBENCH_COMFYUI_PYTHON", sys.executable), COMFYUI, tmp_path, "--cpu") as server:
        server.wait_until_up()
        server.run(graph)
        assert "Attention Auto (balanced): " in server.log()
        assert "Its widget attention_mode decides, and is set to sdpa" in server.log()
    assert json.loads(png_text(tmp_path / "output" / "made_00001_.png", "prompt", 1)) == graph


def saved_widgets(definition):
    """In the order in which the editor saves them, up to the first whose choice adds more."""
    for name, (kind, *options) in (definition["required"] | definition.get("optional", {})).items():
        if isinstance(kind, list) or kind in ("INT", "FLOAT", "STRING", "BOOLEAN", "COMBO", "COMFY_DYNAMICCOMBO_V3"):
            yield name
        if options and options[0].get("control_after_generate"):
            yield "control_after_generate"


@once
def test_the_rules_know_the_order_of_widgets(server):
    definitions = server.ask("object_info")
    ours = {kind: rule.widgets for kind, rule in NODE_RULES.items() if kind in definitions}
    assert len(ours) > 115
    for kind, widgets in ours.items():
        theirs = dict(enumerate(saved_widgets(definitions[kind]["input"])))
        assert all(name in ("_", theirs.get(place, name)) for place, name in enumerate(widgets)), kind


def sizing_nodes():
    picture, latent, method = {"image": ["a", 0]}, {"samples": ["latent", 0]}, {"upscale_method": "area"}
    yield node("ImageScale", **picture, **method, width=0, height=333, crop="disabled")
    yield node("ImageScaleBy", **picture, **method, scale_by=0.37)
    yield node("ImageScaleToTotalPixels", **picture, **method, megapixels=0.3, resolution_steps=32)
    yield node("ImageScaleToMaxDimension", **picture, **method, largest_size=501)
    yield node("FluxKontextImageScale", **picture)
    yield node("ImagePadForOutpaint", **picture, left=8, top=16, right=24, bottom=0, feathering=0)
    yield node("ImageFromBatch", **picture, batch_index=1, length=9)
    yield node("RepeatImageBatch", **picture, amount=2)
    yield node("BatchImagesNode", images__image0=["b", 0], images__image1=["a", 0])
    for direction, matches in itertools.product(("left", "down"), (True, False)):
        style = {"match_image_size": matches, "spacing_width": 6, "spacing_color": "white"}
        yield node("ImageStitch", image1=["a", 0], image2=["b", 0], direction=direction, **style)
    for choice, widgets in RESIZE_WIDGETS.items():
        values = {f"resize_type.{name}": 0.3 if name.endswith(("plier", "pixels")) else 150 for name in widgets.split()}
        values["resize_type.crop"] = "center"
        yield node("ResizeImageMaskNode", input=["a", 0], resize_type=choice, scale_method="area", **values)
    yield node("LatentUpscale", **latent, **method, width=640, height=0, crop="disabled")
    yield node("LatentUpscaleBy", **latent, **method, scale_by=1.3)
    yield node("RepeatLatentBatch", **latent, amount=2)
    yield node("LatentFromBatch", **latent, batch_index=1, length=9)


@once
def test_the_rules_give_the_sizes_that_comfyui_does(server, tmp_path):
    graph = {
        "a": node("EmptyImage", width=413, height=275, batch_size=3, color=0),
        "b": node("EmptyImage", width=201, height=390, batch_size=3, color=0),
        "latent": node("EmptyLatentImage", width=408, height=280, batch_size=3),
    }
    for number, sizing in enumerate(sizing_nodes()):
        graph |= {str(number): sizing, f"shape{number}": node("TensorShape", value=[str(number), 0])}
    read = evaluate_nodes(in_running_order(graph_from_api(graph)).values(), Surroundings(LocalFiles(tmp_path, None)))
    outputs = server.run(graph)
    assert len(outputs) == len(graph) // 2 - 1
    for key, output in outputs.items():
        extent, sizing = read[key].extent("value"), graph[key.removeprefix("shape")]
        count, (width, height) = extent.frames * extent.batch, extent.size
        expected = [count, 4, height // 8, width // 8] if "samples" in sizing["inputs"] else [count, height, width, 3]
        assert output["shape"] == expected, sizing


@once
def test_the_rules_count_each_samplers_passes(server, tmp_path):
    names = server.ask("object_info/KSampler")["KSampler"]["input"]["required"]["sampler_name"][0]
    wires = {"model": ["capture", 0], "positive": ["1", 1], "negative": ["1", 2], "latent_image": ["1", 3]}
    counted, captured = {}, {}
    for name in sorted(set(names) - {"dpm_adaptive"}):
        graph = {
            "1": node("TinyModel", family="flux"),
            "capture": node("AttentionCapture", model=["1", 0], name=name),
            "sampler": ksampler(sampler_name=name, scheduler="simple", steps=6, **wires),
            "shape": node("TensorShape", value=["sampler", 0]),
        }
        server.run(graph)
        capture = json.loads((server.base / "output" / "attnbench" / f"capture-{name}.json").read_text())
        (tmp_path / "w.json").write_text(json.dumps(graph))
        (stage,) = read_workflow(tmp_path / "w.json", Overrides(MODELS["flux1"], (256, 256))).stages
        counted[name], captured[name] = sum(passes.count for passes in stage.passes()), capture["passes"]
    assert counted == captured


MAKE_INPUTS = """
import av, PIL.Image
exif = PIL.Image.Exif()
exif[0x0112] = 6  # turned a quarter
PIL.Image.new("RGB", (640, 480)).save("phone.jpg", exif=exif)
with av.open("clip.mp4", "w") as video:
    stream = video.add_stream("mpeg4", rate=16, width=320, height=240)
    for frame in [*(av.VideoFrame(320, 240, "yuv420p") for _ in range(33)), None]:
        video.mux(stream.encode(frame))
"""


def test_comfyuis_python_reads_the_size_of_photos_and_videos(tmp_path):
    python = os.environ.get("ATTNBENCH_COMFYUI_PYTHON", sys.executable)
    subprocess.run([python, "-c", MAKE_INPUTS], cwd=tmp_path, check=True)
    sources = {
        (480, 640, 1): {"picture": node("LoadImage", image="phone.jpg")},
        (320, 240, 33): {
            "file": node("LoadVideo", file="clip.mp4"),
            "picture": node("GetVideoComponents", video=["file", 0]),
        },
    }
    for expected, nodes in sources.items():
        workflow = api_workflow("wan2.2.gguf", latent=node("VAEEncode", pixels=["picture", 0]), **nodes)
        (tmp_path / "w.json").write_text(json.dumps(workflow))
        done = run_tool("advise", "w.json", "--dry-run", "--json", cwd=tmp_path, program=(python, SCRIPT))
        (stage,) = json.loads(done.stdout)["stages"]
        assert (stage["width"], stage["height"], stage["frames"]) == expected
