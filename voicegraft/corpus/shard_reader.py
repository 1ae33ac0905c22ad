"""Reading shards by sample number."""

import hashlib
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import chain

from voicegraft.corpus.dialogue import Dialogue
from voicegraft.corpus.index_format import IndexedCatalogue, IndexedTar, TarIndex, parse_catalogue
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
from voicegraft.corpus.storage import QUICK_RETRIES, Folder, StorageError, StorageOutage, StoredFile
from voicegraft.corpus.trust import require_trusted, tar_address
from voicegraft.errors import VoicegraftError
from voicegraft.speech_codecs import CodecIdentity

READ_BLOCK = 64
INDEX_AGAIN = "Restore it, or run `voicegraft index` again: with a new --out, if it is gone."


@dataclass(frozen=True)
class Shard:
    """Where one shard is, and what its catalogue says of it."""

    folder: Folder
    summary: ShardSummary
    retries: int | None
    indexed_in: IndexedCatalogue | None = field(default=None, compare=False, repr=False)  # if the tar is not ours

    @property
    def address(self) -> str:
        """The location from which `ShardSet.open` takes this shard alone."""
        return self.folder.address(self.summary.name)

    @property
    def tar_address(self) -> str:
        return tar_address(self.summary.address, self.folder) if isinstance(self.summary, IndexedTar) else self.address


@dataclass(frozen=True)
class StoredSample:
    """One dialogue's bytes, not yet checked or decoded."""

    data: bytes
    crc32: int
    place: str
    decoder: Callable[[bytes, int], Dialogue] = field(default=decode_sample, compare=False, repr=False)

    def decode(self) -> Dialogue:
        try:
            return self.decoder(self.data, self.crc32)
        except DamagedSample as error:
            raise DamagedSample(f"{self.place} is damaged: {error}") from error


class ShardReader:
    """Reads the samples of one shard by their numbers."""

    def __init__(self, shard: Shard) -> None:
        self.shard = shard
        self._tar = StoredFile(shard.tar_address, shard.summary.size, shard.retries)

    @cached_property
    def _index(self) -> TarIndex:
        summary = self.shard.summary
        address = self.shard.folder.address(index_name(summary.name))
        size = summary.index_size if isinstance(summary, IndexedTar) else summary.dialogues * INDEX_RECORD.itemsize
        data = StoredFile(address, size, self.shard.retries).read()
        if zlib.crc32(data) != summary.index_crc32 or not (index := TarIndex(data, summary.dialogues)).fits(summary):
            advice = INDEX_AGAIN if self.shard.indexed_in else "Restore it, or prepare the data again."
            raise StorageError(f"{address} does not match {CATALOGUE_NAME}. {advice}")
        if isinstance(summary, IndexedTar):
            self._require_same_end(summary)
        return index

    def _require_same_end(self, summary: IndexedTar) -> None:
        """Notices a tar that has grown or shrunk. Any other change shows in its samples' checksums."""
        try:
            end = self._tar.read(summary.size - summary.padding, extra=1)
        except StorageOutage:
            raise
        except StorageError as error:
            raise StorageError(f"{error} Has it moved or changed since it was indexed? {INDEX_AGAIN}") from error
        if end != bytes(summary.padding):
            raise StorageError(f"{self._tar.address} has changed since it was indexed. {INDEX_AGAIN}")

    def read(self, first: int, stop: int) -> list[StoredSample]:
        """Returns samples `first` to `stop`, from one sequential read."""
        records = self._index.records[first:stop]
        base = int(records["offset"][0])
        data = self._tar.read(base, int(records["offset"][-1]) + int(records["size"][-1]))
        return [
            StoredSample(
                data=data[offset - base : offset - base + size],
                crc32=crc32,
                place=f"Sample {number} of {self._tar.address}",
                decoder=self._decoder(number),
            )
            for number, (offset, size, crc32) in enumerate(records.tolist(), start=first)
        ]

    def _decoder(self, number: int) -> Callable[[bytes, int], Dialogue]:
        if catalogue := self.shard.indexed_in:
            return partial(catalogue.decode_sample, clip_lengths=self._index.clip_lengths(number))
        return decode_sample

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
    def open(cls, locations: str | Sequence[str], retries: int | None = QUICK_RETRIES) -> "ShardSet":
        """Takes folders, shard names, brace patterns, URLs and `pipe:` commands. Reads only their catalogues."""
        patterns = [locations] if isinstance(locations, str) else list(locations)
        described = ", ".join(patterns)
        catalogues: dict[Folder, dict[str, Shard]] = {}
        shards: dict[str, Shard] = {}
        codec = None
        for location in chain.from_iterable(map(expand_braces, patterns)):
            folder, name = Folder.split(location)
            if folder not in catalogues:
                catalogue = _read_catalogue(folder, retries)
                codec = codec or catalogue.codec
                codec.require_same(catalogue.codec, patterns[0], location)
                indexed = catalogue if isinstance(catalogue, IndexedCatalogue) else None
                catalogues[folder] = {each.name: Shard(folder, each, retries, indexed) for each in catalogue.shards}
            if name and name not in catalogues[folder]:
                raise VoicegraftError(f"{location} is not among the shards of {folder.address(CATALOGUE_NAME)}.")
            for shard in [catalogues[folder][name]] if name else catalogues[folder].values():
                shards[shard.address] = shard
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
        readings = [shard.indexed_in.reading_checksum for shard in self.shards if shard.indexed_in]
        return hashlib.sha256(repr([*contents, *readings]).encode()).hexdigest()[:16]

    def __iter__(self) -> Iterator[Dialogue]:
        for shard in self.shards:
            for sample in ShardReader(shard):
                yield sample.decode()


def _read_catalogue(folder: Folder, retries: int | None) -> Catalogue:
    address = folder.address(CATALOGUE_NAME)
    try:
        catalogue = parse_catalogue(StoredFile(address, retries=retries).read(), address)
    except StorageError as error:
        raise StorageError(
            f"{error} Name a folder that `voicegraft prepare` finished, or its train, val or test folder. "
            "Other WebDataset tars need `voicegraft index` first."
        ) from error
    if isinstance(catalogue, IndexedCatalogue):
        require_trusted(catalogue.addresses, folder)
    return catalogue
