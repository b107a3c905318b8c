"""A stand-in for ComfyUI in which kernels spend time on a virtual clock, and fail where a test says."""

import collections
import functools
import re
import sys

import torch

from attnbench.catalogue.kernels.record import Backend, BoundKernel, Limits, Package
from attnbench.nodes import interception
from attnbench.nodes.auto import machine, node
from attnbench.nodes.auto.node import AttentionAuto
from attnbench.nodes.auto.screening import Screening
from stand_in_comfyui import Patcher, comfy_function, install_comfyui, plain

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
        interception._modules_with_attention.cache_clear()

    def screen(self, setup, backends, dtype, last_calls, while_waiting):
        self.screened += [backend.key for backend in backends]
        return {backend.key: Screening(["self", "cross", "masked"]) for backend in backends}

    def spend(self, key, ms, out):
        self.now += ms / 1000
        self.calls[key].append(self.place)
        fault = self.faults.get(key)
        return fault(out, *self.place) if fault else out

    def comfy_function(self, name, ms=None):
        return comfy_function(name, lambda out: self.spend(name, ms or self.default_ms, out))

    def add(self, key, ms, precision="8-bit", **fields):
        def bind(module, case, style):
            def attend(o):
                out = plain(o.q, o.k, o.v, 0, o.mask, None, True, True, scale=case.softmax_scale)
                return self.spend(key, ms, out if precision == "exact" else out.bfloat16().float())

            return BoundKernel(attend)

        anywhere = (lambda card: None, bind, "", lambda card: True, Limits(True, mask=True))
        self.backends[key] = Backend(key, key, Package(key), precision, *anywhere, **fields)

    def attend(self, x, options):
        return self.server.module.optimized_attention(x, x.flip(1), x.flip(2), 2, transformer_options=options)

    def forward(self, x, options):
        self.forwards += 1
        for layer in range(LAYERS):
            self.place = options["step"], layer
            self.now += 0.005
            x = (x + self.attend(x, options)).tanh()
        return x

    def generate(self, quality="balanced", model=None, steps=STEPS, max_error=6.0, **sampling):
        self.calls.clear()
        self.forwards, began = 0, self.now
        patched = (
            AttentionAuto().apply(model or Patcher(), quality, "9", max_error)[0] if quality else model or Patcher()
        )
        latent = patched.sample(self.forward, steps, **sampling)
        self.seconds, self.text = self.now - began, self.server.shown.get("9")
        assert sys.modules["comfy.ldm.modules.attention"].optimized_attention is self.default
        return latent

    @property
    def said_gain(self):
        found = re.search(r"(\d+)% quicker", self.text)
        return found and int(found[1]) / 100

    def without_the_node(self, **sampling):
        """Return that latent and its seconds, and leave the record of the last generation as it is."""
        kept = {name: getattr(self, name) for name in ("faults", "calls", "text", "forwards", "seconds")}
        self.faults, self.calls = {}, collections.defaultdict(list)
        outcome = self.generate(None, **sampling), self.seconds
        vars(self).update(kept)
        return outcome

    def assert_right(self, latent, **sampling):
        assert torch.allclose(latent, self.without_the_node(**sampling)[0], atol=0.02)


def where(condition, spoil):
    return lambda out, step, layer: spoil(out) if condition(step, layer) else out


def with_nan(out):
    out[(0,) * out.ndim] = torch.nan
    return out


def raising(error):
    def spoil(out):
        raise error

    return spoil
