"""What Attention Auto tells its user after a sampling."""

from __future__ import annotations

import collections
from collections.abc import Iterator

from ...base.files import write_failure
from ...base.units import figure, percent
from ...catalogue.kernels.record import Backend
from ...measure.judge import Fault
from .call_site import Site, quality_allows
from .sampling import Sampling
from .serving import SizeState
from .tuning import COMFY_EXACT, COMFY_FLAG

_LAYER_FAULTS = {
    "not_finite": "it gave NaN or infinity",
    "rel_l2": "its error was {value:.0%}, above the limit of {limit:.0%}",
    "part_rel_l2": "its error in one head was {value:.0%}, above the limit of {limit:.0%}",
}
_LEFT_ALONE = {
    "not_understood": "their arguments are not understood",
    "unusual": "their arguments or memory layout are unusual",
    "other_node": "another node chooses their kernel",
    "own_kernel": "the checkpoint names their kernel",
    "no_room": "the card has too little free memory to try kernels on them",
    "unchecked": "ComfyUI's own result for them could not be checked ({})",
    "error": "no kernel could be tried on them ({})",
}


def _sites(state: SizeState) -> dict[str, Site]:
    return {site.name: site for site in state.sites.values() if isinstance(site, Site)}


def _title(key: str, state: SizeState) -> str:
    flag = next((site.flag for site in _sites(state).values() if site.flag), None)
    if key == COMFY_EXACT:
        return "PyTorch's attention" if flag else "ComfyUI's default"
    if key == COMFY_FLAG:
        return f"{flag.title if flag else 'the kernel'} from your startup flag"
    return state.machine.backends[key].title


def _replaced_flag(state: SizeState) -> Backend | None:
    """A startup flag's kernel that may not serve some calls."""
    sites = [site for site in _sites(state).values() if site.flag and site.case.low_precision]
    return next((s.flag for s in sites if state.tuning.kinds[s.name].ladder("before") == [COMFY_EXACT]), None)


def _layer_counts(state: SizeState) -> collections.Counter[tuple[str, str]]:
    """Count the layers by their kind of call, and by the kernel that really serves them."""
    sites, plan = _sites(state), state.tuning.winner or state.tuning.leader()
    return collections.Counter(
        (name, [*state.ladder(sites[name], plan, layer), COMFY_EXACT][0])
        for layer, name in state.kinds_by_layer.items()
    )


def _verdict(sampling: Sampling, state: SizeState) -> str:
    tuning, clock = state.tuning, sampling.clock
    if not _sites(state):
        return "It changed nothing."
    if tuning.winner is None:
        return "Still tuning: this sampling had too few passes to compare. The next one goes on with it."
    times = {plan: tuning.usual_seconds(plan) for plan in tuning.pass_seconds}
    no_change = "It keeps to PyTorch's attention" if _replaced_flag(state) else "It steps aside"
    if len(times) < 2:
        return f"{no_change}: no other kernel that it may use here is quicker."
    before = clock.step_seconds_with(times.pop("before"))
    after = clock.step_seconds_with(times.get(tuning.winner, min(times.values())))
    if tuning.winner == "before":
        noise = " That lead is too small or too unsteady." if after < before else ""
        return (
            f"{no_change}: other kernels are not clearly quicker here. Measured: {figure(before)} s/it as it is, "
            f"and {figure(after)} s/it with the best of them.{noise}"
        )
    is_sparse = any(key in tuning.kinds[name].sparse for name, key in _layer_counts(state))
    where = " in its sparse steps" if is_sparse else ""
    measured = f"Measured when tuning: {figure(before)} s/it before, {figure(after)} s/it after."
    return f"{percent(1 - after / before)} quicker{where}. {measured}" if after < before else measured


def _kind_lines(state: SizeState) -> Iterator[str]:
    tuning = state.tuning
    for (name, key), count in _layer_counts(state).items():
        kind, case = tuning.kinds[name], _sites(state)[name].case
        before = kind.ladder("before")[0]
        tokens = f"{case.seq:,}" if case.key_len == case.seq else f"{case.seq:,} on {case.key_len:,}"
        line = f"- {count} layer{'s' if count > 1 else ''} of {tokens} tokens: {_title(key, state)}"
        if kind.call_ms[key] < kind.call_ms[before]:
            line += f", {figure(kind.call_ms[key])} ms a call instead of {figure(kind.call_ms[before])}"
        if (error := state.largest_errors.get((name, key))) is not None:
            line += f"; error at most {max(error, 0.001):.1%}"
        yield f"{line}."


def _refusal_lines(state: SizeState) -> Iterator[str]:
    layers: dict[str, list[tuple[str, Fault]]] = collections.defaultdict(list)
    for layer, refused in state.tuning.refusals.items():
        for key, fault in refused.items():
            layers[key].append((layer, fault))
    for key, failed in layers.items():
        backend = state.machine.backends.get(key)
        way = "dense" if backend and backend.density else "exact"
        count = f"{len(failed)} layers stay" if len(failed) > 1 else "1 layer stays"
        layer, fault = failed[0]
        why = _LAYER_FAULTS[fault.kind].format(**fault._asdict())
        yield f"{count} {way}, since {_title(key, state)} failed there. In layer {layer} {why}."


def _left_out_lines(sampling: Sampling, state: SizeState) -> Iterator[str]:
    machine, sites = sampling.machine, _sites(state)
    reasons = {key: why for name in sites for key, why in state.tuning.kinds[name].left_out.items()}
    reasons |= dict.fromkeys(state.out_of_memory, "the card was out of memory for it in this generation")
    for key, path in machine.faulted().items():
        reasons[key] = f"it was running when ComfyUI crashed or was closed. To try it again, delete {path}"
    by_reason: dict[str, list[str]] = collections.defaultdict(list)
    for key, reason in reasons.items():
        by_reason[reason.rstrip(".")].append(_title(key, state))
    for reason, titles in by_reason.items():
        yield f"Left out {', '.join(titles)}: {reason}."
    screenings = [item for site in sites.values() for item in machine.screenings_in(site.case.dtype).items()]
    if failed := dict.fromkeys(_title(key, state) for key, screening in screenings if screening.fault):
        yield (
            f"Failed the test, on some calls or all: {', '.join(failed)}. attnbench's doctor says why. After a repair, "
            f"close ComfyUI and delete {machine.store.folder}."
        )
    for kind, detail in sorted(state.left_alone):
        yield f"Some calls are left as they are, and not checked: {_LEFT_ALONE[kind].format(detail)}."
    if flag := _replaced_flag(state):
        why = "is not safe for these calls"
        if not quality_allows(sampling.quality, flag):
            why = f"quality {sampling.quality} does not allow"
        yield (
            f"Your startup flag selects {flag.title}, which {why}. "
            "Times are compared with PyTorch's attention, and may be longer than with the flag."
        )


def sampling_message(sampling: Sampling) -> str:
    heading, lines = f"Attention Auto ({sampling.quality}):", []
    for size, state in sampling.states.items():
        at_size = f" at {size}:" if len(sampling.states) > 1 else ""
        lines += [f"{heading}{at_size} {_verdict(sampling, state)}", *_kind_lines(state)]
        lines += [*_refusal_lines(state), *_left_out_lines(sampling, state)]
    states = sampling.states.values()
    if not any(state.sites or state.left_alone for state in states):
        lines = [
            f"{heading} It saw no attention call, so it changed nothing. The model or a node may call its own kernel."
        ]
    if any(state.has_tuned for state in states):
        lines.append(
            "This generation did the tuning, so its picture may differ slightly from later ones with its seed."
        )
    elif seconds := sampling.clock.step_seconds():
        lines.append(f"The choice is from an earlier generation. This one ran at {figure(seconds)} s/it.")
    if error := sampling.machine.store.write_error:
        lines.append(f"The choice could not be saved in {sampling.machine.store.folder}: {write_failure(error)}")
    return "\n".join(dict.fromkeys(filter(None, [*lines, sampling.machine.screening_trouble])))
