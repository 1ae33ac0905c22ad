"""What `voicegraft index` writes: a catalogue of other people's tars, and an index of each."""

import json
import zlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, get_args

import numpy as np

from voicegraft.corpus.dialogue import Dialogue
from voicegraft.corpus.records import BadField, Task
from voicegraft.corpus.shard_format import (
    INDEX_RECORD,
    INDEXED_FORMAT_VERSION,
    SHARD_FORMAT_VERSION,
    UNDECODABLE,
    Catalogue,
    DamagedSample,
    ShardSummary,
)
from voicegraft.corpus.tar_dialogues import dialogue_of
from voicegraft.corpus.tar_reading import sample_in
from voicegraft.corpus.tar_samples import SampleReader
from voicegraft.errors import VoicegraftError, require_format
from voicegraft.speech_codecs import CodecIdentity

INDEX_NUMBER = np.dtype("<u4")
MOST_PADDING = 1 << 16


@dataclass(frozen=True, kw_only=True)
class IndexedTar(ShardSummary):
    """What the catalogue says of one tar that is read where it lies."""

    address: str  # a path, URL or `pipe:` command; a relative path starts at the catalogue
    clips: int  # users' recordings, in all its samples
    padding: int  # how many of its last bytes are known to be zero

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.address, str) or type(self.clips) is not int or type(self.padding) is not int:
            raise TypeError(self)
        if not 0 <= self.clips <= self.size or not 1 <= self.padding <= min(self.size, MOST_PADDING):
            raise ValueError(self)

    @property
    def index_size(self) -> int:
        return self.dialogues * INDEX_RECORD.itemsize + (self.dialogues + self.clips) * INDEX_NUMBER.itemsize


class TarIndex:
    """Says where each sample of a shard lies. For an indexed tar it also has the lengths of each sample's clips."""

    def __init__(self, data: bytes, samples: int) -> None:
        self.records = np.frombuffer(data, INDEX_RECORD, count=samples)
        numbers = np.frombuffer(data, INDEX_NUMBER, offset=self.records.nbytes)
        self._clips_so_far = numbers[:samples]
        self._lengths = numbers[samples:]

    def clip_lengths(self, sample: int) -> list[int]:
        first = self._clips_so_far[sample - 1] if sample else 0
        return self._lengths[first : self._clips_so_far[sample]].tolist()

    def fits(self, summary: ShardSummary) -> bool:
        """Whether the samples follow one another, within the tar."""
        starts = self.records["offset"]
        ends = starts + self.records["size"]
        return bool(starts.max() < ends[-1] <= summary.size and (ends[:-1] <= starts[1:]).all())


class TarIndexWriter:
    """Builds the bytes of a `TarIndex`, sample by sample."""

    def __init__(self) -> None:
        self.samples = 0
        self.clips = 0
        self._records = bytearray()
        self._clips_so_far = bytearray()
        self._lengths = bytearray()

    def add(self, *, offset: int, size: int, crc32: int, clip_lengths: Sequence[int]) -> None:
        self.samples += 1
        self.clips += len(clip_lengths)
        self._records += np.array([(offset, size, crc32)], INDEX_RECORD).tobytes()
        self._clips_so_far += np.array([self.clips], INDEX_NUMBER).tobytes()
        self._lengths += np.array(clip_lengths, INDEX_NUMBER).tobytes()

    def to_bytes(self) -> bytes:
        return b"".join([self._records, self._clips_so_far, self._lengths])


@dataclass(frozen=True)
class IndexedCatalogue(Catalogue):
    """The `dataset.json` of an indexed folder: the tars' codec and addresses, and how their samples are read."""

    shards: tuple[IndexedTar, ...]
    reader: SampleReader

    def __post_init__(self) -> None:
        b"\0\0\0\0".decode(self.reader.encoding)  # refuses what is no text encoding
        names = [*self.reader.columns, *self.reader.columns.values()]
        if self.reader.task not in (None, *get_args(Task)) or not all(isinstance(name, str) for name in names):
            raise ValueError(self.reader)

    @property
    def addresses(self) -> list[str]:
        return [shard.address for shard in self.shards]

    @cached_property
    def reading_checksum(self) -> int:
        return _checksum(asdict(self.reader))

    def to_json(self) -> dict[str, Any]:
        fields = {"format_version": INDEXED_FORMAT_VERSION, **asdict(self)}
        return fields | {"crc32": _checksum(fields)}

    def decode_sample(self, data: bytes, crc32: int, clip_lengths: Sequence[int]) -> Dialogue:
        """Reads one dialogue from its byte range of a tar."""
        if zlib.crc32(data) != crc32:
            raise DamagedSample(f"its checksum is wrong, so the tar has changed since it was indexed{_key_hint(data)}")
        try:
            return dialogue_of(self.reader.read(sample_in(data)).record, self.codec, clip_lengths)
        except (*UNDECODABLE, BadField, VoicegraftError) as error:
            raise DamagedSample(f"it cannot be decoded: {error}") from error


def _key_hint(data: bytes) -> str:
    try:
        return f"; its key reads {sample_in(data).key!r}"
    except UNDECODABLE:
        return ""


def _checksum(fields: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(fields, sort_keys=True).encode())


def parse_catalogue(data: bytes, where: str) -> Catalogue:
    """Reads a `dataset.json` of any version."""
    try:
        fields = json.loads(data)
        require_format(fields["format_version"], INDEXED_FORMAT_VERSION, where)
        if "reader" not in fields and fields["format_version"] == SHARD_FORMAT_VERSION:
            return Catalogue.parse(data, where)
        if fields.pop("crc32") != _checksum(fields):
            raise ValueError("its checksum is wrong")
        shards = tuple(IndexedTar(**shard) for shard in fields["shards"])
        return IndexedCatalogue(CodecIdentity(**fields["codec"]), shards, SampleReader(**fields["reader"]))
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise VoicegraftError(
            f"{where} was not written by `voicegraft prepare` or `voicegraft index`, or is damaged or edited."
        ) from error
