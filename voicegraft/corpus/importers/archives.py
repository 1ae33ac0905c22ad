"""The members of a tar, read in order."""

import tarfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from voicegraft.errors import VoicegraftError

AUDIO_SUFFIXES = frozenset({".wav", ".flac", ".mp3", ".ogg", ".opus", ".m4a", ".webm"})
MAX_MEMBER_BYTES = 2_000_000_000


def is_tar(path: Path) -> bool:
    return path.is_file() and path.name.lower().endswith((".tar", ".tar.gz", ".tgz"))


def tar_members(path: Path) -> Iterator[tuple[str, str, bytes]]:
    """Key, lower-case suffix and contents of each file. Nothing is written to disk."""
    try:
        with tarfile.open(path, "r|*") as tar:
            while member := tar.next():
                tar.members.clear()  # type: ignore[attr-defined]  # it would keep every header
                name = PurePosixPath(member.name)
                if member.size > MAX_MEMBER_BYTES:
                    raise VoicegraftError(f"{member.name} in {path} is over {MAX_MEMBER_BYTES:,} bytes.")
                if member.isfile() and not name.name.startswith(".") and (file := tar.extractfile(member)):
                    yield str(name.with_suffix("")), name.suffix.lower(), file.read()
    except (tarfile.TarError, EOFError, zlib.error) as error:
        raise VoicegraftError(f"{path} is not a whole tar file: {error}.") from error
