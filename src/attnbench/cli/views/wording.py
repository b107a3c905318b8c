"""An answer in sentences, for every view that gives it: what to set, and what it gains."""

from ...advice.cautions import fault_of
from ...advice.chooser import Chooser
from ...advice.options import Option
from ...advice.record import Advice, Verdict
from ...base.units import figure, percent
from ...catalogue.comfyui.routing import Setting
from ...catalogue.comfyui.version import ComfyUI, version_text
from ...catalogue.comfyui.widgets import KernelNode
from ...catalogue.kernels.registry import kernel_title
from ...catalogue.notes import Note, noted
from .notes import note_texts

AUTO_TITLE = "Attention Auto"
_ASK_FOR_STEP = "Give --step-seconds (ComfyUI's s/it) to learn by how much."
_REASONS_AT_MOST = 3

_VERDICT_TEXTS: dict[Verdict, str] = {
    "use_node": "Use the node Attention Auto, which would run {kernel} here.",
    "use_setting": "Use {kernel}: {how}.",
    "keep_default": "Keep ComfyUI's default: {reasons}.",
    "keep_setting": "Keep {kernel}, as it is: {how}. No flag reaches this model, and {reasons}.",
    "too_large": "This is too large for the card, whatever the setting. Choose a smaller size or fewer frames.",
    "no_default": "No setting can be recommended without the default's time.",
    "nothing_works": "No setting that ComfyUI offers works on these calls here.",
}


def score_sentence(chooser: Chooser) -> str:
    score, result = chooser.score, chooser.result
    if score is None:
        if chooser.damage or result.is_old:
            return (
                f"No score: {'the file was edited or damaged' if chooser.damage else 'the old tool checked no output'}."
            )
        return f"No score: {'it needs the standard rows, on a GPU' if result.complete else 'the run is unfinished'}."
    text = f"Score: {figure(score.tflops)} TFLOPS with {kernel_title(score.kernel)} (attention only"
    text += ")" if score.is_steady else "; unsteady times)"
    if score.default_tflops is None:
        return f"{text}; ComfyUI's default has no figure."
    if score.kernel == score.default_kernel:
        return f"{text}, which is ComfyUI's default."
    return f"{text}; ComfyUI's default gets {figure(score.default_tflops)}."


def comfyui_name(comfyui: ComfyUI) -> str:
    name = version_text(comfyui.version) or version_text(comfyui.release) + (" or later" if comfyui.flash_first else "")
    return f"ComfyUI {name}"


def comfyui_text(comfyui: ComfyUI) -> str:
    origin = {
        "found": "found on this machine",
        "given": "as given",
        "assumed": "assumed; --comfyui names another",
        "file": "as when the file was measured; --comfyui names another",
    }
    return f"{comfyui_name(comfyui)} ({origin[comfyui.origin]})"


def setting_text(setting: Setting, key: str) -> str:
    node = setting.switch.node
    return {
        "default": "no flag (ComfyUI's default)",
        "unmeasured_default": "no flag (ComfyUI's default itself was not measured)",
        "switch": setting.switch.flag or (f'node "{node.name}", {node.setting}' if node else ""),
        "needs_update": f"needs ComfyUI {version_text(setting.switch.since)} or later",
        "own_kernel": f"your own kernel {key}, called from a node's attention override",
        "auto": f'node "{AUTO_TITLE}"',
        "auto_fast": f'node "{AUTO_TITLE}", quality = fast',
        "trained_only": 'node "Model Sparse Attention", only with weights that were trained for it',
        "barred": "no value of the deciding widget is known to run it",
        "none": "ComfyUI has no switch for it",
    }[setting.kind]


def how_to_get(option: Option) -> str:
    return setting_text(option.setting, option.backend)


def choice_title(advice: Advice) -> str:
    if advice.best is None:
        return "no answer"
    return {"use_node": AUTO_TITLE, "keep_default": "the default"}.get(
        advice.verdict, kernel_title(advice.best.backend)
    )


def _bound(advice: Advice, option: Option) -> str:
    """The node's own checks cost some of what its kernels gain."""
    return "at most" if advice.step_gain_is == "at_most" else "up to" if option is advice.with_node else "about"


def _step_change(advice: Advice, option: Option) -> str:
    """The change is in seconds where a step's length is not known well enough for a percentage."""
    amount, steps = percent(option.step_gain or 0.0), advice.generation.steps
    if advice.step_gain_is == "unknown" and steps:
        amount = figure(abs(option.saved_s or 0.0) / steps, " s")
    bound = "" if amount.startswith("under") else f"{_bound(advice, option)} "
    return f"{bound}{amount} {'quicker' if (option.saved_s or 0.0) >= 0 else 'slower'}"


def gain_text(advice: Advice, option: Option) -> str:
    """Give a step's gain, and never a ratio: a kernel five times as quick may save a twelfth of a step."""
    if option.saved_s is None or not advice.baseline.attention_s:
        return f"no gain is known (the default: {advice.baseline.status})"
    over = f" than {advice.baseline.backend}" if advice.has_stand_in else ""
    if advice.is_over_old_sdpa:
        over = " than the old tool's SDPA"
    if option.step_gain is not None:
        return f"a step {_step_change(advice, option)}{over}"
    share = option.saved_s / advice.baseline.attention_s
    amount = f"{1 - share:.1f} times" if share <= -1 else percent(share)
    return f"attention alone {amount} {'quicker' if share >= 0 else 'slower'}{over}"


def _is_slower(advice: Advice, option: Option) -> bool:
    return (option.saved_s or 0.0) < -0.03 * (advice.baseline.attention_s or 0.0)


def slower_settings(advice: Advice) -> str:
    """A flag holds for every model, so it matters where one costs time."""
    titles = [kernel_title(option.backend) for option in advice.rivals if _is_slower(advice, option)]
    return f"slower with {', '.join(titles)}" if titles else ""


def _why_not(advice: Advice, option: Option) -> str:
    title = kernel_title(option.backend)
    if option.fits is False:
        return f"{title} does not fit the card"
    if option.saved_s is None:
        return f"{title} {'is ruled out' if fault_of(option) else 'cannot serve these calls'}"
    if _is_slower(advice, option):
        return f"{title} is slower ({gain_text(advice, option)})"
    return f"{title} makes no difference that can be told from noise"


def reasons_to_keep(advice: Advice) -> str:
    reasons = [_why_not(advice, option) for option in advice.rivals]
    if len(reasons) > _REASONS_AT_MOST:
        reasons[_REASONS_AT_MOST - 1 :] = ["no other setting does better"]
    firsts = [note for option in advice.options for note in option.notes[:1]]
    unused = [note for note in firsts if note.kind in ("ignores_patch_nodes", "refuses_low_precision")]
    return "; ".join(reasons or note_texts(unused[:1])) or "no other setting was tested"


def decider_sentence(node: KernelNode) -> str:
    widget = f"its widget {node.menu.widget}" if node.menu and node.menu.widget else "its attention widget"
    value = f"is set to {node.value}" if node.value else "could not be read"
    return f"No flag reaches this model: {node.label} chooses the kernel, and {widget} {value}."


def _choice_at_size(advice: Advice | None) -> str:
    if advice is None or not advice.is_given:
        return "the choice is not known"
    if advice.with_node:
        return f"the choice would be {kernel_title(advice.with_node.backend)}, through {AUTO_TITLE}"
    return f"the choice would be {choice_title(advice)}" if advice.best else "it is too large for the card"


def other_choice_notes(advice: Advice) -> list[Note]:
    """Say what would change the choice: another size than the assumed one, or a widget's node being left out."""
    notes = [
        noted("other_size", size, _choice_at_size(other))
        for size, other in zip(("half", "twice"), advice.at_other_sizes, strict=False)
        if advice.best and _choice_at_size(other) != _choice_at_size(advice)
    ]
    if advice.at_other_sizes and advice.best and not notes:
        notes.append(noted("same_at_other_sizes"))
    if (way := advice.without_widget) and (node := advice.generation.decider) and node.menu:
        title = AUTO_TITLE if way.setting.kind == "auto" else kernel_title(way.backend)
        remedy = f"set it to {node.menu.hands_back}" if node.menu.hands_back else "bypass it"
        notes.append(noted("quicker_without_widget", title, node.label, remedy))
    return notes


def _recommendation(advice: Advice) -> str:
    lead, text = advice.lead, _VERDICT_TEXTS[advice.verdict]
    if advice.verdict == "no_default" and (node := advice.generation.decider):
        return f"{decider_sentence(node)} That was not measured, so nothing can be called quicker: leave it."
    if lead is None:
        return text
    sentence = text.format(kernel=kernel_title(lead.backend), how=how_to_get(lead), reasons=reasons_to_keep(advice))
    if lead.saved_s and lead.saved_s > 0 and not advice.is_over_old_sdpa:
        before, after = figure(advice.baseline.attention_s), figure(lead.attention_s)
        sentence += f" Attention then takes {after} s a generation instead of {before} s."
    return sentence


def _part_of_a_step(advice: Advice, lead: Option) -> str:
    """This is the sentence for when only attention's own time is known."""
    generation = advice.generation
    attention = sum(case.flops * case.calls for case in generation.cases)
    other = sum(stage.other_flops for stage in generation.stages)
    share = f" ({percent(attention / (attention + other))} of this model's arithmetic)" if other else ""
    sentences = [f"Attention is only part of a step{share}, so a step changes by less than attention does."]
    if advice.is_over_old_sdpa and lead.saved_s:
        sentences.insert(0, f"That makes {gain_text(advice, lead)}.")
    if generation.steps and not advice.step_seconds:
        sentences.append(_ASK_FOR_STEP)
    return " ".join(sentences)


def _why_no_share(advice: Advice) -> str:
    if advice.is_over_old_sdpa:
        return "The old tool's SDPA can be slower than ComfyUI's default."
    reasons = {
        "gguf": "GGUF weights slow the rest of a step, so your gain is smaller.",
        "quantised": "The rest of a step depends on your quantised weights, so the gain in percent is not known.",
        "16-bit": "This model does not fit the card in 16 bits, so the gain in percent depends on your weights.",
    }
    return reasons[advice.generation.weights] + (
        "" if advice.step_seconds else " Give --step-seconds (ComfyUI's s/it) for yours."
    )


def _step_sentence(advice: Advice) -> str:
    lead, attention_s = advice.lead, advice.baseline.attention_s
    if lead is None or attention_s is None:
        return ""
    if advice.total_s is None or lead.step_gain is None:
        return _part_of_a_step(advice, lead)
    if advice.step_gain_is != "expected":
        return f"Expect a step {_step_change(advice, lead)}. {_why_no_share(advice)}" if lead.saved_s else ""
    share = f"Attention is about {percent(attention_s / advice.total_s)} of a step here".replace("about under", "under")
    if not lead.saved_s:
        return f"{share}."
    than = " than a default that fitted the card" if lead.saved_s < 0 else ""
    return f"{share}; expect {_step_change(advice, lead)}{than}."


def without_node_notes(advice: Advice) -> list[Note]:
    best = advice.best
    if advice.with_node is None or best is None:
        return []
    if advice.keeps_baseline:
        return [noted("without_node_keep")]
    return [noted("without_node", kernel_title(best.backend), how_to_get(best), gain_text(advice, best))]


def answer_sentences(advice: Advice) -> list[str]:
    notes = [*other_choice_notes(advice), *without_node_notes(advice)]
    return list(filter(None, [_recommendation(advice), _step_sentence(advice), *note_texts(notes)]))
