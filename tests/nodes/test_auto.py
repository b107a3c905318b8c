"""Attention Auto in a stand-in for ComfyUI. Kernels spend time on a virtual clock, and fail where a test says."""

import collections
import dataclasses
import functools
import sys
import types

import pytest
import torch

from attnbench.base.errors import CannotMeasureError
from attnbench.catalogue.kernels.record import Backend, BoundKernel, Limits, Package
from attnbench.measure.device import CpuDevice
from attnbench.nodes.auto import machine, node
from attnbench.nodes.auto.call_site import Site
from attnbench.nodes.auto.node import AttentionAuto
from attnbench.nodes.auto.screening import Screening
from attnbench.nodes.auto.tuning import CallKind, Tuning
from attnbench.nodes.capture import AttentionCapture
from attnbench.nodes.describe import AttentionCall
from attnbench.workflows.captures import read_replay
from stand_in_comfyui import OVERRIDE, Container, InterruptProcessingException, Patcher, install_comfyui, plain, wrapped

STEPS, LAYERS = 20, 4


class World:
    """The default takes 8 ms a call, and the rest of a layer 5 ms."""

    def __init__(self, monkeypatch, folder):
        self.now, self.place, self.folder, self.forwards = 0.0, None, folder, 0
        self.backends, self.calls, self.screened, self.faults = {}, collections.defaultdict(list), [], {}
        self.default_ms, self.default = 8, self.comfy_function("attention_pytorch")
        self.server = install_comfyui(functools.partial(monkeypatch.setitem, sys.modules), folder, self.default)
        monkeypatch.setattr("time.perf_counter", lambda: self.now)
        monkeypatch.setattr(machine, "with_user_kernels", lambda *_: self.backends)
        monkeypatch.setattr(machine, "screen_kernels", self.screen)
        self.restart()

    def restart(self):
        node._machine_for.cache_clear()

    def screen(self, setup, keys, dtype, while_waiting):
        self.screened += keys
        return {key: Screening(["self", "cross", "masked"]) for key in keys}

    def spend(self, key, ms, out):
        self.now += ms / 1000
        self.calls[key].append(self.place)
        fault = self.faults.get(key)
        return fault(out, *self.place) if fault else out

    def comfy_function(self, name, ms=None):
        def function(*args, **kwargs):
            return self.spend(name, ms or self.default_ms, plain(*args, **kwargs))

        function.__name__ = name
        return wrapped(function)

    def add(self, key, ms, precision="8-bit", sparse_ms=None, **fields):
        def bind(module, case, style):
            def attend(ms, key, o):
                out = plain(o.q, o.k, o.v, 0, o.mask, None, True, True, scale=case.softmax_scale)
                return self.spend(key, ms, out if precision == "exact" else out.bfloat16().float())

            sparsely = sparse_ms and functools.partial(attend, sparse_ms, key)
            return BoundKernel(
                functools.partial(attend, ms, f"{key} whole" if sparse_ms else key), attend_sparsely=sparsely
            )

        record = (
            key,
            key,
            Package(key),
            precision,
            lambda card: None,
            bind,
            "",
            lambda card: True,
            Limits(True, mask=True),
        )
        self.backends[key] = Backend(*record, may_call_sdpa=True, density=sparse_ms and 0.1, **fields)

    def attend(self, x, options):
        return self.server.module.optimized_attention(x, x.flip(1), x.flip(2), 2, transformer_options=options)

    def forward(self, x, options):
        self.forwards += 1
        for layer in range(LAYERS):
            self.place = options["step"], layer
            self.now += 0.005
            x = (x + self.attend(x, options)).tanh()
        return x

    def generate(self, quality="balanced", model=None, steps=STEPS):
        self.calls.clear()
        self.forwards, began = 0, self.now
        patched = AttentionAuto().apply(model or Patcher(), quality, "9")[0] if quality else model or Patcher()
        latent = patched.sample(self.forward, steps)
        self.seconds, self.text = self.now - began, self.server.shown.get("9")
        assert sys.modules["comfy.ldm.modules.attention"].optimized_attention is self.default
        return latent

    def assert_right(self, latent):
        faults, self.faults, calls, text = self.faults, {}, copy_of(self.calls), self.text
        assert torch.allclose(latent, self.generate(None), atol=0.02)
        self.faults, self.calls, self.text = faults, calls, text


def copy_of(calls):
    return collections.defaultdict(list, {key: [*places] for key, places in calls.items()})


@pytest.fixture
def world(monkeypatch, tmp_path):
    return World(monkeypatch, tmp_path)


def where(condition, spoil):
    return lambda out, step, layer: spoil(out) if condition(step, layer) else out


def with_nan(out):
    out[(0,) * out.ndim] = torch.nan
    return out


def raising(error):
    def spoil(out):
        raise error

    return spoil


@pytest.mark.parametrize(("quality", "winner"), [("exact", "cudnn"), ("balanced", "sage"), ("fast", "fp4")])
def test_the_quickest_kernel_that_quality_allows_serves_later_generations(world, quality, winner):
    kernels = {"cudnn": (6, "exact"), "sage": (3, "8-bit"), "slow": (9, "8-bit"), "fp4": (1, "4-bit")}
    for key, (ms, precision) in kernels.items():
        world.add(key, ms, precision)
    world.assert_right(world.generate(quality))
    after = LAYERS * (5 + kernels[winner][0]) / 1000
    assert f"0.052 s/it before, {after:.3f} s/it after" in world.text.replace("0 s/it", " s/it")
    assert f"of 80 tokens: {winner}" in world.text and "may differ slightly" in world.text
    assert ("fp4" in world.screened) == (quality == "fast")
    world.restart()
    world.screened.clear()
    second = world.generate(quality)
    assert list(world.calls) == [winner] and world.forwards == STEPS and not world.screened
    assert torch.equal(second, world.generate(quality)) and "may differ" not in world.text


def test_the_more_exact_kernel_wins_a_tie(world):
    world.add("cudnn", 4.05, "exact")
    world.add("sage", 4)
    world.generate()
    assert "of 80 tokens: cudnn" in world.text


def test_it_steps_aside_where_single_calls_win_and_whole_passes_lose(world):
    world.add("sage", 3)
    attend = world.attend

    def costly_after_sage(x, options):
        before = len(world.calls["sage"])
        out = attend(x, options)
        world.now += 0.009 * (len(world.calls["sage"]) > before)
        return out

    world.attend = costly_after_sage
    world.generate()
    assert "steps aside" in world.text
    latent, seconds = world.generate(), world.seconds
    assert not world.calls["sage"] and torch.equal(latent, world.generate(None))
    assert seconds == pytest.approx(world.seconds)


@pytest.mark.parametrize(
    ("exact", "winner"),
    [([402, 364, 362, 397, 300, 306, 301], "exact"), ([480, 590, 380, 560, 430, 350, 400], "before")],
)
def test_a_lead_is_told_from_a_drifting_pace(exact, winner):
    seconds = {"before": [531, 537, 423, 595, 411, 388, 393], "exact": exact}
    assert Tuning({"kind": CallKind(exact=["cudnn"])}, pass_seconds=seconds).leader() == winner


@pytest.mark.parametrize("steps", [1, 2, 4])
def test_a_short_sampling_ends_its_tuning_too(world, steps):
    world.add("cudnn", 6, "exact")
    world.add("sage", 3)
    world.generate(steps=steps)
    assert "quicker. Measured when" in world.text
    world.generate(steps=steps)
    assert world.forwards == steps and list(world.calls) == ["sage"]


def test_long_passes_are_tuned_within_three_passes(world):
    world.default_ms = 800
    world.add("cudnn", 600, "exact")
    world.add("sage", 400)
    world.generate()
    tuning_s = world.seconds
    world.generate()
    assert tuning_s - world.seconds <= 3 * LAYERS * 0.805


@pytest.mark.parametrize("call_ms", [3, 30], ids=["judged after the pass", "judged at once"])
@pytest.mark.parametrize(
    ("spoil", "first_step", "words"),
    [
        (with_nan, 0, "NaN"),
        (with_nan, 13, "NaN"),
        (lambda out: out * 1.3, 0, "error was 30%"),
        (lambda out: out.flip(-1), 10, "above the limit"),
        (torch.zeros_like, 19, "error was 100%"),
    ],
)
def test_a_failing_layer_is_done_again_and_stays_exact(world, call_ms, spoil, first_step, words):
    world.default_ms = 80
    world.add("sage", call_ms)
    world.generate()
    world.faults["sage"] = where(lambda step, layer: layer in (1, 3) and step >= first_step, spoil)
    world.assert_right(world.generate())
    assert "2 layers stay exact" in world.text and words in world.text
    world.restart()
    world.generate()
    assert {layer for _, layer in world.calls["sage"]} == {0, 2} and world.forwards == STEPS


def test_a_fault_that_does_not_recur_still_makes_its_layer_exact(world):
    world.add("sage", 3)
    world.generate()
    world.faults["sage"] = where(lambda step, layer: len(world.calls["sage"]) == 23, with_nan)
    world.assert_right(world.generate())
    assert "1 layer stays exact" in world.text


@pytest.mark.parametrize("has_controlnet", [False, True])
def test_a_pass_is_never_made_twice_under_a_cache_node_or_a_controlnet(world, has_controlnet):
    world.add("sage", 3)
    world.faults["sage"] = where(lambda step, layer: step > 14, with_nan)
    model = Patcher()
    if has_controlnet:
        model.control = {"output": []}
    else:
        model.add_wrapper_with_key("diffusion_model", "easycache", print)
    latent = world.generate(model=model)
    assert world.forwards == STEPS
    world.assert_right(latent)


def test_a_models_own_nan_is_not_blamed_on_the_kernel(world):
    world.add("sage", 3)
    world.generate()
    attend = world.attend
    world.attend = lambda x, options: attend(x * torch.nan if options["step"] == 5 else x, options)
    assert world.generate().isnan().all() and "exact" not in world.text and world.forwards == STEPS + 1


@pytest.mark.parametrize(
    ("spoil", "words", "is_for_good"),
    [
        (raising(RuntimeError("no kernel image")), "no kernel image", True),
        (lambda out: out[:, :1], "of shape", True),
        (lambda out: None, "NoneType", True),
        (raising(torch.OutOfMemoryError("CUDA out of memory")), "out of memory", False),
        (raising(RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED")), "out of memory", False),
    ],
)
def test_a_kernel_that_raises_is_dropped(world, spoil, words, is_for_good):
    world.add("sage", 3)
    world.faults["sage"] = where(lambda step, layer: step >= 15, spoil)
    world.assert_right(world.generate())
    assert "Left out sage" in world.text and words in world.text and max(world.calls["sage"]) == (15, 0)
    world.generate()
    assert bool(world.calls["sage"]) != is_for_good


def test_a_kernel_that_fails_its_trial_is_never_used(world):
    world.add("cudnn", 6, "exact")
    world.add("sage", 3)
    world.faults["sage"] = where(lambda step, layer: True, with_nan)
    world.assert_right(world.generate())
    assert world.calls["sage"] == [(0, 0)] and "black frames" in world.text and "of 80 tokens: cudnn" in world.text


@pytest.mark.parametrize("first_step", [0, 15], ids=["in its trial", "later"])
def test_a_kernel_that_faults_the_card_is_never_tried_again(world, monkeypatch, first_step):
    def fault(out):
        monkeypatch.setattr(CpuDevice, "synchronize", raising(RuntimeError("CUDA error: an illegal memory access")))
        raise RuntimeError("CUDA error")

    synchronize = CpuDevice.synchronize
    world.add("sage", 3)
    world.faults["sage"] = where(lambda step, layer: step >= first_step, fault)
    with pytest.raises(RuntimeError, match=r"using sage, which it will not use again\. Restart ComfyUI"):
        world.generate()
    monkeypatch.setattr(CpuDevice, "synchronize", synchronize)
    world.restart()
    world.generate()
    assert not world.calls["sage"] and "To try it again, delete" in world.text
    next(world.folder.rglob("faulted-*")).unlink()
    world.faults.clear()
    world.generate()
    assert "of 80 tokens: sage" in world.text


def test_a_screening_that_could_not_be_made_is_tried_again_after_a_restart(world, monkeypatch):
    def fail(*arguments):
        world.screened.append("attempt")
        raise CannotMeasureError("torch could not start.")

    world.add("sage", 3)
    monkeypatch.setattr(machine, "screen_kernels", fail)
    world.generate()
    world.generate()
    assert world.screened == ["attempt"] and not world.calls["sage"] and "torch could not start" in world.text
    monkeypatch.setattr(machine, "screen_kernels", world.screen)
    world.restart()
    world.generate()
    assert "of 80 tokens: sage" in world.text


def test_trials_that_do_not_fit_are_left_out(world, monkeypatch):
    world.add("lean", 5)
    world.add("hungry", 3, memory_in_outputs=1000.0)
    monkeypatch.setattr(Patcher, "free_bytes", 100 * 2**20)
    world.generate()
    assert list(world.calls) == ["attention_pytorch"] and "too little free memory" in world.text
    monkeypatch.setattr(Patcher, "free_bytes", 200 * 2**20)
    world.generate()
    assert not world.calls["hungry"] and "Left out hungry: it needs about" in world.text and world.calls["lean"]
    monkeypatch.setattr(Patcher, "free_bytes", 1000)
    world.generate()
    assert not world.calls["lean"] and "out of memory for it in this generation" in world.text


@pytest.mark.parametrize(("tokens", "takes_sage"), [(90_000, True), (110_000, False)])
def test_offsets_past_two_to_the_31_go_only_to_kernels_known_to_take_them(world, tokens, takes_sage):
    world.add("sage", 3)
    world.add("kitchen", 5, takes_long_offsets=True)
    here = machine.Machine(torch.device("cpu"), world.folder, machine.KernelChoice())
    here.screen(["sage", "kitchen"], ["bf16"], None)
    views = torch.empty(1, tokens, 3 * 56 * 128, dtype=torch.bfloat16, device="meta").chunk(3, dim=2)
    site = Site(here, "balanced", world.default, AttentionCall((*views, 56), {}))
    assert "kitchen" in site.backends and ("sage" in site.backends) == takes_sage


@pytest.mark.parametrize(
    "damage", [lambda data: data[:50], lambda data: data.replace(b"sage", b"sagf"), lambda data: b"[]"]
)
def test_a_damaged_cache_costs_a_new_tuning(world, damage):
    world.add("sage", 3)
    world.generate()
    (path,) = world.folder.rglob("tunings-*")
    path.write_bytes(damage(path.read_bytes()))
    world.restart()
    world.assert_right(world.generate())
    assert "did the tuning" in world.text and "of 80 tokens: sage" in world.text


def test_a_folder_that_cannot_be_written_is_named(world):
    world.add("sage", 3)
    (world.folder / "user").write_text("")
    world.assert_right(world.generate())
    assert "could not be saved" in world.text and "of 80 tokens: sage" in world.text


def test_masks_scales_grouped_heads_and_containers_are_kept(world):
    world.add("sage", 3)
    left_full = []

    def attend(x, options):
        function, keys = world.server.module.optimized_attention, x[:, :50, :64].contiguous()
        mask = (torch.arange(50) < 20).expand(1, 80, 50)
        x = function(x, keys, keys.flip(2), 2, mask=mask, scale=0.9, enable_gqa=True)
        containers = [Container(x.view(1, 80, 2, 64).transpose(1, 2)) for _ in range(3)]
        x = function(*containers, 2, skip_reshape=True, skip_output_reshape=True, transformer_options=options)
        left_full.extend(container for container in containers if container.tensor is not None)
        return x.transpose(1, 2).flatten(2)

    world.attend = attend
    world.generate()
    world.assert_right(world.generate())
    assert len(world.calls["sage"]) == 2 * STEPS * LAYERS and not left_full


@pytest.mark.parametrize(
    ("arguments", "served_by", "words"),
    [
        ({"low_precision_attention": False}, "cudnn", ""),
        ({"attn_precision": torch.float32}, "cudnn", ""),
        ({"is_causal": False}, "attention_pytorch", "unusual"),
        ({"preferred_attention": types.SimpleNamespace(function=None)}, "sage", ""),
        ({"preferred_attention": types.SimpleNamespace(function=plain)}, None, "the checkpoint names their kernel"),
    ],
)
def test_what_a_model_asks_for_holds(world, arguments, served_by, words):
    world.add("cudnn", 6, "exact")
    world.add("sage", 3)
    world.attend = lambda x, options: world.server.module.optimized_attention(x, x, x, 2, **arguments)
    world.generate()
    world.generate()
    assert next(iter(world.calls), None) == served_by and len(world.calls) <= 1 and words in world.text


def test_another_nodes_override_still_runs(world):
    world.add("sage", 3)
    model = Patcher()
    options = model.model_options["transformer_options"]
    options[OVERRIDE] = lambda function, *args, **kwargs: 0.5 * function(*args, **kwargs)
    world.generate(model=model)
    latent = world.generate(model=model)
    assert list(world.calls) == ["sage"] and torch.allclose(latent, world.generate(None, model), atol=0.02)
    options[OVERRIDE] = lambda function, *args, **kwargs: plain(*args, **kwargs)
    world.generate(model=model)
    assert not world.calls and "another node chooses" in world.text


@pytest.mark.parametrize("quality", ["exact", "balanced"])
def test_the_kernel_of_a_startup_flag_is_watched_and_bound_by_quality(world, quality):
    world.server.module.optimized_attention = world.comfy_function("attention_sage", 3)
    world.faults["attention_sage"] = where(lambda step, layer: layer == 2 and step > 5, with_nan)
    world.assert_right(world.generate(quality))
    if quality == "exact":
        assert not world.calls["attention_sage"] and "quality exact does not allow" in world.text
    else:
        assert (19, 3) in world.calls["attention_sage"] and "1 layer stays exact" in world.text


@pytest.mark.parametrize("quality", ["balanced", "fast"])
def test_sparse_kernels_serve_only_fast_late_steps_and_layers_within_the_budget(world, monkeypatch, quality):
    monkeypatch.setattr("attnbench.nodes.auto.call_site.can_be_sparse", lambda case: True)
    world.add("sage", 4)
    world.add("sol", 9, sparse_ms=1)
    world.faults["sol"] = where(lambda step, layer: layer == 0 or (layer, step) == (2, 17), lambda out: out * 1.15)
    world.assert_right(world.generate(quality))
    world.generate(quality)
    sparse = [(step, layer) for step in range(4, STEPS) for layer in (1, 3)] if quality == "fast" else []
    assert world.calls["sol"] == sparse and len(world.calls["sage"]) == STEPS * LAYERS - len(sparse)
    assert ("2 layers stay dense" in world.text) == (quality == "fast")


@pytest.mark.parametrize(
    ("failing", "lines"),
    [(4, ["4 layers of 80 tokens: sage"]), (1, ["1 layer of 80 tokens: sage", "3 layers of 80 tokens: sol"])],
)
def test_the_message_names_the_kernel_that_really_serves_each_layer(world, monkeypatch, failing, lines):
    monkeypatch.setattr("attnbench.nodes.auto.call_site.can_be_sparse", lambda case: True)
    world.add("sage", 4)
    world.add("sol", 9, sparse_ms=1)
    world.generate("fast")
    world.faults["sol"] = where(lambda step, layer: layer < failing, lambda out: out * 1.5)
    world.generate("fast")
    assert [line[2:].split(",")[0] for line in world.text.splitlines() if line.startswith("- ")] == lines
    assert ("sparse steps" in world.text) == (failing < LAYERS)


def test_a_gain_that_was_measured_before_layers_failed_is_not_claimed(world):
    world.add("sage", 3)
    world.generate()
    world.faults["sage"] = where(lambda step, layer: layer > 0, with_nan)
    world.generate()
    world.generate()
    assert "0.0520 s/it before, 0.0470 s/it after" in world.text


def test_cancel_is_obeyed_between_trials_and_costs_no_kernel(world):
    world.add("cudnn", 6, "exact")
    world.add("sage", 3)
    world.faults["cudnn"] = lambda out, step, layer: setattr(world.server, "is_cancelled", True) or out
    with pytest.raises(InterruptProcessingException):
        world.generate()
    assert not world.calls["sage"] and world.server.module.optimized_attention is world.default
    world.server.is_cancelled, world.faults = False, {}
    world.generate()
    assert "of 80 tokens: sage" in world.text and "Left out" not in world.text


@pytest.mark.parametrize("capture_first", [True, False])
def test_capture_and_two_auto_nodes_work_together_in_any_order(world, capture_first):
    world.add("sage", 3)
    model = AttentionAuto().apply(Patcher(), "exact")[0]
    nodes = [lambda m: AttentionCapture().capture(m)[0], lambda m: AttentionAuto().apply(m, "balanced", "9")[0]]
    for add in nodes if capture_first else reversed(nodes):
        model = add(model)
    world.generate(None, model)
    generation, _ = read_replay(list(world.folder.rglob("capture-*")))
    assert generation.cases[0].calls == STEPS * LAYERS and generation.seen.attention == "other"
    assert "of 80 tokens: sage" in world.text and world.server.module.optimized_attention is world.default


def test_a_compiled_model_and_one_without_attention_are_left_alone(world):
    world.add("sage", 3)
    model = Patcher()
    model.add_wrapper_with_key("apply_model", "torch.compile", lambda executor, *args: executor(*args))
    world.generate(model=model)
    assert "compiled" in world.text and not world.screened
    world.attend = lambda x, options: x
    world.generate()
    assert "saw no attention call" in world.text


def test_a_kernel_that_changes_its_inputs_gets_copies(world):
    world.add("sage", 3, may_change_inputs=True)
    bind = world.backends["sage"].bind

    def bind_spoiling(*arguments):
        attend = bind(*arguments).attend
        return BoundKernel(lambda operands: (attend(operands), operands.q.zero_())[0])

    world.backends["sage"] = dataclasses.replace(world.backends["sage"], bind=bind_spoiling)
    world.assert_right(world.generate())
    assert "of 80 tokens: sage" in world.text
