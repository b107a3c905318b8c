"""No sentence is state."""

import typing

import pytest

from attnbench.catalogue.notes import NoteKind
from attnbench.cli.views import wording
from attnbench.cli.views.notes import NOTE_TEXTS
from support import H100, ROOT

QUESTIONS = [("sdxl",), ("wan2.2", "--max-vram", 2), ("ace-step-1.5",), ("minimax-h3", "--frames", 1000), ("ltx-2.3",)]
WORDS = {"advice", "instructions", "notes", "how"}


def without_words(value):
    if isinstance(value, dict):
        return {key: without_words(inner) for key, inner in value.items() if key not in WORDS}
    return list(map(without_words, value)) if isinstance(value, list) else value


def test_every_kind_of_note_has_its_words_and_is_used():
    kinds = typing.get_args(NoteKind)
    source = "".join(path.read_text() for path in (ROOT / "src").rglob("*.py") if path.name != "notes.py")
    assert set(NOTE_TEXTS) == set(kinds) and [kind for kind in kinds if f'"{kind}"' not in source] == []


@pytest.mark.parametrize("question", QUESTIONS, ids=lambda question: question[0])
def test_rewording_every_note_and_setting_changes_no_advice(advise, monkeypatch, question):
    before, _ = advise(H100, *question)
    for kind in NOTE_TEXTS:
        monkeypatch.setitem(NOTE_TEXTS, kind, "Other words.")
    monkeypatch.setattr(wording, "setting_text", lambda setting, key: "another label")
    after, _ = advise(H100, *question)
    assert without_words(after) == without_words(before) and after["options"] != before["options"]
    assert after["advice"].split()[:2] == before["advice"].split()[:2]
