"""What Attention Auto remembers about a machine, in ComfyUI's user folder."""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import hashlib
import json
import mmap
import os
from collections.abc import Iterator
from pathlib import Path

from ...base.files import lock_until_closed, replace_file
from ...base.text import JsonDict
from .tuning import Tuning

_MOST_TUNINGS = 200
_NOTE_BYTES = 256


def digest_of(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


class TuningStore:
    """A file that is damaged or cannot be written only costs a new tuning."""

    def __init__(self, folder: Path, machine: JsonDict) -> None:
        self.folder, self._machine = folder, machine
        self._path = folder / f"tunings-{digest_of(machine)}.json"
        self.screenings: dict[str, JsonDict] = {}  # by dtype and kernel
        self._tunings: dict[str, Tuning] = {}
        self._saved_digest = ""
        self.write_error: OSError | None = None
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
            document = json.loads(self._path.read_bytes())
            if document["digest"] == digest_of(content := document["content"]):
                self._tunings = {name: Tuning.from_json(data) for name, data in content["tunings"].items()}
                self.screenings, self._saved_digest = content["screenings"], document["digest"]

    def tuning_for(self, name: str) -> Tuning:
        if name not in self._tunings and len(self._tunings) >= _MOST_TUNINGS:
            del self._tunings[next(iter(self._tunings))]
        return self._tunings.setdefault(name, Tuning())

    def save(self) -> None:
        tunings = {name: dataclasses.asdict(tuning) for name, tuning in self._tunings.items()}
        content = {"machine": self._machine, "screenings": self.screenings, "tunings": tunings}
        if (digest := digest_of(content)) == self._saved_digest:
            return
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            replace_file(self._path, json.dumps({"digest": digest, "content": content}, indent=1).encode())
            self._saved_digest, self.write_error = digest, None
        except OSError as error:
            self.write_error = error


class FaultRecord:
    """Kernels that took ComfyUI down. Each is a file of its own, which outlives the tunings and can be deleted."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._note: mmap.mmap | bytearray = bytearray(_NOTE_BYTES)
        self._blame_for_deaths()

    def path_of(self, build: str) -> Path:
        return self._folder / f"faulted-{build}.txt"

    def add(self, build: str, reason: str) -> None:
        with contextlib.suppress(OSError):
            replace_file(self.path_of(build), f"{reason}\nDelete this file to have it tried again.\n".encode())

    def note_running(self, build: str) -> None:
        """This runs around every call, so it only writes to memory. The system saves that even if the process dies."""
        self._note[:] = build.encode().ljust(_NOTE_BYTES)

    def _blame_for_deaths(self) -> None:
        for path in self._folder.glob("running-*"):
            with contextlib.suppress(OSError):  # locked, by another ComfyUI that is still running
                with path.open("r+b") as file:
                    lock_until_closed(file.fileno())
                    build = file.read(_NOTE_BYTES).decode("ascii", "ignore").strip(" \0")
                if build.replace("-", "_").isidentifier():
                    self.add(build, "ComfyUI ended while this kernel was running.")
                path.unlink()

    @contextlib.contextmanager
    def keeping_notes(self) -> Iterator[None]:
        path = self._folder / f"running-{os.getpid()}"
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):
                self._folder.mkdir(parents=True, exist_ok=True)
                file = stack.enter_context(path.open("w+b"))
                file.truncate(_NOTE_BYTES)
                self._note = stack.enter_context(mmap.mmap(file.fileno(), _NOTE_BYTES))
                lock_until_closed(file.fileno())
            atexit.register(self.note_running, "")  # Ctrl-C ends ComfyUI without ending this thread's work
            try:
                yield
            finally:
                atexit.unregister(self.note_running)
                self._note = bytearray(_NOTE_BYTES)
                stack.close()
                with contextlib.suppress(OSError):
                    path.unlink()
