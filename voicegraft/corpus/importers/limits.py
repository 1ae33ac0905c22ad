"""Limits that keep a small, crafted or damaged file from taking all memory or time."""

import gzip
import io
from pathlib import Path
from typing import IO

from voicegraft.errors import VoicegraftError

MAX_ROW_CHARACTERS = 16_000_000  # of a line, an item of a JSON array, or the text file beside a recording
MAX_JSON_DEPTH = 100
MAX_COMPRESSION_RATIO = 300  # real text reaches about 50, and gzip at most 1,030
FREE_TEXT_BYTES = 4_000_000  # so much may unpack at any ratio
FREE_TAR_BYTES = 64_000_000


def require_sane_ratio(path: Path, *, packed: int, unpacked: int, free: int) -> None:
    if unpacked > free + MAX_COMPRESSION_RATIO * packed:
        raise VoicegraftError(
            f"{path} unpacks to over {MAX_COMPRESSION_RATIO} times its size. If you trust it, unpack it first."
        )


class _GuardedGzip(io.RawIOBase):
    """Unpacks far ahead of its reader, so that a bomb is refused before its rows take any time."""

    def __init__(self, path: Path, packed: IO[bytes]) -> None:
        self._path = path
        self._packed = packed
        self._unpacked = gzip.GzipFile(fileobj=packed)
        self._block = io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        if count := self._block.readinto(buffer):
            return count
        self._block = io.BytesIO(self._unpacked.read(2 * FREE_TEXT_BYTES))
        require_sane_ratio(self._path, packed=self._packed.tell(), unpacked=self._unpacked.tell(), free=FREE_TEXT_BYTES)
        return self._block.readinto(buffer)


def unpack_gzip(path: Path, packed: IO[bytes]) -> IO[bytes]:
    return io.BufferedReader(_GuardedGzip(path, packed))
