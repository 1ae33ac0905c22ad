"""Noticing that a recording or token file is no longer the one that a job read."""

import hashlib
import os
import stat
from collections.abc import Iterable, Mapping
from dataclasses import astuple
from functools import lru_cache
from pathlib import Path
from typing import Any, NotRequired, TypedDict

from voicegraft.corpus.embedded import ByteRange, Embedded, ParquetCell

# A longer recording is usually read a stretch at a time, and hashing all of it for each would cost far more.
MAX_HASHED_BYTES = 32_000_000


class Stamp(TypedDict):
    """What a file was when it was read."""

    size: int
    mtime_ns: int
    ctime_ns: int
    sha256: str | None
    # For a recording inside another file, where it lies. The size and times are then that file's.
    tar_member: NotRequired[list[Any]]
    parquet_cell: NotRequired[list[Any]]


Stamps = dict[str, Stamp | None]  # by path; None stands for a file that could not be read


def stamp(source: Path | Embedded) -> Stamp | None:
    try:
        status = _file_of(source).stat()
        sha256 = _cached_sha256(source, _version(status)) if _is_read_whole(source, status) else None
    except (OSError, ValueError):
        return None
    found = Stamp(size=status.st_size, mtime_ns=status.st_mtime_ns, ctime_ns=status.st_ctime_ns, sha256=sha256)
    if isinstance(source, ByteRange):
        found["tar_member"] = [str(source.path), *astuple(source)[1:]]
    elif isinstance(source, ParquetCell):
        found["parquet_cell"] = [str(source.path), *astuple(source)[1:]]
    return found


def stamped_bytes(source: Path | Embedded) -> bytes | None:
    """Returns the bytes that `stamp` hashes, without reading them twice, or None for a file that it does not hash."""
    status = _file_of(source).stat()
    return _cached_bytes(source, _version(status)) if _is_read_whole(source, status) else None


def _file_of(source: Path | Embedded) -> Path:
    return source if isinstance(source, Path) else source.path


def _is_read_whole(source: Path | Embedded, status: os.stat_result) -> bool:
    return not isinstance(source, Path) or (stat.S_ISREG(status.st_mode) and status.st_size <= MAX_HASHED_BYTES)


def _version(status: os.stat_result) -> tuple[int, ...]:
    return status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns


@lru_cache(maxsize=8)  # the recordings of one dialogue
def _cached_bytes(source: Path | Embedded, version: tuple[int, ...]) -> bytes:
    return source.read_bytes()


@lru_cache(maxsize=4096)
def _cached_sha256(source: Path | Embedded, version: tuple[int, ...]) -> str:
    return hashlib.sha256(_cached_bytes(source, version)).hexdigest()


def first_changed(stamps: Mapping[str, Stamp | None]) -> Path | None:
    """Returns a file that has appeared, gone or changed. One that was only touched or copied back has not."""
    sources = ((_stamped_source(name, old), old) for name, old in stamps.items())
    return next((_file_of(source) for source, old in sources if not _is_unchanged(source, old)), None)


def _stamped_source(name: str, old: Stamp | None) -> Path | Embedded:
    if old and (place := old.get("tar_member")):
        return ByteRange(Path(place[0]), *place[1:])
    if old and (place := old.get("parquet_cell")):
        return ParquetCell(Path(place[0]), *place[1:])
    return Path(name)


def _is_unchanged(source: Path | Embedded, old: Stamp | None) -> bool:
    if old is None:
        return stamp(source) is None
    status = _status(source)
    if status is None:
        return False
    has_same_size_and_time = status.st_size == old["size"] and status.st_mtime_ns == old["mtime_ns"]
    if old["sha256"] is None:
        return has_same_size_and_time
    if has_same_size_and_time and status.st_ctime_ns == old["ctime_ns"]:
        return True
    new = stamp(source)
    return new is not None and new["sha256"] == old["sha256"]


def first_newer(sources: Iterable[Path | Embedded], than: Path) -> Path | None:
    """Returns a file that was written or moved after `than` was, which is all that can be told without stamps."""
    written = than.stat().st_mtime_ns
    paths = map(_file_of, sources)
    return next((path for path in paths if (status := _status(path)) and status.st_ctime_ns > written), None)


def _status(source: Path | Embedded) -> os.stat_result | None:
    try:
        return _file_of(source).stat()
    except (OSError, ValueError):
        return None
