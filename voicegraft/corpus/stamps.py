"""Noticing that a recording or token file is no longer the one that a job read."""

import hashlib
import os
import stat
from collections.abc import Iterable, Mapping
from functools import lru_cache
from pathlib import Path
from typing import TypedDict

# A longer recording is usually read a stretch at a time, and hashing all of it for each would cost far more.
MAX_HASHED_BYTES = 32_000_000


class Stamp(TypedDict):
    """What a file was when it was read."""

    size: int
    mtime_ns: int
    ctime_ns: int
    sha256: str | None


Stamps = dict[str, Stamp | None]  # by path; None stands for a file that could not be read


def stamp(path: Path) -> Stamp | None:
    try:
        status = path.stat()
        is_hashed = stat.S_ISREG(status.st_mode) and status.st_size <= MAX_HASHED_BYTES
        sha256 = _cached_sha256(path.absolute(), status.st_ino, status.st_ctime_ns) if is_hashed else None
    except (OSError, ValueError):
        return None
    return Stamp(size=status.st_size, mtime_ns=status.st_mtime_ns, ctime_ns=status.st_ctime_ns, sha256=sha256)


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@lru_cache(maxsize=4096)
def _cached_sha256(path: Path, inode: int, ctime_ns: int) -> str:
    return file_sha256(path)


def first_changed(stamps: Mapping[str, Stamp | None]) -> Path | None:
    """Returns a file that has appeared, gone or changed. One that was only touched or copied back has not."""
    return next((Path(name) for name, old in stamps.items() if not _is_unchanged(Path(name), old)), None)


def _is_unchanged(path: Path, old: Stamp | None) -> bool:
    if old is None:
        return stamp(path) is None
    status = _status(path)
    if status is None or status.st_size != old["size"]:
        return False
    if old["sha256"] is None:
        return status.st_mtime_ns == old["mtime_ns"]
    if status.st_mtime_ns == old["mtime_ns"] and status.st_ctime_ns == old["ctime_ns"]:
        return True
    new = stamp(path)
    return new is not None and new["sha256"] == old["sha256"]


def first_newer(paths: Iterable[Path], than: Path) -> Path | None:
    """Returns a file that was written or moved after `than` was, which is all that can be told without stamps."""
    written = than.stat().st_mtime_ns
    return next((path for path in paths if (status := _status(path)) and status.st_ctime_ns > written), None)


def _status(path: Path) -> os.stat_result | None:
    try:
        return path.stat()
    except (OSError, ValueError):
        return None
