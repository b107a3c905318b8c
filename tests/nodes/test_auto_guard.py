"""Attention Auto never costs a generation: bad outputs, errors and a full card."""

import dataclasses
import gc
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from attnbench.catalogue.kernels.record import BoundKernel
from attnbench.measure.device import CpuDevice
from attnbench.nodes.auto import call_site, machine
from attnbench.nodes.auto.call_site import Offer, Site
from attnbench.nodes.auto.row_layout import RowLayout
from attnbench.nodes.describe import AttentionCall
from auto_world import LAYERS, STEPS, raising, where, with_nan
from stand_in_comfyui import Patcher


@pytest.mark.parametrize(
    ("spoil", "first_step", "words"),
    [
        (with_nan, 0, "NaN"),
        (with_nan, 13, "NaN"),
        (lambda out: out * 1.3, 0, "error was 30%"),
        (torch.neg, 10, "above the limit"),
        (torch.zeros_like, 13, "error was 100%"),
    ],
)
def test_a_failing_layer_is_done_again_and_stays_exact(world, spoil, first_step, words):
    world.add("sage", 3)
    world.generate()
    world.faults["sage"] = where(lambda step, layer: layer in (1, 3) and step >= first_step, spoil)
    latent = world.generate()
    assert world.forwards > STEPS and "started again" in world.text
    if spoil is with_nan:  # a finite fault can pass until its layer's turn comes
        world.assert_right(latent)
    assert "2 layers stay exact" in world.text and words in world.text
    world.restart()
    world.assert_right(world.generate())
    assert {layer for _, layer in world.calls["sage"]} == {0, 2} and world.forwards == STEPS


def test_the_tuning_generation_compares_every_layer_before_the_model_sees_it(world):
    world.add("sage", 3)
    world.faults["sage"] = where(lambda step, layer: layer == 2, lambda out: out * 1.3)
    world.assert_right(world.generate())
    assert "1 layer stays exact" in world.text and "started again" not in world.text


def test_a_hard_first_layer_costs_the_kernel_only_that_layer(world):
    world.add("sage", 3)
    world.faults["sage"] = where(lambda step, layer: layer == 0, lambda out: out * 1.15)
    world.assert_right(world.generate())
    assert "3 layers of 80 tokens: sage" in world.text and "1 layer stays exact" in world.text


def test_a_node_that_catches_errors_cannot_hide_a_late_fault(world):
    world.add("sage", 3)

    def forgiving(apply, x, *arguments):
        try:
            return apply(x, *arguments)
        except Exception:
            return x

    world.generate()
    world.faults["sage"] = where(lambda step, layer: (step, layer) == (1, 1), with_nan)
    forward = world.forward
    world.forward = lambda x, options: setattr(world, "now", world.now + 1) or forward(x, options)
    world.assert_right(world.generate(run_step=forgiving))


def test_short_samplings_take_turns_in_comparing_their_layers(world):
    world.add("sage", 3)
    world.generate(steps=2)
    world.faults["sage"] = where(lambda step, layer: True, lambda out: out * 1.3)
    for _ in range(4):
        world.generate(steps=2)
    assert "4 layers stay exact" in world.text


def test_a_fault_that_does_not_recur_still_makes_its_layer_exact(world):
    world.add("sage", 3)
    world.generate()
    world.faults["sage"] = where(lambda step, layer: len(world.calls["sage"]) == 23, with_nan)
    world.assert_right(world.generate())
    assert "1 layer stays exact" in world.text


@pytest.mark.parametrize("keeper", ["the model", "a node before ours"])
def test_no_cache_keeps_a_bad_pass(world, keeper):
    world.add("sage", 3)
    model, forward, node_cache = Patcher(), world.forward, {}
    cache = model.model.cache if keeper == "the model" else node_cache
    model.add_wrapper_with_key("outer_sample", "cache", lambda executor, *args: node_cache.clear() or executor(*args))
    world.forward = lambda x, options: (out := forward(x, options)) + cache.setdefault("prefix", out) / 8
    world.generate(model=model)
    world.faults["sage"] = where(lambda step, layer: (step, layer) == (0, 1), with_nan)
    world.assert_right(world.generate(model=model), model=model)
    assert world.server.clean_ups == 1 and "1 layer stays exact" in world.text


@pytest.mark.parametrize("has_controlnet", [False, True])
def test_a_pass_is_never_made_twice_under_a_cache_node_or_a_controlnet(world, has_controlnet):
    world.add("sage", 3)
    model = Patcher()
    if has_controlnet:
        model.control = {"output": []}
    else:
        model.add_wrapper_with_key("diffusion_model", "easycache", print)
    world.generate(model=model, steps=4)
    assert world.forwards == 4 and "tokens: sage" in world.text


def test_a_models_own_nan_is_not_blamed_on_the_kernel(world):
    world.add("sage", 3)
    world.generate()
    attend = world.attend
    world.attend = lambda x, options: attend(x * torch.nan if options["step"] == 5 else x, options)
    assert world.generate().isnan().all() and "stay" not in world.text


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (raising(RuntimeError("no kernel image")), "no kernel image"),
        (lambda out: out[:, :1], "of shape"),
        (lambda out: None, "NoneType"),
        (raising(torch.OutOfMemoryError("CUDA out of memory")), "out of memory"),
        (raising(RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED")), "out of memory"),
    ],
)
def test_a_kernel_that_raises_is_dropped_for_that_generation(world, spoil, words):
    world.add("sage", 3)
    world.generate()
    world.faults["sage"] = where(lambda step, layer: step >= 15, spoil)
    world.assert_right(world.generate())
    assert "Left out sage" in world.text and words in world.text and max(world.calls["sage"]) == (15, 0)
    assert world.said_gain is None
    world.faults.clear()
    world.generate()
    assert list(world.calls) == ["sage"]


def test_a_kernel_that_fails_its_trial_is_never_used(world):
    world.add("cudnn", 6, "exact")
    world.add("sage", 3)
    world.faults["sage"] = where(lambda step, layer: True, with_nan)
    world.assert_right(world.generate())
    assert world.calls["sage"] == [(0, 0)] and "black frames" in world.text and "of 80 tokens: cudnn" in world.text


@pytest.mark.parametrize("first_step", [0, 2], ids=["in its trial", "later"])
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


@pytest.fixture
def hungry(world, monkeypatch):
    """Its scratch memory is twice what is allowed on a full card, and there is room only for that."""
    monkeypatch.setattr(call_site, "_SMALL_BYTES", 0)
    world.add("sage", 1, memory_in_outputs=2.0)
    world.heads = set()
    world.faults["sage"] = lambda out, step, layer: world.heads.add(out.shape[1]) or out
    return world


@pytest.mark.parametrize(("free_gib", "heads"), [(3.3, 40), (2.7, 8), (0.5, 8)])
def test_wans_heads_go_in_groups_unless_there_is_room_to_spare(world, free_gib, heads):
    world.add("sage", 3, memory_in_outputs=4.5)
    here = machine.Machine(torch.device("cpu"), world.folder, machine.KernelChoice())
    offer = Offer(here, "balanced", here.prepare(["sage"], "fp16", print), "", lambda: free_gib * 2**30)
    q = torch.empty(1, 32760, 40 * 128, dtype=torch.float16, device="meta")
    site = Site(offer, world.default, call := AttentionCall((q, q, q, 40), {}), RowLayout())
    world.faults["sage"], world.place = lambda out, *place: out.half(), (0, 0)
    assert site.attend("sage", call).shape == (1, 40, 32760, 128) and len(world.calls["sage"]) == 40 // heads


def test_a_full_card_gets_groups_of_heads_and_the_same_picture(hungry, monkeypatch):
    monkeypatch.setattr(Patcher, "free_bytes", 2**20)
    hungry.generate()
    lean = hungry.generate()
    assert hungry.heads == {1} and "sage, 1 head at a time to save memory" in hungry.text
    monkeypatch.setattr(Patcher, "free_bytes", 2**34)
    assert torch.equal(hungry.generate(), lean) and hungry.heads == {1, 2}


def test_a_gain_that_was_measured_with_room_is_not_claimed_on_a_full_card(hungry, monkeypatch):
    hungry.generate()
    monkeypatch.setattr(Patcher, "free_bytes", 2**20)
    hungry.generate()
    assert hungry.said_gain is None and "1 head at a time" in hungry.text


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("Allocation on device"), RuntimeError("VRAM grow failed: 7")])
def test_where_groups_are_not_enough_memory_is_given_back_at_that_size_only(hungry, monkeypatch, error):
    monkeypatch.setattr(Patcher, "free_bytes", 2**20)
    returns, attend = [], hungry.attend
    monkeypatch.setattr(machine.Machine, "give_memory_back", lambda self: returns.append(hungry.place))
    for tokens in (80, 160):
        hungry.generate(tokens=tokens)
    returns.clear()

    def fail_unless_given_back(x, options):
        out = attend(x, options)
        return out if hungry.place in returns else raising(error)(out)

    hungry.attend = fail_unless_given_back
    hungry.generate()
    assert len(returns) == STEPS * LAYERS and "tokens: sage" in hungry.text and hungry.said_gain is None
    hungry.attend = attend
    hungry.generate(tokens=160)
    assert len(returns) == STEPS * LAYERS and hungry.said_gain


@pytest.mark.parametrize("mask_heads", [1, 4])
def test_groups_keep_masks_and_shared_keys(hungry, monkeypatch, mask_heads):
    monkeypatch.setattr(Patcher, "free_bytes", 2**20)
    mask = torch.rand(1, mask_heads, 80, 80, generator=torch.Generator().manual_seed(0)) < 0.3

    def attend(x, options):
        keys = x[:, :, :64].contiguous()
        return hungry.server.module.optimized_attention(x, keys, keys.flip(2), 4, mask=mask, enable_gqa=True)

    hungry.attend = attend
    hungry.assert_right(hungry.generate())
    assert hungry.heads == {2} and "tokens: sage" in hungry.text and "stay" not in hungry.text


@pytest.mark.parametrize("where_it_fails", ["the kernel", "the model's next layer"])
def test_memory_that_only_looks_free_costs_no_generation(hungry, where_it_fails):
    attend, note = hungry.attend, hungry.faults["sage"]

    def fail_if_whole(out):
        if 2 in hungry.heads:
            hungry.heads.clear()
            raise torch.OutOfMemoryError("Allocation on device")
        return out

    if where_it_fails == "the kernel":
        hungry.faults["sage"] = lambda *arguments: fail_if_whole(note(*arguments))
    else:
        hungry.attend = lambda x, options: fail_if_whole(attend(x, options))
    hungry.assert_right(hungry.generate())
    assert "1 head at a time" in hungry.text and hungry.server.clean_ups == (where_it_fails != "the kernel")


@pytest.mark.parametrize(
    ("error", "words"),
    [(torch.OutOfMemoryError("Allocation on device"), "ran out of memory"), (RuntimeError("compile error"), "compile")],
)
def test_what_fails_only_with_the_node_is_made_without_it(world, error, words):
    world.add("sage", 3)
    attend = world.attend

    def fail_if_hooked(x, options):
        if world.server.module.optimized_attention is not world.default:
            raise error
        return attend(x, options)

    world.attend = fail_if_hooked
    assert torch.equal(world.generate(), world.without_the_node()[0]) and words in world.text
    world.generate()
    assert world.forwards == STEPS and "steps aside" in world.text


def test_an_error_that_is_not_ours_reaches_the_user_and_changes_nothing(world):
    world.add("sage", 3)
    attend, world.attend = world.attend, lambda x, options: raising(torch.OutOfMemoryError("too large"))(x)
    with pytest.raises(torch.OutOfMemoryError, match="too large"):
        world.generate()
    world.attend = attend
    world.generate()
    assert "of 80 tokens: sage" in world.text


def test_a_choice_made_without_room_for_a_trial_is_not_kept(world):
    world.add("sage", 3)
    world.faults["sage"] = where(lambda step, layer: True, raising(torch.OutOfMemoryError("out of memory")))
    world.generate()
    assert "too little free memory" in world.text
    world.faults.clear()
    world.restart()
    world.generate()
    assert "of 80 tokens: sage" in world.text


def test_it_runs_the_generation_when_it_cannot_start(world, monkeypatch):
    monkeypatch.setattr(machine, "tool_record", lambda: 1 / 0)
    assert torch.equal(world.generate(), world.without_the_node()[0]) and "could not start" in world.text


class Allocations(TorchDispatchMode):
    """It notes the tensors that are made while the memory compiler records."""

    def __init__(self, compiler):
        super().__init__()
        self.compiler, self.made = compiler, []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        out = function(*args, **kwargs or {})
        given = {one.untyped_storage().data_ptr() for one in (*args, *(kwargs or {}).values()) if torch.is_tensor(one)}
        if torch.is_tensor(out) and out.untyped_storage().data_ptr() not in given and not self.compiler.pauses:
            self.made.append((function, weakref.ref(out.untyped_storage())))
        return out


def test_under_the_memory_compiler_blocks_allocate_alike_and_keep_nothing(world):
    world.add("sage", 3)
    attend, blocks, kept = world.attend, set(), []

    def block(x, options):
        with Allocations(world.server.compiler) as allocations:
            out = attend(x, options)
        own = out.untyped_storage()
        kept.extend(function for function, made in allocations.made if made() is not None and made() is not own)
        blocks.add(tuple(function for function, _ in allocations.made))
        return out

    world.attend = block
    world.generate()
    assert len(blocks) == 2 and not kept  # the default's and the kernel's, with no trace of trials or checks


def test_an_unloaded_model_is_freed_at_once(world):
    world.add("sage", 3)
    gc.disable()
    try:
        for _ in ("tuning", "later"):
            model = Patcher()
            model.model.weights = torch.zeros(1)
            weights = weakref.ref(model.model.weights)
            world.generate(model=model)
            del model
            assert weights() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(("tokens", "takes_sage"), [(90_000, True), (110_000, False)])
def test_offsets_past_two_to_the_31_go_only_to_kernels_known_to_take_them(world, tokens, takes_sage):
    world.add("sage", 3)
    world.add("kitchen", 5, takes_long_offsets=True)
    here = machine.Machine(torch.device("cpu"), world.folder, machine.KernelChoice())
    offer = Offer(here, "balanced", here.prepare(["sage", "kitchen"], "bf16", print), "", lambda: 0)
    views = torch.empty(1, tokens, 3 * 56 * 128, dtype=torch.bfloat16, device="meta").chunk(3, dim=2)
    site = Site(offer, world.default, AttentionCall((*views, 56), {}), RowLayout())
    assert "kitchen" in site.backends and ("sage" in site.backends) == takes_sage


def test_a_kernel_that_changes_its_inputs_gets_copies(world):
    world.add("sage", 3, may_change_inputs=True)
    bind = world.backends["sage"].bind

    def bind_spoiling(*arguments):
        attend = bind(*arguments).attend
        return BoundKernel(lambda operands: (attend(operands), operands.q.zero_())[0])

    world.backends["sage"] = dataclasses.replace(world.backends["sage"], bind=bind_spoiling)
    world.assert_right(world.generate())
    assert "of 80 tokens: sage" in world.text
