"""The notes that belong to an answer: what to read before it, and what to beware of."""

from collections.abc import Sequence
from typing import get_args

from ..base.units import memory_text
from ..catalogue.comfyui.version import FLASH_FIRST_SINCE, NEWEST_KNOWN, version_text
from ..catalogue.kernels.record import Backend, Package, refusal
from ..catalogue.kernels.registry import BACKENDS, kernel_title
from ..catalogue.notes import Caveat, FaultNote, Note, noted
from .options import Option
from .record import Advice, has_own_kernels

_USUAL_ERRORS = {"exact": 0.005, "8-bit": 0.05, "4-bit": 0.25}
# The answer cannot be understood without these.
LEADING_NOTES = ("unread_sampler", "set_elsewhere", "assumed", "soft_guides")


def caveats(advice: Advice) -> list[Note]:
    """What must be read before the answer."""
    default, env, notes = advice.defaults.kernel, advice.result.env, []
    if advice.is_over_old_sdpa:
        return [noted("old_tool")]
    if advice.lacks_default and not advice.generation.decider:
        kind: Caveat = "default_stood_in" if advice.has_stand_in else "default_unmeasured"
        notes.append(noted(kind, default, kernel_title(default), advice.baseline.backend))
    if advice.comfyui.origin == "file" and not advice.comfyui.flash_first and not env.is_cpu:
        notes.append(noted("older_comfyui", version_text(FLASH_FIRST_SINCE), version_text(NEWEST_KNOWN)))
    if advice.default_is_sub_quadratic:
        notes.append(noted("sub_quadratic"))
    if env.is_cpu:
        notes.append(noted("unmeasured_gpu", env.unmeasured_gpu) if env.unmeasured_gpu else noted("measured_on_cpu"))
    return notes if advice.result.complete else [*notes, noted("unfinished")]


def workflow_caveats(advice: Advice) -> list[Note]:
    """What the answer leaves out of a workflow, and what in it would overrule a flag."""
    generation = advice.generation
    notes = [note for note in generation.notes if note.kind in LEADING_NOTES]
    notes += [noted("workflow_gaps", " ".join(generation.gaps))] if generation.gaps else []
    if generation.decider:
        return notes
    if advice.has_auto_node:
        notes.append(noted("has_auto_nodes_gain" if advice.with_node else "has_auto_node"))
    elif generation.kernel_nodes:
        notes.append(noted("has_kernel_nodes", "; ".join(node.label for node in generation.kernel_nodes)))
    elif has_own_kernels(generation, advice.comfyui):
        notes.append(noted("has_checkpoint_kernel", ", ".join(generation.checkpoint_kernels or ())))
    return notes


def fault_of(option: Option) -> Note | None:
    """Return None unless its kernel is at fault."""
    status = next((status for status in get_args(FaultNote) if status == option.status), None)
    return status and (option.notes[0] if option.notes[0].kind == "known_fault" else noted(status))


def failure_warnings(advice: Advice) -> list[Note]:
    """A flag holds for every model, so a user may have one of these on already."""
    is_default = not advice.generation.decider
    notes = [noted("default_fails", fault)] if is_default and (fault := fault_of(advice.baseline)) else []
    options = advice.rivals if is_default else [advice.baseline, *advice.rivals]
    failed = ((kernel_title(option.backend), fault_of(option)) for option in options)
    return notes + [noted("kernel_fails", title, fault) for title, fault in failed if fault]


def doubts(advice: Advice) -> list[Note]:
    lead, notes = advice.lead, []
    if lead is None:
        return []
    if advice.is_in_doubt:
        notes.append(noted("choice_in_doubt"))
    elif not (lead.steady and advice.baseline.steady):
        notes.append(noted("figures_in_doubt"))
    compared = [advice.baseline, *(advice.recommended or advice.rivals)]
    if advice.total_s and any(option.host_sets_pace for option in compared):
        notes.append(noted("host_paced"))
    return notes


def weights_notes(advice: Advice) -> list[Note]:
    return [noted("plain_weights")] if advice.assumes_plain_weights else []


def has_usual_accuracy(option: Option) -> bool:
    precision = BACKENDS[option.backend].precision if option.backend in BACKENDS else "8-bit"
    return precision != "4-bit" and (option.rel_l2 or 0.0) <= _USUAL_ERRORS[precision]


def accuracy_note(option: Option) -> Note:
    if option.rel_l2 is None:
        return noted("unchecked")
    error = f"{option.rel_l2:.{1 if option.rel_l2 >= 0.01 else 2}%}"
    if option.backend not in BACKENDS:
        return noted("error_unrated", error)
    precision = BACKENDS[option.backend].precision
    if option.rel_l2 > _USUAL_ERRORS[precision]:
        return noted("error_unusual", error, precision)
    return noted("error_of_4_bit" if precision == "4-bit" else "error_usual", error, precision)


def _room_and_card(advice: Advice) -> tuple[str, ...]:
    if advice.card_mib is None or advice.room_mib is None or advice.result.env.is_cpu:
        return ()
    return memory_text(advice.room_mib), memory_text(advice.card_mib)


def memory_need(advice: Advice, from_share: float = 0.0) -> list[Note]:
    """Give the answer's need, if attention takes at least that share of the card."""
    lead, room = advice.lead, _room_and_card(advice)
    if not (room and lead and lead.fits and lead.needs_mib and lead.needs_mib >= from_share * (advice.room_mib or 0)):
        return []
    return [noted("memory_need", memory_text(lead.needs_mib), *room)]


def memory_warnings(advice: Advice) -> list[Note]:
    room = _room_and_card(advice)
    return [
        noted("ran_out_of_memory", kernel_title(option.backend), *room)
        if option.status == "oom"
        else noted("too_large", kernel_title(option.backend), memory_text(option.needs_mib or 0), *room)
        for option in (advice.baseline, *advice.rivals)
        if room and option.fits is False and (option.saved_s or 0.0) >= 0
    ]


def large_value_fault(status: str | None, overflows: bool) -> Note | None:
    """Only NaN or infinity makes a frame black."""
    if overflows:
        return noted("overflows")
    return noted("inaccurate") if status == "wrong" else noted("may_crash") if status == "crashed" else None


def stress_warnings(options: Sequence[Option]) -> list[Note]:
    faults = {o.backend: large_value_fault(o.large_values, o.overflows) for o in options if o.status == "ok"}
    return [noted("fails_large_values", key, fault) for key, fault in faults.items() if fault]


def _why_untested(advice: Advice, backend: Backend, is_brief: bool) -> Note:
    state, package = advice.result.backends.get(backend.key), backend.package
    if state and state.state in ("broken", "ok"):
        return noted("broken" if state.state == "broken" else "not_reached", backend.title)
    is_present = any(BACKENDS[key].package == package for key in advice.result.working if key in BACKENDS)
    if state is None and (package.comes_with_comfyui or is_present):
        return noted("left_out", backend.title)
    source = noted("ask_doctor") if is_brief else package.source
    return noted("not_installed" if state else "package_left_out", backend.title, source)


def untested_notes(advice: Advice, is_brief: bool = False) -> list[Note]:
    """Name each package that could be turned on, and of which nothing was tested. In brief, only the 8-bit ones."""
    tested = {BACKENDS[o.backend].package for o in advice.options if o.status != "untested" and o.backend in BACKENDS}
    unranked = {option.backend: option.notes[0] for option in advice.options if option.status == "untested"}
    notes: dict[Package, Note] = {}
    for key in advice.untested:
        backend = BACKENDS[key]
        is_wanted = backend.replaced_by not in advice.untested and (backend.precision == "8-bit" or not is_brief)
        could_serve = key in advice.offered and not all(refusal(backend, case) for case in advice.generation.cases)
        if is_wanted and could_serve and backend.package not in tested:
            not_ranked = noted("not_ranked", backend.title, unranked[key]) if key in unranked else None
            notes.setdefault(backend.package, not_ranked or _why_untested(advice, backend, is_brief))
    return list(notes.values())
