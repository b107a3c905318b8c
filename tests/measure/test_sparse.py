"""Sparse kernels are checked whole, timed sparse, and never ranked."""

import functools

import pytest
import torch

from attnbench.catalogue.case import Case
from attnbench.catalogue.kernels.record import CallStyle, LoadedKernel, Operands
from attnbench.catalogue.kernels.registry import BACKENDS, SPARSE_KEYS, select_backends
from attnbench.catalogue.machine import Card
from attnbench.catalogue.suites import standard_cases
from attnbench.measure.device import CpuDevice
from attnbench.measure.inputs import Inputs
from attnbench.measure.method import Method
from attnbench.measure.timing import Timer
from attnbench.measure.trial import run_trial
from support import STAND_INS, environment, made_up_result, only_result, run_tool, save


def test_they_run_only_when_named():
    assert not set(SPARSE_KEYS) & {*select_backends(None, ()), *select_backends(["classic"], ())}
    assert select_backends(["ck_sla"], ()) == ["ck_sla"]


def test_advice_sends_nobody_to_the_node_for_sla(advise):
    result = made_up_result({"sdpa": 100, "ck_sol": 800, "ck_sla": 800}, standard_cases())
    for row in result["configs"]:
        row["ck_sol"]["density"] = row["ck_sla"]["density"] = 0.1
    options = advise(result, "wan2.2")[1]
    assert "Attention Auto" in options["ck_sol"]["how"] and "trained for it" in options["ck_sla"]["how"]


def test_each_degree_keeps_the_first_rows_and_keys_exact(install, monkeypatch):
    install("kitchen")
    backend, case, calls = BACKENDS["ck_sol"], Case(1, 2, 700, 128), []
    package, operands = backend.load(Card("cpu")), Operands(*torch.randn(3, 1, 2, 700, 128))
    honest = package.sol_attn
    noting = functools.wraps(honest)(lambda *args, **kwargs: calls.append(kwargs) or honest(*args, **kwargs))
    monkeypatch.setattr(package, "sol_attn", noting)
    exact = torch.nn.functional.scaled_dot_product_attention(operands.q, operands.k, operands.v)
    degrees = backend.bind(package, case, CallStyle()).at_degree
    assert tuple(degrees) == backend.degrees
    for attend in degrees.values():
        assert torch.allclose(attend(operands, 70)[:, :, :70], exact[:, :, :70], atol=1e-4)
    assert all(call["sink_blocks"] == [0, 2] for call in calls)
    assert [call.get("token_aug") for call in calls] == [256 if "extra tokens" in name else None for name in degrees]
    assert [call.get("key_order_from") for call in calls] == [128 if "Spark" in name else None for name in degrees]
    monkeypatch.setattr(package, "sol_attn", lambda q, k, v, token_aug=0: None)
    assert all(name.startswith("Sol") for name in backend.bind(package, case, CallStyle()).at_degree)


def test_a_run_shows_them_apart(tmp_path):
    options = ("--shape", "1x2x1500x128:fp32", "--shape", "1x2x1500x128", "--backends", "sdpa,ck_sol,ck_sla")
    out = run_tool(*options, cwd=tmp_path, env=environment(STAND_INS / "kitchen")).stdout
    result = only_result(tmp_path)
    refused, row = result["configs"]
    assert [row[key]["density"] for key in SPARSE_KEYS] == [0.1, 0.1] and "density" not in row["sdpa"]
    assert row["ck_sol"]["rel_l2"] < 0.01 and refused["ck_sol"]["status"] == "unsupported"
    assert not set(SPARSE_KEYS) & set(result["answers"]["fastest"])
    sparse, _, ranked = out.partition("Sparse kernels\n")[2].partition("fastest correct")
    assert "10%" in sparse and "ck_s" not in ranked
    run_tool("check", ".", cwd=tmp_path)


@pytest.mark.parametrize(
    ("spoils_whole", "factor", "words"),
    [(True, 1.2, "wrong output: relative error"), (False, torch.nan, "when it skips blocks")],
)
def test_a_fault_in_either_mode_is_wrong(install, monkeypatch, spoils_whole, factor, words):
    install("kitchen")
    backend, case = BACKENDS["ck_sol"], Case(1, 2, 300, 128)
    package = backend.load(Card("cpu"))
    honest = package.sol_attn

    def spoiled(*args, sink_q, **kwargs):
        return honest(*args, sink_q=sink_q, **kwargs) * (factor if bool(sink_q[1]) == spoils_whole else 1)

    monkeypatch.setattr(package, "sol_attn", spoiled)
    timer = Timer(CpuDevice(None), case.flops, Method(iters=2))
    cell = run_trial(LoadedKernel(backend, package, CallStyle()), Inputs(case, "cpu", 0), timer)
    assert cell.status == "wrong" and words in cell.error


def test_advice_gives_their_time_for_long_calls_and_never_recommends_them(advise, cli, tmp_path):
    result = made_up_result({"sdpa": 100, "sa2": 200, "ck_sol": 800}, standard_cases())
    for row in result["configs"]:
        row["ck_sol"]["density"] = 0.1
    answer, options = advise(result, "wan2.2")
    assert answer["best"] == "sa2" and list(options)[-1] == "ck_sol" and not options["ck_sol"]["selectable"]
    assert options["ck_sol"]["attention_s"] < options["sa2"]["attention_s"] and options["ck_sol"]["density"] == 0.1
    assert "ck_sla" not in answer["untested"] and "ck_sol" not in advise(result, "flux1")[1]
    dense, _, sparse = cli("advise", "wan2.2", "--from", save(tmp_path / "card.json", result), "--verbose").partition(
        "Sparse kernels,"
    )
    assert "ck_sol" not in dense and "Attention Auto" in sparse and "not checked" in sparse
