"""Adding missing speech to dialogues with a TTS engine."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from torch.nn.functional import pad

from voicegraft.audio import Audio
from voicegraft.console import progress, say
from voicegraft.corpus.records import BadField, BadRow, Message, Record
from voicegraft.corpus.tts import TextToSpeech
from voicegraft.errors import VoicegraftError
from voicegraft.files import atomic_write, require_empty_folder
from voicegraft.seeding import seeded_random

MANIFEST_NAME = "manifest.jsonl"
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
    reply_voice: str
    user_voices: Sequence[str]  # none leaves users' turns as text
    out: Path

    def run(self, records: Iterable[Record | BadRow]) -> SynthesisReport:
        require_empty_folder(self.out)
        kept = dropped = 0
        with atomic_write(self.out / MANIFEST_NAME) as partial, partial.open("w", encoding="utf-8") as manifest:
            for number, record in enumerate(progress(records, "Synthesizing")):
                row = record if isinstance(record, BadRow) else self._row(record, number)
                if isinstance(row, BadRow):
                    say(f"Dropped {row}")
                    dropped += 1
                else:
                    print(json.dumps(row, ensure_ascii=False), file=manifest)
                    kept += 1
            if not kept:
                raise VoicegraftError("The input holds no usable dialogue.")
        return SynthesisReport(kept, dropped, str(self.out / MANIFEST_NAME))

    def _row(self, record: Record, number: int) -> dict[str, Any] | BadRow:
        user_voice = seeded_random("voice", record.id).choice(self.user_voices) if self.user_voices else None
        try:
            messages = [
                self._spoken(message, user_voice, Path("audio", f"{number // 1000:05d}", f"{number}-{turn}.wav"))
                for turn, message in enumerate(record.messages)
            ]
        except BadField as error:
            return BadRow(record.origin, str(error))
        return {"id": record.id, "messages": [_fields(message) for message in messages]}

    def _spoken(self, message: Message, user_voice: str | None, name: Path) -> Message:
        if message.audio:
            return replace(message, audio=message.audio.resolve())
        if isinstance(message.tokens, Path):
            return replace(message, tokens=message.tokens.resolve())
        if message.role == "assistant" and message.tokens is None:
            self._record(message.content or "", self.reply_voice, name, steady=True)
            return replace(message, audio=name, speaker=message.speaker or Path(self.reply_voice).stem)
        if message.role == "user" and user_voice:
            self._record(message.transcript or message.content or "", user_voice, name, steady=False)
            return replace(message, audio=name) if message.transcript else Message("user", None, message.content, name)
        return message

    def _record(self, text: str, voice: str, name: Path, steady: bool) -> None:
        audio = self.engine.say(text, voice, steady)
        if not audio.samples.any():
            raise BadField("content", f"the voice has nothing to say for {text!r}")
        margins = (round(LEAD_SECONDS * audio.rate), round(TAIL_SECONDS * audio.rate))
        Audio(pad(audio.samples * PEAK / audio.samples.abs().max(), margins), audio.rate).save_wav(self.out / name)


def _fields(message: Message) -> dict[str, Any]:
    present = {name: value for name, value in asdict(message).items() if value is not None}
    return {name: value.as_posix() if isinstance(value, Path) else value for name, value in present.items()}
