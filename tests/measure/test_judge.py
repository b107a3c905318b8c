import dataclasses
import functools
import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import faulty_kernels
from attnbench.catalogue.case import Case, checked_case
from attnbench.catalogue.kernels.user import user_backend
from attnbench.catalogue.layout import input_bytes
from attnbench.catalogue.suites import SUITES
from attnbench.measure import reference
from attnbench.measure.device import CpuDevice
from attnbench.measure.inputs import Inputs
from attnbench.measure.judge import Judge
from attnbench.measure.method import Method
from attnbench.measure.needles import place_needles, sweep_needles
from attnbench.measure.timing import Timer
from attnbench.measure.trial import run_trial
from low_bit import fp4_attention, int8_attention
from simulated_gpu import SimulatedGpu, measure_row, only_loads_the_card, own_kernel

SDPA = torch.nn.functional.scaled_dot_product_attention
CASE = Case(1, 8, 1027, 64, dtype="bf16")


def cells_of(case, *names):
    loaded = {"sdpa": SDPA} | {name: getattr(faulty_kernels, name) for name in names}
    backends = {name: user_backend(f"{name}=m:f", "4-bit") for name in names}  # the loosest limits
    return measure_row(None, CpuDevice(None), case, loaded, backends, iters=2).cells


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("one_nan", "NaN"),
        ("one_bad_head", "error"),
        ("one_head_scaled", "head 1"),
        ("bad_last_tile", "the last rows"),
        ("bad_last_row", "token 1026 in head 0"),
        ("one_zero_row", "all zero"),
        ("scaled_output", "scale error"),
        ("wrong_softmax_scale", "scale error"),
        ("drops_last_key", "token 457"),
        ("wrong_shape", "shape"),
        ("returns_nothing", "not a tensor"),
        ("unwritten", "wrong output"),
        ("cached", "on a repeated call"),
        ("copies_first_answer", "on a repeated call"),
        ("keeps_k_and_v", "on a repeated call"),
        ("keeps_k", "on a repeated call"),
        ("keeps_q", "on a repeated call"),
    ],
)
def test_a_faulty_kernel_gets_no_time(name, fault):
    cells = cells_of(CASE, name)
    assert cells["sdpa"].status == "ok"
    assert cells[name].status == "wrong" and fault in cells[name].error and not hasattr(cells[name], "median_ms")


@pytest.mark.parametrize("name", ["returns_fp64", "returns_bf16"])
def test_another_dtype_is_wrong(name):
    cell = cells_of(Case(1, 2, 128, 64, dtype="fp32"), name)[name]
    assert cell.status == "wrong" and "for inputs that are torch.float32" in cell.error


@pytest.mark.parametrize("device_ms", [None, 0.5, 10, 500], ids=["cpu", "short", "settling", "long"])
@pytest.mark.parametrize("is_bad", [lambda n: n % 3 == 0, lambda n: n == 77], ids=["every third", "one"])
def test_every_timed_call_is_checked(monkeypatch, device_ms, is_bad):
    device, flaky = SimulatedGpu() if device_ms else CpuDevice(None), faulty_kernels.nan_on_call(is_bad)

    def kernel(q, k, v):
        if device_ms:
            device.work(device_ms, 0.1)
        return None if only_loads_the_card() else flaky(q, k, v)

    backends, case = {"a": user_backend("a=m:f")}, Case(1, 1, 64, 32, dtype="fp32")
    cell = measure_row(monkeypatch, device, case, {"a": kernel}, backends, warmup=20, iters=100).cells["a"]
    assert cell.status == "wrong" and "NaN" in cell.error


def fault_of(kernel, case, precision="4-bit"):
    loaded = own_kernel(kernel)
    loaded = dataclasses.replace(loaded, backend=dataclasses.replace(loaded.backend, precision=precision))
    timer = Timer(CpuDevice(None), case.flops, Method(check_only=True))
    cell = run_trial(loaded, Inputs(case, "cpu", 0), timer)
    assert cell.status in ("ok", "wrong"), cell
    return cell.error if cell.status == "wrong" else None


def without_keys(head, start, count):
    def kernel(q, k, v, is_causal=False, attn_mask=None):
        shape = (1, q.shape[1], q.shape[2], k.shape[2])
        allowed = torch.ones(shape, dtype=torch.bool) if attn_mask is None else attn_mask.expand(shape).clone()
        allowed[:, head, :, start : start + count] = False
        return SDPA(q, k, v, attn_mask=allowed.tril() if is_causal else allowed)

    return kernel


def with_bad_rows(head, start, count):
    """The rows are as large as their neighbours, so that only their direction gives them away."""

    def kernel(q, k, v):
        out = SDPA(q, k, v)
        out[:, head, start : start + count] = out[:, head, start : start + count].flip(-1)
        return out

    return kernel


def test_one_lost_tile_in_a_long_call():
    assert "looks at key" in fault_of(without_keys(1, 2048, 128), Case(1, 2, 4096, 64, dtype="fp32"))
    assert "in head 1" in fault_of(with_bad_rows(1, 20032, 64), Case(1, 2, 32768, 32, dtype="fp32", kv_len=128))


@settings(derandomize=True, max_examples=80, deadline=None, database=None)
@given(
    st.sampled_from(
        [(64, 64), (333, 333), (1000, 1000), (5000, 77), (300, 2000), (126, 5000), (1, 700), (63, 63), (5000, 20)]
    ),
    st.sampled_from([8, 16, 32, 64]),
    st.integers(0, 2),
    st.floats(0, 1),
)
def test_a_fault_in_any_tile_of_any_head_is_seen(lengths, dim, head, place):
    queries, keys = lengths
    case = Case(1, 3, queries, dim, dtype="fp32", kv_len=keys)
    assert fault_of(SDPA, case, "exact") is None
    assert fault_of(without_keys(head, round(place * (keys - 16)), 16), case)
    assert fault_of(with_bad_rows(head, round(place * max(0, queries - 16)), 16), case)


@pytest.mark.parametrize(
    "case",
    [
        Case(1, 1, 2400, 8, causal=True),
        Case(1, 1, 20, 64, kv_len=3000, mask="padding"),
        Case(1, 1, 20, 64, kv_len=3000, inputs="outlier-k"),
        Case(1, 1, 2400, 64, backward=True),
        Case(1, 1, 100, 16, kv_len=40_000),
    ],
    ids=["more tiles than words", "padding", "outliers", "backward", "far more keys than queries"],
)
def test_tiles_that_the_timed_calls_miss_get_further_calls(case):
    case = dataclasses.replace(case, dtype="fp32")
    assert fault_of(faulty_kernels.good, case, "exact") is None
    assert fault_of(without_keys(0, 2064, 16), case)


def test_further_calls_allow_for_a_kernel_that_changes_its_inputs_and_leave_them_as_drawn():
    def doubles_k(q, k, v):
        out = SDPA(q, k, v)
        k.mul_(2)
        return out

    case = Case(1, 2, 4, 64, dtype="fp32", kv_len=1000)
    assert fault_of(doubles_k, case, "exact") is None
    inputs = Inputs(case, "cpu", 0)
    assert sum(1 for _ in inputs.sweep(afresh=False)) == 16 and not inputs.changed()


def test_no_standard_row_needs_a_further_call():
    assert not any(
        any(sweep_needles(case, place_needles(case, None, "cpu"), None, "cpu")) for case in SUITES["standard"]()
    )


@pytest.mark.parametrize(
    "case",
    [
        Case(1, 6, 1008, 64),
        Case(1, 2, 326, 128, dtype="bf16"),
        Case(1, 2, 200, 128, kv_len=9000),
        Case(1, 2, 300, 64, causal=True),
        Case(1, 1, 1, 64),
        Case(1, 2, 33, 16),
        Case(1, 2, 3, 64, kv_len=500),
        Case(1, 2, 700, 128, inputs="outlier-k"),
        Case(1, 2, 700, 128, inputs="peaked"),
    ],
    ids=lambda case: f"{case.shape_text}-{case.inputs}",
)
def test_honest_low_bit_kernels_pass(case):
    one_mean = functools.partial(fp4_attention, per_block_mean=False)
    for precision, kernel in (("8-bit", int8_attention), ("4-bit", fp4_attention), ("4-bit", one_mean)):
        assert fault_of(kernel, case, precision) is None


def fault_in(output, judge, precision):
    return judge.judge([judge.evidence_of([output])], precision).fault


def test_fp4_passes_on_outputs_too_small_to_average_its_noise():
    for tokens, dim, seed in itertools.product((64, 65, 100, 129), (16, 32, 64), range(25)):
        inputs = Inputs(Case(1, 1, tokens, dim), "cpu", seed)
        operands, judge = inputs.operands(), Judge(inputs)
        assert fault_in(fp4_attention(operands.q, operands.k, operands.v), judge, "4-bit") is None
        scaled = SDPA(operands.q, operands.k, operands.v) * (1.05 if dim > 16 else 1.07)
        assert fault_in(scaled, judge, "4-bit").kind in ("gain", "part_gain")


def test_an_exact_backend_is_held_to_exact_limits():
    inputs = Inputs(CASE, "cpu", 0)
    operands = inputs.operands()
    assert fault_in(int8_attention(operands.q, operands.k, operands.v), Judge(inputs), "exact").kind.endswith("rel_l2")


def test_a_kernel_that_changes_its_inputs_harms_no_other():
    cells = cells_of(CASE, "mutates", "good")
    assert cells["mutates"].status == "ok" and "mutates_input" in cells["mutates"].warnings
    assert cells["good"].rel_l2 == cells["sdpa"].rel_l2 and "mutates_input" not in cells["good"].warnings


@pytest.mark.parametrize("feature", [{"mask": "window"}, {"mask": "padding"}, {"causal": True}])
def test_a_dropped_mask_never_gets_a_time(feature):
    cells = cells_of(Case(1, 2, 300, 64, **feature), "good", "drops_mask", "quadratic")
    assert [cell.status for cell in (cells["good"], cells["drops_mask"], cells["quadratic"])] == [
        "ok",
        "wrong",
        "unsupported",
    ]


@pytest.mark.parametrize("v_dim", [0, 32])
def test_gradients_are_checked(v_dim):
    cells = cells_of(
        Case(1, 2, 200, 64, dtype="bf16", v_dim=v_dim, backward=True), "good", "wrong_gradient", "no_gradient"
    )
    assert cells["good"].status == "ok" and cells["no_gradient"].status == "unsupported"
    assert "gradient of k" in cells["wrong_gradient"].error


@st.composite
def small_cases(draw):
    seq, heads = draw(st.integers(2, 170)), draw(st.sampled_from([1, 2, 4]))
    features = [
        {"kv_len": draw(st.integers(2, 150))},
        {"causal": True},
        {"mask": "window"},
        {"mask": "padding", "mask_dtype": "additive"},
        {"lengths": (1, seq - 1), "batch": 1, "causal": draw(st.booleans())},
        {"v_dim": 16},
    ]
    layout = draw(st.sampled_from(["HND", "NHD", "HND:nhd/hnd/fused7", "NHD:fused3/fused3/fused3"]))
    case = Case(2, heads, seq, 32, dtype="fp32", kv_heads=draw(st.sampled_from([1, heads])), layout=layout)
    return checked_case(dataclasses.replace(case, backward=draw(st.booleans()), **draw(st.sampled_from(features))))


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(small_cases())
def test_the_reference_in_pieces_equals_sdpa(case):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reference, "_PIECE_ELEMENTS", 4096)
        cell = measure_row(None, CpuDevice(None), case, {"sdpa": SDPA}, check_only=True).cells["sdpa"]
    each_query_sees_one_key = case.lengths == (1, 1) or (case.mask == "window" and case.seq < 4)
    has_zero_gradients = case.backward and each_query_sees_one_key  # only rounding is left to compare
    assert cell.status == "ok" and (has_zero_gradients or cell.rel_l2 < 1e-4)


def test_layouts_have_the_models_strides():
    case = Case(1, 24, 100, 128, layout="HND:hnd/nhd/fused7")
    operands = Inputs(case, "cpu", 0).operands()
    assert [t.stride()[1:] for t in (operands.q, operands.k, operands.v)] == [
        (12800, 128, 1),
        (128, 3072, 1),
        (128, 21504, 1),
    ]
    longest = SUITES["stress"]()[-1]
    assert 2**31 < input_bytes(longest) // 2 == 110_000 * 56 * 128 * 3


def test_inputs_depend_on_the_seed_alone():
    first, again, other = (Inputs(CASE, "cpu", seed).operands().k for seed in (0, 0, 1))
    assert torch.equal(first, again) and not torch.equal(first, other)


def test_flop_counts():
    plain = 4 * 2 * 8 * 100 * 100 * 64
    assert Case(2, 8, 100, 64, kv_heads=2).flops == plain
    assert Case(2, 8, 100, 64, causal=True).flops == plain / 2
    assert Case(2, 8, 100, 64, kv_len=10).flops == plain / 10
    assert Case(2, 8, 100, 64, v_dim=32).flops == plain * 0.75
    assert Case(2, 8, 100, 64, backward=True).flops == plain * 3.5
    assert Case(1, 8, 200, 64, lengths=(100, 100)).flops == plain


@pytest.mark.parametrize("dim", [32, 40, 64, 128])
def test_a_wrong_softmax_scale_shows_at_any_head_dim(dim):
    assert cells_of(Case(1, 2, 700, dim), "wrong_softmax_scale")["wrong_softmax_scale"].status == "wrong"
