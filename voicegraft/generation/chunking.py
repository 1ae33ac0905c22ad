"""From a growing draft to chunks of text and sound."""

from collections import defaultdict
from collections.abc import Callable, Iterator

import torch

from voicegraft.audio import Audio
from voicegraft.generation.draft import Draft
from voicegraft.generation.reply import AudioChunk, TextChunk
from voicegraft.speech_codecs import Codec
from voicegraft.speech_codecs.base import SoundStream

# Short at first, so that sound starts soon; then longer, since each chunk has a fixed cost.
FIRST_CHUNK_SECONDS = 0.3
LONGEST_CHUNK_SECONDS = 1.0


class Chunker:
    """Hands out the text and sound of a draft that it has not handed out before."""

    def __init__(self, draft: Draft, codec: Callable[[], Codec], token_rate: float) -> None:
        """`codec` is called only if there is speech."""
        self._draft = draft
        self._codec = codec
        self._token_rate = token_rate
        self._written: defaultdict[int, tuple[int, str]] = defaultdict(lambda: (0, ""))  # by part: tokens and text
        self._sound: SoundStream | None = None
        self._played = 0  # tokens

    def fresh(self, final: bool = False) -> Iterator[TextChunk | AudioChunk]:
        yield from self._text()
        yield from (AudioChunk(audio) for audio in self._audio(final) if len(audio.samples))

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

    def _audio(self, final: bool) -> Iterator[Audio]:
        speech = self._draft.speech
        ready = self._draft.speech.in_whole_frames
        wanted = min(max(FIRST_CHUNK_SECONDS, self._played / self._token_rate / 2), LONGEST_CHUNK_SECONDS)
        if ready - self._played >= (1 if final or speech.stop_reason else wanted * self._token_rate):
            self._sound = self._sound or self._codec().open_stream()
            tokens = speech.tokens[self._played : ready]
            self._played = ready
            yield from self._sound.push(torch.tensor(tokens))
        if self._sound and (final or speech.stop_reason):
            sound = self._sound
            self._sound = None
            yield from sound.finish()
