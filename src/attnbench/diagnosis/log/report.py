"""What a console log says: its faults, and the attention that was in use."""

import dataclasses
import re
from dataclasses import dataclass

from ...base.privacy import shareable
from ...base.units import count_text
from ...catalogue.kernels.record import Suspect
from ..explain import UNKNOWN_REMEDY, Finding, match_rule, words_for
from ..rules import RULES, Rule, Scene
from ..suspects import SUSPECTS
from ..system import System
from .events import LogEvent, ParsedLog, parse_log
from .origin import Owner, is_in_attention, is_shown_elsewhere, owners_of, suspect_of_event

MOST_EVENTS = 300
_MOST_UNKNOWN = 10
_STOPPED_TEXTS = {"prompt": "This stopped the prompt.", "start": "This stopped ComfyUI's start."}
_NAMES_NO_KERNEL = "An error that names no attention kernel"
_OWN_LIBRARIES = tuple(map(Owner, ("torch", "triton", "libtriton", "_C")))
# In a line that raises nothing, these only say what is not on offer.
_NOTICE_KINDS = ("not_installed", "missing_triton", "missing_dependency", "unsupported_input", "sage_version_1")
_IS_NO_NOTICE = re.compile(
    r"must be installed first|Kitchen attention is unavailable|^(?:ERROR: |No module named|Can't import|cannot import)"
)
_USUAL_CAUSES = {
    r"size mismatch|cannot be multiplied|must match the size|Sizes of tensors must|to have \d+ channels": (
        "Sizes do not fit, most often because the model, text encoder, VAE or a LoRA are of different families."
    ),
    r"deserializing header|PytorchStreamReader|invalid load key": "A model's file is damaged: download it again.",
    r"torch\._(?:dynamo|inductor)": "It came up in torch.compile, so try with that node bypassed.",
    r"unexpected keyword|positional argument|cannot import name|module '[\w.]+' has no attribute": (
        "Two packages are probably of different ages: update ComfyUI, its requirements and its custom nodes."
    ),
}
_OLD_TORCH = re.compile(r"You need pytorch with cu130|PYTORCH CUDA VERSION BELOW 13")
_OWN_CODE_BY_WORD = {"sub quadratic": "sub_quadratic", "split": "split"}  # ComfyUI's own attention, which is no package


@dataclass(frozen=True)
class LogReport:
    findings: list[Finding]  # what stopped a prompt comes first, and what is not about attention last
    active_backend: str | None
    flag_and_node: bool
    fallback_calls: int
    notes: list[str]


def _named_in(line: str) -> str | None:
    names = {suspect.start_word.lower(): name for name, suspect in SUSPECTS.items() if suspect.start_word}
    return next((name for word, name in (_OWN_CODE_BY_WORD | names).items() if word in line.lower()), None)


def _title_of(name: str) -> str:
    own_code = f"ComfyUI's own {name.replace('_', '-')} attention"
    return SUSPECTS[name].title if name in SUSPECTS else own_code


def _is_by_a_node(event: LogEvent, suspect: Suspect) -> bool:
    """ComfyUI names its attention before it loads a node pack or runs a prompt."""
    by_default = _named_in(event.default_line) if event.pack or event.gravity == "stopped" else None
    if not event.default_line and suspect.flag and "No module named" in event.heads[-1]:
        # With the flag, ComfyUI would not have started.
        return event.gravity == "stopped" or any(owner.is_node_pack for owner in owners_of(event)[:1])
    if by_default in (None, suspect.name):
        return False
    return bool(suspect.flag) or (suspect.name, by_default) == ("xformers", "pytorch")  # a VAE uses it beside a flag


def _without_its_flag(suspect: Suspect) -> Suspect:
    turn_off = (
        f"ComfyUI was not started with {suspect.title}, so a node asked for it. Bypass that node, or set its "
        "attention to PyTorch's (sdpa)."
    )
    return dataclasses.replace(suspect, flag="", turn_off=turn_off)


def _scene_of(event: LogEvent, scene: Scene) -> Scene:
    text, suspect = "\n".join(event.heads), suspect_of_event(event)
    is_by_a_node = suspect is not None and _is_by_a_node(event, suspect)
    if suspect and is_by_a_node:
        suspect = _without_its_flag(suspect)
    system = scene.system
    if not system.maker and re.search(r"\bHIP\b|hipError|HSA_|fault by GPU node", text):
        system = dataclasses.replace(system, maker="AMD")
    packages = (owner.name for owner in owners_of(event)[:1] if not (owner.is_node_pack or owner in _OWN_LIBRARIES))
    package = next((name for name in packages if re.fullmatch(r"[a-z]\w*", name)), "")
    return Scene(system, suspect, scene.active, package, is_by_a_node, is_in_attention(event), scene.plans_memory)


def _known_fault(event: LogEvent, scene: Scene) -> tuple[Rule, Finding] | None:
    """A message's later lines count only where its first asks for them: the log's other lines look the same."""
    heads, details = "\n".join(event.heads), "\n".join(event.details)
    found = match_rule(heads, scene)
    if found:
        return match_rule(details, scene, (rule for rule in RULES if rule.kind in found[0].causes)) or found
    is_open = event.gravity == "fallback" or event.heads[-1].endswith(":")
    return match_rule(details, scene) if is_open and event.gravity != "loose" else None


def _is_about_attention(event: LogEvent, scene: Scene, rule: Rule | None) -> bool | None:
    """Return None where the log does not say."""
    if scene.suspect or scene.in_attention or (rule and rule.scope == "attention"):
        return True
    owners = owners_of(event)
    if rule and rule.scope == "any package" and owners:
        return owners[0] in _OWN_LIBRARIES
    is_elsewhere = is_shown_elsewhere(event) or (rule and rule.kind == "missing_dependency")
    return False if is_elsewhere else None


def _first_words(event: LogEvent) -> str:
    head = event.heads[-1]
    words = " ".join([head, *event.details[:2]]) if head.endswith(":") else head[:800]
    return shareable(words or next((frame for frame in reversed(event.frames) if frame.startswith("File")), ""), 400)


def _general_remedy(event: LogEvent) -> str:
    text = "\n".join(event.heads)
    remedy = next((remedy for pattern, remedy in _USUAL_CAUSES.items() if re.search(pattern, text)), "")
    if pack := next((owner.title for owner in owners_of(event)[:2] if owner.is_node_pack), ""):
        remedy += f" Update or repair {pack} in ComfyUI's Manager, or report the error to its authors."
    return remedy.strip()


def _unexplained(event: LogEvent, scene: Scene, kind: str, is_about_attention: bool | None) -> Finding:
    text, owners, remedy = _first_words(event), owners_of(event), _general_remedy(event)
    owners = [*owners[:1], *(owner for owner in owners[1:] if owner not in _OWN_LIBRARIES)]
    origin = f" It came from {', called by '.join(owner.title for owner in owners[:2])}." if owners else ""
    if is_about_attention is False:
        remedy = remedy or "Check that node's inputs and files. Then update ComfyUI, and search for the error's text."
        return Finding(kind, "unrelated", f"Not about attention: {text.rstrip('.')}.{origin}", remedy, text)
    reason, last_resort = f"Unknown error: {text.rstrip('.')}.{origin}", UNKNOWN_REMEDY
    if not any(event.heads):
        reason, last_resort = f"A stack without its error.{origin}", "Give the lines round it too."
    if is_about_attention:
        reason += f" It points to {scene.suspect.title if scene.suspect else 'attention'}."
        remedy = f"{words_for(scene)['rule_out']} {remedy}"
    return Finding("unknown", "unknown", reason, " ".join(f"{remedy} {last_resort}".split()), text)


def _error_finding(event: LogEvent, scene: Scene) -> tuple[Rule | None, Finding] | None:
    rule, finding = _known_fault(event, scene) or (None, None)
    is_fatal = _IS_NO_NOTICE.search(event.heads[0]) and not event.was_outlived
    is_notice = rule is None or (rule.kind in _NOTICE_KINDS and not is_fatal)
    was_optional = rule and is_notice and event.was_outlived and not event.pack and rule.kind != "missing_dependency"
    if (event.gravity == "loose" and is_notice) or was_optional or event.heads[-1].startswith("KeyboardInterrupt"):
        return None
    is_about_attention = _is_about_attention(event, scene, rule)
    is_passing = event.was_outlived or event.gravity in ("loose", "logged")
    if event.gravity == "loose" and rule and rule.scope != "attention" and is_about_attention is False:
        return None
    if event.gravity == "loose" and event.was_outlived and not is_about_attention:
        return None
    if is_about_attention is None and is_passing and (rule is None or event.was_outlived):
        text = _first_words(event)
        return None, Finding(
            "unknown", "unrelated", f"{_NAMES_NO_KERNEL}: {text}", _general_remedy(event) or UNKNOWN_REMEDY, text
        )
    if rule is None or finding is None or is_about_attention is False:
        return None, _unexplained(event, scene, rule.kind if rule else "unknown", is_about_attention)
    if rule.scope == "a kernel" and not is_about_attention:
        return None, _unexplained(event, scene, rule.kind, None)
    if event.pack:
        failed = shareable(f"The custom node {event.pack} did not load.")
        finding = dataclasses.replace(finding, reason=f"{failed} {finding.reason}")
    return rule, finding


def _fallback_findings(event: LogEvent, scene: Scene) -> list[tuple[Rule | None, Finding]]:
    """The fall-back, after its cause if that is a fault."""
    evidence, title = shareable(event.heads[0], 400), scene.suspect.title if scene.suspect else "SageAttention 3"
    if event.is_unavailable_choice:
        reason = "The attention that the ModelAttentionBackend node asks for is not available here, so SDPA ran."
        remedy = 'Set that node to "pytorch attention". On RTX 20, RDNA3 or newer, updating ComfyUI may bring it.'
        return [(None, Finding("fallback", "fallback", reason, remedy, evidence))]
    calls = count_text(event.count, "call")
    reason = f"{calls} fell back from {title} to PyTorch's attention (SDPA)."
    cause = _known_fault(event, scene)
    if cause and cause[0].kind == "unsupported_input":
        remedy = (
            "It cannot take those calls on this card, so they run as they would without it. Any other calls still "
            "use it. Compare ComfyUI's s/it with and without it, and keep the quicker."
        )
        return [(None, Finding("fallback", "fallback", reason, remedy, evidence))]
    remedy = "Fix the fault above: until then those calls gain nothing."
    if cause is None:
        remedy = f"attnbench does not know this error. Its doctor tests {title} by itself, and says how to repair it."
    return [*filter(None, [cause]), (None, Finding("fallback", "fallback", reason, remedy, evidence))]


def _gave_way_findings(event: LogEvent, scene: Scene) -> list[tuple[Rule | None, Finding]]:
    """While they load, node packs say which kernels they can do without."""
    if event.was_outlived:
        return []
    evidence = _first_words(event)
    reason = "A node says that it fell back to another attention, so the one that it is set to gains nothing there."
    remedy = "The line gives the node's reason. Update that node, and compare ComfyUI's s/it with and without it."
    if "override" in evidence:
        remedy = "Another node's attention override is in its way. Bypass the other nodes that set attention."
    return [
        *filter(None, [_known_fault(event, scene)]),
        (None, Finding("fallback", "fallback", reason, remedy, evidence)),
    ]


def _folded(unrelated: list[Finding]) -> list[Finding]:
    if not unrelated:
        return []
    examples = "; ".join(finding.evidence[:80] for finding in unrelated[:3]) + ("; ..." if unrelated[3:] else "")
    kind = unrelated[0].kind if len(unrelated) == 1 else "unrelated"
    reason = (
        unrelated[0].reason
        if len(unrelated) == 1
        else f"{len(unrelated)} other errors name no attention kernel: {examples}"
    )
    remedy, stopped = "Nothing here calls for a change of attention.", None if unrelated[1:] else unrelated[0].stopped
    return [Finding(kind, "unrelated", reason, remedy, unrelated[0].evidence, stopped)]


def _importance(event: LogEvent) -> tuple[int, int]:
    """What stopped something, the latest first. Last, what ComfyUI outlived."""
    if event.what_it_stopped:
        return 0, -event.position
    return (3 if event.was_outlived else 2 if event.gravity == "fallback" else 1), event.position


def _explains(cause: Rule | None, symptom: Rule | None, is_same_prompt: bool) -> bool:
    """A fault of the whole install lasts from one prompt to the next."""
    if cause is None or symptom is None or cause.kind not in symptom.causes:
        return False
    return is_same_prompt or (cause.state == "broken" and cause.scope == "attention")


def _findings_of(scenes: list[tuple[LogEvent, Scene]]) -> list[Finding]:
    found: list[tuple[LogEvent, Rule | None, Finding]] = []
    for event, scene in scenes:
        if event.gravity == "fallback":
            found += [(event, *pair) for pair in _fallback_findings(event, scene)]
        elif event.gravity == "gave way":
            found += [(event, *pair) for pair in _gave_way_findings(event, scene)]
        elif explained := _error_finding(event, scene):
            found.append((event, *explained))
    kept: dict[tuple[str, str], Finding] = {}
    unrelated: list[Finding] = []
    for event, rule, symptom in found:
        causes = (one for other, cause, one in found if _explains(cause, rule, other.prompt == event.prompt))
        finding = next(causes, symptom)
        key = (finding.kind, finding.remedy if rule else finding.evidence)
        if stopped := event.what_it_stopped:
            finding = dataclasses.replace(
                finding, reason=f"{_STOPPED_TEXTS[stopped]} {finding.reason}", stopped=stopped
            )
        if finding.state == "unrelated" and (kept or not stopped):
            unrelated.append(finding)
        else:
            kept.setdefault(key, finding)
    unknown = [finding for finding in kept.values() if finding.state == "unknown"]
    return [finding for finding in kept.values() if finding not in unknown[_MOST_UNKNOWN:]] + _folded(unrelated)


def _attention_notes(log: ParsedLog, by_default: str | None, by_node: str | None) -> list[str]:
    flag = SUSPECTS[by_default].flag if by_default in SUSPECTS else ""
    if by_node is None:
        how = f", by the flag {flag}" if flag else ""
        return [f"Attention in use: {_title_of(by_default)}{how}."] if by_default else []
    notes = [f"Attention in use: {_title_of(by_node)}, set by a node ({shareable(log.node_line, 100)})."]
    if flag:
        notes.append(
            f"Both a flag and a node were on. With the node off, {flag} still holds, so switching the node does not "
            "compare it with the default. For that, time a run with neither the flag nor the node."
        )
    return notes


def _silent_node_notes(scenes: list[tuple[LogEvent, Scene]], active: str | None) -> list[str]:
    """Only its traceback shows the kernel of a node that logs nothing."""
    suspects = (scene.suspect for event, scene in scenes if event.gravity == "stopped" and scene.is_by_a_node)
    titles = [suspect.title for suspect in suspects if suspect and suspect.name != active]
    return [f"A node also asked for {title}." for title in dict.fromkeys(titles)]


def _start_notes(log: ParsedLog, system: System) -> list[str]:
    probes = [shareable(event.heads[0], 200) for event in log.events if event.gravity == "probe"]
    notes = [
        f"A start-up test failed, and ComfyUI went on without that part, which is harmless: {line}"
        for line in probes[:3]
    ]
    if "Torch was not compiled with flash attention" in log.text:
        notes.append("torch's warning that it lacks flash attention is harmless: it takes another of its kernels.")
    has_cuda_13 = system.maker in ("NVIDIA", "") and not system.arch.startswith("6.")
    if has_cuda_13 and _OLD_TORCH.search(log.text):
        notes.append(
            "ComfyUI warns that this torch is too old for comfy-kitchen's CUDA kernels, so quantised weights run "
            "slowly. On RTX 20 or newer, install a torch for CUDA 13 (cu130) from https://pytorch.org, and then the "
            "SageAttention that goes with it, if you use that."
        )
    return notes


def explain_log(text: str) -> LogReport:
    log = parse_log(text)
    by_default, by_node = _named_in(log.default_line), _named_in(log.node_line)
    active = by_node or by_default
    events = sorted((event for event in log.events if event.gravity != "probe"), key=_importance)
    if any(event.what_it_stopped and any(event.heads) for event in events):
        events = [event for event in events if any(event.heads)]  # a report repeats a stack bare
    if any(event.is_unavailable_choice for event in events):
        active = by_node = "pytorch"
        log.node_line = "its own choice was not available"
    # A log can hold more distinct lines than there is time for; those that name a kernel go first.
    if len(events) > MOST_EVENTS:
        likely = re.compile("att(?:ention|n)|triton|xformers|CUDA|HIP", re.IGNORECASE)
        events.sort(key=lambda event: (event.gravity != "stopped", not likely.search(event.heads[-1][:200])))
    system, plans_memory = System.from_log(log.text), "model compiler graph breaks" in log.text
    scene = Scene(system, active=SUSPECTS.get(active or ""), plans_memory=plans_memory)
    scenes = [(event, _scene_of(event, scene)) for event in events[:MOST_EVENTS]]
    notes = _attention_notes(log, by_default, by_node) + _silent_node_notes(scenes, active) + _start_notes(log, system)
    fallbacks = sum(e.count for e in events if e.gravity == "fallback" and not e.is_unavailable_choice)
    if fallbacks:
        notes.append(f"Calls that fell back to PyTorch's attention: {fallbacks}.")
    if len(events) > MOST_EVENTS:
        notes.append(f"Only {MOST_EVENTS} of its many different errors were read. Give the log of one run.")
    if not text.strip():
        notes.append("The file is empty. Copy the console's text into it, or give ComfyUI's user/comfyui.log.")
    has_flag = by_default in SUSPECTS and bool(SUSPECTS[by_default].flag)
    return LogReport(_findings_of(scenes), active, has_flag and bool(by_node), fallbacks, notes)
