"""What `fast` says of its budget: what it spent, or why it spent nothing."""

from __future__ import annotations

from collections.abc import Iterator

from ...base.units import count_text, figure
from ...catalogue.kernels.kitchen import SPARSE_FROM_TOKENS
from .call_site import split_key
from .tuning_in_use import TuningInUse


def _why_not_rough(state: TuningInUse) -> str:
    budget, allowed = state.tuning.budget, f"max_error of {100 * state.offer.max_error:g}%"
    if not any(kind.has_rough for kind in state.tuning.kinds):
        return (
            f"that needs a current comfy-kitchen, and a video or picture of {SPARSE_FROM_TOKENS:,} tokens or more "
            "from a model with heads of 128"
        )
    if not state.offer.rough_steps:
        return "the first quarter of the steps and the last stay dense, and this sampling has no others"
    if not state.can_be_repeated:
        return "its error could not be measured, since a ControlNet or a patch node allows no pass to be made twice"
    if not (budget and budget.layers):
        return "no sparse kernel was both right and quicker here"
    if budget.spend and not state.rough_steps:
        return f"it would pass the {allowed} at this sampling's steps. A larger one allows more"
    if budget.spend:
        return "this generation's errors were too large for it" if state.was_tightened else "it saved no time here"
    tried = f" The last plan tried was off by {budget.error:.1%}." if budget.error else ""
    return f"none fits safely within a {allowed}.{tried} A larger one allows more"


def budget_lines(state: TuningInUse) -> Iterator[str]:
    budget, layers = state.tuning.budget, {layer: site for layer, site in state.sites_by_layer.items() if site.rough}
    if budget and budget.needs_exact:
        yield (
            "It works as quality exact does: 8-bit kernels alone put one pass off by "
            f"{figure(100 * budget.dense_error)}%, which is not safely within a max_error of "
            f"{100 * state.offer.max_error:g}%. For speed, raise that, or choose balanced."
        )
        return
    keys = [key for layer in layers if (key := state.kernel_of(layer, state.served_plan)) in layers[layer].rough]
    if not (keys and budget):
        yield f"No layer is sparse: {_why_not_rough(state)}."
        return
    ways = " or ".join(sorted({"sparse" if split_key(key)[1] else "4-bit" for key in keys}, reverse=True))
    yield (
        f"{len(keys)} of {count_text(len(layers), 'layer')} {'are' if len(keys) > 1 else 'is'} {ways}, in "
        f"{count_text(len(state.rough_steps), 'step')}. When tuning, one pass was off by {budget.error:.1%} "
        f"from an exact one; max_error is {100 * state.offer.max_error:g}%."
    )
    if state.was_tightened:
        yield "This generation erred more than when tuning, so it repeated a pass and then skipped less work."
