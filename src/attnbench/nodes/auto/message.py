"""What Attention Auto tells its user after a sampling."""

from __future__ import annotations

import collections
from collections.abc import Iterator

from ...base.files import write_failure
from ...base.identity import VERSION
from ...base.units import count_text, figure, percent
from ...catalogue.kernels.record import Backend
from ...measure.judge import Fault
from ..display import running_prompt
from ..reach import out_of_reach_lines
from .budget_message import budget_lines
from .call_site import Site, quality_allows, split_key
from .circumstances import Circumstances
from .guard import Guard
from .sampling import Sampling
from .share import AttentionShare
from .tuning import COMFY_EXACT, COMFY_FLAG
from .tuning_in_use import TuningInUse

_WORTH_SAYING = 0.025
_LAYER_FAULTS = {
    "not_finite": "it gave NaN or infinity",
    "rel_l2": "its error was {value:.0%}, above the limit of {limit:.0%}",
    "part_rel_l2": "its error in {place} was {value:.0%}, above the limit of {limit:.0%}",
    "row_rel_l2": "its error in {place} was {value:.0%}, above the limit of {limit:.0%}",
    "stands_out": "its error in {place} was {value:.1%}, where other layers have {limit:.1%}",
}
_LEFT_ALONE = {
    "not_understood": "their arguments are not understood",
    "unusual": "their arguments or memory layout are unusual",
    "other_node": "another node chooses their kernel",
    "other_pack": "another node pack has replaced ComfyUI's attention for them",
    "own_kernel": "the checkpoint names their kernel",
    "unchecked": "ComfyUI's own result for them could not be checked ({})",
    "error": "no kernel could be tried on them ({})",
}


def _sites(state: TuningInUse) -> list[Site]:
    return [site for site in state.sites.values() if isinstance(site, Site)]


def _title(key: str, state: TuningInUse) -> str:
    flag = next((site.flag for site in _sites(state) if site.flag), None)
    if key == COMFY_EXACT:
        return "PyTorch's attention" if flag else "ComfyUI's default"
    if key == COMFY_FLAG:
        return f"{flag.title if flag else 'the kernel'} (your own setting)"
    backend_key, degree = split_key(key)
    return f"sparse attention ({degree})" if degree else state.offer.machine.backends[backend_key].title


def _replaced_flag(state: TuningInUse) -> Backend | None:
    """The user's own kernel, where it may not serve some calls."""
    sites = [site for site in _sites(state) if site.flag and site.case.low_precision]
    return next((site.flag for site in sites if COMFY_FLAG not in {*site.kind.before} & {*site.backends}), None)


def _verdict(sampling: Sampling, seconds: float) -> str:
    """The gain is that of the whole sampling, from the savings that were measured on passes like its own."""
    states, took = sampling.states.values(), f"took {figure(seconds)} s"
    if reason := next(filter(None, map(sampling.machine.given_up.get, sampling.states)), ""):
        return (
            f"It steps aside at this size until ComfyUI is restarted: with the node, {reason.rstrip('.')}. "
            "The picture was made without it."
        )
    if not any(state.tuning.has_seen_calls for state in states):
        why = out_of_reach_lines(running_prompt()) or ["The model or a node may call its own kernel."]
        return f"It saw no attention call, so it changed nothing. {why[0]}"
    if not any(state.tuning.kinds for state in states) and any(s.tuning.left_alone or s.left_alone for s in states):
        return "It changed nothing."
    if all(state.tuning.winner in (None, "before") for state in states):
        if any(map(_replaced_flag, states)):
            return "It keeps to PyTorch's attention: no other kernel that it may use is clearly quicker here."
        action = "keeps your own setting, and checks it" if any(s.tuning.has_flag for s in states) else "steps aside"
        if any(state.tuning.is_unmeasured for state in states):
            return f"It {action}: this sampling is too short to compare kernels."
        return f"It {action}: no other kernel is clearly quicker here."
    if any(state.is_tuning for state in states):
        return f"Tuned. This sampling {took} with the tuning; the next one shows what is saved."
    savings = [saving for state in states for saving in state.savings()]
    saved = sum(filter(None, savings)) - sum(state.lost_s for state in states)
    if saved <= 0 or sampling.suspect or sampling.has_other_cards or any(state.dropped for state in states):
        return f"This sampling {took}. What was saved has not been measured for exactly this work."
    share = percent(saved / (seconds + saved)).capitalize()
    is_partial = None in savings or any(state.was_tightened for state in states)
    least = "At least " if is_partial and share[0].isdigit() else ""
    doubt = max(state.tuning.doubt_in(state.tuning.winner or "before") for state in states)
    unsteady = (
        f" Times varied when tuning, so that may be off by {100 * doubt:.0f} points." if doubt >= _WORTH_SAYING else ""
    )
    return f"{least}{share} quicker: this sampling {took}, and {figure(saved)} s were saved.{unsteady}"


def _measured_lines(state: TuningInUse) -> Iterator[str]:
    tuning = state.tuning
    plans = tuning.rivals if tuning.winner == "before" else [tuning.winner or "before"]
    pairs = [pair for times in tuning.times for plan in plans if (pair := times.before_and_after(plan))]
    if pairs and tuning.winner:
        before, after = (figure(seconds) for seconds in max(pairs, key=lambda pair: (pair[0], -pair[1])))
        others = "the best other kernels" if tuning.winner == "before" else "these kernels"
        yield f"Measured when tuning: one pass of the model took {before} s as it was, and {after} s with {others}."


def _kind_lines(state: TuningInUse, guard: Guard) -> Iterator[str]:
    """Say which kernel the choice gives each layer."""
    counts = collections.Counter(
        (site, state.kernel_of(layer, state.served_plan)) for layer, site in state.sites_by_layer.items()
    )
    by_text: dict[tuple[str, str], list[tuple[int, float]]] = collections.defaultdict(list)
    for (site, key), count in counts.items():
        case, groups = site.case, site.groups_of(key)
        tokens = f"{case.seq:,}" if case.key_len == case.seq else f"{case.seq:,} on {case.key_len:,}"
        lean = f", {count_text(case.heads // groups, 'head')} at a time to save memory" if groups > 1 else ""
        if key != COMFY_EXACT or not site.is_tiny:
            error = -1.0 if key in site.rough else guard.largest_errors.get((site, key), -1.0)
            by_text[tokens, _title(key, state) + lean].append((count, error))
    for (tokens, title), parts in by_text.items():
        error = max(error for _, error in parts)
        seen = f"; largest error seen {max(error, 0.001):.1%}" if error >= 0 else ""
        yield f"- {count_text(sum(count for count, _ in parts), 'layer')} of {tokens} tokens: {title}{seen}."


def _next_way(layer: int, key: str, state: TuningInUse) -> tuple[str, str]:
    """Say what becomes of a layer that this kernel has failed: the verb, and the rest."""
    site = state.sites_by_layer.get(layer)
    if split_key(key)[1]:
        return "stay", "dense"
    if site is None:
        return "stay", "exact"
    if key in site.rough:
        return "stay", "8-bit or exact"
    instead = state.kernel_of(layer, state.served_plan.replace("sparse", "dense"))
    if site.backends[instead].precision == "exact":
        return "stay", "exact"
    return "move", f"to {_title(instead, state)}"


def _refusal_lines(state: TuningInUse) -> Iterator[str]:
    layers: dict[tuple[str, str, str], list[tuple[str, Fault]]] = collections.defaultdict(list)
    for layer, refused in state.tuning.refusals.items():
        for key, fault in refused.items():
            layers[(key, *_next_way(int(layer), key, state))].append((layer, fault))
    for (key, verb, way), failed in layers.items():
        count = f"{len(failed)} layers {verb}" if len(failed) > 1 else f"1 layer {verb}s"
        layer, fault = failed[0]
        why = _LAYER_FAULTS[fault.kind].format(**fault._asdict())
        yield f"{count} {way}, since {_title(key, state)} failed there. In layer {layer} {why}."


def _left_out_lines(state: TuningInUse) -> Iterator[str]:
    machine, quality = state.offer.machine, state.offer.quality
    reasons = {key: why for kind in state.tuning.kinds for key, why in kind.left_out.items()}
    reasons |= {key: f"{why.rstrip('.')}. The next generation tries it again" for key, why in state.dropped.items()}
    for key, path in machine.bans.items():
        reasons[key] = f"it crashed ComfyUI. To try it again, delete {path}"
    by_reason: dict[str, list[str]] = collections.defaultdict(list)
    for key, reason in reasons.items():
        by_reason[reason.rstrip(".")].append(_title(key, state))
    for reason, titles in by_reason.items():
        yield f"Left out {', '.join(titles)}: {reason}."
    if failed := [_title(key, state) for key, screening in machine.screenings.items() if screening.fault]:
        yield (
            f"Failed the test, on some calls or all: {', '.join(failed)}. attnbench's doctor says why. After a repair, "
            f"delete {machine.folder}."
        )
    for kind, detail in sorted({*state.left_alone, *state.tuning.left_alone}):
        yield f"Some calls are left as they are, and not checked: {_LEFT_ALONE[kind].format(detail)}."
    if flag := _replaced_flag(state):
        why = "is not safe for these calls" if quality_allows(quality, flag) else f"quality {quality} does not allow"
        yield (
            f"Your own setting selects {flag.title}, which {why}. "
            "Times are compared with PyTorch's attention, and may be longer than without the node."
        )


def _why_slow_lines(sampling: Sampling, share: AttentionShare | None, around: Circumstances) -> Iterator[str]:
    """Weights are copied while attention runs, so that costs little where attention is most of a step."""
    if share:
        now, before = percent(share.now), f" ({percent(share.before)} before)" if share.before else ""
        if any(state.served_plan == "sparse" for state in sampling.states.values()):  # its steps are not alike
            yield f"Attention took {now} of two early passes{before}."
        else:
            yield f"Attention takes {now} of a step{before}, so {now} is the most that any other kernel could save."
    elif any(state.is_tuning and state.tuning.winner == "before" and state.sites for state in sampling.states.values()):
        yield "The next generation shows how much of a step is attention."
    causes = [around.old_torch, around.streaming if not share or share.now < 0.5 else ""]
    yield from (f"Also slow: {cause}" for cause in causes if cause)


def _served_states(sampling: Sampling) -> list[TuningInUse]:
    return [state for name, state in sampling.states.items() if name not in sampling.machine.given_up]


def _kernel_lines(sampling: Sampling) -> list[str]:
    guard = sampling.guard
    return [line for state in _served_states(sampling) if guard for line in _kind_lines(state, guard)]


def _spent_lines(sampling: Sampling) -> list[str]:
    fast = [state for state in _served_states(sampling) if sampling.offer.quality == "fast" and state.tuning.kinds]
    return list(dict.fromkeys(line for state in fast for line in budget_lines(state)))


def sampling_report(sampling: Sampling, seconds: float, around: Circumstances) -> tuple[str, str]:
    """Return the message, and a Markdown block to share. Errors and folders can be personal, so that has none."""
    verdict, why_slow = _verdict(sampling, seconds), [*_why_slow_lines(sampling, sampling.attention_share(), around)]
    is_given_up = any(name in sampling.machine.given_up for name in sampling.states)
    kernel_lines, spent = _kernel_lines(sampling), _spent_lines(sampling)
    kernels = " ".join(dict.fromkeys(line[2:] for line in kernel_lines)) or "ComfyUI's own."
    block = [
        f"**Attention Auto ({sampling.offer.quality})**, attnbench {VERSION}",
        f"- Card: {around.card}; {around.software}",
        f"- Model: {around.model}",
        f"- Size: {around.size}",
        f"- Kernels: {kernels}",
        f"- Result: {'It stepped aside.' if is_given_up else verdict}",
        *(f"- {line}" for line in spent),
        *(f"- {line.partition('. ')[0].rstrip('.')}." for line in why_slow),
    ]
    opening = [f"Attention Auto ({sampling.offer.quality}): {verdict}", *spent, *why_slow, *kernel_lines]
    return _whole_message(sampling, opening), "\n".join(block)


def _whole_message(sampling: Sampling, opening: list[str]) -> str:
    machine, states = sampling.machine, sampling.states.values()
    lines = [*opening]
    for state in _served_states(sampling):
        lines += [*_measured_lines(state), *_refusal_lines(state), *_left_out_lines(state)]
    if sampling.suspect:
        lines.append("A layer's output was bad, so the sampling was started again.")
    if sampling.has_other_cards:
        lines.append("Only the model's main card is served.")
    if any(state.changes_pictures for state in states):
        lines.append("This picture may differ slightly from later ones with the same seed.")
    if error := machine.store.file.write_error:
        lines.append(f"The choice could not be saved in {machine.folder}: {write_failure(error)}")
    return "\n".join(dict.fromkeys(filter(None, [*lines, machine.screening_trouble])))
