"""A PNG's size and text, read without its pixels."""

import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from ..base.errors import InputError
from ..base.units import MIB
from ..catalogue.models.record import Size

_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_TEXT_CHUNKS = (b"tEXt", b"zTXt", b"iTXt", b"comf")  # ComfyUI puts the last in an animated PNG
_MAX_CHUNKS = 200_000


def workflow_too_large(path: Path, limit_mib: int) -> InputError:
    return InputError(f"{path}: its workflow is larger than the limit of {limit_mib} MiB. Save a smaller one.")


def png_size(path: Path) -> Size | None:
    """Return None if it is not a PNG."""
    with path.open("rb") as file:
        start = file.read(24)
    return struct.unpack(">II", start[16:]) if start.startswith(_PNG_SIGNATURE) and len(start) == 24 else None


def _chunks(file: BinaryIO) -> Iterator[tuple[bytes, int]]:
    """Yield the kind and length of each chunk, with the file at its data."""
    place = len(_PNG_SIGNATURE)
    for _ in range(_MAX_CHUNKS):
        file.seek(place)
        length, kind = struct.unpack(">I4s", file.read(8))
        if kind == b"IEND":
            return
        yield kind, length
        place += length + 12


def _chunk_text(kind: bytes, body: bytes, limit: int) -> bytes:
    is_packed = kind == b"zTXt" or (kind == b"iTXt" and body.startswith(b"\1"))
    if kind == b"zTXt":
        body = body[1:]
    elif kind == b"iTXt":
        _language, _translated_key, body = body[2:].split(b"\0", 2)
    return zlib.decompressobj().decompress(body, limit) if is_packed else body


def png_text(path: Path, key: str, limit_mib: int) -> str | None:
    limit, start = limit_mib * MIB, key.encode() + b"\0"
    try:
        with path.open("rb") as file:
            for kind, length in _chunks(file):
                if kind in _TEXT_CHUNKS and length > len(start) and file.read(len(start)) == start:
                    text = _chunk_text(kind, file.read(min(length - len(start), limit)), limit)
                    break
            else:
                return None
    except (struct.error, zlib.error, ValueError):
        raise InputError(f"{path}: this PNG is damaged or cut short. Get a whole copy.") from None
    if max(length, len(text)) >= limit:
        raise workflow_too_large(path, limit_mib)
    return text.decode(errors="replace")
