"""Fitting cautions into what is left of a limit on words."""

import re
from collections.abc import Sequence


def word_count(texts: Sequence[str]) -> int:
    return sum(len(text.split()) for text in texts)


def sentences_of(text: str) -> list[str]:
    return re.split(r"(?<=\.) (?=[A-Z])", text)


def fitted(cautions: Sequence[str], words: int) -> list[str]:
    """Each one, cut to whole sentences; empty where none fits. All first sentences come before any second one."""
    waiting = list(map(sentences_of, cautions))
    kept: list[list[str]] = [[] for _ in cautions]
    while any(waiting):
        for own, rest in zip(kept, waiting, strict=True):
            if rest and (needed := word_count(rest[:1])) <= words:
                words -= needed
                own.append(rest.pop(0))
            else:
                rest.clear()
    return [" ".join(sentences) for sentences in kept]
