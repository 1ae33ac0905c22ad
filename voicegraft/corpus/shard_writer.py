"""Writing dialogues to shards."""

import zlib
from collections.abc import Iterable
from contextlib import ExitStack
from itertools import chain, islice, pairwise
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
from voicegraft.errors import VoicegraftError
from voicegraft.files import atomic_write, write_json, writing
from voicegraft.speech_codecs import CodecIdentity

DEFAULT_SHARD_SIZE = 2000


def shard_name(number: int) -> str:
    return f"shard-{number:06d}.tar"


class ShardWriter(ExitStack):
    """Writes one shard, which appears at `finish`. It never replaces a file that holds something else."""

    def __init__(self, folder: Path, number: int, codec: CodecIdentity) -> None:
        super().__init__()
        self._path = folder / shard_name(number)
        self._number = number
        self._codec = codec
        self._ends: list[int] = []
        self._audio_seconds = 0.0
        self._unspoken_characters = 0
        with ExitStack() as opened:
            partial = opened.enter_context(atomic_write(self._path, overwrite=False))
            self._file = opened.enter_context(partial.open("w+b"))
            self._tar = opened.enter_context(webdataset.TarWriter(self._file, encoder=False, mtime=0))
            self.push(opened.pop_all())

    def add(self, dialogue: Dialogue) -> None:
        # WebDataset splits keys at dots, so the original id lives in the JSON member instead.
        sample = {"__key__": f"{self._number:06d}-{len(self._ends):06d}", **encode_sample(dialogue)}
        with writing(self._path):
            self._tar.write(sample)
        self._ends.append(self._tar.tarstream.offset)
        seconds = dialogue.audio_seconds(self._codec.token_rate)
        self._audio_seconds += seconds
        self._unspoken_characters += 0 if seconds else sum(len(turn.as_text or "") for turn in dialogue.turns)

    def finish(self) -> ShardSummary:
        with self:
            self._tar.close()
            size = self._file.tell()
            self._file.seek(0)
            spans = pairwise([0, *self._ends])
            records = [(start, end - start, zlib.crc32(self._file.read(end - start))) for start, end in spans]
        index = np.array(records, dtype=INDEX_RECORD).tobytes()
        with atomic_write(self._path.with_name(index_name(self._path.name)), overwrite=False) as partial:
            partial.write_bytes(index)
        return ShardSummary(
            name=self._path.name,
            dialogues=len(records),
            size=size,
            index_crc32=zlib.crc32(index),
            audio_seconds=round(self._audio_seconds, 3),
            unspoken_characters=self._unspoken_characters,
        )


def write_catalogue(folder: Path, codec: CodecIdentity, shards: Iterable[ShardSummary]) -> None:
    """Call it last, so that a folder which has a catalogue is whole."""
    write_json(folder / CATALOGUE_NAME, Catalogue(codec, tuple(shards)).to_json(), overwrite=False)


def write_shards(
    dialogues: Iterable[Dialogue], folder: Path, codec: CodecIdentity, shard_size: int = DEFAULT_SHARD_SIZE
) -> None:
    """Writes a whole set of shards. It can be repeated, but refuses a folder that holds other shards."""
    remaining = iter(dialogues)
    is_published = (folder / CATALOGUE_NAME).exists()
    shards = []
    for number, first in enumerate(remaining):
        if is_published and not (folder / shard_name(number)).exists():
            raise VoicegraftError(f"{folder} already holds other shards. Give a new or empty folder.")
        with ShardWriter(folder, number, codec) as writer:
            for dialogue in chain([first], islice(remaining, shard_size - 1)):
                writer.add(dialogue)
            shards.append(writer.finish())
    write_catalogue(folder, codec, shards)
