"""Adding missing speech to dialogues with a TTS engine, and missing replies with a model."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from torch.nn.functional import pad

from voicegraft.audio import Audio
from voicegraft.corpus.dialogue import Clip, Turn
from voicegraft.corpus.records import BadField, Message, Record
from voicegraft.corpus.spoken_text import spoken_text
from voicegraft.corpus.tts import TextToSpeech
from voicegraft.errors import UnusableSample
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
    write_replies: Callable[[list[list[Turn]]], list[str | UnusableSample]] | None = None  # to each history

    def complete(self, records: Sequence[Record]) -> list[list[VoicedMessage] | BadField]:
        """Goes turn by turn, so that replies are written in batches. A dialogue that must be dropped gets its error."""
        voiced: list[list[VoicedMessage]] = [[] for _ in records]
        errors: dict[int, BadField] = {}
        for turn in range(max((len(record.messages) for record in records), default=0)):
            due = {
                number: record.messages[turn]
                for number, record in enumerate(records)
                if turn < len(record.messages) and number not in errors
            }
            written = self._missing_replies(due, voiced)
            for number, message in due.items():
                try:
                    if isinstance(content := written.get(number, message.content), UnusableSample):
                        raise BadField("content", str(content))
                    voiced[number].append(self._voice(replace(message, content=content), records[number].id))
                except BadField as error:
                    errors[number] = error
        return [errors.get(number, messages) for number, messages in enumerate(voiced)]

    def _missing_replies(
        self, due: dict[int, Message], voiced: list[list[VoicedMessage]]
    ) -> dict[int, str | UnusableSample]:
        missing = [number for number, message in due.items() if message.role == "assistant" and not message.content]
        if not self.write_replies:
            return {}
        written: dict[int, str | UnusableSample] = {}
        histories = {}
        for number in missing:
            try:
                histories[number] = list(_as_turns(voiced[number]))
            except BadField as error:
                written[number] = UnusableSample(str(error))
        return written | dict(zip(histories, self.write_replies(list(histories.values())), strict=True))

    def _voice(self, message: Message, dialogue_id: str) -> VoicedMessage:
        if message.audio:
            return VoicedMessage(message, None if message.audio.whole_file else message.audio.read())
        if message.role == "user" and self.user_voices:
            user_voice = seeded_random("voice", dialogue_id).choice(self.user_voices)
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
