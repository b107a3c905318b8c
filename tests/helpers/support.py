"""Helpers that several test files use."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from attnbench.catalogue.case import case_to_row
from attnbench.catalogue.limits import ACCURACY_LIMITS
from attnbench.catalogue.suites import SUITES, standard_cases
from attnbench.results.cells import ranking_of
from forked import CAN_FORK, run_forked

ROOT = Path(__file__).resolve().parents[2]
SCRIPT = ROOT / "bench_linux.py"
HELPERS = ROOT / "tests" / "helpers"
STAND_INS = HELPERS / "stand_ins"
RELEASED = ROOT / "tests" / "data" / "release-1.0"
FAULTS = ROOT / "tests" / "data" / "faults"
H100 = ROOT / "results" / "h100-80gb-hbm3-80.json"
H100_OF_1_1 = ROOT / "tests" / "data" / "release-1.1" / H100.name
SHARED = ROOT.parent / "shared" / "data"
COMMITTED = sorted((ROOT / "results").rglob("*.json"))
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="the reference data in ../shared/data is not here")


def environment(*paths, **variables):
    folders = [*paths, HELPERS, ROOT / "src", ROOT / "benchmarks", STAND_INS]
    hidden_gpus = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    return {**os.environ, **hidden_gpus, "PYTHONPATH": os.pathsep.join(map(str, folders)), **variables}


def run_tool(*arguments, cwd, program=None, env=None, status=0):
    """Run the package in a process of its own, or else the `program` that is given."""
    if program is None and CAN_FORK:
        done = run_forked(arguments, cwd, env or environment())
    else:
        command = [*map(str, program or (sys.executable, "-m", "attnbench")), *map(str, arguments)]
        done = subprocess.run(command, cwd=cwd, env=env or environment(), capture_output=True, text=True, timeout=600)
    assert "Traceback" not in done.stderr
    assert done.returncode == status, done.stdout + done.stderr
    return done


PRETENCE = """
from attnbench.catalogue.case import Case
from attnbench.catalogue.machine import Card
from attnbench.cli.commands import doctor
from attnbench.measure.device import CpuDevice

CpuDevice.card = Card("cuda", {})
doctor.ORDINARY_GPU_CALL = Case(1, 2, 200, 128)
"""


def on_pretend_card(folder, capability, *stand_ins, setup="", **variables):
    """Options for run_tool: a CPU that reports this NVIDIA capability. Each of its processes runs `setup` first."""
    (folder / "site").mkdir(exist_ok=True)
    (folder / "site" / "sitecustomize.py").write_text(PRETENCE.format(capability) + setup)
    return {"cwd": folder, "env": environment(folder / "site", *(STAND_INS / name for name in stand_ins), **variables)}


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def kernels(*names):
    return [argument for name in names for argument in ("--kernel", f"{name}=faulty_kernels:{name}")]


def only_result(folder):
    (path,) = Path(folder).glob("*.json")
    return json.loads(path.read_text())


def ok_cell(case, ms, **changes):
    times = dict.fromkeys(("mean_ms", "median_ms", "min_ms", "max_ms", "gpu_ms", "queued_ms"), ms)
    figures = {"stdev_ms": 0.0, "noise": 0.002, "tflops": case.flops / ms / 1e9, "samples_ms": [ms] * 3}
    memory = {"peak_vram_mib": 2000, "extra_vram_mib": case.tokens / 8192}
    return {"status": "ok", **times, **figures, **memory, "cosine": 0.999, "rel_l2": 0.01, "warnings": [], **changes}


def ranked(cell, *blocks_ms):
    rank_ms, rank_error = ranking_of(blocks_ms)
    cell.update(rank_ms=rank_ms, rank_error=rank_error, rank_samples_ms=list(blocks_ms))


def made_up_result(rates, cases=None, gpu="Test Card", baseline="sdpa"):
    """A result in which each backend runs at a constant number of TFLOPS."""
    rows = [
        {**case_to_row(case), "baseline": baseline}
        | {key: ok_cell(case, case.flops / rate / 1e9) for key, rate in rates.items()}
        for case in cases or standard_cases()
    ]
    env = {"python": "3.12.0", "torch": "2.11.0", "gpu": gpu, "vram_gb": 24, "total_mib": 24564, "platform": "Linux"}
    return {
        "format": 1,
        "complete": True,
        "tool": {"version": "1.0.0", "sha256": "0" * 64},
        "method": {"seed": 0, "thresholds": dict.fromkeys(ACCURACY_LIMITS, None), "elapsed_s": 1.0},
        "env": env,
        "backends": {key: {"state": "ok", "version": "1", "reason": None} for key in rates},
        "configs": rows,
    }


def old_result(gpu="NVIDIA GeForce RTX 4090", vram_gb=32, **env):
    times = {"mean_ms": 2.0, "median_ms": 2.0, "min_ms": 1.9, "max_ms": 2.1, "stdev_ms": 0.02}
    rows = [
        {**case_to_row(case), "sa2": times, "sdpa": {**times, "median_ms": 4.0}, "sa3": {**times, "median_ms": 0.5}}
        for case in standard_cases()[7:12]
    ]
    rows[0]["sa3"] = {"error": "SA3 requires hd=128, got hd=64"}
    rows.append({**case_to_row(standard_cases()[44]), "skip": "requires 8GB VRAM, device has 4GB"})
    rows.append(case_to_row(standard_cases()[43]))
    return {"env": {"gpu": gpu, "vram_gb": vram_gb, "compute_cap": "sm_89", **env}, "configs": rows}


def save(path, document):
    path.write_text(json.dumps(document))
    return path


UNREADABLE = {
    "truncated.json": (json.dumps(old_result())[:300], "truncated"),
    "empty.json": ("", "empty"),
    "foreign.json": ('{"nodes": []}', "not a result file"),
    "newer.json": ('{"format": 2, "rows": {}}', "newer"),
    "nan.json": (json.dumps(old_result()).replace("4.0", "NaN"), "NaN"),
    "negative.json": (json.dumps(old_result()).replace("4.0", "-4"), "row 1: sdpa: median_ms"),
    "shape.json": (json.dumps(old_result()).replace('"batch": 1', '"batch": "1"'), "batch must be"),
    "deep.json": ("[" * 100_000, "limit of 32 levels"),
}


def made_up_card(rates, cases=None, pace=(100, 0.01), launch_ms=None):
    """A made-up result whose default is flash. `pace` is the TFLOPS of a matrix product, and a layer's launch."""
    result = made_up_result(rates, cases or SUITES["comfyui"](), "NVIDIA GeForce RTX 4090", "sdpa_flash")
    result["env"].update(device="cuda", compute_cap="sm_89")
    result["method"].update(comfyui="newer", comfyui_version="0.33.0")
    result["pace"] = {"matmul_tflops": {"fp16": pace[0], "bf16": pace[0]}, "layer_ms": pace[1]}
    for row in result["configs"]:
        row["comfy_sdpa"] = "sdpa_flash"
        for key, ms in (launch_ms or {}).items():
            row[key]["launch_ms"] = ms
    return result
