"""The catalogue against the calls that ComfyUI's own model code makes."""

import collections
import json
import os
import sys

import pytest

from attnbench.catalogue.case import case_from_row
from attnbench.catalogue.models.generation import plan_generation
from attnbench.catalogue.models.record import Workload
from attnbench.catalogue.models.registry import MODELS, find_model, typed_names
from support import ROOT, run_tool

OBSERVED = json.loads((ROOT / "tests" / "data" / "observed-calls.json").read_text())
COMFYUI = os.environ.get("ATTNBENCH_COMFYUI")


def assert_agrees(observation):
    model, fields = MODELS[observation["model"]], observation["workload"]
    workload = Workload(**fields | {"refs": tuple(map(tuple, fields["refs"]))})
    seen, listed = collections.Counter(), collections.Counter()
    for case in map(case_from_row, observation["calls"]):
        assert case.merge_heads and not (case.strides or case.scale or case.v_dim)
        if case.batch == workload.batch:
            shape = case.heads, case.kv_heads, case.seq, case.key_len, case.head_dim, case.layout
            seen[(*shape, case.mask, case.low_precision, case.patchable)] += case.calls
        else:  # left out of the catalogue
            assert case.seq <= 12
    for call in model.formula(workload):
        shape = call.heads, call.kv_heads, call.q_len, call.kv_len, call.head_dim, call.layout
        mask = "padding" if call.mask_per_key else "window" if call.masked else ""
        allowed = model.low_precision and call.low_precision, model.patchable and call.patchable
        listed[(*shape, mask, *allowed)] += call.calls
    assert listed == seen, (model.id, workload)
    if "bulk" in observation:
        assert [model.bulk.billion_weights, model.bulk.operations] == pytest.approx(observation["bulk"], rel=0.05)
        assert model.id in observation["header"]


@pytest.mark.parametrize("observation", OBSERVED, ids=lambda observation: observation["model"])
def test_the_calls_that_were_observed(observation):
    assert_agrees(observation)


def test_a_model_counts_as_observed_only_with_data():
    assert {one["model"] for one in OBSERVED} == {model.id for model in MODELS.values() if model.observed}


@pytest.mark.skipif(not COMFYUI, reason="set ATTNBENCH_COMFYUI to the path of a ComfyUI checkout")
@pytest.mark.parametrize("model", [model.id for model in MODELS.values() if model.observed])
def test_the_calls_of_a_checkout(model, tmp_path):
    program = os.environ.get("ATTNBENCH_COMFYUI_PYTHON", sys.executable), ROOT / "benchmarks" / "observe_calls.py"
    observations = json.loads(run_tool(COMFYUI, model, cwd=tmp_path, program=program).stdout)
    assert observations
    for observation in observations:
        assert_agrees(observation)


@pytest.mark.parametrize(
    ("arguments", "tokens"),
    [
        ("Pony", 4096),
        ("SD1.5", 4096),
        ("wan22", 33600),
        ("flux1 --refs 2", 12544),
        ("flux-kontext", 8448),
        ("flux_kontext --refs 0", 4352),
        ("klein-9b --refs 1", 8704),
        ("qwen-image-edit --refs 2", 3 * 4096 + 416),
        ("minimax-h3 --refs 1 --text-tokens 256", 15655 + 405),
        ("wan2.1-vace --refs 1", 32760 + 1560),
    ],
)
def test_names_and_references(cli, arguments, tokens):
    assert cli("shapes", *arguments.split(), "--json")[0]["q_len"] == tokens


def test_no_alias_hides_a_model():
    assert all(find_model(name) == model for name, model in typed_names())


def test_a_batch_multiplies_the_cards_work_and_not_the_hosts(cli):
    assert {call["batch"] for call in cli("shapes", "sdxl", "--batch", 4, "--json")} == {4}
    one, four = (
        plan_generation(MODELS["sdxl"], Workload(1024, 1024, text=77, batch=batch), "fp16").stages[0]
        for batch in (1, 4)
    )
    assert (four.cases[0].flops, four.other_flops) == (4 * one.cases[0].flops, 4 * one.other_flops)
    assert four.other_operations == one.other_operations


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("sdxl --refs 1", "no use for --refs"),
        ("wan2.2 --refs 1", "its calls are the same"),
        ("wan2.1 --refs 1", "use wan2.1-i2v"),
        ("minimax-h3 --batch 2", "batch of 1 at most"),
        ("flux1 --refs 65", "from 0 to 64"),
        ("flux1 --input-size 512x512", "Drop --input-size"),
    ],
)
def test_variants_that_do_not_exist(cli, arguments, message):
    assert message in cli("shapes", *arguments.split(), status=2)
