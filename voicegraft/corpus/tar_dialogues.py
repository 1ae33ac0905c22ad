"""The dialogue of a sample that is trained on where it lies. No audio is encoded, and none is decoded until needed."""

import math
from collections.abc import Sequence

from voicegraft.audio import HEARING_RATE
from voicegraft.corpus.dialogue import Clip, Dialogue, Turn
from voicegraft.corpus.record_loading import ready_tokens
from voicegraft.corpus.records import Answer, AudioSource, BadField, Message, Record
from voicegraft.names import keyword
from voicegraft.speech_codecs import CodecIdentity


def measure_clips(record: Record) -> list[int]:
    """Decodes the users' recordings, since headers can be wrong, and returns their lengths in samples at 16 kHz."""
    audios = (source.read() for source in _recordings(record))
    return [math.ceil(len(audio.samples) * HEARING_RATE / audio.rate) for audio in audios]


def dialogue_of(record: Record, codec: CodecIdentity, clip_lengths: Sequence[int]) -> Dialogue:
    """Raises `BadField` for a record that cannot be trained on as it is."""
    record.validate()
    if len(clip_lengths) != len(_recordings(record)):
        raise BadField("audio", "the index lists another number of recordings")
    lengths = iter(clip_lengths)
    turns = (_turn(message, codec, next(lengths) if message.audio else 0) for message in record.messages)
    return Dialogue(record.id, tuple(turns))


def _recordings(record: Record) -> list[AudioSource]:
    for message in record.messages:
        if message.audio and message.role == "assistant":
            raise BadField(
                message.audio.field,
                "the reply is a recording that a codec must still encode, and `index` reads only tokens that are "
                "ready. Run `voicegraft prepare` on these tars instead",
            )
    return [message.audio for message in record.messages if message.audio]


def _turn(message: Message, codec: CodecIdentity, clip_length: int) -> Turn:
    clip = None
    if message.audio:
        assert isinstance(message.audio.content, bytes)
        clip = Clip(message.audio.content, "original", clip_length / HEARING_RATE)
    return Turn(
        message.role,
        content=message.content,
        transcript=message.transcript,
        clip=clip,
        tokens=None if message.tokens is None else ready_tokens(message.tokens, codec),
        speaker=message.speaker and keyword(message.speaker),
        answers=message.answers if isinstance(message, Answer) else (),
    )
