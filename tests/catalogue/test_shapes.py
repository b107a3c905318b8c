import csv
import itertools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from attnbench import result_file_name
from attnbench.base.errors import InputError
from attnbench.catalogue.configs import CONFIGS
from attnbench.catalogue.models.registry import MODELS
from attnbench.catalogue.suites import SUITES, model_id_of
from attnbench.workflows.case_files import read_case_file
from support import SHARED, needs_shared

# Where ComfyUI 0.33, as tests/data/observed-calls.json has it, differs from the reference data.
CHANGED_BY_0_33 = {
    "ace": {"kv_heads": "8", "layout": "HND:nhd/nhd/nhd"},
    "minimax": {"layout": "HND:fused3/fused3/nhd"},
}


def shared_rows(name):
    with (SHARED / name).open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


@needs_shared
def test_the_standard_rows():
    columns = ("batch", "heads", "seq", "head_dim", "label", "dtype")
    assert [tuple(map(str, row)) for row in CONFIGS] == [
        tuple(map(r.get, columns)) for r in shared_rows("standard-rows.csv")
    ]


@needs_shared
def test_shapes_reproduces_every_observed_call(cli):
    workload = ("model", "width", "height", "frames", "seconds", "text_tokens")
    for (model, width, height, frames, seconds, text), rows in itertools.groupby(
        shared_rows("shapes.csv"), lambda row: tuple(map(row.get, workload))
    ):
        options = {
            "--size": width and f"{width}x{height}",
            "--frames": frames,
            "--seconds": seconds,
            "--text-tokens": text,
        }
        calls = cli("shapes", model, "--json", *(word for pair in options.items() if pair[1] for word in pair))
        rows = list(rows)
        changes = next((fields for start, fields in CHANGED_BY_0_33.items() if model.startswith(start)), {})
        assert [{k: str(v).lower() for k, v in c.items()} for c in calls] == [
            {k: (r | changes)[k].lower() for k in calls[0]} for r in rows
        ]


@needs_shared
def test_file_names_of_known_cards():
    rows = shared_rows("gpu-names.csv")
    assert [result_file_name(row["name"], int(row["total_mib"])) for row in rows] == [row["file_name"] for row in rows]


@pytest.mark.parametrize(
    ("name", "mib", "file"),
    [
        ("NVIDIA GeForce RTX 4090", 24564, "4090-24.json"),
        ("NVIDIA GeForce RTX 4090", 23028, "4090-24.json"),
        ("NVIDIA B300 SXM6", 275040, "b300-sxm6-288.json"),
        ("AMD Radeon(TM) 890M", 44920, "amd-radeon-890m-48.json"),
        ("Future", 400 * 1024, "future-400.json"),
        ("Odd", 14 * 1024, "odd-14.json"),
        ("../..", 8192, "gpu-8.json"),
    ],
)
def test_file_names_of_other_cards(name, mib, file):
    assert result_file_name(name, mib) == file


@settings(derandomize=True, max_examples=100, database=None)
@given(st.text(), st.integers(0, 2**22))
def test_any_name_gives_a_safe_file_name(name, mib):
    file = result_file_name(name, mib)
    assert set(file) <= set("abcdefghijklmnopqrstuvwxyz0123456789._-") and file[0].isalnum() and len(file) < 120


def test_every_row_belongs_to_a_model():
    assert len({model_id_of(case) for case in SUITES["standard"]()} & set(MODELS)) == 13
    assert {model_id_of(case) for case in SUITES["comfyui"]()} == set(MODELS)


@pytest.mark.parametrize("size", ["1280x720", "1280X720", "1280\u00d7720", " 1280 x 720"])
def test_spellings_of_a_size(cli, size):
    assert cli("shapes", "WAN2.2", "--size", size, "--json")[0]["q_len"] == 75600


def test_snapping_is_said(cli):
    out = cli("shapes", "wan2.2", "--size", "1283x720", "--frames", 83)
    assert "snapped to 1280x720" in out and "snapped to 81" in out and "75600" in out
    out = cli("shapes", "minimax-h3", "--frames", 110)
    assert "snapped to 124" in out and "15655" in out and "source only" not in out
    assert "source only" in cli("shapes", "flux3-klein")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("flx1", "Did you mean flux1?"),
        ("flux1 --size 4x4", "from 16 to 16384"),
        ("flux1 --size 1024", "WIDTHxHEIGHT"),
        ("flux1 --frames 81", "no use for --frames"),
        ("ace-step-1.5 --seconds 0.01", "from 1 to 1000"),
    ],
)
def test_impossible_workloads(cli, arguments, message):
    assert message in cli("shapes", *arguments.split(), status=2)


@pytest.mark.parametrize(
    "data",
    [
        b"batch,heads,seq,head_dim,dtype,causal\n2,8,1024,64,bf16,true\n",
        b"\xef\xbb\xbfMy cases;;;\r\n;;;\r\nBatch;Heads;Seq;Head Dim;DType;Causal;\r\n"
        b"\r\n2;8;1024,0;64;BF16;WAHR;\r\n;;;;;;\r\n",
        "heads\tbatch\ttokens\tdim\tdtype\tcausal\tnotes\r8\t2\t1 024\t64\tbfloat16\tyes\tok\r".encode("utf-16"),
        b'sep=,\nbatch, heads, seq, head_dim, dtype, causal\n# mine\n"2", 8, 1024.0, 64, torch.bfloat16, 1',
        b'[{"Batch": 2, "heads": "8", "seq": 1024, "head_dim": 64, "dtype": "bf16", "causal": true, "mask": null}]',
        b'{"cases": [{"batch": 2, "heads": 8, "q_len": 1024, "head_dim": 64, "dtype": "bf16", "is_causal": true}]}',
    ],
)
def test_case_files_as_people_save_them(tmp_path, data):
    (tmp_path / "cases").write_bytes(data)
    (case,) = read_case_file(tmp_path / "cases")
    assert (case.shape_text, case.dtype, case.causal) == ("2x8x1024x64", "bf16", True)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("heads;seq;head_dim\n\n8;4.096;64", "line 3: seq is '4.096', which may be thousands"),
        ("heads,seq,head_dim\n8,4,096,64", "line 2: '64' has no column"),
        ("heads,seq,head_dim,casual\n8,64,64,1", "line 1: unknown column 'casual'. Did you mean causal"),
        ("heads,seq,tokens,head_dim\n8,64,64,64", "seq appears twice"),
        ("heads,seq,head_dim\n8,,64", "line 2: seq missing"),
        ("heads,seq,head_dim,kv_heads\n8,64,64,3", "multiple of kv_heads"),
        ("heads,seq,head_dim,causal,kv_len\n8,64,64,1,32", "equal query and key"),
        ("heads,seq,head_dim,lengths\n8,64,64,30 30", "add up to 60"),
        ('heads,seq,head_dim,label\n8,64,64,"a\n8,32,64,b\n', "quote"),
        ('[{"heads": true, "seq": 8, "head_dim": 8}]', "case 1: heads"),
        ("label,heads,seq,head_dim\na,8,64,64\nTotal,8,64,64", "line 3: this looks like a row of totals"),
        ("8,64,64", "no header line"),
        ("heads,seq,head_dim", "no cases"),
        pytest.param("heads,seq,head_dim\n" + "1,1,1\n" * 2001, "limit of 2000", id="many"),
        pytest.param("x" * (2**20 + 1), "limit of 1 MiB", id="large"),
    ],
)
def test_unclear_case_files(tmp_path, text, message):
    (tmp_path / "cases.csv").write_text(text)
    with pytest.raises(InputError) as refusal:
        read_case_file(tmp_path / "cases.csv")
    assert message in str(refusal.value)


def test_the_output_of_shapes_is_a_case_file(cli, tmp_path):
    (tmp_path / "ace.json").write_text(json.dumps(cli("shapes", "ace-step-1.5", "--json")))
    assert [case.mask for case in read_case_file(tmp_path / "ace.json")] == ["", "", "window", "", ""]


@pytest.mark.parametrize(("encoding", "is_lost"), [("cp1251", True), ("utf-8", False), ("utf-16", False)])
def test_lost_characters_are_reported(tmp_path, capsys, encoding, is_lost):
    (tmp_path / "cases.csv").write_text("label,heads,seq,head_dim\n\u0416\u0443\u043a,8,64,64", encoding)
    (case,) = read_case_file(tmp_path / "cases.csv")
    assert (case.label != "\u0416\u0443\u043a") == ("Save it as UTF-8" in capsys.readouterr().err) == is_lost


@pytest.mark.parametrize(
    ("text", "lengths"),
    [
        *((text, None) for text in ("1,024 2,048", "1,500", "1.024 2.048", "1 024", "128,256,512")),
        *((text, (128, 256, 512)) for text in ("128 256 512", "128, 256, 512", "[128,256,512]", "128+256+512")),
        ("1024,2048", (1024, 2048)),
    ],
)
def test_lengths_that_may_hold_thousands_are_refused(tmp_path, text, lengths):
    (path := tmp_path / "lengths.csv").write_text(f"heads;head_dim;lengths\n8;64;{text}\n")
    if lengths:
        assert read_case_file(path)[0].lengths == lengths
    else:
        with pytest.raises(ValueError, match=r"line 2: lengths .* write"):
            read_case_file(path)
