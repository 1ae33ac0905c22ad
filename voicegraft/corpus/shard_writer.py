"""Writing dialogues to shards."""

import zlib
from collections.abc import Iterable
from contextlib import ExitStack
from itertools import chain, islice
from pathlib import Path

import numpy as np
import webdataset

from voicegraft.corpus.dialogue import Dialogue
from voicegraft.corpus.shard_format import (
    CATALOGUE_NAME,
    INDEX_RECORD,
    Catalogue,
    ShardSummary,
    encode_sample,
    index_name,
)
from voicegraft.files import atomic_write, write_json
from voicegraft.speech_codecs import CodecIdentity

DEFAULT_SHARD_SIZE = 2000


def shard_name(number: int) -> str:
    return f"shard-{number:06d}.tar"


class ShardWriter(ExitStack):
    """One shard. It appears when the `with` block ends without an error, after `finish`."""

    def __init__(self, folder: Path, number: int, codec: CodecIdentity) -> None:
        super().__init__()
        self._path, self._number, self._codec = folder / shard_name(number), number, codec
        self._partial = self.enter_context(atomic_write(self._path))
        self._file = self.enter_context(self._partial.open("w+b"))
        self._tar = self.enter_context(webdataset.TarWriter(self._file, encoder=False, mtime=0))
        self._ends: list[int] = []
        self._audio_seconds, self._unspoken_characters = 0.0, 0

    def add(self, dialogue: Dialogue) -> None:
        # WebDataset splits keys at dots, so the original id lives in the JSON member instead.
        self._tar.write({"__key__": f"{self._number:06d}-{len(self._ends):06d}", **encode_sample(dialogue)})
        self._ends.append(self._tar.tarstream.offset)
        seconds = dialogue.audio_seconds(self._codec.token_rate)
        self._audio_seconds += seconds
        self._unspoken_characters += 0 if seconds else sum(len(turn.as_text or "") for turn in dialogue.turns)

    def finish(self) -> ShardSummary:
        self._tar.close()
        size = self._file.tell()
        self._file.seek(0)
        spans = zip([0, *self._ends], self._ends, strict=False)
        records = [(start, end - start, zlib.crc32(self._file.read(end - start))) for start, end in spans]
        index = np.array(records, dtype=INDEX_RECORD).tobytes()
        with atomic_write(self._path.with_name(index_name(self._path.name))) as partial:
            partial.write_bytes(index)
        self.close()
        seconds = round(self._audio_seconds, 3)
        return ShardSummary(self._path.name, len(records), size, zlib.crc32(index), seconds, self._unspoken_characters)


def write_catalogue(folder: Path, codec: CodecIdentity, shards: Iterable[ShardSummary]) -> None:
    """Written last, so a folder that has one is whole."""
    write_json(folder / CATALOGUE_NAME, Catalogue(codec, tuple(shards)).to_json())


def write_shards(
    dialogues: Iterable[Dialogue], folder: Path, codec: CodecIdentity, shard_size: int = DEFAULT_SHARD_SIZE
) -> None:
    remaining, shards = iter(dialogues), []
    for number, first in enumerate(remaining):
        with ShardWriter(folder, number, codec) as writer:
            for dialogue in chain([first], islice(remaining, shard_size - 1)):
                writer.add(dialogue)
            shards.append(writer.finish())
    write_catalogue(folder, codec, shards)
