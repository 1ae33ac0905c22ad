"""The body of a request to `/v1/chat/completions`. A field that could not take effect is refused by name."""

from typing import Annotated, Any, Literal, Self

from pydantic import Base64Bytes, BaseModel, ConfigDict, Field, ValidationError, model_validator

from voicegraft.serve.limits import Refusal

MOST_MESSAGES = 400
AudioFormat = Literal["wav", "flac", "mp3", "opus", "pcm16"]


class _Fields(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, fields: Any) -> Any:
        """Clients send a field that is not set as null, or as an empty list."""
        if not isinstance(fields, dict):
            return fields
        return {name: value for name, value in fields.items() if value not in (None, [])}


class TextPart(_Fields):
    """Typed words."""

    type: Literal["text"]
    text: str


class InputAudio(_Fields):
    """A recording's file. Its format is told from its bytes."""

    data: Base64Bytes
    format: str = ""


class AudioPart(_Fields):
    """A user's speech."""

    type: Literal["input_audio"]
    input_audio: InputAudio


class EarlierAudio(_Fields):
    """Names an earlier spoken reply. A client may send back all that it got."""

    id: str
    transcript: str = ""
    data: str = ""
    expires_at: int = 0


class Message(_Fields):
    """One turn, or a system prompt."""

    role: Literal["system", "developer", "user", "assistant"]
    content: list[Annotated[TextPart | AudioPart, Field(discriminator="type")]] = []
    audio: EarlierAudio | None = None
    name: str = ""

    @model_validator(mode="before")
    @classmethod
    def _with_parts(cls, fields: Any) -> Any:
        if isinstance(fields, dict) and isinstance(text := fields.get("content"), str):
            return fields | {"content": [{"type": "text", "text": text}]}
        return fields

    @property
    def text(self) -> str:
        return "\n".join(part.text for part in self.content if isinstance(part, TextPart)).strip()

    @property
    def recordings(self) -> list[bytes]:
        return [part.input_audio.data for part in self.content if isinstance(part, AudioPart)]


class AudioOptions(_Fields):
    """How the reply is to sound."""

    voice: str = ""
    format: AudioFormat = "wav"


class StreamOptions(_Fields):
    """What a stream holds besides the reply."""

    include_usage: bool = False


class ChatRequest(_Fields):
    """The server has one model, so `model` may be any name."""

    messages: list[Message] = Field(max_length=MOST_MESSAGES)
    model: str = ""
    modalities: list[Literal["text", "audio"]] = ["text"]
    audio: AudioOptions | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    temperature: float = Field(0, ge=0, le=2)
    top_p: float = Field(1, gt=0, le=1)
    seed: int | None = Field(None, gt=-(2**62), lt=2**62)
    max_completion_tokens: int | None = Field(None, ge=1)
    max_tokens: int | None = Field(None, ge=1)
    # Clients send these by habit. They are taken only at the values that change nothing.
    n: Literal[1] = 1
    frequency_penalty: float = Field(0, ge=0, le=0)
    presence_penalty: float = Field(0, ge=0, le=0)
    logprobs: Literal[False] = False
    store: Literal[False] = False
    user: str = ""

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            request = cls.model_validate_json(body)
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            field = ".".join(map(str, first["loc"]))
            problem = "This server does not support it" if first["type"] == "extra_forbidden" else first["msg"]
            raise Refusal(400, f"{field or 'The body'}: {problem}.", field or None) from error
        request._require_consistent()
        return request

    def _require_consistent(self) -> None:
        if self.audio and "audio" not in self.modalities:
            raise Refusal(400, 'With `audio`, give modalities ["text", "audio"].', "modalities")
        if self.stream and self.audio_format not in (None, "pcm16"):
            raise Refusal(400, "A stream's audio.format must be pcm16.", "audio.format")
        for number, message in enumerate(self.messages):
            if len(message.recordings) > (message.role == "user") or (message.audio and message.role != "assistant"):
                raise Refusal(400, "Only a user's message may hold a recording, and only one.", f"messages.{number}")
        roles = [message.role for message in self.turns]
        if roles != ["user", *["assistant", "user"] * (len(roles) // 2)]:
            raise Refusal(
                400, "After any system messages, user and assistant must take turns, from user to user.", "messages"
            )

    @property
    def audio_format(self) -> AudioFormat | None:
        if "audio" not in self.modalities:
            return None
        return self.audio.format if self.audio else "pcm16" if self.stream else "wav"

    @property
    def turns(self) -> list[Message]:
        """The messages after the system's."""
        roles = [message.role in ("system", "developer") for message in self.messages]
        return self.messages[[*roles, False].index(False) :]

    @property
    def system(self) -> str | None:
        opening = self.messages[: len(self.messages) - len(self.turns)]
        return "\n".join(message.text for message in opening) if opening else None
