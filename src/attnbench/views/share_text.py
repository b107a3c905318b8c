"""A result in at most 20 lines of Markdown, for a forum or an issue."""

from ..analysis.answers import Answer, answers_of
from ..analysis.chooser import Chooser
from ..privacy import shareable
from .answer_lines import ANSWER_HEADER, answer_rows
from .brevity import sentences_of
from .cautions import caveats
from .markdown import markdown_table, markdown_text
from .wording import comfyui_name, score_sentence

_MAIN_MODELS = (
    *("sdxl", "flux1", "flux2-klein-9b", "z-image", "krea2", "qwen-image-edit"),
    *("ltx-2.3", "wan2.2", "hunyuanvideo-1.5", "minimax-h3"),
)
_PACKAGES = {"SageAttention": ("sa2", "sa1"), "SageAttention 3": ("sa3",), "comfy-kitchen": ("ck_int8",)}
_PACKAGES |= {"FlashAttention": ("fa2", "fa3"), "xformers": ("xformers",)}


def _versions(chooser: Chooser) -> str:
    result, env = chooser.result, chooser.result.env
    found = {"torch": env.get("torch"), "driver": env.get("driver")}
    for name, keys in _PACKAGES.items():
        found[name] = next((result.backends[key].version for key in keys if key in result.working), None)
    found["attnbench"] = None if result.is_old else result.tool.get("version")
    system = str(env.get("platform") or "").partition("-")[0]
    parts = [system, *(f"{name} {version}" for name, version in found.items() if version)]
    return f"{', '.join(filter(None, parts))}. For {comfyui_name(chooser.comfyui)}, at each model's usual size."


def _main_answers(chooser: Chooser) -> list[Answer]:
    answers = [one for one in answers_of(chooser, every_model=True) if one.is_of_a_model]
    main = [one for model in _MAIN_MODELS for one in answers if one.model == model and one.advice]
    return (main or answers)[: len(_MAIN_MODELS)]


def share_lines(chooser: Chooser) -> list[str]:
    def safe(text: str) -> str:
        return markdown_text(shareable(text, 700))

    answers = _main_answers(chooser)
    # What to run next is for the file's owner, and means nothing to a reader.
    firsts = [sentences_of(line)[0] for one in answers if one.advice for line in caveats(one.advice)]
    table = [] if chooser.result.card.kind == "cpu" else answer_rows(answers)
    rows = [[shareable(cell, 200) for cell in row] for row in table]
    return [
        f"**{safe(chooser.result.card_title.strip())}**. {safe(score_sentence(chooser))}",
        "",
        *([*markdown_table([ANSWER_HEADER, *rows]), ""] if rows else []),
        safe(_versions(chooser)),
        *(["", safe(" ".join(dict.fromkeys(firsts)))] if firsts else []),
    ]
