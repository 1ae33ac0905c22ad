"""Adding missing speech to dialogues with a TTS engine, and missing replies with a model."""

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from torch.nn.functional import pad

from voicegraft.audio import Audio
from voicegraft.console import progress, say
from voicegraft.corpus.dialogue import Clip, Turn
from voicegraft.corpus.records import AudioSource, BadField, BadRow, Message, Record
from voicegraft.corpus.tts import TextToSpeech
from voicegraft.errors import VoicegraftError
from voicegraft.files import atomic_write, require_empty_folder
from voicegraft.seeding import seeded_random

MANIFEST_NAME, DROPPED_NAME, JOURNAL_NAME = "manifest.jsonl", "dropped.txt", ".journal.jsonl"
# Codecs garble speech that starts at the first sample or reaches full scale.
LEAD_SECONDS, TAIL_SECONDS, PEAK = 0.16, 0.08, 0.5


@dataclass(frozen=True)
class SynthesisReport:
    kept: int
    dropped: int
    manifest: str


@dataclass(frozen=True)
class Synthesizer:
    engine: TextToSpeech
    reply_voice: str | None  # None leaves replies as text
    user_voices: Sequence[str]  # and none leaves users' turns so
    out: Path
    settings: str  # all that decides the result; a continued job must have the same
    vet: Callable[[str, Audio], None] | None = None  # raises BadField for speech that does not say its text
    write_reply: Callable[[list[Turn]], str] | None = None

    def run(self, records: Iterable[Record | BadRow]) -> SynthesisReport:
        """Each row is noted in a journal as it is done, so the same command continues a killed job."""
        if not (self.out / JOURNAL_NAME).exists():
            require_empty_folder(self.out)
        done = self._journal(mend=True)
        for number, record in enumerate(progress(records, "Synthesizing")):
            described = repr((self.settings, replace(record, origin=""))).encode(errors="backslashreplace")
            digest = hashlib.sha256(described).hexdigest()[:16]
            if (entry := next(done, None)) is None:
                outcome = record if isinstance(record, BadRow) else self._row(record, number)
                self._note(
                    {"digest": digest, **({"dropped": str(outcome)} if isinstance(outcome, BadRow) else outcome)}
                )
            elif entry["digest"] != digest:
                self._refuse_folder()
        if next(done, None):
            self._refuse_folder()
        return self._publish()

    def _refuse_folder(self) -> None:
        raise VoicegraftError(f"{self.out} already holds speech for other input or options. Give --out a new folder.")

    def _journal(self, mend: bool = False) -> Iterator[dict[str, Any]]:
        if not (path := self.out / JOURNAL_NAME).exists():
            return
        with path.open("rb") as file:
            for line in file:
                if line.endswith(b"\n"):
                    yield json.loads(line)
                elif mend:  # a kill cut it short
                    os.truncate(path, file.tell() - len(line))

    def _note(self, entry: dict[str, Any] | None) -> None:
        self.out.mkdir(parents=True, exist_ok=True)
        with (self.out / JOURNAL_NAME).open("a", encoding="utf-8") as journal:
            journal.write(json.dumps(entry) + "\n" if entry else "")
        if entry and "dropped" in entry:
            say(f"Dropped {entry['dropped']}")

    def _publish(self) -> SynthesisReport:
        rows = (entry for entry in self._journal() if "dropped" not in entry)
        lines = (json.dumps({key: row[key] for key in ("id", "messages")}, ensure_ascii=False) for row in rows)
        dropped = _write_lines(
            self.out / DROPPED_NAME, (entry["dropped"] for entry in self._journal() if "dropped" in entry)
        )
        if not (kept := _write_lines(self.out / MANIFEST_NAME, lines)):
            for name in (JOURNAL_NAME, MANIFEST_NAME, DROPPED_NAME):
                (self.out / name).unlink(missing_ok=True)
            raise VoicegraftError("No dialogue was kept. The reasons are above.")
        return SynthesisReport(kept, dropped, str(self.out / MANIFEST_NAME))

    def _row(self, record: Record, number: int) -> dict[str, Any] | BadRow:
        user_voice = seeded_random("voice", record.id).choice(self.user_voices) if self.user_voices else None
        messages: list[Message] = []
        sounds: dict[int, Audio] = {}  # by turn: what must be saved beside the manifest
        try:
            for turn, message in enumerate(record.messages):
                if message.role == "assistant" and not message.content and self.write_reply:
                    message = replace(message, content=self.write_reply(list(_as_turns(messages, sounds))))
                if message.audio and not message.audio.whole_file:
                    sounds[turn] = message.audio.read()
                elif not message.audio and message.role == "user" and user_voice:
                    sounds[turn] = self._say(message.transcript or message.content or "", user_voice, steady=False)
                    message = message if message.transcript else Message("user", transcript=message.content)
                elif not message.audio and message.role == "assistant" and message.tokens is None and self.reply_voice:
                    sounds[turn] = self._say(message.content or "", self.reply_voice, steady=True)
                    message = replace(message, speaker=Path(self.reply_voice).stem)
                messages.append(message)
        except BadField as error:
            return BadRow(record.origin, str(error))
        self._note(None)  # the journal marks the folder as ours before any audio is in it
        written = [_fields(message) for message in messages]
        for turn, audio in sounds.items():
            written[turn]["audio"] = f"audio/{number // 1000:05d}/{number}-{turn}.wav"
            audio.save_wav(self.out / written[turn]["audio"])
        return {"id": record.id, "messages": written}

    def _say(self, text: str, voice: str, steady: bool) -> Audio:
        audio = self.engine.say(text, voice, steady)
        if not audio.samples.any():
            raise BadField("content", f"the voice has nothing to say for {text!r}")
        margins = (round(LEAD_SECONDS * audio.rate), round(TAIL_SECONDS * audio.rate))
        audio = Audio(pad(audio.samples * PEAK / audio.samples.abs().max(), margins), audio.rate)
        if self.vet:
            self.vet(text, audio)
        return audio


def _as_turns(messages: list[Message], sounds: dict[int, Audio]) -> Iterator[Turn]:
    for turn, message in enumerate(messages):
        audio = message.role == "user" and (sounds.get(turn) or (message.audio and message.audio.read()))
        yield Turn(message.role, message.content, message.transcript, Clip.from_audio(audio) if audio else None)


def _fields(message: Message) -> dict[str, Any]:
    values = {each.name: getattr(message, each.name) for each in fields(message)}
    values = {name: value.whole_file if isinstance(value, AudioSource) else value for name, value in values.items()}
    return {name: str(value.resolve()) if isinstance(value, Path) else value for name, value in values.items() if value}


def _write_lines(path: Path, lines: Iterable[str]) -> int:
    with atomic_write(path) as partial, partial.open("w", encoding="utf-8", errors="replace") as file:
        return sum(bool(file.write(f"{line}\n")) for line in lines)
