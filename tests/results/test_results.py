"""Reading, comparing and checking result files."""

import copy
import csv
import dataclasses
import io
import json

import jsonschema
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from attnbench import load_results
from attnbench.advice.chooser import Chooser
from attnbench.catalogue.machine import Environment
from attnbench.catalogue.models.generation import model_cases
from attnbench.catalogue.models.registry import MODELS
from attnbench.catalogue.suites import standard_cases
from attnbench.cli.arguments import main
from attnbench.cli.views.report import report_page, script_links_for
from attnbench.results.cells import CELL_WARNINGS, FailedCell, TimedCell
from attnbench.results.reader import read_result, read_results
from attnbench.results.result import MethodRecord
from support import (
    COMMITTED,
    RELEASED,
    ROOT,
    SHARED,
    UNREADABLE,
    made_up_result,
    needs_shared,
    ok_cell,
    old_result,
    ranked,
    save,
)

SCHEMA = json.loads((ROOT / "docs" / "result.schema.json").read_text())


def summary_of(cli, *files):
    return {entry["backend"]: entry for entry in cli("compare", *files, "--format", "json")["summary"]}


@needs_shared
def test_every_old_file_loads_with_its_true_size():
    sizes = {path.name: load_results(path)["env"]["vram_gb"] for path in (SHARED / "old-results").glob("*.json")}
    assert (sizes.pop("h200-128.json"), sizes.pop("3050-laptop-4.json"), set(sizes.values())) == (141, 4, {16})


@pytest.mark.parametrize(
    ("gpu", "reported", "size"),
    [("RTX 4090", 32, 24), ("RTX 4090", 64, 64), ("RTX 3060", 16, 12), ("RTX 3050", 8, 8), ("RTX 9999", 32, 32)],
)
def test_old_sizes_are_corrected_only_where_the_card_is_unambiguous(tmp_path, gpu, reported, size):
    assert (
        load_results(save(tmp_path / "a.json", old_result(f"NVIDIA GeForce {gpu}", reported)))["env"]["vram_gb"] == size
    )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_files_as_editors_save_them(tmp_path, encoding):
    result = made_up_result({"sdpa": 100}, gpu='Carte "[[é\\')
    (tmp_path / "a.json").write_bytes(
        json.dumps(result, indent=1, ensure_ascii=False).replace("\n", "\r\n").encode(encoding)
    )
    assert load_results(tmp_path / "a.json") == result


@pytest.mark.parametrize("name", UNREADABLE)
def test_an_unreadable_file_is_named_and_the_rest_of_its_folder_loads(cli, tmp_path, name):
    text, cause = UNREADABLE[name]
    (tmp_path / name).write_text(text)
    message = cli("compare", name, status=2)
    assert name in message and cause in message
    save(tmp_path / "good.json", old_result())
    runs, problems = read_results([str(tmp_path)])
    assert [run.name for run in runs] == ["good.json"] and name in problems[0]


def test_the_size_limit(cli, tmp_path):
    with (tmp_path / "huge.json").open("wb") as file:
        file.truncate(2**33)
    assert "limit of 32 MiB" in cli("check", "huge.json", status=2)


def test_ratios_are_geometric_means_over_shared_shapes(cli, tmp_path):
    cases = standard_cases()
    slow, fast = made_up_result({"sdpa": 100, "sa2": 100}), made_up_result({"sdpa": 200, "sa2": 100}, cases[:8][::-1])
    for row in fast["configs"]:
        row["label"] = "renamed"
    fast["configs"][0]["sa2"]["gpu_ms"] /= 128
    fast["configs"][1]["sa2"] = {"status": "wrong", "error": "x"}
    summary = summary_of(cli, save(tmp_path / "a.json", slow), save(tmp_path / "b.json", fast))
    assert [(e["file"], e["rows"], e["speedup"]) for e in summary.values()] == [
        ("b.json", 8, pytest.approx(2)),
        ("b.json", 7, pytest.approx(2)),
    ]
    assert "was ok, is wrong" in cli("compare", "a.json", "b.json")


def test_verdicts_respect_noise(cli, tmp_path):
    before = made_up_result({"sdpa": 100}, standard_cases()[8:13])
    after = copy.deepcopy(before)
    changes = [(1.02, {}), (0.8, {}), (1.2, {}), (1.2, {"noise": 0.2}), (2, {"warnings": ["gpu_busy"]})]
    for row, (factor, more) in zip(after["configs"], changes, strict=True):
        row["sdpa"].update(gpu_ms=row["sdpa"]["gpu_ms"] * factor, **more)
    cells = cli("compare", save(tmp_path / "a.json", before), save(tmp_path / "b.json", after), "--format", "json")[
        "cells"
    ]
    assert [cell["verdict"] for cell in cells] == ["same", "faster", "slower", "unclear", "unclear"]


def test_rank_ms_is_compared_within_its_errors(cli, tmp_path):
    before, after = (made_up_result({"sdpa": 100}, standard_cases()[8:12]) for _ in range(2))
    blocks = [(1.02,) * 3, (1.1,) * 3, (1.1,), (1.3,)]
    for old, new, new_blocks in zip(before["configs"], after["configs"], blocks, strict=True):
        ranked(old["sdpa"], 1, 1, 1)
        ranked(new["sdpa"], *new_blocks)
    files = save(tmp_path / "a.json", before), save(tmp_path / "b.json", after)
    cells = cli("compare", *files, "--format", "json")["cells"]
    assert [cell["verdict"] for cell in cells] == ["same", "slower", "unclear", "slower"]


def test_old_times_compare_with_a_mark_and_old_sa3_never_meets_a_whole_call(cli, tmp_path):
    files = (
        save(tmp_path / "new.json", made_up_result({"sdpa": 100, "sa3": 300})),
        save(tmp_path / "old.json", old_result()),
    )
    comparison = cli("compare", *files, "--format", "json")
    assert [(entry["backend"], entry["rows"]) for entry in comparison["summary"]] == [("sdpa", 5)]
    assert comparison["files"][1]["best"]["Flux.1-Dev (Kontext, Krea)"] == {"backend": "sa2", "gain": 2, "rows": 4}
    assert all("unchecked" in cli("compare", *files, "--format", form) for form in ("table", "md", "csv"))
    assert "sa1" in load_results(save(tmp_path / "v1.json", old_result(sageattention="1.0.6")))["configs"][0]


def test_best_is_never_wrong_and_may_be_noisy(cli, tmp_path):
    result = made_up_result({"sdpa": 100, "a": 900, "b": 800, "c": 200}, standard_cases()[:2])
    result["configs"][0]["a"] = {"status": "wrong", "error": "x"}
    for row in result["configs"]:
        row["b"]["warnings"] = ["noisy"]
    best = cli("compare", save(tmp_path / "a.json", result), "--format", "json")["files"][0]["best"]
    assert best == {"SDXL-1.0": {"backend": "b", "gain": pytest.approx(8), "rows": 2}}


def test_best_weighs_a_models_calls_by_their_time(cli, tmp_path):
    wan = MODELS["wan2.2"]
    result = made_up_result({"sdpa": 100, "sa2": 150, "twin": 151}, model_cases(wan, wan.default))
    for key in ("sa2", "twin"):
        cross = model_cases(wan, wan.default)[1]  # 1.5% of the work
        result["configs"][1][key] = ok_cell(cross, 6 * result["configs"][1][key]["gpu_ms"])
    best = cli("compare", save(tmp_path / "a.json", result), "--format", "json")["files"][0]["best"]["Wan2.2"]
    assert (best["backend"], best["gain"]) == ("sa2", pytest.approx(1.5 * 34112 / (33600 + 6 * 512)))


def test_users_text_stays_text(cli, tmp_path):
    result = made_up_result({"@k": 100}, standard_cases()[:1], gpu="=cmd|' /C calc'!A0")
    result["configs"][0]["label"] = '\t+[<b>|x\x1b[2J\n](a) "q"'
    save(tmp_path / "-a.json", result)
    header, line = csv.reader(io.StringIO(cli("compare", ".", "--format", "csv")))
    assert ",".join(header).startswith("file,gpu,label,batch,heads,seq,head_dim,dtype,backend,status,median_ms,")
    assert [line[i][0] for i in (0, 1, 2, 8)] == ["'"] * 4
    assert "cmd\\|" in cli("compare", ".", "--format", "md") and "\x1b" not in cli("compare", ".", ".", "--cells")
    assert "<b>" not in cli("compare", ".", ".", "--cells", "--format", "md")


@pytest.mark.parametrize(
    ("edit", "fault"),
    [
        (lambda r: r.update(complete=False), "not complete"),
        (lambda r: r["configs"][3].pop("sdpa"), "1 cells are missing"),
        (lambda r: r["configs"][0]["sdpa"].update(median_ms=0.01), "its samples give"),
        (lambda r: r["configs"][0]["sdpa"].update(tflops=900), "tflops is 900"),
        (lambda r: r["configs"][0]["sdpa"].update(status="wrong", error="x"), "no median_ms"),
        (lambda r: r["configs"][0]["sdpa"].update(status="great"), "status is 'great'"),
        (lambda r: r["configs"][0]["sdpa"].update(rel_l2=0.9), "accuracy"),
        (lambda r: r["configs"][0]["sdpa"].update(warnings=["gpu_busy"]), "another program"),
        (lambda r: [row["sdpa"].update(warnings=["noisy"]) for row in r["configs"]], "are noisy"),
        (lambda r: r["configs"][0]["sdpa"].update(stdev_ms=4e-5), "stdev_ms is 4e-05"),
        (lambda r: r["configs"][0]["sdpa"].update(rank_ms=0.01), "rank_ms is 0.01, but"),
        (lambda r: r["configs"][0]["sdpa"].update(rank_error=0), "rank_error is 0"),
        (lambda r: r["configs"][0]["sdpa"].pop("rank_samples_ms"), "rank_samples_ms is missing"),
        (lambda r: ranked(r["configs"][44]["sdpa"], 0.001), "rank_ms is 0.001, far from"),
        (lambda r: r["configs"][0]["sdpa"].pop("gpu_ms"), "gpu_ms is missing"),
        (lambda r: r["configs"][0]["sdpa"].pop("warnings"), "warnings is missing"),
        (lambda r: r["env"].update(hostname="box"), "personal detail"),
        (lambda r: r["backends"]["sdpa"].update(reason="C:\\Users\\ann\\x.dll"), "home folder"),
    ],
)
def test_check_finds_each_fault(cli, tmp_path, edit, fault):
    result = made_up_result({"sdpa": 100})
    ranked(first := result["configs"][0]["sdpa"], first["gpu_ms"], first["gpu_ms"] * 1.01)
    assert cli("check", save(tmp_path / "a.json", result)).startswith("ok")
    edit(result)
    assert fault in cli("check", save(tmp_path / "a.json", result), status=1)


def places_in(value):
    for key, inner in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        yield value, key
        yield from places_in(inner)


@settings(derandomize=True, max_examples=250, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(st.data())
def test_no_damage_gives_a_traceback(tmp_path, data):
    fresh = made_up_result({"sdpa": 100, "sa2": 200}, standard_cases()[8:9])
    ranked(fresh["configs"][0]["sa2"], *[fresh["configs"][0]["sa2"]["gpu_ms"]] * 2)
    result = copy.deepcopy(
        data.draw(st.sampled_from([fresh, {**old_result(), "configs": old_result()["configs"][1:2]}]))
    )
    places = list(places_in(result))
    holder, key = places[data.draw(st.integers(0, len(places) - 1))]
    holder[key] = copy.deepcopy(
        data.draw(st.sampled_from([None, True, -1, 0, 1e308, 10**400, "", "\ud800", [], [[]], {}, {"a": {}}]))
    )
    good, bad = str(save(tmp_path / "good.json", fresh)), str(save(tmp_path / "bad.json", result))
    commands = [["check", bad], ["report", bad, "-o", str(tmp_path)], ["advise", "flux1", "--from", bad, "--json"]]
    commands += [["compare", good, bad, "--format", form] for form in ("table", "csv", "json")]
    assert {main(command) for command in commands} <= {0, 1, 2}


def test_report_never_overwrites_a_result(cli, tmp_path):
    assert ".html" in cli("report", save(tmp_path / "a.json", old_result()), "-o", "a.json", status=2)


def test_the_committed_results_hold_to_the_schema_and_pass_check(cli):
    assert COMMITTED and cli("check", ROOT / "results", ROOT / "results" / "special").count("ok ") == len(COMMITTED)
    for path in COMMITTED:
        jsonschema.validate(json.loads(path.read_text()), SCHEMA)


def test_the_committed_page_is_fresh():
    choosers = [Chooser(result) for result in read_results([str(ROOT / "results")])[0]]
    page = report_page(choosers, script_links_for(ROOT / "results" / "index.html"))
    is_fresh = (ROOT / "results" / "index.html").read_text("utf-8") == page
    assert is_fresh, "run: python bench_linux.py report results -o results/index.html"


def test_every_warning_is_in_the_schema_and_the_docs():
    assert SCHEMA["$defs"]["ok_cell"]["properties"]["warnings"]["items"]["enum"] == list(CELL_WARNINGS)
    assert all(f"`{name}`" in (ROOT / "docs" / "result-format.md").read_text() for name in CELL_WARNINGS)


@pytest.mark.parametrize(
    ("record", "part"),
    [
        (TimedCell, SCHEMA["$defs"]["ok_cell"]),
        (FailedCell, SCHEMA["$defs"]["failed_cell"]),
        (Environment, SCHEMA["properties"]["env"]),
        (MethodRecord, SCHEMA["properties"]["method"]),
    ],
)
def test_the_schema_names_only_fields_that_the_reader_knows(record, part):
    fields = {"status", *(field.name for field in dataclasses.fields(record))}
    assert {*part["properties"], *part["required"]} <= fields


@pytest.mark.parametrize("path", [*COMMITTED, *sorted((RELEASED / "results").iterdir())], ids=lambda path: path.name)
def test_a_stored_env_is_read_whole(path):
    assert read_result(path).env.as_json().items() >= json.loads(path.read_text())["env"].items()
