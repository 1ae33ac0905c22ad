"""What a model of either method offers at inference."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor, nn

from voicegraft.audio import Audio
from voicegraft.corpus.dialogue import Turn
from voicegraft.errors import VoicegraftError
from voicegraft.generation.sampling import Sampling
from voicegraft.generation.speech_stream import SpeechStream, StopReason
from voicegraft.models.speech_output import SpeechOutput, speaker_number
from voicegraft.speech_codecs import Codec, CodecIdentity


@dataclass(frozen=True)
class ReplyOptions:
    k: int | None = None  # PRIME-Speech's block size; defaults to the one it trained on most
    pattern: str | None = None  # DrVoice's; defaults to the most direct spoken one that suits the first turn
    speaker: str | None = None  # defaults to the recipe's first voice
    system: str | None = None
    text_sampling: Sampling = field(default_factory=Sampling)
    speech_sampling: Sampling | None = None  # defaults to the recipe's
    seed: int = 0
    max_text_tokens: int = 400
    max_seconds: float = 150.0


@dataclass(frozen=True)
class Reply:
    text: str
    text_ids: list[int]  # without the end token
    speech_tokens: Tensor
    stop_reason: StopReason
    parts: tuple[tuple[str, str], ...]  # the kind and text of each part in order; `text` is that of the last
    spoken: bool = True  # False if the pattern answers in writing


class Conversation(ABC):
    def __init__(self, model: "SpeechModel", options: ReplyOptions) -> None:
        voices = model.card["network"]["speakers"]
        if options.speaker is not None and not speaker_number(voices, options.speaker):
            raise VoicegraftError(f"--speaker {options.speaker}: this model's voices are {list(voices) or 'unnamed'}.")
        self.options = options
        self.speaker = options.speaker or next(iter(voices), None)
        self._codec = model.codec_identity
        self._speech_sampling = options.speech_sampling or Sampling(**model.card["speech_sampling"])
        # Apart, so that how the speech is sampled never changes the text.
        self._text_generator = torch.Generator().manual_seed(options.seed)
        self._speech_generator = torch.Generator().manual_seed(options.seed + 1)

    @abstractmethod
    def reply(self, user: Turn) -> Reply: ...

    def _choose_text(self, logits: Tensor) -> int:
        return self.options.text_sampling.choose(logits, self._text_generator)

    def _open_speech(self, output: SpeechOutput) -> SpeechStream:
        limit = self.options.max_seconds
        return SpeechStream(self._codec, output, self._speech_sampling, self._speech_generator, limit)


class SpeechModel(ABC):
    """A trained network with its frozen parts. `card` is the plain description that checkpoints and exports hold."""

    network: nn.Module
    given_codec: Codec | None = None  # the user's set-up of the codec, for a decoder that needs one

    def __init__(self, card: dict[str, Any]) -> None:
        self.card = card
        self.codec_identity = CodecIdentity(**card["codec"])

    @classmethod
    @abstractmethod
    def restore(cls, card: dict[str, Any], weights: dict[str, Tensor], device: torch.device) -> Self: ...

    @abstractmethod
    def conversation(self, options: ReplyOptions | None = None) -> Conversation: ...

    @abstractmethod
    def text_is_preserved(self, history: list[Turn], reply: Reply, options: ReplyOptions) -> bool | None:
        """Whether a greedy reply is that of the untouched text model; None if the method trains that model."""

    @property
    def device(self) -> torch.device:
        return next(self.network.parameters()).device

    @cached_property
    def codec(self) -> Codec:
        codec = self.codec_identity.load(self.given_codec)
        codec.to(self.device)
        return codec

    def audio(self, reply: Reply) -> Audio:
        return self.codec.decode(reply.speech_tokens)
