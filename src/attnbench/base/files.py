"""Writing a file so that it is whole at every moment, and no earlier file is lost."""

import contextlib
import errno
import itertools
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from .errors import InputError
from .text import os_reason


def _staging_path(path: Path) -> Path:
    return path.with_name(f".{path.name[:80]}.tmp")


def _write_staged(staging: Path, data: bytes) -> None:
    with staging.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())  # a lost GPU ends in a hard reset


def replace_file(path: Path, data: bytes) -> None:
    staging = _staging_path(path)
    try:
        _write_staged(staging, data)
        for tries_left in range(20, -1, -1):
            try:
                os.replace(staging, path)
                return
            except PermissionError:  # Windows refuses while a virus scanner or a viewer has it open
                if not tries_left:
                    raise
                time.sleep(0.1)
    finally:
        with contextlib.suppress(OSError):
            staging.unlink()


def write_failure(error: OSError) -> str:
    """Name the cause and the remedy."""
    remedy = "Free some space on that disk" if error.errno == errno.ENOSPC else "Check that you can write there"
    if sys.platform == "win32" and isinstance(error, PermissionError):
        remedy = "Another program, such as an editor or a viewer, probably has it open: close that program"
    return f"{os_reason(error).rstrip('.')}. {remedy}."


def numbered_siblings(path: Path) -> Iterator[Path]:
    yield path
    for number in itertools.count(2):
        yield path.with_name(f"{path.stem}_{number}{path.suffix}")


def create_file(wanted: Path, data: bytes) -> Path:
    """Write under the first free name, even while another run does the same."""
    staging = wanted.with_name(f".attnbench-{os.getpid()}.tmp")
    try:
        _write_staged(staging, data)
        for path in numbered_siblings(wanted):
            try:
                try:
                    os.link(staging, path)
                except OSError:  # taken, or a file system without hard links
                    path.touch(exist_ok=False)
                    os.replace(staging, path)
            except FileExistsError:
                continue
            return path
        raise AssertionError("the siblings never end")
    finally:
        with contextlib.suppress(OSError):
            staging.unlink()


def lock_until_closed(descriptor: int) -> None:
    if sys.platform == "win32":
        import msvcrt

        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)


@contextlib.contextmanager
def sole_writer_of(path: Path) -> Iterator[None]:
    """The lock is on a file beside it, since each save replaces it. The system lifts it however the run ends."""
    lock = path.with_name(f".{path.name[:80]}.lock")
    with lock.open("ab") as file:
        try:
            lock_until_closed(file.fileno())
        except (BlockingIOError, PermissionError):
            raise InputError(f"another run is still writing {path}. Let it finish, or stop it first.") from None
        except OSError:  # a file system without locks
            pass
        try:
            yield
        finally:
            file.close()  # Windows cannot remove an open file
            with contextlib.suppress(OSError):
                lock.unlink()
