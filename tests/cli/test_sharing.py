"""The score, `share`, the verdict of `compare`, and advice for several cards."""

import re

import pytest
from markdown_it import MarkdownIt

from attnbench.advice.score import SCORE_ROWS
from attnbench.catalogue.case import call_key
from attnbench.catalogue.layout import input_bytes, output_bytes
from attnbench.catalogue.suites import standard_cases
from support import COMMITTED, RELEASED, ROOT, made_up_result, old_result, on_pretend_card, run_tool, save

WAN_720P = 40  # its place among the standard rows


@pytest.fixture
def score(cli, tmp_path):
    def of(result, *options):
        file = save(tmp_path / "a.json", result) if isinstance(result, dict) else result
        entry = cli("compare", file, "--format", "json", *options)["files"][0]
        return entry["score"], entry["score_kernel"], entry["default_score"]

    return of


def test_the_scores_rows_are_standard_ones_that_fit_a_small_card():
    assert set(map(call_key, SCORE_ROWS)) <= set(map(call_key, standard_cases()))
    assert all(input_bytes(case) + 6 * output_bytes(case) < 2 * 2**30 for case in SCORE_ROWS)


@pytest.mark.parametrize("options", [(), ("--comfyui", "0.33")])
def test_a_released_files_score_never_changes(score, options):
    assert score(RELEASED / "results" / "h200-141_all-backends.json", *options) == (684.08, "sa2", 373.26)


def test_only_a_correct_dense_kernel_that_comfyui_can_use_scores(score):
    result = made_up_result({"sdpa": 100, "sa2": 200, "ck_int8": 300, "fa4": 900, "sdpa_cudnn": 900, "mine": 900})
    assert score(result) == (300, "ck_int8", 100)
    result["configs"][-1]["ck_int8"] = {"status": "wrong", "error": "noise"}
    assert score(result) == (200, "sa2", 100)
    result["configs"][WAN_720P]["sa2"] = {"status": "oom", "error": "out of memory"}
    assert score(result) == (100, "sdpa", 100)


def test_a_run_that_is_partial_unchecked_or_damaged_has_no_score(score):
    damaged = made_up_result({"sdpa": 100})
    damaged["configs"][WAN_720P]["sdpa"]["gpu_ms"] = 0.001
    partial = made_up_result({"sdpa": 100}, standard_cases()[:WAN_720P])
    for result in (damaged, partial, made_up_result({"sdpa": 100}) | {"complete": False}, old_result()):
        assert score(result) == (None, None, None)


def rendered(text):
    return MarkdownIt("commonmark").enable("table").render(text)


@pytest.mark.parametrize("file", [*COMMITTED, RELEASED / "unfinished.json"], ids=lambda file: file.name)
def test_any_result_is_shared_in_20_lines(cli, file):
    block = cli("share", file)
    assert len(block.splitlines()) <= 20 and "attnbench 1." in block and str(ROOT) not in block


def test_the_block_renders_as_a_table_with_the_answers_of_advise(cli, advise):
    file = ROOT / "results" / "h200-141.json"
    html = rendered(cli("share", file))
    rows = {row[0]: row for row in (re.findall("<td>(.*)</td>", tr) for tr in html.split("<tr>")[2:])}
    answer, options = advise(file, "wan2.2")
    best = options[answer["best"]]
    assert rows["Wan2.2"][2:] == [f"a step about {best['step_gain']:.0%} quicker", best["how"]] and len(rows) == 12
    assert re.search(r"H200 141 GB</strong>. Score: \d+ TFLOPS with SageAttention 2 \(attention only\)", html)


def test_a_shared_name_stays_text_and_an_old_file_says_what_it_is(cli, tmp_path):
    file = save(tmp_path / "a.json", made_up_result({"sdpa": 100}, gpu="<b>A|B</b> **x**\n/home/maria/"))
    html = rendered(cli("share", file))
    assert "<strong>&lt;b&gt;A|B&lt;/b&gt; **x** &lt;path&gt; 24 GB</strong>" in html and html.count("<th>") == 4
    assert "No score: the old tool checked no output" in cli("share", save(file, old_result()))
    assert "one result file" in cli("share", ROOT / "results", status=2)


@pytest.fixture
def verdict(cli, tmp_path):
    def of(*results):
        files = [save(tmp_path / f"{name}.json", result) for name, result in zip("abc", results, strict=False)]
        first = cli("compare", *files).splitlines()[0]
        assert first == cli("compare", *files, "--format", "json")["verdict"]
        assert first == cli("compare", *files, "--format", "md").splitlines()[0]
        return first

    return of


def run(sage=200, version="2.1.0", gpu="Card A", sdpa=100):
    result = made_up_result({"sdpa": sdpa, "sa2": sage}, gpu=gpu)
    result["env"]["sageattention"] = version
    return result


def test_verdicts_on_one_card(verdict):
    assert verdict(run(), run(202)) == "No change."
    assert verdict(run(), run(224, "2.2.0")) == (
        "In b.json, SageAttention 2 is 12% quicker. The files differ in sageattention (2.1.0, then 2.2.0)."
    )
    assert verdict(run(), run(80)) == "In b.json, SageAttention 2 is 2.5 times as slow."
    assert verdict(run(), run(), run(100 / 0.6)).startswith("Of 2 files, 1 differs from a.json. In c.json")
    broken = run()
    broken["configs"][0]["sa2"] = {"status": "wrong", "error": "noise"}
    assert verdict(run(), broken) == "In b.json, SageAttention 2 now fails on 1 row."


def test_the_details_leave_out_what_did_not_change(cli, tmp_path):
    def details(other, *options):
        return cli("compare", save(tmp_path / "a.json", run()), save(tmp_path / "b.json", other), *options)

    same = details(run(202))
    assert "by model" not in same and same.count("Wan2.2") == 1 and "the same settings as from a.json\n" in same
    assert details(run(202), "--cells").split("What to use from b.json")[1].count("--use-sage-attention") > 5
    before, changed = details(run(80)).split("the same settings as from a.json, except these")
    assert "by model" in before and re.search(r"Wan2\.2 +the default", changed)
    fewer_models = made_up_result({"sdpa": 100, "sa2": 200}, standard_cases()[38:42], gpu="Card A")
    assert "the same settings" not in details(fewer_models)


def test_a_change_within_the_noise_is_no_verdict(cli, tmp_path):
    noisy = run(224)
    for row in noisy["configs"]:
        row["sa2"]["noise"] = 0.1
    files = save(tmp_path / "a.json", run()), save(tmp_path / "b.json", noisy)
    assert cli("compare", *files, "--format", "json")["verdict_code"] == "unclear"


def test_verdicts_between_cards(verdict):
    quick = run(980, gpu="Card B")
    assert verdict(run(), quick).startswith("Card B 24 GB is 4.9 times as quick at attention as Card A 24 GB")
    assert verdict(quick, run()).startswith("Card B 24 GB is 4.9 times as quick")
    assert verdict(run(), run(gpu="Card B")).startswith("Card B 24 GB is as quick at attention as")
    assert verdict(run(), quick, run(400, gpu="Card C")).startswith("Of 3 cards with a score, Card B 24 GB is the")
    assert verdict(run(), old_result()).endswith("common rows). Take care: the old tool checked no output.")
    assert "Score: 200 TFLOPS" in verdict(run())


def test_advise_answers_once_for_each_card_of_a_folder(cli, advise, tmp_path):
    stale = run(sage=50) | {"method": run()["method"] | {"comfyui": "v0.19"}}
    small = made_up_result({"sdpa": 9}, standard_cases()[:1], gpu="Card C")
    for name, result in {"0-stale": stale, "a": run(), "b": run(300, gpu="Card B", sdpa=500), "c": small}.items():
        save(tmp_path / f"{name}.json", result)
    (tmp_path / "notes.json").write_text("{}")
    cards = cli("advise", "wan2.2", "--from", tmp_path, "--json")["cards"]
    assert [(card["file"], card["best"]) for card in cards] == [("b.json", "sdpa"), ("a.json", "sa2"), (None, None)]
    assert cards[1]["options"] == advise(tmp_path / "a.json", "wan2.2")[0]["options"]
    out = cli("advise", "wan2.2", "--from", tmp_path)
    assert re.search("Card A 24 GB +SageAttention 2", out) and "Card C 24 GB: c.json has no" in out
    assert out.count("To turn on") == 1
    assert "Drop --step-seconds" in cli("advise", "wan2.2", "--from", tmp_path, "--step-seconds", 3, status=2)


def test_a_run_on_a_card_ends_by_saying_how_to_share_it(tmp_path):
    arguments = ("--shape", "1x1x64x64:fp32", "--backends", "sdpa", "--iters", 2)
    out = run_tool(*arguments, **on_pretend_card(tmp_path, (8, 9))).stdout
    assert " share " in out.splitlines()[-3] and "Nothing is uploaded" in out.splitlines()[-2]
    form = (ROOT / ".github" / "ISSUE_TEMPLATE" / "add-my-card.yml").read_text()
    assert re.search('issue form "(.*)"', out)[1] == re.match("name: (.*)", form)[1]
