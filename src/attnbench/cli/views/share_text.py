"""A result in at most 20 lines of Markdown, for a forum or an issue."""

from collections.abc import Iterator

from ...advice.answers import Answer, answers_of
from ...advice.cautions import caveats
from ...advice.chooser import Chooser
from ...base.privacy import shareable
from ...catalogue.kernels.registry import BACKENDS
from ...catalogue.models.registry import popular_models
from ...results.result import Result
from .advice_text import sentences_of
from .answer_lines import ANSWER_HEADER, answer_rows
from .console import markdown_table, markdown_text
from .notes import note_text
from .wording import comfyui_name, score_sentence

_MOST_MODELS = 12


def _package_versions(result: Result) -> Iterator[str]:
    """A name loses its number where the version repeats it, as in SageAttention 2.2.0."""
    found = {BACKENDS[key].package: result.backends[key].version for key in result.working if key in BACKENDS}
    for package, version in found.items():
        if version and package != BACKENDS["sdpa"].package:
            yield f"{package.name.removesuffix(' ' + version.partition('.')[0])} {version}"


def _versions(chooser: Chooser) -> str:
    result, env = chooser.result, chooser.result.env
    parts = [env.platform.partition("-")[0], env.torch and f"torch {env.torch}", env.driver and f"driver {env.driver}"]
    parts += [*_package_versions(result), result.tool.get("version") and f"attnbench {result.tool['version']}"]
    return f"{', '.join(filter(None, parts))}. For {comfyui_name(chooser.comfyui)}, at each model's usual size."


def _main_answers(chooser: Chooser) -> list[Answer]:
    answers = [one for one in answers_of(chooser, every_model=True) if one.is_of_a_model]
    popular = [model.id for model in popular_models()]
    main = [one for model in popular for one in answers if one.model == model and one.advice]
    return (main or answers)[:_MOST_MODELS]


def share_lines(chooser: Chooser) -> list[str]:
    def safe(text: str) -> str:
        return markdown_text(shareable(text, 700))

    answers = _main_answers(chooser)
    # What to run next is for the file's owner, and means nothing to a reader.
    firsts = [sentences_of(note_text(note))[0] for one in answers if one.advice for note in caveats(one.advice)]
    table = [] if chooser.result.env.is_cpu else answer_rows(answers)
    rows = [[shareable(cell, 200) for cell in row] for row in table]
    return [
        f"**{safe(chooser.result.env.card_title.strip())}**. {safe(score_sentence(chooser))}",
        "",
        *([*markdown_table([ANSWER_HEADER, *rows]), ""] if rows else []),
        safe(_versions(chooser)),
        *(["", safe(" ".join(dict.fromkeys(firsts)))] if firsts else []),
    ]
