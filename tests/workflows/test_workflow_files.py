"""The forms of a workflow file, and files that must be refused."""

import copy
import io
import json
import sys
import zlib

import av
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from attnbench.base.errors import InputError
from attnbench.cli.views.notes import note_texts
from attnbench.cli.views.workflow_text import reading_lines
from attnbench.workflows.overrides import Overrides
from attnbench.workflows.reading import read_workflow
from attnbench.workflows.rules.numbers import arithmetic_value
from small_workflows import PROMPT, Canvas, api_workflow, ksampler, node, png_bytes, text_chunk, wan_wrapper
from support import ROOT, SCRIPT, run_tool

SDXL = {"model": "sdxl", "width": 832, "height": 1216, "frames": None, "seconds": None, "batch": 2, "refs": 0}
SDXL |= {"steps": 20, "cfg": 7, "assumed": [], "set_in": None}
WHOLE = {"stages": [SDXL], "unknown": []}
FAULTS = ROOT / "tests" / "data" / "faults"
EDITOR = Canvas().add_sampler().data
API = api_workflow(
    "sd_xl_base_1.0.safetensors",
    latent=node("EmptyLatentImage", width=832, height=1216, batch_size=2),
    sampler=ksampler(cfg=7),
)


@pytest.fixture
def read(cli, tmp_path):
    def dry_run(content, name="w.json", status=0):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        return cli("advise", name, "--dry-run", "--json", status=status)

    return dry_run


@pytest.mark.parametrize(
    "workflow", [EDITOR, API, {"prompt": API | {"sampler": ksampler(steps="20", cfg="7.0")}, "client_id": "x"}]
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_each_form_gives_the_same_stage(read, workflow, encoding):
    assert read(json.dumps(workflow, indent=2).replace("\n", "\r\n").encode(encoding), "My Flow (1).JSON") == WHOLE


@pytest.mark.parametrize(
    "chunks",
    [
        [text_chunk("workflow", EDITOR)],
        [text_chunk("workflow", api_workflow()), text_chunk("prompt", API)],
        [text_chunk("prompt", API | {"9": node("LoadImage") | {"is_changed": [float("nan")]}})],
        [(b"comf", text_chunk("prompt", API)[1])],
        [(b"zTXt", b"prompt\0\0" + zlib.compress(json.dumps(API).encode()))],
        [(b"iTXt", b"prompt\0\0\0\0\0" + json.dumps(API).encode())],
        [(b"iTXt", b"prompt\0\1\0en\0\0" + zlib.compress(json.dumps(API).encode()))],
    ],
)
def test_a_png_gives_the_workflow_that_ran(read, chunks):
    assert read(png_bytes(8, 8, *chunks), "ComfyUI_00001_.png") == WHOLE


def test_a_dry_run_needs_only_python(tmp_path):
    (tmp_path / "w.json").write_text(json.dumps(EDITOR))
    done = run_tool(
        "advise", "w.json", "--dry-run", "--json", cwd=tmp_path, program=(sys.executable, "-I", "-S", SCRIPT)
    )
    assert json.loads(done.stdout) == WHOLE


def test_a_link_wins_over_a_stale_widget(read):
    canvas = Canvas().add_sampler(steps=(7, 0, "INT", True), cfg=(10, 0, "FLOAT", True))
    canvas.add(6, "PrimitiveNode", [33, "fixed"])
    canvas.add(7, "Reroute", source=(6, 0, "*"))
    canvas.add(8, "PrimitiveFloat", [2.5])
    canvas.add(9, "SetNode", ["strength"], FLOAT=(8, 0, "FLOAT"))
    canvas.add(10, "GetNode", ["strength"])
    assert read(canvas.data)["stages"] == [SDXL | {"steps": 33, "cfg": 2.5}]


@pytest.mark.parametrize(("mode", "width", "gaps"), [(0, 1664, 1), (4, 832, 0)])
def test_a_bypassed_node_passes_on_its_input_of_the_same_type(read, mode, width, gaps):
    canvas = Canvas().add_sampler(model=(6, 0, "MODEL"), latent_image=(7, 0, "LATENT"))
    canvas.add(6, "EasyCache", outputs=["MODEL"], mode=mode, clip=(1, 1, "CLIP"), model=(1, 0, "MODEL"))
    canvas.add(7, "LatentUpscaleBy", ["area", 2], ["LATENT"], mode, samples=(3, 0, "LATENT"))
    answer = read(canvas.data)
    assert (answer["stages"][0]["model"], answer["stages"][0]["width"], len(answer["unknown"])) == ("sdxl", width, gaps)


def test_a_sampler_whose_output_is_muted_does_not_run(read):
    canvas = Canvas().add_sampler()
    canvas.add(6, "KSampler", [7, "fixed", 9, 7, "euler", "simple", 1], model=(1, 0, "MODEL"))
    canvas.add(7, "VAEDecode", samples=(6, 0, "LATENT"))
    canvas.add(8, "SaveImage", mode=2, images=(7, 0, "IMAGE"))
    assert read(canvas.data) == WHOLE


def inner_sampler():
    return Canvas("inner", ["steps", "cfg"]).add_sampler(steps=(-10, 0, "INT", True), cfg=(-10, 1, "FLOAT", True))


@pytest.mark.parametrize(
    ("widgets", "proxies", "changes"),
    [
        ([], None, {}),
        ([8, 1.5], None, {"steps": 8, "cfg": 1.5}),
        ([], [["4", "steps"], ["3", "width"]], {}),
        ([None, 3, 9], [["3", "width"], ["-1", "cfg"], ["-1", "steps"]], {"steps": 9, "cfg": 3}),
    ],
)
def test_the_ways_in_which_a_subgraph_stores_its_widgets(read, widgets, proxies, changes):
    top = Canvas()
    top.add(1, "inner", widgets, properties=proxies and {"proxyWidgets": proxies})
    assert read(top.holding(inner_sampler())) == {"stages": [SDXL | changes], "unknown": []}


def test_a_subgraph_whose_first_widget_the_editor_dropped(read):
    top = Canvas()
    top.add(1, "inner", [3])
    top.data["nodes"][0]["widgets_values_named"] = {"cfg": 3}
    assert read(top.holding(inner_sampler()))["stages"] == [SDXL | {"cfg": 3}]


def test_each_use_of_a_subgraph_has_its_own_values(read):
    number, outer, top = Canvas("number"), Canvas("outer", ["steps"]), Canvas()
    number.add(1, "PrimitiveInt", [12, "fixed"])
    number.link(1, 0, -20, 0)
    outer.add(1, "inner", [5, 4], steps=(-10, 0, "INT", True))
    top.add(1, "number")
    top.add(2, "outer", [6], steps=(1, 0, "INT", True))
    top.add(3, "outer", [7])
    top.add(4, "outer", [8], mode=2)
    stages = read(top.holding(number, outer, inner_sampler()))["stages"]
    assert sorted((stage["steps"], stage["cfg"]) for stage in stages) == [(7, 4), (12, 4)]


@pytest.mark.parametrize("saved_links", [False, True])
def test_anything_everywhere_feeds_an_input_that_has_no_link(read, saved_links):
    canvas = Canvas().add_sampler()
    canvas.add(6, "Anything Everywhere", anything=(1, 0, "MODEL"))
    slots = canvas.data["nodes"][3]["inputs"]
    slots[2]["link"] = None
    sent = {"downstream": 4, "downstream_slot": 2, "upstream": 1, "upstream_slot": 0}
    assert read(canvas.data | {"extra": {"ue_links": [sent] * saved_links}}) == WHOLE


def grouped_loader_and_decoder(shown):
    """The sampler is outside the group, so the links seem to form a cycle."""

    def member(index, kind, widgets, inputs=(), outputs=()):
        inputs, outputs = ([{"name": name, "type": name} for name in side] for side in (inputs, outputs))
        return {"index": index, "type": kind, "widgets_values": widgets, "inputs": inputs, "outputs": outputs}

    members = [
        member(0, "CheckpointLoaderSimple", ["sd_xl_base_1.0.safetensors"], outputs=["MODEL", "CLIP", "VAE"]),
        member(1, "EmptyLatentImage", [512, 512, 1], outputs=["LATENT"]),
        member(2, "VAEDecode", [], ["samples", "vae"], ["IMAGE"]),
    ]
    canvas = Canvas().add_sampler(model=(6, 0, "MODEL"), latent_image=(6, 1, "LATENT"))
    canvas.add(6, "workflow>Ends", shown, samples=(4, 0, "LATENT"))
    canvas.data["nodes"][-1]["outputs"] = [{"name": name, "type": name} for name in ("MODEL", "LATENT", "IMAGE")]
    return canvas.data | {"extra": {"groupNodes": {"Ends": {"nodes": members, "links": [[0, 2, 2, 1, 9, "VAE"]]}}}}


def test_a_group_node_is_read_with_the_values_that_it_shows(read):
    assert read(grouped_loader_and_decoder(["sd_xl_base_1.0.safetensors", 832, 1216, 2])) == WHOLE
    (stage,) = read(grouped_loader_and_decoder(["sd_xl_base_1.0.safetensors", 832, 2]))["stages"]
    assert (stage["model"], stage["assumed"]) == ("sdxl", ["width", "height", "batch"])


def test_a_link_from_nowhere_is_no_damage(read):
    assert read(EDITOR | {"links": [*EDITOR["links"], [None, "undefined", None, "undefined", None, None]]}) == WHOLE


@pytest.mark.parametrize(
    "name", ["ComfyUI_00001_.mp4", "ComfyUI_00001_.webm", "ComfyUI_00001_.webp", "prompt_null.png"]
)
def test_the_pictures_and_videos_that_comfyui_saves(read, name):
    expected = ["sdxl", 832, 1216] if name.endswith("png") else ["flux1", 1024, 768]
    (stage,) = read((FAULTS / name).read_bytes(), name.upper())["stages"]
    assert [stage[name] for name in ("model", "width", "height", "steps", "assumed")] == [*expected, 20, []]


def video_bytes(container, **tags):
    file = io.BytesIO()
    options = {"movflags": "use_metadata_tags"} if container == "mp4" else {}
    with av.open(file, "w", format=container, options=options) as video:
        video.metadata.update(tags)
        stream = video.add_stream("mpeg4", rate=16, width=32, height=32)
        for frame in (av.VideoFrame(32, 32, "yuv420p"), None):
            video.mux(stream.encode(frame))
    return file.getvalue()


@pytest.mark.parametrize(("container", "name"), [("mp4", "w.mp4"), ("matroska", "w.mkv")])
def test_the_tags_of_videohelpersuite(read, container, name):
    both = {"prompt": json.dumps(API), "workflow": api_workflow()}
    for tags in (
        {"comment": json.dumps(both)},
        {"prompt": json.dumps(json.dumps(API))},
        {"workflow": json.dumps(EDITOR)},
    ):
        assert read(video_bytes(container, **tags), name) == WHOLE
    assert "holds no workflow" in read(video_bytes(container, comment=PROMPT), name, status=2)


@pytest.mark.parametrize(("name", "package"), [("ComfyUI_00001_.mp4", "PyAV"), ("ComfyUI_00001_.webp", "Pillow")])
def test_a_python_without_the_library_says_what_is_needed(tmp_path, name, package):
    done = run_tool("advise", FAULTS / name, cwd=tmp_path, program=(sys.executable, "-I", "-S", SCRIPT), status=2)
    assert package in done.stderr and "ComfyUI's Python" in " ".join(done.stderr.split())


def test_a_huge_picture_is_refused_unread(cli, tmp_path):
    with (tmp_path / "w.webp").open("wb") as file:
        file.truncate(257 << 20)
    assert "limit of 256 MiB" in cli("advise", "w.webp", status=2)


def reroute_cycle():
    canvas = Canvas().add_sampler(model=(6, 0, "MODEL"))
    canvas.add(6, "Reroute", source=(7, 0, "*"))
    canvas.add(7, "Reroute", source=(6, 0, "*"))
    return canvas.data


def nested(depth, copies):
    canvases = [Canvas(f"level{level}") for level in range(depth)]
    for level, canvas in enumerate([top := Canvas(), *canvases]):
        for key in range(copies):
            canvas.add(key, f"level{level % depth}")
    return top.holding(*canvases)


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        (api_workflow(model=node("LoraLoaderModelOnly", model=["model", 0])), "w.json", "cycle at node model"),
        (reroute_cycle(), "w.json", "cycle at node"),
        (nested(1, 1), "w.json", "limit of 16"),
        (nested(12, 1000), "w.json", "limit of 10000 nodes"),
        ({str(key): node("Note") for key in range(10_001)}, "w.json", "limit of 10000 nodes"),
        ({str(key): ksampler() for key in range(65)}, "w.json", "limit of 64 samplers"),
        (b"[" * 100_000, "w.json", "limit of 32 levels"),
        (b" " * (33 << 20), "w.json", "limit of 32 MiB"),
        (png_bytes(8, 8, (b"zTXt", b"prompt\0\0" + zlib.compress(bytes(40 << 20)))), "w.png", "limit of 32 MiB"),
        (png_bytes(8, 8, (b"tEXt", b"parameters\0" + PROMPT.encode())), "w.png", "holds no workflow"),
        (png_bytes()[:40], "w.png", "damaged or cut short"),
        (b"RIFF....WEBP", "w.webp", "damaged, cut short"),
        (b"<!DOCTYPE html>", "w.mp4", "damaged, cut short"),
        ((FAULTS / "subgraph_bomb.json").read_bytes(), "w.json", "limit of 200000 widgets and links"),
        (b"<!DOCTYPE html>", "w.json", "not valid JSON"),
        (b"", "w.json", "empty"),
        ({"gpu": "RTX 4090", "configs": []}, "w.json", "after --from"),
        ({"nodes": [{"id": 1}]}, "w.json", "damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(read, content, name, message):
    error = read(content, name, status=2)
    assert message in error and PROMPT not in error


def test_a_missing_file_is_not_taken_for_a_model(cli):
    assert "cannot be read" in cli("advise", "my_workflow.json", status=2)
    assert "advise for a workflow" in cli("my_workflow.json", status=2)


def test_a_chain_may_be_as_long_as_the_limit_allows(read):
    chain = {f"lora{n}": node("LoraLoaderModelOnly", model=[f"lora{n - 1}" if n else "model", 0]) for n in range(5000)}
    assert read(API | chain | {"sampler": ksampler(cfg=7, model=["lora4999", 0])}) == WHOLE


@pytest.mark.parametrize(
    ("expression", "value"),
    [
        ("max(5, round(a * 24)) + (5 - (max(5, round(a * 24)) % 17)) % 17", 124),
        ("floor (b / 32) * 32", 704),
        ("b & ~31", 704),
        ("b if b > 0 and not a == 4 else a", 720),
        ("sum(values) - 2 ** 3 + (1 << 2)", 721),
        (" ceil(1.5 * log2(b)) ", 15),
    ],
)
def test_arithmetic(expression, value):
    assert arithmetic_value(expression, {"a": 5, "b": 720}) == value


@pytest.mark.parametrize(
    "expression",
    [
        "open('x', 'w')",
        "a.real",
        "exit()",
        "9**9**9",
        "1 << 10**9",
        "round(1, -10**9) / 0",
        "[a]",
        "c",
        "-" * 399 + "1j",
        "",
    ],
)
def test_only_arithmetic_is_worked_out(expression):
    with pytest.raises(ValueError, match="not "):
        arithmetic_value(expression, {"a": 5})


def places_in(value, path=()):
    children = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, child in children:
        yield (*path, key)
        yield from places_in(child, (*path, key))


def sample_workflows():
    top = Canvas()
    top.add(1, "inner", [8, 1.5])
    scaled = node("ImageScaleToTotalPixels", image=["picture", 0], megapixels=1.0)
    edit = api_workflow(
        scaled=scaled,
        latent=node("VAEEncode", pixels=["scaled", 0]),
        ref=node("ReferenceLatent", conditioning=["text", 0], latent=["latent", 0]),
        sampler=ksampler(positive=["ref", 0]),
    )
    grouped = grouped_loader_and_decoder(["sd_xl_base_1.0.safetensors", 832, 1216, 2])
    return [EDITOR, API, top.holding(inner_sampler()), edit, grouped, wan_wrapper()]


ODD_VALUES = [None, PROMPT, 0, -1, 1e300, float("nan"), True, [], {}, [[]], ["text", 0], ["latent", 9], 10**400]


@settings(derandomize=True, max_examples=900, database=None, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.data())
def test_any_damage_gives_a_reading_or_a_message(tmp_path, data):
    workflow = copy.deepcopy(data.draw(st.sampled_from(sample_workflows())))
    *path, last = data.draw(st.sampled_from(list(places_in(workflow))))
    holder = workflow
    for key in path:
        holder = holder[key]
    holder[last] = data.draw(st.sampled_from(ODD_VALUES))
    (tmp_path / "w.json").write_text(json.dumps(workflow))
    try:
        reading = read_workflow(tmp_path / "w.json", Overrides(input_size=(640, 480)))
        shown = json.dumps([reading.as_json(), note_texts(reading.notes), reading_lines(reading)], allow_nan=False)
        assert not reading.has_answer or reading.generation(lambda model: "bf16").cases
    except InputError as error:
        shown = str(error)
    assert PROMPT not in shown or last in ("type", "class_type", "id")
