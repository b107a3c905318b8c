"""Which kernels a run skips, and what advice makes of their cells."""

import dataclasses

import pytest

from attnbench.advice.answers import answers_of
from attnbench.advice.chooser import Chooser
from attnbench.catalogue.case import Case
from attnbench.catalogue.comfyui.routing import Defaults
from attnbench.catalogue.models.registry import MODELS
from attnbench.catalogue.suites import SCORE_ROWS, true_calls
from attnbench.measure.method import Method
from attnbench.measure.process.messages import Finished
from attnbench.measure.process.race import far_behind
from attnbench.measure.process.runner import cells_to_repeat, pending_events, record_event
from attnbench.results.cells import FailedCell, TimedCell
from attnbench.results.result import Row
from attnbench.results.serial import result_from_json
from support import made_up_card, save

FLASH = Defaults("sdpa_flash", "sdpa_flash")
LONG, LONGER = Case(1, 24, 9000, 128), Case(1, 24, 50_000, 128)
H100_MS = {
    **{"sdpa": 6, "sdpa_flash": 10, "sdpa_efficient": 20, "sa2": 5, "sa2_fp8": 11},
    **{"sa2_fp16_cuda": 9, "ck_int8": 9, "mine": 99},
}


def cell(ms, **changes):
    return TimedCell(ms, ms, 0.03, **{"gpu_ms": ms, "launch_ms": 0.1, **changes})


def row_with(case, times_ms, **cells):
    return Row(case, FLASH, cells={key: cell(ms) for key, ms in times_ms.items()} | cells)


def skipped(earlier, case=LONGER, for_answers=False):
    row = Row(case, FLASH, for_answers=for_answers)
    return far_behind([*earlier, row], row, list(earlier[0].cells), ("fp16", "bf16"))


def test_the_classic_kernels_the_default_and_a_users_own_are_never_skipped():
    cells = skipped([row_with(LONG, H100_MS)])
    assert {key: (one.behind, one.times_as_long) for key, one in cells.items()} == {
        "sdpa_efficient": ("sdpa", 3.333),
        "sa2_fp16_cuda": ("sa2", 1.8),
        "ck_int8": ("sa2", 1.8),
    }
    assert "1.8 times as long as sa2 on 1x24x9000x128. --backends all" in cells["ck_int8"].error


def test_a_mode_that_wins_on_this_card_stays():
    assert "sa2_fp16_cuda" not in skipped([row_with(LONG, H100_MS | {"sa2": 10})])


@pytest.mark.parametrize(
    "changes", [{"seq": 3000}, {"head_dim": 64}, {"kv_len": 512}, {"mask": "padding"}, {"dtype": "fp32"}]
)
def test_another_kind_of_call_is_raced_anew(changes):
    assert not skipped([row_with(LONG, H100_MS)], dataclasses.replace(LONGER, **changes))


@pytest.mark.parametrize(
    "doubt",
    [
        {"ck_int8": cell(9, warnings=("gpu_busy",))},
        {"ck_int8": cell(9, same_as="sa2_fp16_cuda")},
        {"ck_int8": FailedCell("wrong", "noise")},
        {"ck_int8": cell(6.2)},
        {"sa2": cell(5, launch_ms=8)},
    ],
    ids=["busy", "a twin", "failed", "close", "a rival that is slow to launch"],
)
def test_one_doubt_among_the_nearest_rows_keeps_a_kernel(doubt):
    assert "ck_int8" not in skipped([row_with(LONG, H100_MS), row_with(Case(1, 24, 10_000, 128), H100_MS, **doubt)])


def test_only_a_kernel_that_is_as_exact_and_can_be_selected_puts_a_setting_out():
    times_ms = {"sdpa_flash": 10, "sdpa_cudnn": 3, "fa2": 9, "sa2": 5, "sa3": 1, "ck_int8": 5.5}
    assert not skipped([row_with(LONG, times_ms)])


def test_the_score_gets_every_setting_and_an_answer_every_flag():
    earlier = [row_with(LONG, H100_MS)]
    assert set(skipped(earlier, SCORE_ROWS[-1])) == {"sdpa_efficient"}
    assert set(skipped(earlier, true_calls([MODELS["wan2.2"]])[0], True)) == {"sdpa_efficient", "sa2_fp16_cuda"}


def test_a_minor_call_follows_its_models_main_call_unless_a_fault_is_known_there():
    text, image, joint = true_calls([MODELS["z-image"]])
    earlier = [dataclasses.replace(row_with(joint, H100_MS), for_answers=True)]
    assert set(skipped(earlier, image, True)) == {"sdpa_efficient", "sa2_fp16_cuda"}
    assert set(skipped(earlier, text, True)) == {"sdpa_efficient"}


class Card:
    """A supervisor whose SageAttention runs out of memory."""

    def __init__(self):
        self.monitor, self.asked = self, []

    def by_worker(self, pending):
        return pending.items()

    def measure(self, rows, pending, method):
        for number, keys in pending.items():
            self.asked.append(keys)
            for key in keys:
                yield Finished(number, key, FailedCell("oom", "full") if key == "sa2" else cell(H100_MS[key]))

    def late_warnings(self, waits):
        return ()


def test_a_kernel_is_timed_after_all_where_its_rival_gets_no_time():
    keys, card = ["sdpa_flash", "sdpa_efficient", "sa2", "ck_int8"], Card()
    result = result_from_json(made_up_card(dict.fromkeys(keys, 100)))
    result.rows = [row_with(LONG, {key: H100_MS[key] for key in keys}), Row(LONGER, FLASH)]
    for event in pending_events(result, Method(races=True), card, {1: keys}):
        record_event(result, event)
    assert card.asked == [["sdpa_flash", "sa2"], ["ck_int8"]]
    assert [one.status for one in result.rows[1].cells.values()] == ["ok", "skipped", "oom", "ok"]


def card_that_skipped_kitchen():
    document = made_up_card({"sdpa_flash": 100, "sa2": 300, "ck_int8": 200}, true_calls([MODELS["minimax-h3"]]) * 2)
    document["configs"][0]["seq"] = 9000
    skip = {"status": "skipped", "error": "not timed", "behind": "sa2", "times_as_long": 1.5}
    document["configs"][1]["ck_int8"] = skip
    return document


def test_a_skipped_kernel_is_ranked_by_its_lag_and_says_so(advise):
    answer, options = advise(card_that_skipped_kitchen(), "minimax-h3")
    assert answer["best"] == "sa2" and options["ck_int8"]["card_s"] == pytest.approx(1.5 * options["sa2"]["card_s"])
    assert "skipped" in options["ck_int8"]["note_codes"] and "interpolated" not in answer["note_codes"]


def test_an_answer_that_rests_on_a_skipped_cell_says_so_and_a_run_measures_it(advise):
    document = card_that_skipped_kitchen()
    document["configs"][1]["sa2"]["extra_vram_mib"] = 24_000
    answer, _ = advise(document, "minimax-h3")
    assert answer["best"] == "ck_int8" and "interpolated" in answer["note_codes"]
    result = result_from_json(document)
    doubtful = answers_of(Chooser(result))[0].advice.doubtful_cells
    assert cells_to_repeat(result, doubtful, (), Method(), False) == {1: ["ck_int8"]}


def test_a_skipped_cell_is_no_change_and_fails_no_gate(cli, tmp_path):
    new = card_that_skipped_kitchen()
    old = card_that_skipped_kitchen()
    old["configs"][1]["ck_int8"] = old["configs"][0]["ck_int8"]
    out = cli("compare", save(tmp_path / "old.json", old), save(tmp_path / "new.json", new), "--gate")
    assert out.startswith("No change.") and "Gate passed" in out and "skipped" not in out
