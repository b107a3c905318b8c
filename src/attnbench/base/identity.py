"""What this program is, and how to start it again."""

import hashlib
from pathlib import Path

VERSION = "1.2.0"
STANDALONE = False  # True in the generated scripts


def own_path() -> Path:
    """The script, or the package's folder."""
    here = Path(__file__).resolve()
    return here if STANDALONE else here.parents[1]


def tool_record() -> dict[str, str]:
    files = [own_path()] if STANDALONE else sorted(own_path().rglob("*.py"))
    digest = hashlib.sha256()
    for file in files:
        digest.update(file.read_bytes())
    return {"name": "attnbench", "version": VERSION, "sha256": digest.hexdigest()}


def read_asset(name: str) -> str:
    """Read a file of the package. The bundler puts its text in place of each call."""
    return (own_path() / name).read_text("utf-8")
