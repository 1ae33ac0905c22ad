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
from voicegraft.kernels.cores import map_on_cores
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
    said: str | None = None  # what the engine was asked to say, if it made the sound


@dataclass(frozen=True, kw_only=True)
class Voicer:
    """Completes dialogues. It writes no files."""

    engine: TextToSpeech
    reply_voice: str | None  # None leaves replies as text
    user_voices: Sequence[str]  # an empty one leaves users' turns as text
    vet: Callable[[list[str], list[Audio]], list[BadField | None]] | None = None  # whether each says its text
    write_replies: Callable[[list[list[Turn]]], list[str | UnusableSample]] | None = None  # to each history

    def complete(self, records: Sequence[Record]) -> list[list[VoicedMessage] | BadField]:
        """Goes turn by turn, to write and vet in batches. A dialogue that must be dropped gets its error."""
        voiced: list[list[VoicedMessage]] = [[] for _ in records]
        errors: dict[int, BadField] = {}
        for turn in range(max((len(record.messages) for record in records), default=0)):
            due = {
                number: record.messages[turn]
                for number, record in enumerate(records)
                if turn < len(record.messages) and number not in errors
            }
            written = self._missing_replies(due, voiced)
            turns = [(message, written.get(number), records[number].id) for number, message in due.items()]
            outcomes = map_on_cores(self._attempt, turns) if self.engine.is_thread_safe else map(self._attempt, turns)
            for number, outcome in zip(due, outcomes, strict=True):
                if isinstance(outcome, BadField):
                    errors[number] = outcome
                else:
                    voiced[number].append(outcome)
            errors |= self._misheard({number: voiced[number][-1] for number in due if number not in errors})
        return [errors.get(number, messages) for number, messages in enumerate(voiced)]

    def _attempt(self, turn: tuple[Message, str | UnusableSample | None, str]) -> VoicedMessage | BadField:
        """Takes a message, the reply that was written for it if any, and its dialogue's id."""
        message, written, dialogue_id = turn
        if isinstance(written, UnusableSample):
            return BadField("content", str(written))
        try:
            return self._voice(message if written is None else replace(message, content=written), dialogue_id)
        except BadField as error:
            return error

    def _misheard(self, latest: dict[int, VoicedMessage]) -> dict[int, BadField]:
        made = {number: (each.said, each.audio) for number, each in latest.items() if each.said and each.audio}
        if not (self.vet and made):
            return {}
        problems = self.vet([said for said, _ in made.values()], [audio for _, audio in made.values()])
        return {number: problem for number, problem in zip(made, problems, strict=True) if problem}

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
            heard = message if message.transcript else Message("user", transcript=message.content)
            return self._say(heard, heard.transcript or "", user_voice, steady=False)
        if message.role == "assistant" and message.tokens is None and self.reply_voice:
            named = replace(message, speaker=Path(self.reply_voice).stem)
            return self._say(named, message.content or "", self.reply_voice, steady=True)
        return VoicedMessage(message)

    def _say(self, message: Message, written: str, voice: str, *, steady: bool) -> VoicedMessage:
        text = spoken_text(written)
        audio = self.engine.say(text, voice, steady) if text else None
        if audio is None or not audio.samples.any():
            raise BadField("content", f"the voice has nothing to say for {written!r}")
        margins = (round(LEAD_SECONDS * audio.rate), round(TAIL_SECONDS * audio.rate))
        samples = pad(audio.samples * PEAK / audio.samples.abs().max(), margins)
        return VoicedMessage(message, Audio(samples, audio.rate), said=text)


def _as_turns(voiced: list[VoicedMessage]) -> Iterator[Turn]:
    for each in voiced:
        message = each.message
        audio = (each.audio or (message.audio and message.audio.read())) if message.role == "user" else None
        clip = Clip.from_audio(audio) if audio else None
        yield Turn(message.role, content=message.content, transcript=message.transcript, clip=clip)
