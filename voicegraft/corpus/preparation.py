"""Records to shards: read the audio, encode the replies, account for every row."""

import shutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from voicegraft.audio import Audio, AudioFormat, read_audio
from voicegraft.console import progress, say
from voicegraft.corpus.dialogue import Clip, Dialogue, Turn
from voicegraft.corpus.records import BadField, BadRow, Message, Record
from voicegraft.corpus.shard_writer import DEFAULT_SHARD_SIZE, write_shards
from voicegraft.errors import VoicegraftError
from voicegraft.files import require_empty_folder
from voicegraft.speech_codecs import Codec, CodecIdentity

SKIPPED_NAME = "skipped.txt"
ROWS_SHOWN = 10
EARLY_VERDICT_ROWS = 200


@dataclass(frozen=True)
class PrepareReport:
    dialogues: int
    skipped: int
    audio_seconds: float


def prepare(
    records: Iterable[Record | BadRow],
    out: Path,
    codec: Codec,
    audio_format: AudioFormat = "flac",
    shard_size: int = DEFAULT_SHARD_SIZE,
    max_skipped: float = 0.05,
) -> PrepareReport:
    """On failure `out` is left empty, so the corrected command can use it."""
    require_empty_folder(out)
    out.mkdir(parents=True, exist_ok=True)
    skipped = rows = 0
    loader = _Loader(codec, audio_format)

    def dialogues() -> Iterator[Dialogue]:
        nonlocal skipped, rows
        for record in progress(records, "Preparing"):
            rows += 1
            result = record if isinstance(record, BadRow) else loader.dialogue(record)
            if isinstance(result, Dialogue):
                yield result
                continue
            skipped += 1
            with (out / SKIPPED_NAME).open("a", encoding="utf-8") as listing:
                print(result, file=listing)
            if skipped <= ROWS_SHOWN:
                say(f"Bad row: {result}")
            if skipped == rows == EARLY_VERDICT_ROWS and max_skipped < 1:
                break
        if not rows:
            raise VoicegraftError("The input holds no dialogues.")
        if skipped > max_skipped * rows or skipped == rows:
            raise VoicegraftError(
                f"{skipped} of {rows} rows are bad, so nothing was written. Fix them, check --root, "
                f"or raise --max_skipped from {max_skipped}."
            )

    try:
        shards = write_shards(dialogues(), out, codec.identity, shard_size).shards
    except VoicegraftError:
        shutil.rmtree(out)
        raise
    return PrepareReport(rows - skipped, skipped, round(sum(shard.audio_seconds for shard in shards), 3))


class _Loader:
    def __init__(self, codec: Codec, audio_format: AudioFormat) -> None:
        self._codec, self._audio_format = codec, audio_format
        self._encode = lru_cache(maxsize=256)(lambda path: codec.encode(_audio(path)))  # many rows may share a reply

    def dialogue(self, record: Record) -> Dialogue | BadRow:
        try:
            return Dialogue(record.id, tuple(map(self._turn, record.messages)))
        except BadField as error:
            return BadRow(record.origin, str(error))

    def _turn(self, message: Message) -> Turn:
        clip = tokens = None
        if message.tokens is not None:
            tokens = _ready_tokens(message.tokens, self._codec.identity)
        elif message.audio and message.role == "assistant":
            tokens = self._encode(message.audio)
        elif message.audio:
            clip = Clip.from_audio(_audio(message.audio), self._audio_format)
        return Turn(message.role, message.content, message.transcript, clip, tokens, message.speaker)


def _audio(path: Path) -> Audio:
    try:
        return read_audio(path)
    except VoicegraftError as error:
        raise BadField("audio", str(error)) from error


def _ready_tokens(source: list[int] | Path, codec: CodecIdentity) -> Tensor:
    try:
        values = np.load(source, allow_pickle=False) if isinstance(source, Path) else np.array(source)
    except (OSError, ValueError, EOFError) as error:
        raise BadField("tokens", f"not an array of integers ({error})") from error
    if not isinstance(values, np.ndarray) or values.ndim != 1 or values.dtype.kind not in "iu" or not values.size:
        raise BadField("tokens", "expected one flat list of integers")
    tokens = torch.from_numpy(values.astype(np.int64))
    due = torch.arange(len(tokens)) % codec.codebooks
    if len(tokens) % codec.codebooks or (tokens // codec.codebook_size != due).any():
        raise BadField("tokens", f"not whole frames of {codec}, with codebook i offset by i x {codec.codebook_size}")
    return tokens
