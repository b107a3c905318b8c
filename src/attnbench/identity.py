"""What this program is, and how to start it again."""

import hashlib
import sys
from pathlib import Path

VERSION = "1.2.0"
STANDALONE = False  # True in the generated scripts


def own_path() -> Path:
    """The script, or the package's folder."""
    here = Path(__file__).resolve()
    return here if STANDALONE else here.parent


def tool_record() -> dict[str, str]:
    files = [own_path()] if STANDALONE else sorted(own_path().rglob("*.py"))
    digest = hashlib.sha256()
    for file in files:
        digest.update(file.read_bytes())
    return {"name": "attnbench", "version": VERSION, "sha256": digest.hexdigest()}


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
        "from attnbench.cli import main; main(['_worker'])"
    )
    return [*python, "-c", bootstrap, str(own_path().parent)]
