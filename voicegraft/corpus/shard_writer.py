"""Writing dialogues to a folder of shards."""

import zlib
from collections.abc import Iterable, Iterator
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


def write_shards(
    dialogues: Iterable[Dialogue], folder: Path, codec: CodecIdentity, shard_size: int = DEFAULT_SHARD_SIZE
) -> Catalogue:
    """The catalogue is written last, so a folder that has one is whole."""
    remaining = iter(dialogues)
    shards = tuple(
        write_shard(chain([first], islice(remaining, shard_size - 1)), folder, number, codec)
        for number, first in enumerate(remaining)
    )
    catalogue = Catalogue(codec, shards)
    write_json(folder / CATALOGUE_NAME, catalogue.to_json())
    return catalogue


def write_shard(dialogues: Iterator[Dialogue], folder: Path, number: int, codec: CodecIdentity) -> ShardSummary:
    name = f"shard-{number:06d}.tar"
    ends: list[int] = []
    audio_seconds, unspoken_characters = 0.0, 0
    with atomic_write(folder / name) as partial:
        with partial.open("wb") as file, webdataset.TarWriter(file, encoder=False, mtime=0) as writer:
            for dialogue in dialogues:
                # WebDataset splits keys at dots, so the original id lives in the JSON member instead.
                writer.write({"__key__": f"{number:06d}-{len(ends):06d}", **encode_sample(dialogue)})
                ends.append(writer.tarstream.offset)
                seconds = dialogue.audio_seconds(codec.token_rate)
                audio_seconds += seconds
                unspoken_characters += 0 if seconds else sum(len(turn.as_text or "") for turn in dialogue.turns)
        with partial.open("rb") as written:
            spans = zip([0, *ends], ends, strict=False)
            records = [(start, end - start, zlib.crc32(written.read(end - start))) for start, end in spans]
        index = np.array(records, dtype=INDEX_RECORD).tobytes()
        with atomic_write(folder / index_name(name)) as partial_index:
            partial_index.write_bytes(index)
    size = (folder / name).stat().st_size
    return ShardSummary(name, len(ends), size, zlib.crc32(index), round(audio_seconds, 3), unspoken_characters)
