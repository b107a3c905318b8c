"""What a kernel author's build can rely on."""

import pytest

from attnbench.catalogue.suites import standard_cases
from support import H100, H100_OF_1_1, kernels, made_up_result, only_result, ranked, run_tool, save


def run(rate=200, first_cell=None, **changes):
    document = made_up_result({"sdpa": 100, "mine": rate}, standard_cases()[40:43])
    for row in document["configs"]:
        for key in ("sdpa", "mine"):
            ranked(row[key], *[row[key]["gpu_ms"]] * 3)
        row["mine"].update(changes)
    if first_cell:
        document["configs"][0]["mine"] = first_cell
    return document


def without_mine(state):
    document = run()
    document["backends"]["mine"]["state"] = state
    for row in document["configs"]:
        del row["mine"]
    return document


@pytest.mark.parametrize(
    ("new", "status", "words"),
    [
        (run(), 0, "Gate passed"),
        (run(400), 0, "6 cells of sdpa, mine"),
        (run(196), 0, "Gate passed"),
        (run(160, rank_error=0.3), 0, "Gate passed"),
        (run(160, warnings=["gpu_busy"]), 0, "Gate passed"),
        (run(160), 1, "takes 1.25 times as long"),
        (run(160, warnings=["noisy"]), 1, "Gate failed: 3 of 6 cells"),
        (run(40, warnings=["gpu_busy"]), 1, "takes 5.00 times as long"),
        *(
            (run(first_cell={"status": status, "error": "x"}), 1, f"was ok, is {status}")
            for status in ("wrong", "crashed", "timeout", "oom", "unsupported")
        ),
        (without_mine("broken"), 1, "was ok, is broken"),
        (without_mine("ok"), 1, "was ok, is not measured"),
        (made_up_result({"sdpa": 100}, standard_cases()[:2]), 2, "nothing to judge"),
        (run(queued_ms=1e6), 2, "edited or damaged"),
    ],
)
def test_the_gate(cli, tmp_path, new, status, words):
    files = save(tmp_path / "old.json", run()), save(tmp_path / "new.json", new)
    assert words in cli("compare", *files, "--gate", status=status)
    assert "Gate" not in cli("compare", *files)


def test_the_gate_keeps_json_whole_and_needs_two_files(cli, tmp_path):
    old = save(tmp_path / "old.json", run())
    assert cli("compare", old, old, "--gate", "--format", "json")["reference"] == "old.json"
    assert "needs two files" in cli("compare", old, "--gate", status=2)


def test_coarse_kernels_are_wrong_unless_declared_4_bit(tmp_path):
    names = ("a_fifth_is_noise", "softmax_a_tenth_too_sharp")
    arguments = ("--shape", "1x2x256x64", "--iters", 2, "--backends", "sdpa", *kernels(*names))
    out = run_tool(*arguments, "--out", "usual", cwd=tmp_path).stdout
    assert [only_result(tmp_path / "usual")["configs"][0][name]["status"] for name in names] == ["wrong"] * 2
    assert "give --precision 4bit" in out
    run_tool(*arguments, "--precision", "4bit", "--out", "coarse", cwd=tmp_path)
    assert only_result(tmp_path / "coarse")["configs"][0]["a_fifth_is_noise"]["status"] == "ok"


def test_lasting_load_is_not_read_as_a_change_of_the_card(cli, tmp_path):
    assert "Gate passed" in cli("compare", H100_OF_1_1, H100, "--gate")
    comparison = cli("compare", H100_OF_1_1, H100, "--format", "json")
    assert comparison["verdict_code"] == "unclear" and "timed a shorter load" in comparison["verdict"]
    assert {cell["verdict"] for cell in comparison["cells"]} == {"same", "unclear"}
    assert comparison["files"][0]["score"] == 693.72
    assert "shorter load" not in cli("compare", H100, H100)
