"""Splitting a tar into samples, and decoding their members, with webdataset's own functions.

A *member* is a file in a tar. Neighbouring members whose names agree up to the first dot are one *sample*: they share
its *key*, and each is known by the rest of its name, its *extension*. So `a/b.c/7.reply.npy` is the member `reply.npy`
of the sample `a/b.c/7`.
"""

import io
import tarfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

from webdataset import autodecode
from webdataset.tariterators import base_plus_ext, group_by_keys

from voicegraft.errors import VoicegraftError

MAX_MEMBER_BYTES = 2_000_000_000
MAX_DECODED_BYTES = 16_000_000  # of a text, a JSON object or an array
READ_BYTES = 1 << 16
TAR_ERRORS = (tarfile.TarError, EOFError, zlib.error, ValueError, OverflowError, RecursionError)


class DamagedTar(VoicegraftError):
    """A file that is no tar, or not a whole one."""


class Member(NamedTuple):
    """One file in a tar, and the range of the tar's bytes that holds it with its header."""

    name: str
    data: bytes
    start: int = 0
    end: int = 0


@dataclass(frozen=True, kw_only=True)
class TarSample:
    """The members that share a key, and the range of the tar's bytes that holds them."""

    key: str
    members: dict[str, bytes]  # by extension, in lower case
    start: int = 0
    end: int = 0
    repeated: str | None = None  # a member that the sample has twice, which webdataset refuses


class _CheckedHeader(tarfile.TarInfo):
    """Refuses a damaged or missing header, which tarfile would take for the end of the tar."""

    @classmethod
    def fromtarfile(cls, tar: tarfile.TarFile) -> Any:
        try:
            return super().fromtarfile(tar)
        except tarfile.HeaderError as error:
            if isinstance(error, tarfile.EOFHeaderError):  # type: ignore[attr-defined]
                raise
            is_invalid = isinstance(error, tarfile.InvalidHeaderError)  # type: ignore[attr-defined]
            problem = f"there is no sound header at byte {tar.offset:,}" if is_invalid else "it is cut short"
            raise tarfile.ReadError(problem) from error


def read_members(stream: IO[bytes], name: str, pass_over: Callable[[str], None]) -> Iterator[Member]:
    """Reads an uncompressed tar to its end, without seeking. `pass_over` is told the kind of each file left out."""
    try:
        with tarfile.open(fileobj=stream, mode="r|", bufsize=READ_BYTES, tarinfo=_CheckedHeader) as tar:
            yield from _members(tar, pass_over)
            assert tar.fileobj
            while rest := tar.fileobj.read(READ_BYTES):
                if rest.strip(b"\0"):
                    raise tarfile.ReadError(f"it ends at byte {tar.offset:,}, but more data follows")
    except TAR_ERRORS as error:
        raise DamagedTar(f"{name} is not a whole tar file: {error}.") from error


def _members(tar: tarfile.TarFile, pass_over: Callable[[str], None]) -> Iterator[Member]:
    while header := tar.next():
        tar.members.clear()  # type: ignore[attr-defined]  # it would keep every header
        if not 0 <= header.size <= MAX_MEMBER_BYTES:
            raise tarfile.ReadError(f"{header.name} has {header.size:,} bytes, and the limit is {MAX_MEMBER_BYTES:,}")
        if header.isdir():
            continue
        if not header.isfile() or header.issparse():
            pass_over("links and special files")
        elif _is_hidden(header.name):
            pass_over("hidden files and files without an extension")
        elif file := tar.extractfile(header):
            yield Member(header.name, file.read(), start=header.offset, end=tar.offset)


def _is_hidden(name: str) -> bool:
    """Tells macOS's `._7.wav` and webdataset's `__meta__` from the members of samples."""
    key, extension = base_plus_ext(name)
    top = name.partition("/")[0]
    is_metadata = top.startswith("__") and top.endswith("__")
    return key is None or key.endswith("/") or extension.startswith("__") or is_metadata


def group_members(members: Iterable[Member]) -> Iterator[TarSample]:
    repeats: list[Member] = []
    latest: list[Member] = []

    def files() -> Iterator[dict[str, Any]]:
        for member in members:
            latest[:] = [member]
            yield {"fname": member.name, "data": member, "__url__": ""}

    def note_repeat(error: Exception) -> bool:
        repeats[:] = latest
        return True

    for group in group_by_keys(files(), handler=note_repeat):
        found = {extension: member for extension, member in group.items() if isinstance(member, Member)}
        yield TarSample(
            key=group["__key__"],
            members={extension: member.data for extension, member in found.items()},
            start=min(member.start for member in found.values()),
            end=max(member.end for member in [*found.values(), *repeats]),
            repeated=repeats.pop().name if repeats else None,
        )


def read_samples(stream: IO[bytes], name: str, pass_over: Callable[[str], None]) -> Iterator[TarSample]:
    return group_members(read_members(stream, name, pass_over))


def sample_in(data: bytes) -> TarSample:
    """Returns the one sample that a range of a tar's bytes holds."""
    try:
        with tarfile.TarFile(fileobj=io.BytesIO(data)) as tar:
            (sample,) = group_members(_members(tar, pass_over=lambda kind: None))
    except TAR_ERRORS as error:
        raise DamagedTar(f"its bytes are not one sample of a tar: {error}") from error
    return sample


def unpacked(extension: str, data: bytes) -> bytes:
    """Returns a member's bytes, or what they hold if it is a `.gz`. webdataset's own filter has no limit."""
    if extension.endswith(".gz"):
        unpacker = zlib.decompressobj(wbits=zlib.MAX_WBITS + 16)
        try:
            data = unpacker.decompress(data, MAX_DECODED_BYTES + 1)
        except zlib.error as error:
            raise ValueError(f"it is not gzip: {error}") from error
        if not unpacker.eof and len(data) <= MAX_DECODED_BYTES:
            raise ValueError("it is cut short")
    if len(data) > MAX_DECODED_BYTES:
        raise ValueError(f"it is over {MAX_DECODED_BYTES:,} bytes")
    return data


# webdataset's default handlers would also unpickle `.pkl`, `.pyd` and `.pth`. Its `.npy` reader refuses objects.
_DECODER = autodecode.Decoder(
    [
        autodecode.handle_extension("json jsn", autodecode.decoders["json"]),
        autodecode.handle_extension("npy", autodecode.decoders["npy"]),
    ],
    pre=[],
    post=[],
)


def decode_member(extension: str, data: bytes) -> Any:
    """Returns the value of a JSON or `.npy` member, and the bytes of any other. Raises `ValueError`."""
    data = unpacked(extension, data)
    try:
        return _DECODER.decode1(extension.removesuffix(".gz"), data)
    except Exception as error:  # numpy parses a header as Python source, which can fail in many ways
        raise ValueError(str(error)[:200] or repr(error)) from error
