"""The node in a real ComfyUI server, on loopback."""

import json
import os
import shutil
import socket
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest

from support import ROOT, SCRIPT, only_result, run_tool, wait_for

COMFYUI = os.environ.get("ATTNBENCH_COMFYUI")
pytestmark = pytest.mark.skipif(not COMFYUI, reason="set ATTNBENCH_COMFYUI to the path of a ComfyUI checkout")
STEPS = 4


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    base = tmp_path_factory.mktemp("comfyui")
    (base / "custom_nodes").mkdir()
    for node in (SCRIPT, ROOT / "tests" / "comfy_nodes" / "tiny_models.py"):
        shutil.copy(node, base / "custom_nodes")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = ["--cpu", "--listen", "127.0.0.1", "--port", str(port), "--base-directory", base, "--disable-api-nodes"]
    options += ["--database-url", "sqlite:///:memory:"]
    python = os.environ.get("ATTNBENCH_COMFYUI_PYTHON", sys.executable)
    with (base / "log.txt").open("wb") as log:
        process = subprocess.Popen([python, Path(COMFYUI, "main.py"), *options], stdout=log, stderr=log, cwd=base)

    def ask(route, body=None):
        request = urllib.request.Request(f"http://127.0.0.1:{port}/{route}", body and json.dumps(body).encode())
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60) as reply:
            return json.load(reply)

    try:
        wait_for(lambda: process.poll() is not None or "To see the GUI" in (base / "log.txt").read_text())
        assert process.poll() is None, (base / "log.txt").read_text()
        yield base, ask
    finally:
        process.kill()
        process.wait()


def latent_digest(ask, family, captured):
    def sampler(model):
        settings = {"seed": 1, "steps": STEPS, "cfg": 3.0, "sampler_name": "euler", "scheduler": "simple", "denoise": 1}
        wires = {"model": model, "positive": ["1", 1], "negative": ["1", 2], "latent_image": ["1", 3]}
        return {"class_type": "KSampler", "inputs": settings | wires}

    graph = {
        "1": {"class_type": "TinyModel", "inputs": {"family": family}},
        "2": {"class_type": "AttentionCapture", "inputs": {"model": ["1", 0], "name": family, "save_tensors": True}},
        "3": sampler(["2", 0] if captured else ["1", 0]),
        "4": {"class_type": "LatentDigest", "inputs": {"latent": ["3", 0]}},
    }
    prompt = ask("prompt", {"prompt": graph})["prompt_id"]
    wait_for(lambda: ask(f"history/{prompt}"))
    history = ask(f"history/{prompt}")[prompt]
    assert history["status"]["status_str"] == "success", history["status"]
    return history["outputs"]["4"]["digest"]


@pytest.mark.parametrize(("family", "blocks", "patchable"), [("flux", 5, True), ("ernie", 3, False)])
def test_capture_and_replay(server, tmp_path, family, blocks, patchable):
    base, ask = server
    assert latent_digest(ask, family, captured=True) == latent_digest(ask, family, captured=False)
    path = base / "output" / "attnbench" / f"capture-{family}.json"
    capture = json.loads(path.read_text())
    assert f"advise --replay {path}" in (base / "log.txt").read_text()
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
    assert json.loads(run_tool("advise", "--replay", path, "--json", cwd=tmp_path).stdout)["best"] == "sdpa"
