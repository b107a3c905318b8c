"""The page in real Chromium, with the network off."""

import json
import os
import re

import pytest
from playwright.sync_api import expect

from attnbench.advice.chooser import Chooser
from attnbench.catalogue.models.registry import MODELS, popular_models
from attnbench.catalogue.suites import standard_cases
from attnbench.cli.views.answer_lines import page_answers
from attnbench.results.reader import read_result, read_results
from browser import CHROMIUM, chromium
from support import (
    COMMITTED,
    H100,
    H100_OF_1_1,
    RELEASED,
    ROOT,
    SHARED,
    UNREADABLE,
    made_up_result,
    needs_shared,
    old_result,
    ranked,
    save,
)

pytestmark = pytest.mark.skipif(
    not CHROMIUM and not os.environ.get("CI"), reason="needs Chromium on the PATH, or in ATTNBENCH_CHROMIUM"
)
SLIM_RUN = """name => { const run = runs.find(r => r.name === name); return [run.card, run.rows.map(row =>
    [row.model, row.baseline, row.skip,
    [...row.cells].map(([key, c]) => [key, c.status, c.median ?? 0, c.error ?? ""])])] }"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture
def open_page(browser, cli, tmp_path):
    problems, pages = [], []

    def open_with(*files, **options):
        cli("report", *files, "-o", "page.html")
        pages.append(page := browser.new_page(offline=True, **options))
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda message: problems.append(message.text))
        page.on("request", lambda request: request.url.startswith("http") and problems.append(request.url))
        page.goto((tmp_path / "page.html").as_uri())
        return page

    yield open_with
    for page in pages:
        page.close()
    assert not problems


@pytest.fixture
def two_cards(tmp_path):
    first = made_up_result({"sdpa": 100, "sa2": 200, "cheat": 900, "shaky": 800}, gpu="First")
    second = made_up_result({"sdpa": 150, "sa2": 500}, gpu="Second")
    for index, (one, two) in enumerate(zip(first["configs"], second["configs"], strict=True)):
        one["cheat"] = {"status": "wrong", "error": "wrong output: noise"}
        one["shaky"]["warnings"] = ["noisy"]
        two["sa2"]["gpu_ms"] *= 1 + index / 50
    return save(tmp_path / "first.json", first), save(tmp_path / "second.json", second)


def drop(page, path):
    transfer = page.evaluate_handle(
        "([name, bytes]) => { const t = new DataTransfer();"
        " t.items.add(new File([new Uint8Array(bytes)], name)); return t }",
        [path.name, list(path.read_bytes())],
    )
    page.dispatch_event("body", "drop", {"dataTransfer": transfer})
    expect(page.locator("#messages")).to_contain_text(path.name)


def slim_cell(key, cell):
    return [key, "ok", cell.median_ms, ""] if cell.status == "ok" else [key, cell.status, 0, cell.error]


def show_every_run(page):
    page.locator(".filter:not([open]) summary", has_text="Runs").evaluate_all("all => all.forEach(one => one.click())")
    page.locator("#filter-runs").get_by_text("All", exact=True).click()


def heat_line(page, name):
    """The table's figures for one file, by column."""
    title = page.evaluate("name => runs.find(run => run.name === name).title", name)
    line = page.locator("#heat tbody tr", has=page.get_by_role("rowheader", name=title, exact=True))
    heads = page.locator("#heat thead th").all_text_contents()[1:]
    return dict(zip(heads, line.locator("td").all_text_contents(), strict=True))


def assert_numbers_equal_compares(page, comparison, kernel):
    show_every_run(page)
    page.select_option("#reference", comparison["reference"])
    page.select_option("#heat-kernel", kernel)
    entries = comparison["summary"] + comparison["models"] if kernel else comparison["best_against_best"]
    for file in comparison["files"][1:]:
        shown = {head: text for head, text in heat_line(page, file["file"]).items() if text[0].isdigit()}
        assert {head: text.replace("slower, ", "") for head, text in shown.items()} == {
            e.get("model", "All rows"): f"{e['speedup']:.2f}x{e['rows']} row{'s' * (e['rows'] != 1)}"
            for e in entries
            if e["file"] == file["file"] and e["backend"] == (kernel or "best")
        }


def with_answers(path, name):
    """As a finished run saves it."""
    return save(
        path.parent / name, json.loads(path.read_text()) | {"answers": page_answers(Chooser(read_result(path)))}
    )


def card_names(page):
    return page.locator("#ranking .card th").all_text_contents()


@pytest.mark.parametrize("kernel", ["sa2", "sdpa", ""])
def test_dropped_files_show_compares_numbers(open_page, cli, two_cards, tmp_path, kernel):
    old = save(tmp_path / "old.json", old_result())
    page = open_page(two_cards[0], old)
    drop(page, two_cards[1])
    assert_numbers_equal_compares(page, cli("compare", *two_cards, old, "--format", "json"), kernel)
    expect(page.locator("#ranking")).to_contain_text("by the old tool, unchecked")


def test_a_dropped_file_shows_the_answers_it_holds_or_times_only(open_page, two_cards):
    page = open_page(two_cards[0])
    page.select_option("#my-model", "SDXL-1.0")
    drop(page, two_cards[1])
    expect(page.locator("#answer")).to_contain_text("second.json holds times only")
    expect(page.locator("#answer")).not_to_contain_text("None of its runs")
    page.get_by_role("button", name="Remove second.json").click()
    drop(page, with_answers(two_cards[1], "answered.json"))
    expect(page.locator("#answer")).to_contain_text("Use SageAttention 2Attention alone 68% quicker")
    expect(page.locator("#ranking .card").first).to_contain_text("with SageAttention 2")


def test_a_file_with_the_answers_of_an_earlier_version_can_be_dropped(open_page, two_cards):
    answered = json.loads(with_answers(two_cards[1], "answered.json").read_text())
    answered["answers"]["notes"] = ["A note on the whole file."]
    for holder in (answered["answers"], *answered["answers"]["models"]):
        for key in ("with_node", "score", "sentences", "steps", "details", "interpolated", "verdict", "caveat_codes"):
            holder.pop(key, None)
    page = open_page(two_cards[0])
    drop(page, save(two_cards[1], answered))
    expect(page.locator("#answer")).to_contain_text("--use-sage-attention")
    expect(page.locator("#answer")).to_contain_text("A note on the whole file.")


def test_the_page_gives_the_answer_of_advise(open_page, advise):
    file = RELEASED / "results" / "h200-141.json"
    page = open_page(file)
    page.select_option("#my-card", label="H200 141 GB")
    for model in map(MODELS.get, ("ltx-2.3", "wan2.2", "minimax-h3")):
        answer, options = advise(file, model.id)
        page.select_option("#my-model", model.name)
        is_default = answer["best"] == answer["baseline"]
        expect(page.locator("#answer")).to_contain_text(
            "no tested flag does better" if is_default else options[answer["best"]]["how"]
        )
    expect(page.locator("#answer .warn").first).to_contain_text("add --comfyui 0.33")


def test_real_results_show_compares_numbers(open_page, cli):
    files = [path for path in COMMITTED if "_kernels" not in path.name and "_stress" not in path.name]
    page, comparison = open_page(*files), cli("compare", *files, "--format", "json")
    assert_numbers_equal_compares(page, comparison, "")
    chosen = page.evaluate("runs.map(r => Object.fromEntries(r.answers.models.map(a => [a.group, a.backend])))")
    for shown, file in zip(chosen, comparison["files"], strict=True):
        assert shown.items() >= {model: best and best["backend"] for model, best in file["best"].items()}.items()
    scores = page.evaluate("runs.map(run => run.answers.score?.tflops ?? null)")
    assert scores == [file["score"] for file in comparison["files"]]


@pytest.mark.parametrize("viewport", [(1280, 720), (390, 760)])
def test_the_first_screen_says_what_to_set_for_wan_on_an_h200(open_page, viewport):
    page = open_page(*COMMITTED, viewport=dict(zip(("width", "height"), viewport, strict=True)))
    page.select_option("#my-card", label="H200 141 GB")
    for text in ("Use SageAttention 2", "quicker", "--use-sage-attention", "First install", "run_nvidia_gpu.bat"):
        expect(page.locator("#answer").get_by_text(text).first).to_be_in_viewport()
    assert page.input_value("#my-model") == "Wan2.2"


def test_one_card_is_one_entry_with_its_runs_in_words(open_page):
    page = open_page(*COMMITTED)
    assert sorted(card_names(page)) == ["H100 80GB HBM3", "H200 141 GB"]
    assert sorted(page.locator("#heat tbody th").all_text_contents()) == sorted(card_names(page))
    assert page.locator("#my-model option").all_text_contents() == [model.name for model in MODELS.values()]
    card = page.locator("#ranking .card", has_text="H200")
    card.locator("summary").click()
    expect(card.locator(".runs li")).to_have_count(sum("h200" in path.name for path in COMMITTED))
    expect(card.locator(".runs li").first).to_contain_text("Standard run, for a current ComfyUI")
    for words in ("Stress inputs, for an older ComfyUI", "100 samples each", "with the backward pass"):
        expect(card).to_contain_text(words)


def test_cards_are_ranked_and_the_users_own_come_first(open_page, two_cards, tmp_path):
    page = open_page(*two_cards)
    assert card_names(page) == ["Second 24 GB", "First 24 GB"]
    drop(page, with_answers(save(tmp_path / "a.json", made_up_result({"sdpa": 20}, gpu="Mine")), "mine.json"))
    assert page.locator("#ranking .rank").all_text_contents() == ["3", "1", "2"]
    for place in ("#ranking .card th", "#heat tbody th", "#my-card option:checked"):
        expect(page.locator(place).first).to_contain_text("Mine")
    for chart in ("#bars", "#scaling"):
        text = page.locator(chart).text_content()
        assert text.index("Mine") < text.index("Second")


def test_a_file_is_added_once_keeps_its_own_name_and_can_be_removed(open_page, two_cards, tmp_path):
    page = open_page(two_cards[0])
    (tmp_path / "other").mkdir()
    drop(page, two_cards[1])
    drop(page, save(tmp_path / "copy.json", json.loads(two_cards[1].read_text())))
    expect(page.locator("#messages")).to_contain_text("already added, as second.json")
    drop(page, save(tmp_path / "other" / "second.json", made_up_result({"sdpa": 90}, gpu="Second")))
    assert len(card_names(page)) == 2 and len(set(page.locator("#heat tbody th").all_text_contents())) == 3
    for _ in range(2):
        page.locator("#own-files button").first.click()
    assert card_names(page) == ["First 24 GB"] and "Second" not in page.locator("main").text_content()


@pytest.mark.parametrize("text", ["# A README", '{"configs": []}'])
def test_a_refusal_is_seen_from_anywhere_on_the_page(open_page, two_cards, tmp_path, text):
    page = open_page(*two_cards)
    page.locator("#problems").scroll_into_view_if_needed()
    (tmp_path / "other.txt").write_text(text)
    drop(page, tmp_path / "other.txt")
    expect(page.get_by_text("not a result file")).to_be_in_viewport()


def test_one_clock_picks_and_compares(open_page, cli, tmp_path):
    case = standard_cases()[8:9]
    result = made_up_result({"sdpa": 100, "sa2": 200}, case)
    result["configs"][0]["sa2"].update(median_ms=3.0, gpu_ms=0.9, tflops=case[0].flops / 3e9, queued_ms=3.0)
    result["configs"][0]["sdpa"].update(median_ms=1.0, gpu_ms=1.0, tflops=case[0].flops / 1e9, queued_ms=1.0)
    files = save(tmp_path / "old.json", old_result()), save(tmp_path / "new.json", result)
    assert cli("compare", *files, "--format", "json")["best_against_best"][0]["speedup"] == 2
    page = open_page(*files)
    page.select_option("#reference", "old.json")
    assert heat_line(page, "new.json")["All rows"] == "2.00x1 row"
    page = open_page(files[1])
    widths = {}
    for metric in ("time", "tflops"):
        page.select_option("#metric", metric)
        widths[metric] = [float(bar.get_attribute("width")) for bar in page.locator("#bars rect[opacity]").all()]
    assert widths["time"] == pytest.approx(widths["tflops"][::-1])


def test_a_slower_kernel_and_a_missing_model_are_called_so(open_page, tmp_path):
    few = save(tmp_path / "few.json", made_up_result({"sdpa": 100, "sa2": 8}, standard_cases()[:1], gpu="Few"))
    page = open_page(few, save(tmp_path / "all.json", made_up_result({"sdpa": 10})))
    page.select_option("#reference", "few.json")
    line = heat_line(page, "all.json")
    assert (line["SDXL-1.0"], line["Wan2.2"]) == ("0.10xslower, 1 row", "the reference lacks it")
    page.select_option("#metric", "speedup")
    expect(page.locator("#bars")).to_contain_text("12.5 times as slow")


def test_filters(open_page, two_cards):
    page = open_page(*two_cards)
    for where in ("#bars", "#problems"):
        expect(page.locator(where)).to_contain_text("wrong output: noise")
        expect(page.locator(where)).to_contain_text("varied by more than")
    for kind, name in (("Kernels", "SageAttention 2"), ("Runs", "First 24 GB"), ("Rows", "SDXL-1.0")):
        page.locator(".filter summary", has_text=kind).press("Enter")
        page.get_by_role("checkbox", name=name, exact=True).press("Space")
    for text in ("SageAttention", "First", "SDXL"):
        expect(page.locator("#bars")).not_to_contain_text(text)
    page.locator("#filter-runs").get_by_text("None").click()
    expect(page.locator("#scaling")).to_contain_text("Nothing to draw")


# Whether any text touches the picture's edge, and the texts that lie over one another.
CHART_FAULTS = """svg => {
  const frame = svg.getBoundingClientRect();
  const boxes = [...svg.querySelectorAll("text")].map((text) => [text.textContent, text.getBoundingClientRect()]);
  const overlap = (a, b) => Math.min(a.right, b.right) - Math.max(a.left, b.left) > 1
    && Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top) > 2;
  return boxes.filter(([, box], index) => box.left < frame.left + 4 || box.right > frame.right - 2
    || box.top < frame.top + 4 || box.bottom > frame.bottom - 4
    || boxes.slice(0, index).some(([, other]) => overlap(box, other))).map(([text]) => text);
}"""


@pytest.mark.parametrize("width", [1280, 390])
def test_a_chart_is_true_and_clear_alone(open_page, tmp_path, width):
    files = [RELEASED / "results" / "h200-141_all-backends.json", ROOT / "results" / "h100-80gb-hbm3-80.json"]
    page = open_page(*files, save(tmp_path / "old.json", old_result()), viewport={"width": width, "height": 700})
    page.select_option("#model", "Flux.1-Dev (Kontext, Krea)")
    page.select_option("#metric", "speedup")
    for chart in ("#bars", "#scaling", "#accuracy"):
        assert page.locator(f"{chart} svg").evaluate(CHART_FAULTS) == []
        assert not re.search("sa2|sdpa_|ck_", page.locator(chart).text_content())
    words = " ".join(page.locator("#bars text").all_text_contents())
    assert "(unchecked), against the old tool's SDPA, which is not ComfyUI's default" in words
    colours = page.evaluate("[...kernelStyles.values()].map(colourOf)")
    assert len(set(colours)) == len(colours) >= 14


def test_every_failed_cell_can_be_read_on_a_phone(open_page, two_cards):
    page = open_page(*two_cards, viewport={"width": 360, "height": 700})
    line = page.locator("#problems tbody tr").first
    line.get_by_text("and 51 more").click()
    expect(line.get_by_text("audio 150s cross")).to_be_visible()
    reason = line.get_by_text("wrong output: noise").bounding_box()
    assert reason["x"] + reason["width"] <= 360


def test_the_page_links_to_scripts_that_are_near(open_page, two_cards, tmp_path):
    assert open_page(*two_cards).get_by_role("link").count() == 0
    (tmp_path / "bench_windows.py").touch()
    expect(open_page(*two_cards).get_by_role("link")).to_have_attribute("href", "bench_windows.py")


def test_bars_share_one_axis_and_save_as_a_picture(open_page, two_cards):
    page = open_page(*two_cards)
    page.select_option("#metric", "tflops")
    widths = [float(bar.get_attribute("width")) for bar in page.locator("#bars rect[opacity]").all()]
    assert [round(width / widths[0], 2) for width in widths] == [1, 3.33, 0.67, 1.33, 5.33]
    with page.expect_download() as download:
        page.get_by_text("Save as a picture").first.click()
    picture = download.value.path().read_bytes()
    assert picture.startswith(b"\x89PNG") and len(picture) > 5000


def test_bars_show_rank_ms_and_say_what_ties(open_page, tmp_path):
    result = made_up_result({"sdpa": 100, "sa2": 100, "sa3": 100}, standard_cases()[:1])
    for key, ms in (("sdpa", 0.101), ("sa2", 0.1), ("sa3", 0.15)):
        ranked(result["configs"][0][key], ms, ms, ms)
    bars = open_page(save(tmp_path / "a.json", result)).locator("#bars")
    expect(bars.get_by_text("ties with")).to_have_text(["0.1 ms (ties with PyTorch SDPA)"])


def test_a_sparse_time_is_marked_and_gets_no_speed_up(open_page, tmp_path):
    result = made_up_result({"sdpa": 100, "ck_sol": 800}, standard_cases()[:1])
    result["configs"][0]["ck_sol"]["density"] = 0.1
    page = open_page(save(tmp_path / "a.json", result))
    expect(page.locator("#bars")).to_contain_text("sparse, 10% kept")
    page.select_option("#metric", "speedup")
    expect(page.locator("#bars")).not_to_contain_text("8 times")
    assert page.evaluate("runs[0].rows[0].fastest") == "sdpa"


def test_scrolling_reaches_every_card(open_page, tmp_path):
    page = open_page(
        *(save(tmp_path / f"{n}.json", made_up_result({"sdpa": 100 + n}, gpu=f"Card {n}")) for n in range(40))
    )
    for scroller in (page.locator(":has(> #ranking)"), page.locator("#bars"), page.locator(":has(> #heat)")):
        scroller.evaluate("node => node.scrollTop = node.scrollHeight")
        expect(scroller).to_contain_text("Card 0 ")


def test_a_stored_result_of_any_release_can_be_dropped_and_no_other_file(open_page, two_cards, tmp_path):
    wide = tmp_path / "wide.json"
    wide.write_text(json.dumps(made_up_result({"sdpa": 70})), "utf-16")
    files = [wide, *COMMITTED, RELEASED / "results" / "h200-141_sage1.json", RELEASED / "unfinished.json"]
    page = open_page(two_cards[0])
    page.set_input_files("#files", files)
    expect(page.locator("#messages li:not(.warn)")).to_have_count(len(files))
    for run in read_results(list(map(str, files)))[0]:
        rows = [[r.group, r.defaults.kernel, r.skip, [slim_cell(*item) for item in r.cells.items()]] for r in run.rows]
        assert page.evaluate(SLIM_RUN, run.name) == [run.env.card_title, rows]
    for name, (text, _) in UNREADABLE.items():
        (tmp_path / name).write_text(text)
    page.set_input_files("#files", [tmp_path / name for name in UNREADABLE])
    expect(page.locator("#messages li.warn")).to_have_count(len(UNREADABLE))
    assert page.evaluate("runs.length") == 1 + len(files)
    drop(page, save(tmp_path / "old.json", old_result()))
    expect(page.locator("#messages")).to_contain_text("give it to the script's report command")


@pytest.mark.parametrize(
    "edit",
    [
        lambda result: result["configs"][0]["sdpa"].update(median_ms=-1),
        lambda result: result["configs"][0]["sdpa"].update(warnings=None),
        lambda result: result.update(env=None),
        lambda result: result.update(answers={"models": 3}),
    ],
)
def test_a_damaged_file_is_refused(open_page, two_cards, tmp_path, edit):
    edit(result := made_up_result({"sdpa": 70}))
    page = open_page(two_cards[0])
    drop(page, save(tmp_path / "edited.json", result))
    expect(page.locator("#messages .warn")).to_contain_text("edited or damaged")


def test_the_saved_answers_of_release_1_1_are_shown(open_page, two_cards):
    page = open_page(two_cards[0])
    drop(page, H100_OF_1_1)
    for model, headline in {"Wan2.2": "Use SageAttention 2", "SDXL-1.0": "Keep ComfyUI's default"}.items():
        page.select_option("#my-model", model)
        expect(page.locator("#answer h3")).to_have_text(headline)


def test_a_run_under_a_short_load_is_not_taken_for_a_quicker_card(open_page):
    page = open_page(H100)
    expect(page.locator("#heat-care")).to_be_hidden()
    drop(page, H100_OF_1_1)
    expect(page.locator("#heat-care")).to_be_visible()


def test_every_popular_model_has_a_measured_answer_and_only_its_own_faults(open_page):
    page = open_page(H100)
    page.select_option("#my-card", label="H100 80GB HBM3")
    for model in popular_models():
        page.select_option("#my-model", model.name)
        expect(page.locator("#answer h3")).to_have_text(re.compile("Use |Keep "))
        said = page.locator("#answer").text_content()
        assert f"Measured in {H100.name}: standard run" in said
        assert ("fp16 CUDA was wrong on 1 row" in said) == (model.id == "z-image")
    page.select_option("#model", "Wan2.2")
    expect(page.locator("#row")).to_contain_text("(17 frames only)")
    expect(page.locator("#bars")).to_contain_text("far behind")


def test_rewording_a_saved_answer_does_not_change_what_the_page_makes_of_it(open_page, two_cards, tmp_path):
    result = made_up_result({"sdpa": 100, "sa2": 200})
    result["configs"][41]["sa2"] = {"status": "wrong", "error": "noise"}
    answered = with_answers(save(tmp_path / "a.json", result), "b.json")
    answered.write_text(answered.read_text().replace('"the default"', '"nothing"').replace("Do not use", "Avoid"))
    page = open_page(two_cards[0])
    drop(page, answered)
    expect(page.locator("#answer h3")).to_have_text("Keep ComfyUI's default")
    expect(page.locator("#answer .warn").first).to_contain_text("Avoid SageAttention 2")


def test_labels_and_errors_stay_text(open_page, tmp_path):
    markup = "</script><img src=x onerror=alert(1)>{{RUNS}}<!--"
    result = made_up_result({"__proto__": 100, markup: 200}, standard_cases()[:2], gpu=markup)
    result["configs"][0].update(label=f"[{markup}] {markup}", **{markup: {"status": "crashed", "error": markup}})
    page = open_page(save(tmp_path / "a.json", result))
    drop(page, tmp_path / "a.json")
    page.locator("#ranking summary").click()
    page.locator(".runs summary").click()
    expect(page.locator(".runs dd").get_by_text(markup)).to_have_count(1)
    assert page.locator("img").count() == 0 and card_names(page) == [f"{markup} 24 GB"]


@pytest.mark.parametrize(("scheme", "paper"), [("light", "rgb(255, 255, 255)"), ("dark", "rgb(20, 23, 27)")])
def test_it_fits_a_phone(open_page, two_cards, scheme, paper):
    page = open_page(*two_cards, viewport={"width": 360, "height": 700}, color_scheme=scheme)
    assert page.evaluate("[document.documentElement.scrollWidth, getComputedStyle(document.body).backgroundColor]") == [
        360,
        paper,
    ]


def test_no_card_is_presumed_and_an_absent_one_is_told_what_to_type(open_page, tmp_path):
    (tmp_path / "bench_windows.py").touch()
    page = open_page(*COMMITTED)
    answer = page.locator("#answer")
    assert page.input_value("#my-card") == ""
    expect(answer).not_to_contain_text("SageAttention")
    expect(page.locator("#every-model")).to_be_hidden()
    page.select_option("#my-card", label="My card is not here")
    for words in ("does not carry over", "python.exe -s bench_windows.py", "python3 bench_linux.py"):
        expect(answer).to_contain_text(words)
    expect(answer.get_by_role("link")).to_have_attribute("href", "bench_windows.py")


@pytest.mark.parametrize(("status", "words"), [("crashed", "crashed"), ("wrong", "was wrong")])
@pytest.mark.parametrize("is_finished", [True, False])
def test_only_your_file_speaks_for_your_card(open_page, tmp_path, status, words, is_finished):
    mine = json.loads(H100.read_text()) | {"complete": is_finished}
    del mine["answers"]
    for row in mine["configs"]:
        row["sa2"] = {"status": status, "error": "x"}
    path = save(tmp_path / "mine.json", mine)
    page = open_page(H100)
    drop(page, with_answers(path, path.name) if is_finished else path)
    expect(page.locator("#answer")).to_contain_text(f"In mine.json, SageAttention 2 {words} on 94 rows")
    assert "--use-sage-attention" not in page.locator(".board").inner_text()
    page.get_by_role("button", name="Remove mine.json").press("Enter")
    expect(page.locator("#files")).to_be_focused()
    assert page.input_value("#my-card") == ""


def test_failures_in_runs_that_are_not_shown_are_counted(open_page):
    page = open_page(ROOT / "results", ROOT / "results" / "special" / "h200-141_stress.json")
    expect(page.locator("#ranking")).to_contain_text("10 failed results")  # one is in the standard run
    page.select_option("#my-card", label="H200 141 GB")
    expect(page.locator("#answer")).to_contain_text("9 results failed in this card's other runs")
    page.locator("#problems").get_by_role("button", name="Show them").click()
    expect(page.locator("#problems")).to_contain_text("crashed")


@pytest.mark.parametrize("others", [[H100], []])
def test_old_files_show_their_true_origin_and_the_comparison_first(open_page, tmp_path, others):
    page = open_page(save(tmp_path / "old.json", old_result()), *others)
    page.select_option("#my-card", "NVIDIA GeForce RTX 4090 24 GB")
    page.select_option("#model", "Flux.1-Dev (Kontext, Krea)")
    for place in ("header", "#bars", "#scaling"):
        words = " ".join(page.locator(f"{place} :is(p, text)").all_text_contents())
        assert "does not check that a kernel's output is right" in words and "Measured and checked" not in words
    assert "No answer" not in page.locator("#every-model").text_content()


def test_a_chart_marks_comfyuis_default_or_says_that_it_is_absent(open_page):
    page = open_page(H100)
    page.select_option("#model", "Wan2.2")
    expect(page.locator("#bars").get_by_text("ms (ComfyUI's default)")).to_have_count(1)
    page.locator(".filter summary", has_text="Kernels").click()
    page.get_by_role("checkbox", name="PyTorch's flash kernel").click()
    expect(page.locator("#bars")).to_contain_text("ComfyUI's default, PyTorch's flash kernel, is filtered out")


def test_the_page_leads_with_the_node_and_keeps_the_cautions_of_advise(open_page):
    page = open_page(H100)
    page.select_option("#my-card", label="H100 80GB HBM3")
    for model, words in (("SDXL-1.0", "figures are rough"), ("Z-Image (Turbo)", "Use the node Attention Auto")):
        page.select_option("#my-model", model)
        expect(page.locator("#answer")).to_contain_text(words)
    page.select_option("#my-model", "SD 1.5")
    expect(page.locator("#answer")).to_contain_text("Keep ComfyUI's default")
    expect(page.locator("#answer .setting")).to_have_count(0)


def test_a_finished_file_of_an_earlier_version_is_not_called_unfinished(open_page):
    page = open_page(H100)
    drop(page, ROOT / "results" / "special" / "h100-80gb-hbm3-80_comfyui.json")
    expect(page.locator("#answer")).to_contain_text("an earlier attnbench worked out")
    expect(page.locator("#answer")).not_to_contain_text("unfinished")


@needs_shared
def test_a_saved_answer_that_passed_over_a_noisy_kernel_is_left_out(open_page):
    page = open_page(H100)
    drop(page, SHARED / "faults" / "h100-one-noisy-cell.json")
    expect(page.locator("#answer")).to_contain_text("a quicker kernel had unsteady times")
    expect(page.locator("#answer")).not_to_contain_text("Kitchen")


def test_messages_cover_nothing_and_each_picture_has_its_own_name(open_page, two_cards):
    page, names = open_page(two_cards[0]), set()
    drop(page, two_cards[1])
    messages, board = (page.locator(place).bounding_box() for place in ("#messages", ".board"))
    assert messages["y"] + messages["height"] <= board["y"]
    for control, value in (("#model", "SDXL-1.0"), ("#model", "Wan2.2"), ("#metric", "tflops")):
        page.select_option(control, value)
        with page.expect_download() as download:
            page.get_by_text("Save as a picture").first.click()
        names.add(download.value.suggested_filename)
    assert len(names) == 3
