"""Adding missing speech to dialogues with a TTS engine, and missing replies with a model."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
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


@dataclass
class _Dialogue:
    """A dialogue that is being completed."""

    record: Record
    user_voices: list[str]  # the one in use, and then those that are left to try
    voiced: list[VoicedMessage] = field(default_factory=list)
    error: BadField | None = None
    user_was_misheard: bool = False

    @property
    def next_message(self) -> Message:
        return self.record.messages[len(self.voiced)]

    def start_again_in_next_voice(self) -> None:
        self.user_voices = self.user_voices[1:]
        self.voiced = []
        self.error = None
        self.user_was_misheard = False


@dataclass(frozen=True, kw_only=True)
class Voicer:
    """Completes dialogues. It writes no files."""

    engine: TextToSpeech
    reply_voice: str | None  # None leaves replies as text
    user_voices: Sequence[str]  # an empty one leaves users' turns as text
    vet: Callable[[list[str], list[Audio]], list[BadField | None]] | None = None  # whether each says its text
    write_replies: Callable[[list[list[Turn]]], list[str | UnusableSample]] | None = None  # to each history

    def complete(self, records: Sequence[Record]) -> list[list[VoicedMessage] | BadField]:
        """A dialogue that must be dropped gets its error.

        Some voices garble some texts, above all short ones, so a user who is misheard starts again in the next voice.
        """
        dialogues = [_Dialogue(record, self._user_voices_for(record)) for record in records]
        unfinished = dialogues
        while unfinished:
            for turn in range(max(len(each.record.messages) for each in unfinished)):
                self._add_turn([each for each in unfinished if turn < len(each.record.messages) and not each.error])
            unfinished = [each for each in unfinished if each.user_was_misheard and each.user_voices[1:]]
            for each in unfinished:
                each.start_again_in_next_voice()
        return [each.error or each.voiced for each in dialogues]

    def _user_voices_for(self, record: Record) -> list[str]:
        first = seeded_random("voice", record.id).choice(self.user_voices) if self.user_voices else None
        return sorted(dict.fromkeys(self.user_voices), key=lambda voice: voice != first)

    def _add_turn(self, dialogues: list[_Dialogue]) -> None:
        """Takes all the dialogues a turn further, to write, speak and vet in batches."""
        turns = list(zip(dialogues, self._next_messages(dialogues), strict=True))
        outcomes = map_on_cores(self._attempt, turns) if self.engine.is_thread_safe else map(self._attempt, turns)
        spoken = []
        for dialogue, outcome in zip(dialogues, outcomes, strict=True):
            if isinstance(outcome, BadField):
                dialogue.error = outcome
                continue
            dialogue.voiced.append(outcome)
            if outcome.said and outcome.audio:
                spoken.append((dialogue, outcome.said, outcome.audio))
        if self.vet and spoken:
            problems = self.vet([said for _, said, _ in spoken], [audio for _, _, audio in spoken])
            for (dialogue, _, _), problem in zip(spoken, problems, strict=True):
                dialogue.error = problem
                dialogue.user_was_misheard = bool(problem) and dialogue.voiced[-1].message.role == "user"

    def _next_messages(self, dialogues: list[_Dialogue]) -> list[Message | BadField]:
        """Returns each dialogue's next message, with its text written if it is a reply that has none."""
        messages: list[Message | BadField] = [each.next_message for each in dialogues]
        if not self.write_replies:
            return messages
        histories = {}
        for number, each in enumerate(dialogues):
            if each.next_message.role == "assistant" and not each.next_message.content:
                try:
                    histories[number] = list(_as_turns(each.voiced))
                except BadField as error:
                    messages[number] = BadField("content", str(error))
        for number, text in zip(histories, self.write_replies(list(histories.values())), strict=True):
            if isinstance(text, UnusableSample):
                messages[number] = BadField("content", str(text))
            else:
                messages[number] = replace(dialogues[number].next_message, content=text)
        return messages

    def _attempt(self, turn: tuple[_Dialogue, Message | BadField]) -> VoicedMessage | BadField:
        dialogue, message = turn
        try:
            return message if isinstance(message, BadField) else self._voice(message, dialogue.user_voices)
        except BadField as error:
            return error

    def _voice(self, message: Message, user_voices: Sequence[str]) -> VoicedMessage:
        if message.audio:
            return VoicedMessage(message, None if message.audio.whole_file else message.audio.read())
        if message.role == "user" and user_voices:
            heard = message if message.transcript else Message("user", transcript=message.content)
            return self._say(heard, heard.transcript or "", user_voices[0], steady=False)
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
