"""The bytes of files that may be gzipped."""

import gzip
import zlib
from pathlib import Path

from partita.errors import FormatError
from partita.formats.atomic import replacing

_PIECE = 1 << 16  # a read reserves room for all that it asks for


def read_bytes(path: Path, limit: int) -> bytes:
    """Unpacked if they begin as gzip's do, whatever the name."""
    pieces, size = [], 0
    try:
        with path.open("rb") as raw:
            stream = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            while piece := stream.read(_PIECE):
                if (size := size + len(piece)) > limit:
                    raise FormatError(f"{path} is longer than the limit of {limit:,} bytes")
                pieces.append(piece)
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise FormatError(f"{path}: the gzip data is damaged or cut short ({error})") from error
    return b"".join(pieces)


def write_bytes(path: Path, data: bytes) -> None:
    """Gzipped if the name ends in .gz. The file appears whole or not at all."""
    with replacing(path) as partial:
        partial.write_bytes(gzip.compress(data, 6, mtime=0) if path.suffix.lower() == ".gz" else data)
