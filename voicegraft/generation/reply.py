"""What a caller sets for a reply, and what comes back."""

import math
from dataclasses import dataclass, field
from typing import Literal

from torch import Tensor

from voicegraft.audio import Audio
from voicegraft.defaults import REPLY_TOKENS
from voicegraft.errors import VoicegraftError
from voicegraft.generation.sampling import Sampling

StopReason = Literal["end", "text_length", "speech_length", "repetition", "context"]


@dataclass(frozen=True)
class ReplyOptions:
    """Sets how a conversation's replies are made."""

    k: int | None = None  # PRIME-Speech's block size; defaults to the one it trained on most
    pattern: str | None = None  # DrVoice's; defaults to the most direct spoken one that suits the first turn
    speaker: str | None = None  # defaults to the recipe's first voice
    system: str | None = None  # defaults to the model's own; an empty one means none
    text_sampling: Sampling = field(default_factory=Sampling)
    speech_sampling: Sampling | None = None  # defaults to the recipe's
    seed: int = 0
    max_text_tokens: int = REPLY_TOKENS
    max_seconds: float = 150.0

    def __post_init__(self) -> None:
        if not (self.max_text_tokens >= 1 and 0 < self.max_seconds < math.inf):
            raise VoicegraftError("max_text_tokens and max_seconds must be finite and above 0.")
        if not abs(self.seed) < 2**63 - 1:
            raise VoicegraftError("The seed must fit 64 bits.")


@dataclass(frozen=True)
class Reply:
    """Holds a whole reply. `SpeechModel.audio` turns its speech tokens into sound."""

    text: str
    text_ids: list[int]  # without the end token
    speech_tokens: Tensor
    stop_reason: StopReason
    parts: tuple[tuple[str, str], ...]  # the kind and text of each part in order; `text` is that of the last
    spoken: bool  # False if the pattern answers in writing
    text_is_whole: bool  # whether the model ended the text itself
    prompt_tokens: int = 0  # the positions that the language model had read before the reply, earlier turns included
    transcript: str | None = None  # what a recogniser wrote of the user's turn, for the language model to read
    speaker: str | None = None  # None if the model's voices are unnamed


@dataclass(frozen=True, kw_only=True)
class Abilities:
    """Tells someone who is about to talk to a model what it does, and what it takes."""

    summary: str = "It answers aloud."
    hears: bool = True
    reads: bool = True
    remembers: bool = True  # earlier turns
    longest_clip_seconds: float = math.inf


@dataclass(frozen=True)
class TextChunk:
    """Holds the text that is new since the last chunk."""

    text: str
    part: str  # transcript, text or joint
    is_reply: bool = True  # False for a part that comes before the one that is `Reply.text`


@dataclass(frozen=True)
class AudioChunk:
    """Holds the sound that follows the last chunk's."""

    audio: Audio


Chunk = TextChunk | AudioChunk | Reply  # what a stream yields
