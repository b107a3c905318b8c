"""Which kernel was running when ComfyUI ended. It may have crashed, or the user may have closed the window."""

from __future__ import annotations

import atexit
import contextlib
import json
import mmap
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ...base.errors import InputError
from ...base.files import lock_until_closed, replace_file
from ...catalogue.case import Case, case_from_row, case_to_row

_NOTE_BYTES = 1024
NO_KERNEL = b" " * _NOTE_BYTES


class LastCall(NamedTuple):
    key: str
    case: Case
    is_trial: bool

    def as_note(self) -> bytes:
        return json.dumps([self.key, case_to_row(self.case), self.is_trial]).encode().ljust(_NOTE_BYTES)[:_NOTE_BYTES]


class CrashRecord:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._note: mmap.mmap | bytearray = bytearray(NO_KERNEL)

    def ban_file(self, build: str) -> Path:
        """A ban is a file of its own, which outlives the tunings and can be deleted."""
        return self._folder / f"faulted-{build}.txt"

    def ban(self, build: str, reason: str) -> None:
        with contextlib.suppress(OSError):
            replace_file(self.ban_file(build), f"{reason}\nDelete this file to have it tried again.\n".encode())

    def note(self, note: bytes) -> None:
        """This runs around every call, so it only writes to memory. The system saves that even if the process dies."""
        self._note[:] = note

    def take_last_calls(self) -> list[LastCall]:
        calls = []
        for path in self._folder.glob("running-*"):
            with contextlib.suppress(OSError):  # it is locked by another ComfyUI that is still running
                with path.open("r+b") as file:
                    lock_until_closed(file.fileno())
                    note = file.read(_NOTE_BYTES)
                path.unlink()
                with contextlib.suppress(ValueError, TypeError, AttributeError, InputError):
                    key, row, is_trial = json.loads(note)
                    calls.append(LastCall(str(key), case_from_row(row), bool(is_trial)))
        return calls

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
            atexit.register(self.note, NO_KERNEL)  # Ctrl-C ends ComfyUI without ending this thread's work
            try:
                yield
            finally:
                atexit.unregister(self.note)
                self._note = bytearray(NO_KERNEL)
                stack.close()
                with contextlib.suppress(OSError):
                    path.unlink()
