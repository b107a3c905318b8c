"""Text, audio and reference rows are judged by themselves, and each layer has a ladder of kernels."""

import sys

import pytest
import torch

from attnbench.catalogue.case import Case
from attnbench.measure.spot_check import RowGroup
from attnbench.nodes.auto import call_site
from attnbench.nodes.auto.pass_inputs import PassInputs
from attnbench.nodes.auto.row_layout import row_layout
from auto_world import STEPS, where, with_nan
from video_model import PICTURE, SHAPE, VideoModel, add_sparse, h3_layout, with_noise

GATES = (0.2,) * 6
H3 = h3_layout(text=5, ref_img=8, ref_audio=2, audio=3)


def groups_of(extra_rows, options=None, shape=SHAPE, **conditions):
    inputs = PassInputs(torch.empty(shape), None, None, {}, conditions)
    layout = row_layout(Case(1, 1, PICTURE + extra_rows, 128), options or {}, inputs)
    return [(name.split()[1], start, stop) for name, start, stop in layout.groups], layout[1:3]


@pytest.mark.parametrize(
    ("found", "groups", "ends"),
    [
        (groups_of(0), [], (0, 0)),
        (groups_of(0, shape=(1, 4, 16, 24)), [], (0, 0)),
        (groups_of(7), [("first", 0, 7), ("last", 384, 391)], (7, 7)),
        (groups_of(7, {"img_slice": [7, 391]}), [("text", 0, 7)], (7, 0)),
        (
            groups_of(27, {"img_slice": [7, 411], "reference_image_num_tokens": [12, 8]}),
            [("text", 0, 7), ("reference", 391, 411)],
            (7, 20),
        ),
        (groups_of(0, keyframe_idxs=torch.empty(1, 3, 96, 2)), [("reference", 288, 384)], (0, 96)),
        (groups_of(18, {"minimax_h3_layout": H3}), [("text", 0, 5), ("reference", 5, 15), ("audio", 15, 18)], (18, 0)),
        (groups_of(-379, minimax_payload={"layout": H3}), [], (0, 0)),
        (groups_of(7, {"img_slice": 7}), [], (391, 0)),
    ],
)
def test_groups_are_found_where_comfyui_says_or_the_call_shows(found, groups, ends):
    assert found == (groups, ends)


def test_sampled_rows_reach_every_column_of_a_frame():
    assert {row % 32 for row in RowGroup("", 0, 16 * 32 * 32).sample(64, 0)} == set(range(32))


@pytest.mark.parametrize(("rows", "name"), [(slice(0, 5), "text"), (slice(15, 18), "audio")])
@pytest.mark.parametrize("is_tuned", [False, True])
def test_a_fault_in_a_few_rows_is_seen(world, rows, name, is_tuned):
    world.add("sage", 3)
    VideoModel(world, GATES, before=18)
    payload = {"minimax_payload": {"layout": H3}}
    if is_tuned:
        world.generate(**payload)
    world.faults["sage"] = where(lambda step, layer: layer == 2, lambda out: with_noise(out, 0.5, rows))
    world.generate(**payload)
    assert "1 layer stays exact" in world.text and f"in the {name} rows was" in world.text
    world.generate(**payload)
    assert {layer for _, layer in world.calls["sage"]} == {0, 1, 3, 4, 5}


def test_those_rows_and_keys_stay_exact_under_a_sparse_kernel(world, monkeypatch):
    monkeypatch.setattr(call_site, "can_be_sparse", lambda case: True)
    add_sparse(world)
    model = VideoModel(world, GATES, 7, 20, img_slice=[7, 411], reference_image_num_tokens=[20])
    seen = []
    world.faults["sol"] = lambda out, *place: seen.append(model.keys) or out
    for _ in range(2):
        world.generate("fast", max_error=30)
    assert "5 of 6 layers are sparse" in world.text and "failed" not in world.text
    assert torch.equal(world.exact_rows[-1][:, 0], torch.cat([seen[-1][:, -20:], seen[-1][:, :7]], dim=1))


def test_a_layer_whose_text_rows_err_under_a_sparse_kernel_is_not_planned_with(world, monkeypatch):
    monkeypatch.setattr(call_site, "can_be_sparse", lambda case: True)
    add_sparse(world)
    VideoModel(world, GATES, 7, img_slice=[7, 391])
    world.faults["sol"] = where(lambda step, layer: layer == 3, lambda out: with_noise(out, 0.15, slice(0, 7)))
    for _ in range(2):
        world.generate("fast", max_error=30)
    assert {layer for _, layer in world.calls["sol"]} == {1, 2, 4, 5}


@pytest.fixture
def ladder(world):
    """Sage errs by 1%, and by `world.sage_error` in the last two layers."""
    world.add("sage", 3)
    world.add("kitchen", 5)
    world.add("cudnn", 7, "exact")
    world.sage_error, world.rows = 0.05, slice(None)
    world.faults["sage"] = lambda out, step, layer: with_noise(
        with_noise(out, 0.01), world.sage_error * (layer >= 4), world.rows
    )
    VideoModel(world, GATES, 7, img_slice=[7, 391])
    return world


def layers_by_kernel(world, **sampling):
    world.generate(**sampling)
    world.restart()
    first = world.generate(**sampling)
    assert torch.equal(first, world.generate(**sampling)) and world.forwards == sampling.get("steps", STEPS)
    return {key: sorted({layer for _, layer in places}) for key, places in world.calls.items()}


@pytest.mark.parametrize("steps", [2, 4, 20])
def test_a_layer_that_errs_far_more_than_the_others_moves_to_the_next_kernel(ladder, steps):
    assert layers_by_kernel(ladder, steps=steps) == {"sage": [0, 1, 2, 3], "kitchen": [4, 5]}
    assert "2 layers move to kitchen, since sage failed there" in ladder.text
    assert "where other layers have 1.0%" in ladder.text and ladder.said_gain


def test_so_does_one_that_errs_far_more_in_its_text_rows_alone(ladder):
    ladder.sage_error, ladder.rows = 0.11, slice(0, 7)
    assert layers_by_kernel(ladder)["kitchen"] == [4, 5] and "in the text rows was 1" in ladder.text


def test_it_moves_on_where_the_next_kernel_errs_as_much(ladder):
    ladder.faults["kitchen"] = where(lambda step, layer: layer == 5, lambda out: with_noise(out, 0.05))
    assert layers_by_kernel(ladder) == {"sage": [0, 1, 2, 3], "kitchen": [4], "cudnn": [5]}


def test_a_kernel_that_is_slower_than_an_exact_one_is_no_rung(ladder):
    ladder.add("kitchen", 7.5)
    assert layers_by_kernel(ladder) == {"sage": [0, 1, 2, 3], "cudnn": [4, 5]}


@pytest.mark.parametrize(("usual", "more"), [(0.005, 0.02), (0.04, 0.04)])
def test_a_small_error_or_one_like_the_others_moves_no_layer(ladder, usual, more):
    ladder.faults["sage"] = lambda out, step, layer: with_noise(out, usual + more * (layer == 5))
    assert list(layers_by_kernel(ladder)) == ["sage"]


def test_a_layer_that_breaks_later_gets_the_next_kernel_too(ladder):
    ladder.sage_error = 0.0
    ladder.generate()
    ladder.faults["sage"] = where(lambda step, layer: layer == 1, with_nan)
    assert layers_by_kernel(ladder)["kitchen"] == [1]


def test_the_users_own_flag_gets_the_ladder(ladder):
    flag = ladder.comfy_function("attention_sage", 2.95)
    ladder.default = ladder.server.module.optimized_attention = flag
    sys.modules["comfy.ldm.modules.attention"].optimized_attention = flag
    spoil = ladder.faults["sage"]
    ladder.faults["attention_sage"] = lambda out, *place: spoil(out[:, None], *place)[:, 0]
    assert layers_by_kernel(ladder) == {"attention_sage": [0, 1, 2, 3], "kitchen": [4, 5]}
