"""Reading one tar from start to end, to index its good samples and list its bad ones."""

import io
import zlib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import IO

from voicegraft.console import progress
from voicegraft.corpus.dialogue import Dialogue
from voicegraft.corpus.index_format import MOST_PADDING, IndexedTar, TarIndexWriter
from voicegraft.corpus.record_loading import TokenRange
from voicegraft.corpus.records import BadField, BadRow
from voicegraft.corpus.storage import open_stream
from voicegraft.corpus.tar_dialogues import dialogue_of, measure_clips
from voicegraft.corpus.tar_listing import ListedTar
from voicegraft.corpus.tar_reading import READ_BYTES, TarSample, read_samples
from voicegraft.corpus.tar_samples import SampleReader
from voicegraft.errors import VoicegraftError
from voicegraft.speech_codecs import CodecIdentity

COMPRESSORS = {b"\x1f\x8b": "gzip", b"BZh91AY": "bzip2", b"\xfd7zXZ\0": "xz", b"\x28\xb5\x2f\xfd": "zstd"}
MAX_SAMPLE_BYTES = 2**32 - 1  # what an index can say
KINDS_COUNTED = 100
SCATTERED_HINT = ". If its other members lie elsewhere in the tar, only `voicegraft prepare` can pair them"


class _KeepingReader(io.RawIOBase):
    """Keeps the bytes that are read through it until they are taken, so that no sample is read twice."""

    def __init__(self, stream: IO[bytes], name: str) -> None:
        self.position = 0
        self.padding = 0  # zeros at the end of what was read
        self._stream = stream
        self._name = name
        self._kept = bytearray()

    def read(self, size: int = READ_BYTES, /) -> bytes:
        data = self._stream.read(size)
        if not self.position:
            self._require_uncompressed(data)
        self.position += len(data)
        self._kept += data
        zeros = len(data) - len(data.rstrip(b"\0"))
        self.padding = zeros + self.padding if zeros == len(data) else zeros
        return data

    def take(self, start: int, end: int) -> bytearray:
        """Returns a range of the stream, and forgets everything before its end."""
        first_kept = self.position - len(self._kept)
        taken = self._kept[start - first_kept : end - first_kept]
        del self._kept[: end - first_kept]
        return taken

    def _require_uncompressed(self, beginning: bytes) -> None:
        for magic, program in COMPRESSORS.items():
            if beginning.startswith(magic):
                raise VoicegraftError(
                    f"{self._name} is compressed with {program}, so its samples cannot be read in place. Unpack it, "
                    f"convert a .tar.gz with `voicegraft prepare`, or index it as 'pipe:{program} -dc FILE'."
                )


@dataclass(kw_only=True)
class TarScan:
    """One pass over one tar. `watch` is shown each good dialogue and each bad row."""

    tar: ListedTar
    reader: SampleReader
    codec: CodecIdentity
    codec_is_named: bool
    token_range: TokenRange
    watch: Callable[[Dialogue | BadRow], None]
    index: TarIndexWriter = field(default_factory=TarIndexWriter)
    skipped: list[str] = field(default_factory=list)
    passed_over: Counter[str] = field(default_factory=Counter)
    audio_seconds: float = 0.0
    unspoken_characters: int = 0

    def run(self) -> IndexedTar | None:
        """Returns the tar's line of the catalogue, unless it has no good sample."""
        with open_stream(self.tar.source) as stream:
            keeper = _KeepingReader(stream, self.tar.source)
            samples = read_samples(keeper, self.tar.source, self._pass_over)  # type: ignore[arg-type]
            for sample in progress(samples, f"Indexing {self.tar.name}"):
                self.watch(self._add(sample, crc32=zlib.crc32(keeper.take(sample.start, sample.end))))
        if not self.index.samples:
            return None
        return IndexedTar(
            name=self.tar.name,
            address=self.tar.address,
            dialogues=self.index.samples,
            clips=self.index.clips,
            size=keeper.position,
            padding=min(keeper.padding, MOST_PADDING),
            index_crc32=zlib.crc32(self.index.to_bytes()),
            audio_seconds=round(self.audio_seconds, 3),
            unspoken_characters=self.unspoken_characters,
        )

    def _add(self, sample: TarSample, crc32: int) -> Dialogue | BadRow:
        try:
            if sample.end - sample.start > MAX_SAMPLE_BYTES:
                raise BadField("members", f"together they are over {MAX_SAMPLE_BYTES:,} bytes")
            record, passed_over = self.reader.read(sample)
            if not self.codec_is_named and any(message.tokens is not None for message in record.messages):
                raise VoicegraftError(f"{self.tar.source} does not say which codec made its tokens. Give --codec.")
            clip_lengths = measure_clips(record)
            dialogue = dialogue_of(record, self.codec, clip_lengths)
        except BadField as error:
            row = BadRow(f"{self.tar.source}, {sample.key}", f"{error}{SCATTERED_HINT * (len(sample.members) == 1)}")
            self.skipped.append(str(row))
            return row
        self.token_range.add(record)
        self.index.add(offset=sample.start, size=sample.end - sample.start, crc32=crc32, clip_lengths=clip_lengths)
        seconds = dialogue.audio_seconds(self.codec.token_rate)
        self.audio_seconds += seconds
        self.unspoken_characters += 0 if seconds else sum(len(turn.as_text or "") for turn in dialogue.turns)
        for kind in passed_over:
            self._pass_over(kind)
        return dialogue

    def _pass_over(self, kind: str) -> None:
        count_kind(self.passed_over, kind)


def count_kind(counts: Counter[str], kind: str, number: int = 1) -> None:
    """Each sample could bring a new name, so only the first kinds are counted apart."""
    counts[kind if kind in counts or len(counts) < KINDS_COUNTED else "others"] += number
