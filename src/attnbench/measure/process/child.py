"""One worker process, seen from outside."""

import collections
import contextlib
import ctypes
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import IO, Any

from ...base.identity import STANDALONE, own_path
from ...results.cells import FailedCell
from .channel import ANNOUNCE_EVERY_S, LOG_MARK, MESSAGE_MARK, log_heading
from .messages import Doing, Done, Quit, Reply, Request, decode_message, encode_message

# Each status has its meaning, and the kind of its rule in diagnosis/rules.py.
_WINDOWS_EXITS = {
    0xC0000005: ("access violation", "process_crash"),
    0xC000001D: ("an instruction that this CPU lacks", "process_crash"),
    0xC000007B: ("a DLL of the wrong kind", "other_python"),
    0xC00000FD: ("stack overflow", "process_crash"),
    0xC0000135: ("a missing DLL", "windows_runtime"),
    0xC0000139: ("a DLL of the wrong version", "other_torch"),
    0xC0000374: ("heap corruption", "process_crash"),
    0xC0000409: ("abort", "process_crash"),
}
_JOBS: dict[int, ctypes.c_void_p] = {}  # by process id


class WorkerLostError(Exception):
    """`is_reported` says that the worker has put its fault into a cell already."""

    def __init__(self, message: str, cause: str = "", is_reported: bool = False) -> None:
        super().__init__(message)
        self.is_reported = is_reported
        self.cell = FailedCell("timeout" if cause == "timeout" else "crashed", message, cause)


def _windows_job(kernel32: Any) -> ctypes.c_void_p:
    """A job whose processes end when it is closed: by us, or by this process's end, however that comes."""
    kernel32.CreateJobObjectW.restype = ctypes.c_void_p
    job = ctypes.c_void_p(kernel32.CreateJobObjectW(None, None))
    limits = (ctypes.c_uint32 * 36)()  # JOBOBJECT_EXTENDED_LIMIT_INFORMATION on 64-bit Windows
    limits[4] = 0x2000  # LimitFlags = JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE
    kernel32.SetInformationJobObject(job, 9, limits, ctypes.sizeof(limits))
    return job


def start_child(command: list[str], **pipes: Any) -> "subprocess.Popen[bytes]":
    """Start a process that Ctrl-C does not reach: the supervisor decides when it ends."""
    if sys.platform == "win32":
        child = subprocess.Popen(command, creationflags=subprocess.CREATE_NEW_PROCESS_GROUP, **pipes)
        kernel32 = ctypes.windll.kernel32
        _JOBS[child.pid] = _windows_job(kernel32)
        kernel32.AssignProcessToJobObject(_JOBS[child.pid], ctypes.c_void_p(int(child._handle)))
        return child
    return subprocess.Popen(command, start_new_session=True, **pipes)


def kill_child(child: "subprocess.Popen[bytes]") -> None:
    """The processes that it started end too."""
    with contextlib.suppress(OSError):
        if sys.platform != "win32":
            os.killpg(child.pid, signal.SIGKILL)
        elif job := _JOBS.pop(child.pid, None):
            ctypes.windll.kernel32.CloseHandle(job)
        child.kill()
    with contextlib.suppress(subprocess.TimeoutExpired):  # a hung driver can hold a killed process
        child.wait(30)


def _death(code: int | None) -> WorkerLostError:
    if code is not None and code < 0:
        with contextlib.suppress(ValueError):
            name = signal.Signals(-code).name
            cause = "process_killed" if name == "SIGKILL" else "process_crash"
            return WorkerLostError(f"the worker was killed by {name}", cause)
    if code in _WINDOWS_EXITS:
        meaning, cause = _WINDOWS_EXITS[code]
        return WorkerLostError(f"the worker ended with {meaning} (0x{code:X})", cause)
    return WorkerLostError(f"the worker exited with status {code}")


class WorkerProcess:
    def __init__(self, variables: dict[str, str], while_waiting: Callable[[], None]) -> None:
        self._while_waiting, pipe = while_waiting, subprocess.PIPE
        self._process = start_child(worker_command(), stdin=pipe, stdout=pipe, stderr=pipe, env=os.environ | variables)
        self._messages: queue.SimpleQueue[Reply | None] = queue.SimpleQueue()
        self._logs: dict[bytes, collections.deque[bytes]] = {}
        self.doing = Doing()
        # Threads, because Windows cannot wait on a pipe.
        for reader, stream in ((self._read_messages, self._process.stdout), (self._read_log, self._process.stderr)):
            threading.Thread(target=reader, args=(stream,), daemon=True).start()

    def _read_messages(self, stream: IO[bytes]) -> None:
        mark = MESSAGE_MARK.encode()
        with stream:
            for line in stream:
                if line.startswith(mark) and line.endswith(b"\n"):
                    self._messages.put(decode_message(line[len(mark) :]))
        self._messages.put(None)

    def _read_log(self, stream: IO[bytes]) -> None:
        heading = log_heading(None, None)
        with stream:
            while line := stream.readline(2000):
                if line.startswith(LOG_MARK):
                    heading = line
                    self._logs.pop(heading, None)
                elif line.strip():
                    self._logs.setdefault(heading, collections.deque(maxlen=80)).append(line)

    def log_of(self, row: int | None, key: str | None) -> str:
        """What this kernel printed in its last turn on this row; a compiler's own error is often only there."""
        time.sleep(0.05)
        return b"".join(tuple(self._logs.get(log_heading(row, key), ()))).decode("utf-8", "replace")

    def _send(self, request: Request) -> None:
        assert self._process.stdin
        with contextlib.suppress(OSError):  # a dead worker shows as the end of its messages
            self._process.stdin.write(encode_message(request).encode() + b"\n")
            self._process.stdin.flush()

    def request(self, request: Request, limit_s: Callable[[Doing], float]) -> Iterator[Reply]:
        """Yield the worker's messages. `limit_s` gives the time allowed for what it says it is doing."""
        self.doing = Doing()
        self._send(request)
        while not isinstance(message := self._next_message(limit_s(self.doing)), Done):
            if isinstance(message, Doing):
                self.doing = message
            yield message
        if message.is_poisoned:
            raise WorkerLostError("a device fault", is_reported=True)

    def _next_message(self, limit_s: float) -> Reply:
        deadline = time.monotonic() + limit_s + self.doing.expected_s + 2 * ANNOUNCE_EVERY_S
        while True:
            self._while_waiting()
            has_ended = self._process.poll() is not None  # a grandchild can keep the pipe open
            try:
                message = self._messages.get(timeout=0.1)
            except queue.Empty:
                message = None
                if not has_ended:
                    if time.monotonic() < deadline:
                        continue
                    raise WorkerLostError(f"no answer within {limit_s:g} s", "timeout") from None
            if message is not None:
                return message
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(10)
            raise _death(self._process.returncode)

    def stop(self, gently: bool = False) -> None:
        """Killing saves seconds of tidying up, but a profiler writes its report at a normal exit."""
        if gently:
            self._send(Quit())
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(60)
        kill_child(self._process)
        with contextlib.suppress(OSError):
            assert self._process.stdin
            self._process.stdin.close()


def worker_command() -> list[str]:
    """Start a worker that sees the same packages as this process, even under a ._pth file.

    It is unbuffered, so that what a kernel prints is not lost in its crash, or blamed on the next one.
    """
    flags = {"-s": sys.flags.no_user_site, "-E": sys.flags.ignore_environment, "-I": sys.flags.isolated}
    python = [sys.executable, "-u", *(flag for flag, is_set in flags.items() if is_set)]
    if STANDALONE:
        return [*python, str(own_path()), "_worker"]
    bootstrap = (
        "import sys; sys.path[:] = [p for p in sys.path if p] + [sys.argv[1]]; "
        "from attnbench.measure.process.worker import worker_main; worker_main()"
    )
    return [*python, "-c", bootstrap, str(own_path().parent)]
