"""A made-up kernel and a made-up model, each added to a copy of the source as one record, are known everywhere."""

import json
import shutil
import sys

import numpy
import pytest
import safetensors.numpy

from attnbench.advice.score import SCORED_KERNELS
from attnbench.catalogue.case import case_to_row
from attnbench.catalogue.kernels.registry import BACKENDS
from attnbench.catalogue.suites import standard_cases
from small_workflows import api_workflow
from support import H100, ROOT, environment, made_up_card, only_result, run_tool, save

KERNEL = """Backend(
    key="zip",
    title="ZipAttention",
    package=Package("ZipAttention", ("zip_attn",), ("zip-attn",), "from its authors' page"),
    precision="8-bit",
    load=lambda card: __import__("zip_attn"),
    bind=lambda package, case, style: BoundKernel(lambda o: package.attend(o.q, o.k, o.v)),
    needs="any device",
    runs_on=lambda card: True,
    limits=Limits(),
    switch=Switch("--use-zip-attention"),
    comfy_function="attention_zip",
)"""
MODEL = """Model(
    "wan9", "Wan 9", wan_calls(32, 20), Workload(640, 640, 33, text=512), 10, 1, FP16_FIRST, Bulk(5.0, 2000),
    FileName("wan_?9"), (Header("nine.weight", 0, "blocks", 20),), aliases="nine", popular_rank=1,
)"""
PACKAGE = {"zip_attn.py": "from plain_attention import attend", "zip_attn-1.2.dist-info/METADATA": "Version: 1.2"}


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("one_record")
    shutil.copytree(ROOT / "src", root / "src")
    catalogue = root / "src" / "attnbench" / "catalogue"
    edit(catalogue / "kernels" / "flash.py", "FLASH_BACKENDS = (", f"FLASH_BACKENDS = ({KERNEL},")
    edit(catalogue / "models" / "videos.py", "VIDEO_MODELS = (", f"VIDEO_MODELS = ({MODEL},")
    for name, text in PACKAGE.items():
        (root / "src" / name).parent.mkdir(exist_ok=True)
        (root / "src" / name).write_text(text)
    card = made_up_card({"sdpa_flash": 100, "zip": 300}, standard_cases())
    card["backends"]["zip"]["version"] = "1.2"
    save(root / "card.json", card)
    return root


@pytest.fixture
def tool(folder):
    def run(*arguments, options=()):
        program, env = (
            (sys.executable, *options, "-m", "attnbench"),
            environment(folder / "src", PYTHONDONTWRITEBYTECODE=""),
        )
        out = run_tool(*arguments, cwd=folder, program=program, env=env).stdout
        return json.loads(out) if {"--json", "json"} & set(arguments) else out

    return run


def test_the_kernel_is_measured_and_doctor_knows_it(tool, folder):
    tool("--shape", "1x2x64x64", "--iters", 2, "--out", "run/")
    assert only_result(folder / "run")["configs"][0]["zip"]["status"] == "ok"
    report = tool("doctor", "--json", "--backends", "zip")
    assert report["summary"]["works"] == ["ZipAttention"] and report["backends"]["zip"]["how"] == "--use-zip-attention"


def test_the_kernel_is_advised_scored_shared_and_charted(tool, folder):
    answer = tool("advise", "wan2.2", "--from", "card.json", "--json")
    assert answer["best"] == "zip" and "from its authors' page" in answer["instructions"][0]
    assert tool("compare", "card.json", "--format", "json")["files"][0]["score_kernel"] == "zip"
    shared = tool("share", "card.json")
    assert all(words in shared for words in ("TFLOPS with ZipAttention", "ZipAttention 1.2", "--use-zip-attention"))
    tool("report", "card.json")
    assert '"zip":"ZipAttention"' in (folder / "report.html").read_text()
    assert "zip" in tool("advise", "wan2.2", "--from", H100, "--json")["untested"]


def test_the_kernel_is_known_in_a_log_and_in_a_capture(tool, folder):
    (folder / "log.txt").write_text("Using ZipAttention attention\nModuleNotFoundError: No module named 'zip_attn'\n")
    report = tool("doctor", "--explain", "log.txt", "--json")
    (finding,) = report["findings"]
    assert (report["active_backend"], finding["kind"]) == ("zip", "not_installed")
    assert "Remove --use-zip-attention" in finding["remedy"]
    call = case_to_row(standard_cases()[40]) | {"calls": 400}
    capture = {"kind": "attnbench-capture", "format": 1, "steps": 4, "calls": [call], "step_seconds": 5.0}
    save(folder / "capture.json", capture | {"gpu": "NVIDIA GeForce RTX 4090", "attention": "attention_zip"})
    answer = tool("advise", "--replay", "capture.json", "--from", "card.json", "--json")
    assert answer["predicted_step_s"] == pytest.approx(5.0, abs=0.005)


def test_the_model_is_listed_planned_advised_shared_and_charted(tool, folder):
    assert "wan9" in [model["id"] for model in tool("shapes", "--json")]
    assert tool("shapes", "Nine", "--json")[0]["q_len"] == 14400
    assert "[Wan 9] self" in tool("--suite", "comfyui", "--models", "Wan 9", "--dry-run", options=["-S"])
    assert tool("advise", "wan9", "--from", "card.json", "--json")["verdict"] == "use_setting"
    assert "| Wan 9 | ZipAttention |" in tool("share", "card.json")
    tool("report", "card.json")
    assert '"model":"wan9"' in (folder / "report.html").read_text()


@pytest.mark.parametrize("checkpoint", ["Wan9_fp8.safetensors", "renamed.safetensors"])
def test_the_model_is_known_in_a_workflow_by_its_name_or_its_header(tool, folder, checkpoint):
    tensors = {name: numpy.zeros(1) for name in ("nine.weight", *(f"blocks.{n}.weight" for n in range(20)))}
    (folder / "models" / "unet").mkdir(parents=True, exist_ok=True)
    safetensors.numpy.save_file(tensors, folder / "models" / "unet" / "renamed.safetensors")
    save(folder / "flow.json", api_workflow(checkpoint))
    assert tool("advise", "flow.json", "--dry-run", "--json")["stages"][0]["model"] == "wan9"


def test_a_kernel_that_a_release_could_measure_never_joins_or_leaves_the_score():
    """A stored file's score would change."""
    unscored = {"sdpa", "sdpa_flash", "sdpa_cudnn", "sdpa_efficient", "ck_sol", "ck_sla", "fa4", "xformers"}
    assert set(BACKENDS) - set(SCORED_KERNELS) >= unscored
    assert {key for key in BACKENDS if key[:3] in ("sa1", "sa2", "sa3")} | {"ck_int8", "fa2", "fa3"} <= {
        *SCORED_KERNELS
    }
