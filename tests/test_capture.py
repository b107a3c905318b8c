"""The capture node in a stand-in for ComfyUI, and the replay of what it writes."""

import copy
import functools
import json
import logging
import sys
import types

import pytest
import torch
from safetensors.torch import load_file

from attnbench.measure.inputs import Inputs
from attnbench.nodes.capture import AttentionCapture
from attnbench.workloads.replay import read_replay
from support import ROOT, kernels, only_result, run_tool

OVERRIDE = "optimized_attention_override"
STEPS, LAYERS = 4, 6


def plain(q, k, v, heads, mask=None, attn_precision=None, skip_reshape=False, skip_output_reshape=False, **kwargs):
    if not skip_reshape:
        q, k, v = (t.unflatten(-1, (heads, -1)).transpose(1, 2) for t in (q, k, v))
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, attn_mask=mask).transpose(1, 2).flatten(2)


def optimized_attention(*args, **kwargs):
    override = (kwargs.get("transformer_options") or {}).get(OVERRIDE)
    return override(plain, *args, **kwargs) if override else plain(*args, **kwargs)


class Patcher:
    def __init__(self):
        self.model_options, self.wrappers = {"transformer_options": {}}, {}

    def clone(self):
        return copy.deepcopy(self)

    def add_wrapper_with_key(self, kind, key, wrapper):
        self.wrappers.setdefault(kind, []).append(wrapper)

    def wrapped(self, kind, function):
        return functools.reduce(
            lambda inner, outer: functools.partial(outer, inner), self.wrappers.get(kind, []), function
        )

    def sample(self, forward):
        def passes(noise, latent, sampler, sigmas):
            apply = self.wrapped("apply_model", lambda x, sigma: forward(x, self.model_options["transformer_options"]))
            return functools.reduce(apply, sigmas[:-1], noise)

        noise = torch.randn(1, 80, 128, generator=torch.Generator().manual_seed(0))
        return self.wrapped("outer_sample", passes)(noise, None, None, torch.linspace(1, 0, STEPS + 1))


@pytest.fixture
def comfy(monkeypatch, tmp_path, caplog):
    """A model with self-attention on a fused buffer, and masked cross-attention that bypasses the override."""
    module = types.ModuleType("comfy.ldm.tiny")
    module.optimized_attention = optimized_attention
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.setitem(
        sys.modules, "folder_paths", types.SimpleNamespace(get_output_directory=lambda: tmp_path / "out")
    )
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

    return types.SimpleNamespace(module=module, forward=forward, capture=capture)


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
    assert path.with_name(f"{path.stem}_2.json").read_text() == path.read_text()


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_patches_are_restored_when_sampling_stops(comfy, tmp_path, error):
    def failing(x, options):
        comfy.forward(x, options)
        raise error

    with pytest.raises(error):
        comfy.capture(forward=failing)
    assert comfy.module.optimized_attention is optimized_attention
    assert "stopped early" in read_replay(list(tmp_path.rglob("*.json")))[0].notes[0]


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
    assert row["sdpa"]["accuracy_on"] == "captured" and "What to use" in out
    assert row["clips_large_values"]["error"].startswith("on the captured tensors")
    path.with_suffix(".safetensors").unlink()
    assert "random inputs only" in read_replay([path])[0].notes[0]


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
    assert "key length" in generation.notes[0]


def test_a_format_1_capture_from_a_real_comfyui_still_opens():
    generation, _ = read_replay([ROOT / "tests" / "data" / "release-1.0" / "capture.json"])
    assert (generation.steps, [case.calls for case in generation.cases]) == (4, [8, 12, 8, 12])


def test_saved_tensors_need_their_library(comfy, monkeypatch):
    _, path = comfy.capture(save_tensors=True)
    monkeypatch.setitem(sys.modules, "safetensors", None)
    generation, tensor_files = read_replay([path])
    assert "need the packages safetensors" in generation.notes[0] and not tensor_files
