"""The chooser uses all that is known: noise, known faults and Attention Auto."""

import copy
import dataclasses
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from attnbench.advice.chooser import Chooser
from attnbench.catalogue.case import Case
from attnbench.catalogue.models.generation import model_cases, plan_generation
from attnbench.catalogue.models.registry import MODELS
from attnbench.cli.views.run_summary import summary_lines
from attnbench.measure.method import Method
from attnbench.measure.process.messages import Finished
from attnbench.measure.process.runner import cells_to_repeat, second_look_events, unsteady_rivals
from attnbench.results.cells import FailedCell
from attnbench.results.reader import read_result
from attnbench.results.serial import result_from_json
from support import (
    H100,
    SHARED,
    made_up_card,
    made_up_result,
    needs_shared,
    on_pretend_card,
    only_result,
    ranked,
    run_tool,
    save,
)

WAN = MODELS["wan2.2"]
WAN_CALLS = model_cases(WAN, WAN.default)
WAN_GENERATION = plan_generation(WAN, WAN.default, "fp16")
KEYS = ("sdpa_flash", "sdpa_cudnn", "sa2", "ck_int8", "fa2")


def wan_card(**rates):
    card = made_up_card(rates, WAN_CALLS)
    for row in card["configs"]:
        for key in rates:
            ranked(row[key], *[row[key]["gpu_ms"]] * 3)
    return card


def wan_advice(document):
    return Chooser(result_from_json(document, "card.json")).advise(WAN_GENERATION)


@needs_shared
def test_one_noisy_cell_of_a_real_run_does_not_cost_sage_the_answer(advise):
    answer, _ = advise(SHARED / "faults" / "h100-one-noisy-cell.json", "wan2.2")
    assert answer["best"] == "sa2" and "expect about 34% quicker" in answer["advice"]
    assert "figures_in_doubt" in answer["note_codes"]


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.lists(st.floats(50, 400), min_size=len(KEYS), max_size=len(KEYS)), st.data())
def test_no_warning_alone_turns_the_answer_to_a_kernel_that_is_surely_slower(rates, data):
    calm = wan_card(**dict(zip(KEYS, rates, strict=True)))
    warned = copy.deepcopy(calm)
    for row in warned["configs"]:
        for key in KEYS:
            row[key]["warnings"] = data.draw(st.lists(st.sampled_from(["noisy", "gpu_busy", "throttled"]), unique=True))
    before, after = wan_advice(calm), wan_advice(warned)
    for old, new in ((before.best, after.best), (before.lead, after.lead)):
        assert (new.backend, new.attention_s) == (old.backend, old.attention_s) and new.doubt_s >= old.doubt_s


@pytest.mark.parametrize(("sage_rate", "is_in_doubt"), [(400, False), (210, True)])
def test_noise_is_said_to_matter_only_where_it_could_change_the_answer(sage_rate, is_in_doubt):
    card = wan_card(sdpa_flash=100, ck_int8=200, sa2=sage_rate)
    card["configs"][0]["sa2"]["warnings"] = ["noisy"]
    result = result_from_json(card, "card.json")
    advice = Chooser(result).advise(WAN_GENERATION)
    assert advice.is_in_doubt == is_in_doubt
    assert cells_to_repeat(result, advice.doubtful_cells, (), Method(), False) == ({0: ["sa2"]} if is_in_doubt else {})
    assert cells_to_repeat(result, advice.doubtful_cells, [(0, "sa2")], Method(), False) == {}


def test_a_noisy_sdpa_still_beats_a_kernel_ten_times_as_slow(tmp_path):
    document = made_up_result({"sdpa": 164, "mine": 15}, [Case(1, 8, 4096, 64)])
    document["configs"][0]["sdpa"]["warnings"] = ["noisy"]
    result = read_result(save(tmp_path / "a.json", document))
    (line,) = [text for text in summary_lines(Chooser(result), "manual", verbose=False) if "1.00x" in text]
    assert " sdpa " in line and unsteady_rivals(result.rows[0]) == []


class Replies:
    """A supervisor whose second measurement is given."""

    def __init__(self, cell):
        self.cell, self.monitor = cell, self

    def measure(self, rows, pending, method):
        assert not any(key in rows[row].cells for row, keys in pending.items() for key in keys)
        return (Finished(row, key, self.cell) for row, keys in pending.items() for key in keys)

    def by_worker(self, pending):
        return pending.items()

    def late_warnings(self, waits):
        return ()


@pytest.mark.parametrize(
    ("second", "is_kept"),
    [
        ({"rank_ms": 1e4, "warnings": ()}, True),
        ({"rank_ms": 1.0, "rank_error": 0.3}, False),
        (FailedCell("wrong", "noise"), True),
        (FailedCell("oom", "full"), False),
    ],
)
def test_a_second_look_keeps_the_narrower_cell_and_any_fault_but_never_the_quicker(second, is_kept):
    result = result_from_json(wan_card(sdpa_flash=100, sa2=200), "card.json")
    first = result.rows[0].cells["sa2"] = dataclasses.replace(result.rows[0].cells["sa2"], warnings=("noisy",))
    second = dataclasses.replace(first, **second) if isinstance(second, dict) else second
    assert list(second_look_events(result, {0: ["sa2"]}, Method(), Replies(second)))
    assert result.rows[0].cells["sa2"] is (second if is_kept else first)


NOISY_AT_FIRST = """
import dataclasses
from attnbench.measure.process.supervisor import Supervisor
completed, seen = Supervisor._completed, set()
def noisy_at_first(self, finished, *others):
    cell = completed(self, finished, *others)
    if not hasattr(cell, "rank_ms"):
        return cell
    cells = (finished.row, finished.key)
    is_first = cells not in seen
    seen.add(cells)
    return dataclasses.replace(cell, warnings=("noisy",) * is_first, rank_error=0.9 if is_first else 0.01)
Supervisor._completed = noisy_at_first
Supervisor.pace = lambda *arguments: None  # so that attention is all of a step
"""


@pytest.mark.parametrize("question", [("--shape", "1x2x256x64"), ("advise", "flux1", "--size", "64x64", "--out", ".")])
def test_a_live_run_measures_a_doubtful_cell_again(tmp_path, question):
    where = on_pretend_card(tmp_path, (8, 9), setup=NOISY_AT_FIRST)
    done = run_tool(*question, "--backends", "sdpa", "--kernel", "mine=faulty_kernels:good", **where)
    row = only_result(tmp_path)["configs"][0]
    assert "again, since noise could change an answer" in done.stdout + done.stderr
    assert row["sdpa"]["warnings"] == row["mine"]["warnings"] == []


def test_sage_is_ruled_out_past_2_to_the_31_elements(advise, cli):
    question = ("minimax-h3", "--size", "1344x768", "--frames")
    answer, options = advise(H100, *question, 362)
    assert answer["best"] == "ck_int8" and answer["with_node"] is None
    assert {option["status"] for key, option in options.items() if key.startswith("sa2")} == {"crashed"}
    assert "Do not use SageAttention 2" in cli("advise", *question, 362, "--from", H100)
    assert advise(H100, *question, 124)[0]["best"] == "sa2"


def test_a_later_run_does_not_recommend_what_an_earlier_one_saw_fail(cli, tmp_path):
    first = made_up_card({"sdpa_flash": 100, "sa2": 200}, [Case(1, 8, 512, 64)])
    first["configs"][0]["sa2"] = {"status": "wrong", "error": "noise"}
    first["method"]["date"] = "2026-12-01"
    save(tmp_path / "new.json", first)
    save(tmp_path / "old.json", wan_card(sdpa_flash=100, sa2=200))
    assert "has no fp16 row near" in cli("advise", "wan2.2", "--from", ".", status=2)


@pytest.mark.parametrize(
    ("model", "best", "second"),
    [("ltx-2.3", "sdpa_flash", "Without the node, set nothing"), ("z-image", "sa2", "Without the node, use SageAtt")],
)
def test_the_node_leads_where_it_beats_every_flag(advise, cli, model, best, second):
    answer, options = advise(H100, model)
    assert (answer["best"], answer["with_node"]["backend"]) == (best, "sdpa_cudnn")
    assert answer["with_node"]["step_gain"] > options[best]["step_gain"] + 0.01
    out = cli("advise", model, "--from", H100)
    assert out.index("Use the node Attention Auto") < out.index(second) and "Keep ComfyUI's default" not in out
    assert "custom_nodes" in out and re.search(r"expect up to \d+% quicker", out)


def test_the_node_does_not_lead_on_a_tie_or_with_a_kernel_that_it_would_not_take():
    assert wan_advice(wan_card(sdpa_flash=100, sdpa_cudnn=202, sa2=200)).with_node is None
    assert wan_advice(wan_card(sdpa_flash=100, sdpa_cudnn=300, sa2=200)).with_node.backend == "sdpa_cudnn"
    assert wan_advice(wan_card(sdpa_flash=100, sa3_global_mean=900)).with_node is None


def test_every_table_leads_with_the_node(cli):
    assert re.search(r"\| LTX-2.3 \| Attention Auto \| a step up to", cli("share", H100))
    answers = {one["model"]: one for one in cli("compare", H100, "--format", "json")["answers"]}
    assert answers["z-image"]["with_node"]["backend"] == "sdpa_cudnn" and answers["wan2.2"]["with_node"] is None
    assert answers["z-image"]["how"] == "--use-sage-attention"
