"""The worker's line to its supervisor."""

import contextlib
import os
import queue
import signal
import sys
import threading
import time

from .messages import Doing, Reply, Request, decode_message, encode_message

MESSAGE_MARK = "@attnbench "  # start-up hooks can print before the channel is made private
LOG_MARK = b"@attnbench-log "  # this says on the error stream whose output follows
ANNOUNCE_EVERY_S = 0.05


def _die_with_children() -> None:
    if sys.platform != "win32" and os.getpgrp() == os.getpid():
        os.killpg(0, signal.SIGKILL)
    os._exit(1)


def log_heading(row: int | None, key: str | None) -> bytes:
    return LOG_MARK + f"{row} {key!r}\n".encode()


class Channel:
    """Takes over standard input and output, so that a library's `print` goes to the error stream."""

    def __init__(self) -> None:
        self._out = os.fdopen(os.dup(1), "w", encoding="ascii")
        self._in, self._log, self._pid = os.dup(0), os.dup(2), os.getpid()
        os.dup2(2, 1)
        with open(os.devnull, "rb") as nothing:
            os.dup2(nothing.fileno(), 0)
        self._requests: queue.SimpleQueue[Request] = queue.SimpleQueue()
        self._announced: tuple[tuple[int | None, str | None], float] = ((None, None), 0.0)
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        with contextlib.suppress(OSError, ValueError), os.fdopen(self._in, "rb") as requests:
            for line in requests:
                self._requests.put(decode_message(line))
        _die_with_children()  # the supervisor is gone

    def receive(self) -> Request:
        return self._requests.get()

    def _end_if_forked(self) -> None:
        """A kernel that forks can return twice."""
        if os.getpid() != self._pid:
            os._exit(0)

    def send(self, reply: Reply) -> None:
        self._end_if_forked()
        try:
            self._out.write(f"\n{MESSAGE_MARK}{encode_message(reply)}\n")
            self._out.flush()
        except OSError:
            _die_with_children()

    def doing(self, row: int | None, key: str | None, expected_s: float = 0.0) -> None:
        """Name the kernel about to run, or None for our own work. The supervisor's clock starts again."""
        self._end_if_forked()
        subject, now = (row, key), time.monotonic()
        if subject != self._announced[0]:
            os.write(self._log, b"\n" + log_heading(row, key))
        if expected_s or subject != self._announced[0] or now - self._announced[1] > ANNOUNCE_EVERY_S:
            self._announced = (subject, now)
            self.send(Doing(row, key, expected_s))

    def doing_in_this_row(self, key: str) -> None:
        self.doing(self._announced[0][0], key)
