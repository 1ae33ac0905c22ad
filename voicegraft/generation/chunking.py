"""From a growing draft to chunks of text and sound."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

import torch

from voicegraft.audio import Audio
from voicegraft.generation.draft import Draft
from voicegraft.generation.reply import AudioChunk, TextChunk
from voicegraft.generation.scheduler import Call, RunningBatch
from voicegraft.speech_codecs import Codec
from voicegraft.speech_codecs.base import SoundStream

# Short at first, so that sound starts soon; then longer, since each chunk has a fixed cost.
FIRST_CHUNK_SECONDS = 0.3
LONGEST_CHUNK_SECONDS = 1.0


class Chunker:
    """Hands out the text and sound of a draft that it has not handed out before."""

    def __init__(self, draft: Draft, codec: Callable[[], Codec], token_rate: float, batch: RunningBatch) -> None:
        """`codec` is called only if there is speech, which is decoded with that of the other replies in `batch`."""
        self._batch = batch
        self._draft = draft
        self._codec = codec
        self._token_rate = token_rate
        self._written: defaultdict[int, tuple[int, str]] = defaultdict(lambda: (0, ""))  # by part: tokens and text
        self._sound: SoundStream | None = None
        self._played = 0  # tokens

    def fresh(self, final: bool = False) -> Iterator[TextChunk | AudioChunk | None]:
        """Yields None whenever it waits for a step of the batch."""
        yield from self._text()
        yield from self._audio(final)

    def _text(self) -> Iterator[TextChunk]:
        for number, part in enumerate(self._draft.texts):
            tokens, before = self._written[number]
            if tokens == (now := len(part.tokens) + bool(part.stop_reason)):
                continue
            text = self._draft.spell(part.tokens)
            text = text if part.stop_reason else text.rstrip("\ufffd").rstrip()  # a character may span tokens
            self._written[number] = now, max(text, before, key=len)
            if len(text) > len(before):
                yield TextChunk(text[len(before) :], part.part, part.is_reply)

    def _audio(self, final: bool) -> Iterator[AudioChunk | None]:
        speech = self._draft.speech
        # The speech may grow, and even end, during the wait below.
        ready = speech.in_whole_frames
        has_ended = final or bool(speech.stop_reason)
        wanted = min(max(FIRST_CHUNK_SECONDS, self._played / self._token_rate / 2), LONGEST_CHUNK_SECONDS)
        if ready - self._played >= (1 if has_ended else wanted * self._token_rate):
            self._sound = self._sound or self._codec().open_stream()
            tokens = torch.tensor(speech.tokens[self._played : ready])
            self._played = ready
            audios = yield from self._batch.result_of(
                Call(self._sound.push_many, (self._sound, tokens), is_urgent=True)
            )
            yield from _chunks(audios)
        if self._sound and has_ended:
            sound = self._sound
            self._sound = None
            yield from _chunks(sound.finish())


def _chunks(audios: Iterable[Audio]) -> Iterator[AudioChunk]:
    return (AudioChunk(audio) for audio in audios if len(audio.samples))
