"""Adding missing speech to one dialogue with a TTS engine, and missing replies with a model."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from torch.nn.functional import pad

from voicegraft.audio import Audio
from voicegraft.corpus.dialogue import Clip, Turn
from voicegraft.corpus.records import BadField, Message, Record
from voicegraft.corpus.spoken_text import spoken_text
from voicegraft.corpus.tts import TextToSpeech
from voicegraft.seeding import seeded_random

# Codecs garble speech that starts at the first sample or reaches full scale.
LEAD_SECONDS = 0.16
TAIL_SECONDS = 0.08
PEAK = 0.5


@dataclass(frozen=True)
class VoicedMessage:
    """A turn, and its sound if that is not yet a file of its own."""

    message: Message
    audio: Audio | None = None


@dataclass(frozen=True, kw_only=True)
class Voicer:
    """Completes dialogues. It writes no files."""

    engine: TextToSpeech
    reply_voice: str | None  # None leaves replies as text
    user_voices: Sequence[str]  # an empty one leaves users' turns as text
    vet: Callable[[str, Audio], None] | None = None  # raises BadField for speech that does not say its text
    write_reply: Callable[[list[Turn]], str] | None = None

    def complete(self, record: Record) -> list[VoicedMessage]:
        """Raises `BadField` for a dialogue that must be dropped."""
        user_voice = seeded_random("voice", record.id).choice(self.user_voices) if self.user_voices else None
        voiced: list[VoicedMessage] = []
        for message in record.messages:
            if message.role == "assistant" and not message.content and self.write_reply:
                message = replace(message, content=self.write_reply(list(_as_turns(voiced))))
            voiced.append(self._voice(message, user_voice))
        return voiced

    def _voice(self, message: Message, user_voice: str | None) -> VoicedMessage:
        if message.audio:
            return VoicedMessage(message, None if message.audio.whole_file else message.audio.read())
        if message.role == "user" and user_voice:
            audio = self._say(message.transcript or message.content or "", user_voice, steady=False)
            return VoicedMessage(message if message.transcript else Message("user", transcript=message.content), audio)
        if message.role == "assistant" and message.tokens is None and self.reply_voice:
            audio = self._say(message.content or "", self.reply_voice, steady=True)
            return VoicedMessage(replace(message, speaker=Path(self.reply_voice).stem), audio)
        return VoicedMessage(message)

    def _say(self, written: str, voice: str, *, steady: bool) -> Audio:
        text = spoken_text(written)
        audio = self.engine.say(text, voice, steady) if text else None
        if audio is None or not audio.samples.any():
            raise BadField("content", f"the voice has nothing to say for {written!r}")
        margins = (round(LEAD_SECONDS * audio.rate), round(TAIL_SECONDS * audio.rate))
        audio = Audio(pad(audio.samples * PEAK / audio.samples.abs().max(), margins), audio.rate)
        if self.vet:
            self.vet(text, audio)
        return audio


def _as_turns(voiced: list[VoicedMessage]) -> Iterator[Turn]:
    for each in voiced:
        message = each.message
        audio = (each.audio or (message.audio and message.audio.read())) if message.role == "user" else None
        clip = Clip.from_audio(audio) if audio else None
        yield Turn(message.role, content=message.content, transcript=message.transcript, clip=clip)
