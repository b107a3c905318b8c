"""The capture node in a stand-in for ComfyUI, and the replay of what it writes."""

import functools
import json
import logging
import sys
import types

import pytest
import torch
from safetensors.torch import load_file

from attnbench.catalogue.case import Case, case_to_row, checked_case
from attnbench.catalogue.notes import noted
from attnbench.measure.inputs import Inputs
from attnbench.nodes.capture import AttentionCapture, CaptureHooks
from attnbench.workflows.captures import read_replay
from stand_in_comfyui import OVERRIDE, Container, Patcher, install_comfyui, plain, wrapped
from support import ROOT, kernels, made_up_result, only_result, run_tool, save

STEPS, LAYERS = 4, 6
optimized_attention = wrapped(plain)


@pytest.fixture
def comfy(monkeypatch, tmp_path, caplog):
    """A model with self-attention on a fused buffer, and masked cross-attention that bypasses the override."""
    server = install_comfyui(functools.partial(monkeypatch.setitem, sys.modules), tmp_path, optimized_attention)
    module = server.module
    monkeypatch.setattr(CaptureHooks, "_captures", type(CaptureHooks._captures)())
    caplog.set_level(logging.INFO)

    def forward(x, options):
        for layer in range(LAYERS):
            q, k, v = torch.cat([x, x.flip(1), x.flip(2)], -1).view(1, 80, 3, 2, 64).permute(2, 0, 3, 1, 4)
            if layer == 4:
                v[0, 1, 70, 3] = 999
            mixed = module.optimized_attention(q, k, v, 2, skip_reshape=True, transformer_options=options)
            text, mask = x[:, :9].clone(), torch.ones(1, 1, 9, dtype=torch.bool)
            x = (x + mixed + module.optimized_attention(x, text, text, 2, mask, low_precision_attention=False)).tanh()
        return x

    def capture(model=None, forward=forward, **options):
        latent = AttentionCapture().capture(model or Patcher(), **options)[0].sample(forward)
        return latent, next((tmp_path / "out").rglob("*.json"), None)

    return types.SimpleNamespace(module=module, server=server, forward=forward, capture=capture)


def test_every_call_is_recorded_and_the_latent_is_untouched(comfy, caplog):
    latent, path = comfy.capture()
    assert (
        torch.equal(latent, Patcher().sample(comfy.forward)) and comfy.module.optimized_attention is optimized_attention
    )
    own, cross = read_replay([path])[0].cases
    assert (own.calls, own.layout, own.patchable, own.dtype) == (
        STEPS * LAYERS,
        "HND:fused3/fused3/fused3",
        True,
        "fp32",
    )
    assert (cross.calls, cross.key_len, cross.layout, cross.mask_shape) == (STEPS * LAYERS, 9, "NHD", (1, 1, 1, 9))
    assert not cross.patchable and not cross.low_precision and f"advise --replay {path}" in caplog.text


def test_it_chains_to_an_earlier_override_and_survives_a_later_one(comfy):
    model, calls = Patcher(), []

    def doubling(function, *args, **kwargs):
        calls.append(function)
        return 2 * function(*args, **kwargs)

    model.model_options["transformer_options"][OVERRIDE] = doubling
    latent, path = comfy.capture(model)
    assert calls == [plain] * STEPS * LAYERS and torch.equal(latent, model.sample(comfy.forward))
    assert model.model_options["transformer_options"][OVERRIDE] is doubling and not model.wrappers
    (patched,) = AttentionCapture().capture(Patcher())
    patched.model_options["transformer_options"][OVERRIDE] = doubling
    patched.sample(comfy.forward)
    assert read_replay([path.with_name(f"{path.stem}_2.json")])[0].cases == read_replay([path])[0].cases


def test_a_checkpoints_own_kernel_and_containers_keep_working(comfy, monkeypatch):
    served = []

    def own(*args, **kwargs):
        served.append("own")
        return plain(*args, **kwargs)

    def on_containers(q, k, v, *args, **kwargs):
        served.append("containers")
        return plain(q.take(), k.take(), v.take(), *args, **kwargs)

    def forward(x, options):
        attend = functools.partial(comfy.module.optimized_attention, transformer_options=options)
        assert OVERRIDE not in options
        x = attend(x, x, x, 2, preferred_attention=types.SimpleNamespace(function=own))
        return attend(Container(x), Container(x), Container(x), 2)

    monkeypatch.setattr(optimized_attention, "container_function", on_containers, raising=False)
    generation, _ = read_replay([comfy.capture(forward=forward)[1]])
    assert served == ["own", "containers"] * STEPS and generation.cases[0].calls == 2 * STEPS
    assert generation.notes[0] == noted("own_kernel_calls", STEPS, "capture-simplenamespace.json")


def test_the_sparse_node_is_named(comfy, caplog):
    model = Patcher()
    model.callbacks = {"on_prepare_state": {"block_sparse_attention": [print]}}
    _, path = comfy.capture(model)
    assert "counted as dense" in caplog.text and read_replay([path])[0].notes == [noted("sparse_node")]


def test_one_command_covers_all_samplers_of_a_generation(comfy, tmp_path):
    comfy.capture(name="high", node_id="7")
    comfy.capture(name="low", node_id="5:2")
    high, low = (tmp_path / "out" / "attnbench" / f"capture-{name}.json" for name in ("high", "low"))
    (message,) = {comfy.server.shown[node] for node in ("7", "5:2")}
    assert f"{4 * STEPS * LAYERS} calls from 2 samplers" in message
    assert message.endswith(f"advise --replay {high} --replay {low}")
    comfy.server.last_prompt_id = "second"
    comfy.capture(name="high", node_id="7")
    assert comfy.server.shown["7"].count("--replay") == 1


def test_the_seconds_of_a_step_leave_out_the_first(comfy, monkeypatch):
    now = [0.0]
    monkeypatch.setattr("time.perf_counter", lambda: now[0])

    def forward(x, options):
        now[0] += 2.5 if options["step"] else 30
        return comfy.forward(x, options)

    assert json.loads(comfy.capture(forward=forward)[1].read_text())["step_seconds"] == 2.5


@pytest.mark.parametrize(
    ("changes", "options", "expected"),
    [
        ({}, [], 3.5),
        ({}, ["--step-seconds", 10], 8.5),
        ({"attention": "attention_sage"}, [], 5.0),
        ({"attention": "other"}, [], None),
        ({"gpu": "Another Card"}, [], None),
        ({"step_seconds": "soon"}, [], None),
    ],
)
def test_advice_starts_from_the_captured_seconds(advise, tmp_path, changes, options, expected):
    case = checked_case(Case(1, 10, 10_000, 100, calls=40))  # 4 TFLOP a step
    capture = {"kind": "attnbench-capture", "format": 1, "steps": 4, "calls": [case_to_row(case)]}
    capture |= {"step_seconds": 5.0, "gpu": "Test Card", "attention": "attention_pytorch", **changes}
    result = made_up_result({"sdpa": 2, "sa2": 8}, [case])
    answer, _ = advise(result, "--replay", save(tmp_path / "capture.json", capture), *options)
    assert answer["predicted_step_s"] == pytest.approx(expected)


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_patches_are_restored_when_sampling_stops(comfy, tmp_path, error):
    def failing(x, options):
        comfy.forward(x, options)
        raise error

    with pytest.raises(error):
        comfy.capture(forward=failing)
    assert comfy.module.optimized_attention is optimized_attention
    assert read_replay(list(tmp_path.rglob("*.json")))[0].notes[0].kind == "stopped_early"


def test_no_call_is_explained(comfy, caplog):
    assert comfy.capture(forward=lambda x, options: x)[1] is None and "saw no attention call" in caplog.text


@pytest.mark.parametrize("name", ["../../evil", "/etc/x", "C:\\x", "..", "a\0b"])
def test_the_name_cannot_leave_the_output_folder(comfy, tmp_path, name):
    assert comfy.capture(name=name)[1].parent == tmp_path / "out" / "attnbench"


def test_unusual_strides_are_replayed_as_they_were(comfy):
    def forward(x, options):
        q = torch.randn(2, 2, 100, 64)[:, :, :80]
        comfy.module.optimized_attention(q, q, q[:1].expand(2, -1, -1, -1), 2, skip_reshape=True)
        return x

    operands = Inputs(read_replay([comfy.capture(forward=forward)[1]])[0].cases[0], "cpu", 0).operands()
    assert (operands.q.stride(), operands.v.stride()) == ((12800, 6400, 64, 1), (0, 6400, 64, 1))


def test_a_last_stride_and_a_softmax_scale_are_replayed(comfy):
    def forward(x, options):
        q = torch.randn(1, 2, 64, 80).mT
        comfy.module.optimized_attention(q, q, q, 2, skip_reshape=True, scale=0.2)
        return x

    _, path = comfy.capture(forward=forward)
    (case,) = read_replay([path])[0].cases
    assert Inputs(case, "cpu", 0).operands().k.stride() == (10240, 5120, 1, 80) and case.scale == 0.2
    run_tool("--replay", path, "--backends", "sdpa", cwd=path.parent.parent)
    assert only_result(path.parent.parent)["configs"][0]["sdpa"]["status"] == "ok"


def test_saved_tensors_respect_the_cap_and_keep_the_extreme(comfy):
    def forward(x, options):
        q = torch.randn(1, 4, 3000, 64)
        v = q.clone()
        v[0, 2, 2900, 1] = -5000
        comfy.module.optimized_attention(q, q, v, 4, skip_reshape=True)
        return x

    tensors = comfy.capture(forward=forward, save_tensors=True, max_tensor_mib=1)[1].with_suffix(".safetensors")
    assert tensors.stat().st_size <= 2**20 and min(t.min() for t in load_file(tensors).values()) == -5000


def test_replay_judges_accuracy_on_the_real_tensors(comfy, tmp_path, caplog):
    _, path = comfy.capture(save_tensors=True)
    spread = [(s["step"], s["layer"]) for s in json.loads(path.read_text())["samples"].values() if s["why"] == "spread"]
    assert sorted(set(spread)) == [(0, 0), (1, 1), (2, 3), (3, 5)] and "derives from your prompt" in caplog.text
    out = run_tool("--replay", path, *kernels("clips_large_values"), cwd=tmp_path).stdout
    row = only_result(tmp_path)["configs"][0]
    assert row["sdpa"]["accuracy_on"] == "captured" and "fastest correct" in out
    assert row["clips_large_values"]["error"].startswith("on the captured tensors")
    path.with_suffix(".safetensors").unlink()
    assert read_replay([path])[0].notes[0].kind == "tensors_absent"


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda capture: capture.update(format=2), "newer"),
        (lambda capture: capture.update(calls=[]), "damaged"),
        (lambda capture: capture["calls"][1].update(heads="2"), "call 2: heads"),
        (lambda capture: capture["calls"][0].update(calls=-1), "no count"),
        (lambda capture: capture["calls"][0].update(head_dim=32), "do not match"),
        (lambda capture: capture["calls"][0].update(samples=["nope"]), "are missing"),
        (lambda capture: capture.update(tensors="../x.safetensors"), "beside it"),
        (lambda capture: capture.pop("kind"), "not a capture"),
    ],
)
def test_a_damaged_capture(comfy, cli, edit, message):
    _, path = comfy.capture(save_tensors=True)
    edit(capture := json.loads(path.read_text()))
    path.write_text(json.dumps(capture))
    assert message in cli("--replay", path, status=2)


def test_damaged_or_pickled_tensors_are_refused(comfy, cli):
    _, path = comfy.capture(save_tensors=True)
    tensors = path.with_suffix(".safetensors")
    tensors.write_bytes(tensors.read_bytes()[:-10])
    assert "damaged" in cli("advise", "--replay", path, status=2)
    torch.save({"s0.q": torch.zeros(1)}, tensors)
    assert "damaged" in cli("--replay", path, status=2)


def test_the_old_loggers_lines(tmp_path):
    lines = [
        "[ATTN LOGGER rogala] global patch applied",
        "[ATTN LOGGER rogala] heads= 24  hd= 128  seq=  4352  dtype=torch.bfloat16   <- main",
        "[ATTN LOGGER rogala | global] heads= 16  hd= 128  seq=111677  dtype=torch.float16",
    ]
    (tmp_path / "log.txt").write_text("\r\n".join(lines * 2), "utf-16")
    generation, _ = read_replay([tmp_path / "log.txt"])
    assert [(c.shape_text, c.dtype) for c in generation.cases] == [
        ("1x24x4352x128", "bf16"),
        ("1x16x111677x128", "fp16"),
    ]
    assert generation.notes[0].kind == "logger_lines"


def test_a_format_1_capture_from_a_real_comfyui_still_opens():
    generation, _ = read_replay([ROOT / "tests" / "data" / "release-1.0" / "capture.json"])
    assert (generation.steps, [case.calls for case in generation.cases]) == (4, [8, 12, 8, 12])


def test_saved_tensors_need_their_library(comfy, monkeypatch):
    _, path = comfy.capture(save_tensors=True)
    monkeypatch.setitem(sys.modules, "safetensors", None)
    generation, tensor_files = read_replay([path])
    assert generation.notes[0].kind == "tensors_need_library" and not tensor_files


def test_of_two_capture_nodes_the_later_counts_each_call_once(comfy):
    _, path = comfy.capture(AttentionCapture().capture(Patcher(), name="earlier")[0], name="later")
    assert [one.name for one in path.parent.iterdir()] == ["capture-later.json"]
    assert sum(case.calls for case in read_replay([path])[0].cases) == 2 * STEPS * LAYERS


def test_a_cancelled_capture_says_that_it_is_not_whole(comfy):
    def cancelled_later(x, options):
        if options["step"] == 2:
            raise KeyboardInterrupt
        return comfy.forward(x, options)

    with pytest.raises(KeyboardInterrupt):
        comfy.capture(forward=cancelled_later, node_id="8")
    assert "not whole" in comfy.server.shown["8"]
