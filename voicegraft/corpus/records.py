"""A dialogue as users' files describe it: text, and references to audio that is not read yet."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from voicegraft.corpus.dialogue import Role
from voicegraft.errors import VoicegraftError

Task = Literal["tts", "asr", "echo"]


class BadField(Exception):
    def __init__(self, field: str, problem: str) -> None:
        super().__init__(f"field {field!r}: {problem}")


@dataclass(frozen=True)
class Message:
    role: Role
    content: str | None = None
    transcript: str | None = None
    audio: Path | None = None
    tokens: list[int] | Path | None = None
    speaker: str | None = None


@dataclass(frozen=True)
class Record:
    id: str
    messages: tuple[Message, ...]
    origin: str  # file and row

    def __post_init__(self) -> None:
        roles = [message.role for message in self.messages]
        spoken = roles[1:] if roles[:1] == ["system"] else roles
        if not spoken or spoken != ["user", "assistant"] * (len(spoken) // 2):
            raise BadField("role", f"expected an optional system turn, then user and assistant in turn; got {roles}")
        for message in self.messages:
            if message.role == "user":
                if not (message.content or message.transcript or message.audio):
                    raise BadField("content", "a user turn needs content, a transcript or audio")
            elif not message.content:
                raise BadField("content", f"the {message.role} turn has no text")
            if message.role != "assistant" and message.tokens is not None:
                raise BadField("tokens", "only an assistant turn has speech tokens")
            if message.audio and (message.role == "system" or message.tokens is not None):
                raise BadField("audio", "it cannot go with a system turn or with ready tokens")


@dataclass(frozen=True)
class BadRow:
    origin: str
    problem: str

    def __str__(self) -> str:
        return f"{self.origin}: {self.problem}"


def utterance_messages(task: Task | None, text: str, audio: Path, speaker: str | None = None) -> tuple[Message, ...]:
    """One recorded sentence as a dialogue."""
    if task is None:
        raise VoicegraftError(
            "A corpus of lone utterances needs --task: tts (text in, speech out), asr (speech in, text out) "
            "or echo (speech in, the same speech out)."
        )
    user = Message("user", content=text) if task == "tts" else Message("user", transcript=text, audio=audio)
    return user, Message("assistant", content=text, audio=None if task == "asr" else audio, speaker=speaker)
