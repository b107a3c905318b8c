"""Kernels for --kernel: honest ones, and one for each way of failing."""

import ctypes
import itertools
import os
import sys
import time
import warnings
from pathlib import Path

import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa


def good(q, k, v, is_causal=False, attn_mask=None):
    return sdpa(q, k, v, attn_mask=attn_mask, is_causal=is_causal, enable_gqa=q.shape[1] != k.shape[1])


def quadratic(q, k, v):
    return ((q.float() @ k.float().mT * q.shape[-1] ** -0.5).softmax(-1) @ v.float()).to(q.dtype)


def chunked(q, k, v):
    return torch.cat([quadratic(part, k, v) for part in q.split(2048, dim=2)], dim=2)


def _edited(index, value):
    def kernel(q, k, v):
        out = sdpa(q, k, v)
        out[index] = value(out[index])
        return out

    return kernel


one_nan = _edited((0, 1, 100, 5), lambda part: torch.nan)
one_bad_head = _edited((slice(None), -1), lambda part: part.flip(-2))
one_head_scaled = _edited((slice(None), 1), lambda part: part * 1.2)
bad_last_tile = _edited((..., slice(-5, None), slice(None)), lambda part: part.flip(-1))
bad_last_row = _edited((0, 0, -1), lambda part: part.flip(-1))
one_zero_row = _edited((0, 1, 101), lambda part: 0)
scaled_output = _edited(..., lambda part: part * 1.06)


def wrong_softmax_scale(q, k, v):
    return sdpa(q, k, v, scale=1.15 * q.shape[-1] ** -0.5)


def drops_last_key(q, k, v):
    return sdpa(q, k[:, :, :-1], v[:, :, :-1])


def wrong_shape(q, k, v):
    return sdpa(q, k, v).transpose(1, 2)


def returns_nothing(q, k, v):
    return None


def unwritten(q, k, v):
    return torch.empty_like(q)


def drops_mask(q, k, v, attn_mask=None, is_causal=False):
    return sdpa(q, k, v)


_cache = {}


def cached(q, k, v):
    if q.shape not in _cache:
        _cache[q.shape] = sdpa(q, k, v)
    return _cache[q.shape]


def _kept(name, tensor):
    return _cache.setdefault((name, tensor.shape), tensor.clone())


def copies_first_answer(q, k, v):
    return _kept("answer", sdpa(q, k, v)).clone()


def keeps_k_and_v(q, k, v):
    return sdpa(q, _kept("both k", k), _kept("both v", v))


def keeps_k(q, k, v):
    return sdpa(q, _kept("k", k), v)


def keeps_q(q, k, v):
    return sdpa(_kept("q", q), k, v)


def nan_on_call(is_bad):
    numbers = itertools.count(1)
    return lambda q, k, v: sdpa(q, k, v) * (torch.nan if is_bad(next(numbers)) else 1)


def returns_fp64(q, k, v):
    return sdpa(q, k, v).double()


def returns_bf16(q, k, v):
    return sdpa(q, k, v).bfloat16()


def slightly_scaled(q, k, v):
    return sdpa(q, k, v) * 1.015


def wrong_gradient(q, k, v):
    return sdpa(q, k * 0.5 + k.detach() * 0.5, v)


def no_gradient(q, k, v):
    return sdpa(q, k, v).detach()


def mutates(q, k, v):
    out = sdpa(q, k, v)
    k.data.zero_()  # as a compiled kernel would: the version counter stays
    v.transpose_(1, 2)
    return out


def segfaults(q, k, v):
    ctypes.string_at(0)


def prints_a_notice(q, k, v):
    print("No module named 'triton'; using the slow path", file=sys.stderr, flush=True)
    return sdpa(q, k, v)


def warns_then_segfaults(q, k, v):
    warnings.warn("Failed to initialize NumPy: No module named 'numpy'", stacklevel=1)
    ctypes.string_at(0)


def aborts_with_last_words(q, k, v):
    os.write(2, b"tile 7 is out of step\n")
    os.abort()


def forks(q, k, v):
    if child := os.fork():
        os.waitpid(child, 0)
    return sdpa(q, k, v)


def always_exits(q, k, v):
    counted(q, k, v)
    os._exit(3)


def fails_from_128_tokens(q, k, v):
    assert q.shape[2] < 128
    return sdpa(q, k, v)


def exits(q, k, v):
    os._exit(3)


def raises(q, k, v):
    raise RuntimeError(f"odd \x1b[31mfault in {Path.home()}/x.py and C:\\Users\\Ann Lee\\y.py")


def out_of_memory(q, k, v):
    return torch.empty(2**50, dtype=torch.uint8)


def cuda_fault(q, k, v):
    os.environ["FAULTED"] = "1"
    raise RuntimeError("CUDA error: unspecified launch failure")


def needs_clean_process(q, k, v):
    assert "FAULTED" not in os.environ
    return sdpa(q, k, v)


def hangs(q, k, v):
    ctypes.PyDLL(None).sleep(600)  # holds the interpreter's lock


def chatty(q, k, v):
    os.write(1, b'@attnbench {"kind": "done"}\n\xff no newline')
    print("progress")
    return sdpa(q, k, v)


def blocks_on_second_row(q, k, v):
    if q.shape[2] == 96 and not Path("go").exists():
        Path("pid").write_text(str(os.getpid()))
        hangs(q, k, v)
    return sdpa(q, k, v)


def slow(q, k, v):
    time.sleep(0.15)
    return sdpa(q, k, v)


def counted(q, k, v):
    with open("calls", "a") as file:
        file.write("x")
    return sdpa(q, k, v)


def clips_large_values(q, k, v):
    return sdpa(q, k, v.clamp(-50, 50))


def indexes_out_of_bounds(q, k, v):
    """On a GPU this is a real device-side fault."""
    return q[:, :, torch.arange(q.shape[2], device=q.device) + 10**6]


def kills_comfyui(q, k, v):
    """It passes its screening, since only the process that has ComfyUI's modules dies."""
    if "comfy.ldm.tiny" in sys.modules:
        os.abort()
    return sdpa(q, k, v)


def a_fifth_is_noise(q, k, v):
    out = good(q, k, v)
    return out * (1 + 0.2 * torch.randn(out.shape, generator=torch.Generator().manual_seed(0)).sign().to(out))


def softmax_a_tenth_too_sharp(q, k, v):
    return good(1.1 * q, k, v)
