"""What Attention Auto remembers about a machine, in ComfyUI's user folder."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import json
from pathlib import Path

from ...base.files import replace_file
from ...base.text import JsonDict
from .tuning import Tuning, are_near

_MOST_TUNINGS = 200
_NEAR_SIZES = 1.3


def digest_of(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


class CacheFile:
    """A file that is deleted, damaged or cannot be written only costs a new tuning."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._stamp: tuple[int, int] | None = None
        self.write_error: OSError | None = None

    def _stamp_now(self) -> tuple[int, int] | None:
        with contextlib.suppress(OSError):
            status = self._path.stat()
            return status.st_mtime_ns, status.st_size
        return None

    def read_if_changed(self) -> JsonDict | None:
        """Return None if it is as we last read or wrote it."""
        if (stamp := self._stamp_now()) == self._stamp:
            return None
        self._stamp = stamp
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
            document = json.loads(self._path.read_bytes())
            if document["digest"] == digest_of(document["content"]):
                return dict(document["content"])
        return {}

    def write(self, content: JsonDict) -> None:
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            replace_file(self._path, json.dumps({"digest": digest_of(content), "content": content}, indent=1).encode())
            self._stamp, self.write_error = self._stamp_now(), None
        except OSError as error:
            self.write_error = error


class TuningStore:
    def __init__(self, path: Path) -> None:
        self.file = CacheFile(path)
        self._tunings: list[tuple[str, Tuning]] = []  # each has its set-up; the oldest is first

    def refresh(self) -> None:
        if (content := self.file.read_if_changed()) is not None:
            self._tunings = [(setup, Tuning.from_json(data)) for setup, data in content.get("tunings", [])]

    def tuning_for(self, setup: str, size: int) -> Tuning:
        """The oldest near size holds, so that a later tuning never changes an earlier one's pictures."""
        for known, tuning in self._tunings:
            if known == setup and are_near(tuning.size, size, _NEAR_SIZES):
                return tuning
        self._tunings = [*self._tunings[1 - _MOST_TUNINGS :], (setup, Tuning(size))]
        return self._tunings[-1][1]

    def forget_unfinished(self) -> None:
        self._tunings = [(setup, tuning) for setup, tuning in self._tunings if tuning.winner]

    def save(self) -> None:
        kept = [(setup, tuning) for setup, tuning in self._tunings if not tuning.was_short_of_memory]
        self.file.write({"tunings": [(setup, dataclasses.asdict(tuning)) for setup, tuning in kept]})
