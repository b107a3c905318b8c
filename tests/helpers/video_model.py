"""A video model for the stand-in ComfyUI, and kernels whose error a test sets for each layer."""

import functools
import types

import torch

from attnbench.catalogue.kernels.record import Backend, BoundKernel, Limits, Package
from stand_in_comfyui import plain

SHAPE, PICTURE = (1, 32, 4, 16, 24), 4 * 8 * 12
DEGREES = {"mild": (2.0, 0.1), "hard": (1.0, 0.2)}  # the time of a call in ms, and its error


def with_noise(out, error, rows=slice(None)):
    """The noise depends on the output alone, so equal calls give equal results."""
    part = out[:, :, rows]
    noise = torch.randn(part.shape, generator=torch.Generator().manual_seed(int(1e4 * out.abs().max())))
    out[:, :, rows] += error * noise * part.square().mean().sqrt()
    return out


def add_sparse(world, key="sol", degrees=DEGREES, named=None):
    """`world.hardness` scales its error by step and layer. `world.exact_rows` gets each call's first keys."""
    world.hardness, world.exact_rows = lambda step, layer: 1.0, []

    def attend(ms, error, o, exact_rows):
        world.exact_rows.append(o.k[:, :, :exact_rows])
        out = plain(o.q, o.k, o.v, 0, None, None, True, True)
        return world.spend(key, ms, with_noise(out, error * world.hardness(*world.place), slice(exact_rows, None)))

    bound = BoundKernel(None, at_degree={name: functools.partial(attend, *own) for name, own in degrees.items()})
    anywhere = (lambda card: None, lambda *_: bound, "", lambda card: True, Limits(True))
    named = tuple(degrees if named is None else named)
    world.backends[key] = Backend(key, key, Package(key), "8-bit", *anywhere, density=0.1, degrees=named)


def h3_layout(**rows):
    stops = torch.tensor([*rows.values(), PICTURE]).cumsum(0).tolist()
    segments = list(zip([0, *stops[:-1]], stops, [*rows, "video"], strict=True))
    return types.SimpleNamespace(seq_len=stops[-1], segments=segments)


class VideoModel:
    """A layer's gate is how much of its attention reaches the output. It has rows before and after the picture's."""

    def __init__(self, world, gates, before=0, after=0, heads=1, **options):
        self.world, self.gates, self.before, self.after, self.options = world, gates, before, after, options
        self.errors, self.keys, self.heads = {}, None, heads
        world.forward = self.forward
        world.generate = functools.partial(world.generate, shape=SHAPE, run_step=self.run_step)

    def run_step(self, apply, x, *arguments):
        """`errors` gets the true error of each step's pass, as the sampler gets it."""
        output, step = apply(x, *arguments), arguments[-1]["step"]
        exact = self.velocity(x.reshape(SHAPE), lambda layer, *qkv: plain(*qkv, self.heads)).reshape(x.shape)
        self.errors[step] = float((x - output - exact).norm() / exact.norm())
        return output

    def velocity(self, x, attend):
        picture = torch.pixel_unshuffle(x.transpose(1, 2), 2).permute(0, 1, 3, 4, 2)
        others = torch.randn(1, self.before + self.after, 128, generator=torch.Generator().manual_seed(1))
        rows = torch.cat([others[:, : self.before], picture.flatten(1, 3), others[:, self.before :]], dim=1)
        for layer, gate in enumerate(self.gates):
            normal = torch.nn.functional.rms_norm(rows, (128,))
            rows = rows + gate * attend(layer, normal, normal, normal.roll(layer + 1, 2))
        rows = rows[:, self.before : self.before + PICTURE].reshape(picture.shape)
        return torch.pixel_shuffle(rows.permute(0, 1, 4, 2, 3), 2).transpose(1, 2) / 20

    def forward(self, x, options):
        world, step = self.world, options["step"]

        def attend(layer, q, k, v):
            world.place, world.now, self.keys = (step, layer), world.now + 0.002, k
            own = options | self.options
            return world.server.module.optimized_attention(q, k, v, self.heads, transformer_options=own)

        world.forwards += 1
        return x - self.velocity(x, attend)
