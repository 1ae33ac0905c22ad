"""Reading shards by sample number."""

import hashlib
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

import numpy as np

from voicegraft.corpus.dialogue import Dialogue
from voicegraft.corpus.patterns import expand_braces
from voicegraft.corpus.shard_format import (
    CATALOGUE_NAME,
    INDEX_RECORD,
    Catalogue,
    DamagedSample,
    ShardSummary,
    decode_sample,
    index_name,
)
from voicegraft.corpus.storage import Folder, StorageError, StoredFile
from voicegraft.errors import VoicegraftError
from voicegraft.speech_codecs import CodecIdentity

READ_BLOCK = 64


@dataclass(frozen=True)
class Shard:
    """Where one shard is, and what its catalogue says of it."""

    folder: Folder
    summary: ShardSummary
    retries: int

    @property
    def address(self) -> str:
        return self.folder.address(self.summary.name)


@dataclass(frozen=True)
class StoredSample:
    """One dialogue's bytes, not yet checked or decoded."""

    data: bytes
    crc32: int
    place: str

    def decode(self) -> Dialogue:
        try:
            return decode_sample(self.data, self.crc32)
        except DamagedSample as error:
            raise DamagedSample(f"{self.place} is damaged: {error}") from error


class ShardReader:
    """Reads the samples of one shard by their numbers."""

    def __init__(self, shard: Shard) -> None:
        self.shard = shard
        self._tar = StoredFile(shard.address, shard.summary.size, shard.retries)

    @cached_property
    def _index(self) -> np.ndarray:
        summary = self.shard.summary
        address = self.shard.folder.address(index_name(summary.name))
        data = StoredFile(address, summary.dialogues * INDEX_RECORD.itemsize, self.shard.retries).read()
        if zlib.crc32(data) != summary.index_crc32:
            raise StorageError(f"{address} does not match {CATALOGUE_NAME}. Restore it, or prepare the data again.")
        return np.frombuffer(data, dtype=INDEX_RECORD)

    def read(self, first: int, stop: int) -> list[StoredSample]:
        """Returns samples `first` to `stop`, from one sequential read."""
        records = self._index[first:stop]
        base = int(records["offset"][0])
        data = self._tar.read(base, int(records["offset"][-1]) + int(records["size"][-1]))
        return [
            StoredSample(data[offset - base : offset - base + size], crc32, f"Sample {number} of {self.shard.address}")
            for number, (offset, size, crc32) in enumerate(records.tolist(), start=first)
        ]

    def __iter__(self) -> Iterator[StoredSample]:
        for first in range(0, self.shard.summary.dialogues, READ_BLOCK):
            yield from self.read(first, first + READ_BLOCK)


@dataclass(frozen=True)
class ShardSet:
    """Shards that share a codec. Iterating over it gives their dialogues in order."""

    location: str
    codec: CodecIdentity
    shards: tuple[Shard, ...]

    @classmethod
    def open(cls, locations: str | Sequence[str], retries: int = 3) -> "ShardSet":
        """Takes folders, shard names, brace patterns, URLs and `pipe:` commands. Reads only their catalogues."""
        patterns = [locations] if isinstance(locations, str) else list(locations)
        described = ", ".join(patterns)
        catalogues: dict[Folder, dict[str, ShardSummary]] = {}
        shards: dict[str, Shard] = {}
        codec = None
        for location in chain.from_iterable(map(expand_braces, patterns)):
            folder, name = Folder.split(location)
            if folder not in catalogues:
                catalogue = _read_catalogue(folder, retries)
                codec = codec or catalogue.codec
                codec.require_same(catalogue.codec, patterns[0], location)
                catalogues[folder] = {summary.name: summary for summary in catalogue.shards}
            if name and name not in catalogues[folder]:
                raise VoicegraftError(f"{location} is not among the shards of {folder.address(CATALOGUE_NAME)}.")
            for summary in [catalogues[folder][name]] if name else catalogues[folder].values():
                shards[folder.address(summary.name)] = Shard(folder, summary, retries)
        if codec is None or not shards:
            raise VoicegraftError(f"{described} holds no shards.")
        return cls(described, codec, tuple(shards.values()))

    @cached_property
    def dialogues(self) -> int:
        return sum(shard.summary.dialogues for shard in self.shards)

    @cached_property
    def audio_seconds(self) -> float:
        return sum(shard.summary.audio_seconds for shard in self.shards)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the contents and their order, wherever they are stored."""
        contents = [(shard.summary.dialogues, shard.summary.index_crc32) for shard in self.shards]
        return hashlib.sha256(repr(contents).encode()).hexdigest()[:16]

    def __iter__(self) -> Iterator[Dialogue]:
        for shard in self.shards:
            for sample in ShardReader(shard):
                yield sample.decode()


def _read_catalogue(folder: Folder, retries: int) -> Catalogue:
    address = folder.address(CATALOGUE_NAME)
    try:
        return Catalogue.parse(StoredFile(address, retries=retries).read(), address)
    except StorageError as error:
        raise StorageError(
            f"{error} Name a folder that `voicegraft prepare` finished, or its train, val or test folder."
        ) from error
