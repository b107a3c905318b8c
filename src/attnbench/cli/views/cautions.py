"""What to read beside an answer. The first sentence of each stands alone, since a short answer may stop there."""

from collections.abc import Sequence

from ...advice.chooser import Advice, has_own_kernels
from ...advice.options import Option
from ...catalogue.comfyui.version import FLASH_FIRST_SINCE, NEWEST_KNOWN, version_text
from ...catalogue.kernels.record import Package
from ...catalogue.kernels.registry import BACKENDS, kernel_title
from ...workflows.reading import USE_THE_NODES
from .turning_on import has_auto_node
from .wording import AUTO_TITLE, failure_reason, rival_settings, unmeasured_gpu_text

_USUAL_ERRORS = {"exact": 0.005, "8-bit": 0.05, "4-bit": 0.25}
SUB_QUADRATIC_CAVEAT = (
    "Take care: on this AMD chip ComfyUI by default runs its own attention code (sub-quadratic), which was not "
    "measured. Gains are over PyTorch's attention, which --use-pytorch-cross-attention turns on."
)
SPARSE_CAVEAT = (
    "Sparse kernels skip most of the work, and can change the picture. Random inputs cannot judge that, so they are "
    "checked with every block kept, and never recommended. The Attention Auto node, at quality fast, checks them on "
    "your own tensors."
)
WEIGHTS_CHANGE_IT = (
    "A step's gain assumes unquantised weights that fit the card. It is smaller with offloaded or GGUF weights, "
    "and larger where fp8 or int8 weights speed up the rest."
)


def _gib(mib: float) -> str:
    return f"{mib / 1024:.1f} GiB" if mib >= 100 else f"{mib:.0f} MiB"


def caveats(advice: Advice) -> list[str]:
    """What must be read before the answer."""
    default, stand_in = advice.defaults.kernel, advice.baseline.backend
    if advice.result.is_old:
        return [
            "Take care: the old tool wrote this file, so its outputs were not checked and the gains may be much too "
            "large. Its SDPA can be far slower than ComfyUI's default. Run attnbench on that card to be sure."
        ]
    lines = []
    if advice.lacks_default:
        left_out = f"ComfyUI's default here, {default} ({kernel_title(default)}), was not measured"
        gains = (
            f"Gains are over {stand_in} instead, and may differ in ComfyUI"
            if advice.has_stand_in
            else "No gain is known"
        )
        lines.append(f"Take care: {left_out}. {gains}. Run again without --backends, or add {default} to it.")
    if advice.comfyui.origin == "file" and not advice.comfyui.flash_first and not advice.result.env.is_cpu:
        lines.append(
            f"Take care: that file was measured for a ComfyUI before {version_text(FLASH_FIRST_SINCE)}, which had "
            f"another default. For a current one, add --comfyui {version_text(NEWEST_KNOWN)}."
        )
    if advice.default_is_sub_quadratic:
        lines.append(SUB_QUADRATIC_CAVEAT)
    if maker := advice.result.env.unmeasured_gpu:
        lines.append(f"Take care: this was measured on a CPU. {unmeasured_gpu_text(maker)}")
    elif advice.result.env.is_cpu:
        lines.append("Take care: this was measured on a CPU. The quick kernels need a graphics card, so run it on one.")
    if not advice.result.complete:
        lines.append("Take care: that run is unfinished. Add --resume to its command to test the rest.")
    return lines


def workflow_caveats(advice: Advice) -> list[str]:
    """What the answer leaves out of a workflow, and what in it would overrule a flag."""
    generation, lines = advice.generation, []
    if generation.warnings:
        lines.append(f"Take care: this answer is not whole. {' '.join(generation.warnings)} {USE_THE_NODES}")
    if has_auto_node(advice):
        rest = "you have this gain already" if advice.with_node else "what follows is for use without it"
        lines.append(f"This workflow has {AUTO_TITLE}, which chooses by itself and needs no flag: {rest}.")
    elif generation.kernel_nodes:
        lines.append(
            f"Take care: this workflow chooses its own kernel, with {'; '.join(generation.kernel_nodes)}. A node wins "
            "over any flag, so a flag does nothing until that node is bypassed. Gains are over ComfyUI's default, and "
            "not over that node."
        )
    elif has_own_kernels(generation, advice.comfyui):
        kernels = ", ".join(generation.checkpoint_kernels or ())
        lines.append(
            f"Take care: the checkpoint names its own kernel ({kernels}) for some layers. No flag changes those; only "
            "a node does. Gains are over ComfyUI's default for other checkpoints, so you may have most of the gain "
            "already."
        )
    return lines


def recommended(advice: Advice) -> list[Option]:
    """What the answer tells a user to turn on."""
    return [option for option in (advice.with_node, None if advice.keeps_baseline else advice.best) if option]


def failure_warnings(advice: Advice) -> list[str]:
    """A flag holds for every model, so a user may have one of these on already."""
    of_default = failure_reason(advice.baseline)
    lines = [f"Warning: ComfyUI's default fails here: {of_default}."] if of_default else []
    failed = ((kernel_title(option.backend), failure_reason(option)) for option in rival_settings(advice))
    return lines + [f"Do not use {title} for this: {why}." for title, why in failed if why]


def doubt_sentences(advice: Advice) -> list[str]:
    lead = advice.lead
    if lead is None:
        return []
    lines, remedy = [], "Close other programs, and measure again to be sure."
    if advice.is_in_doubt:
        lines.append(f"Some times were not steady, so another setting may be as quick. {remedy}")
    elif not (lead.steady and advice.baseline.steady):
        lines.append(f"Some times were not steady, so the figures are less sure than the choice. {remedy}")
    compared = [advice.baseline, *(recommended(advice) or rival_settings(advice))]
    if advice.total_s and any(option.host_sets_pace for option in compared):
        lines.append(
            "The CPU sets the pace of some steps, so the time to launch a kernel counts, and figures are rough."
        )
    return lines


def assumes_plain_weights(advice: Advice) -> bool:
    return bool(recommended(advice)) and advice.step_gain_is == "expected" and not advice.follows_given_step


def has_usual_accuracy(option: Option) -> bool:
    precision = BACKENDS[option.backend].precision if option.backend in BACKENDS else "8-bit"
    return precision != "4-bit" and (option.rel_l2 or 0.0) <= _USUAL_ERRORS[precision]


def accuracy_sentence(option: Option) -> str:
    if option.rel_l2 is None:
        return "Its output was not checked."
    error = f"It differs from exact attention by {option.rel_l2:.{1 if option.rel_l2 >= 0.01 else 2}%}"
    if option.backend not in BACKENDS:
        return f"{error}."
    precision = BACKENDS[option.backend].precision
    if option.rel_l2 > _USUAL_ERRORS[precision]:
        return f"{error}, more than is usual for {precision} kernels: compare a picture with and without it."
    if precision == "4-bit":
        return f"{error}, which is usual for 4-bit kernels but can show: compare a picture with and without it."
    return f"{error}, which is usual for {precision} kernels."


def _room_text(advice: Advice) -> str:
    if advice.card_mib is None or advice.room_mib is None or advice.result.env.is_cpu:
        return ""
    return f"the {_gib(advice.room_mib)} that ComfyUI can use of this card's {_gib(advice.card_mib)}"


def memory_need(advice: Advice, from_share: float = 0.0) -> list[str]:
    """For the answer, if attention takes at least that share of the card."""
    lead, card = advice.lead, _room_text(advice)
    if not (card and lead and lead.fits and lead.needs_mib and lead.needs_mib >= from_share * (advice.room_mib or 0)):
        return []
    return [f"Attention alone needs about {_gib(lead.needs_mib)} of {card}; the model needs room too."]


def memory_warnings(advice: Advice) -> list[str]:
    card = _room_text(advice)
    if not card:
        return []
    lines = []
    for option in (advice.baseline, *rival_settings(advice)):
        if option.fits is False and (option.saved_s is None or option.saved_s >= 0):
            needs = f"needs about {_gib(option.needs_mib)}," if option.needs_mib else "needs"
            if option.status == "oom":
                needs = "ran out of memory; it needs"
            lines.append(
                f"Warning: with {kernel_title(option.backend)}, attention alone {needs} more than {card}. "
                "Choose a smaller size or fewer frames for it."
            )
    return lines


def large_value_fault(status: str | None, overflows: bool) -> str:
    """Only NaN or infinity makes a frame black."""
    if overflows:
        return "it gave NaN or infinity, so it may give black frames on some models"
    if status == "wrong":
        return "it was inaccurate, so compare a picture with and without it"
    return "it crashed, and may do so on some models" if status == "crashed" else ""


def stress_warnings(options: Sequence[Option]) -> list[str]:
    faults = {o.backend: large_value_fault(o.large_values, o.overflows) for o in options if o.status == "ok"}
    return [f"Warning: {key} failed the large-value stress input: {fault}." for key, fault in faults.items() if fault]


def _why_untested(advice: Advice, key: str, is_brief: bool) -> str:
    state, package = advice.result.backends.get(key), BACKENDS[key].package
    if state and state.state == "broken":
        return "it is installed but does not load; doctor gives the remedy"
    if state and state.state == "ok":
        return "the run did not get to it"
    if state is None and (
        package.comes_with_comfyui
        or any(BACKENDS[k].package == package for k in advice.result.working if k in BACKENDS)
    ):
        return "the run left it out"
    reason = "it is not installed" if state else "the run left it out"
    return f"{reason}. To get it: {'doctor says how' if is_brief else package.source}"


def untested_sentences(advice: Advice, is_brief: bool = False) -> list[str]:
    """Each package that could be turned on here, and of which nothing was tested. In brief, only the 8-bit ones."""
    tested = {BACKENDS[o.backend].package for o in advice.options if o.status != "untested" and o.backend in BACKENDS}
    unranked = {option.backend: option.notes[0] for option in advice.options if option.status == "untested"}
    lines: dict[Package, str] = {}
    for key in advice.untested:
        backend = BACKENDS[key]
        if is_brief and backend.precision != "8-bit":
            continue
        if key in advice.switches and backend.package not in tested and backend.replaced_by not in advice.untested:
            line = f"Not tested, but this card could run {backend.title}: {_why_untested(advice, key, is_brief)}."
            if key in unranked:
                line = f"{backend.title} is not ranked: {unranked[key]}."
            lines.setdefault(backend.package, line)
    return list(lines.values())
