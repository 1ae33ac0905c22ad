"""The members of a tar, read in order."""

import tarfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from voicegraft.corpus.importers.limits import FREE_TAR_BYTES, MAX_MEMBER_BYTES, require_sane_ratio
from voicegraft.errors import VoicegraftError

AUDIO_SUFFIXES = frozenset({".wav", ".flac", ".mp3", ".ogg", ".opus", ".m4a", ".webm"})


class Member(NamedTuple):
    """One file in a tar."""

    key: str  # its path without the suffix
    suffix: str  # in lower case
    data: bytes


def is_tar(path: Path) -> bool:
    return path.is_file() and path.name.lower().endswith((".tar", ".tar.gz", ".tgz"))


def tar_members(path: Path) -> Iterator[Member]:
    """Yields each file but the hidden ones. Nothing is written to disk."""
    packed = path.stat().st_size
    try:
        with tarfile.open(path, "r|*") as tar:
            while member := tar.next():
                tar.members.clear()  # type: ignore[attr-defined]  # it would keep every header
                name = PurePosixPath(member.name)
                if member.size > MAX_MEMBER_BYTES:
                    raise VoicegraftError(f"{member.name} in {path} is over {MAX_MEMBER_BYTES:,} bytes.")
                require_sane_ratio(path, packed=packed, unpacked=member.offset_data + member.size, free=FREE_TAR_BYTES)
                if member.isfile() and not name.name.startswith(".") and (file := tar.extractfile(member)):
                    yield Member(str(name.with_suffix("")), name.suffix.lower(), file.read())
    except (tarfile.TarError, EOFError, zlib.error) as error:
        raise VoicegraftError(f"{path} is not a whole tar file: {error}.") from error
