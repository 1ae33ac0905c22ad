"""What every codec provides."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

import torch
import yaml
from torch import Tensor

from voicegraft.audio import Audio
from voicegraft.component import Component
from voicegraft.errors import VoicegraftError

BUILT_IN_CODECS = {"mimi": "voicegraft.speech_codecs.MimiCodec"}


@dataclass(frozen=True)
class CodecIdentity:
    """Travels with shards and models. Tokens are interchangeable only between equal identities."""

    name: str = field(compare=False)  # a copy of the same weights under another name is the same codec
    revision: str  # a fingerprint of the weights
    codebooks: int
    codebook_size: int
    frame_rate: float
    spec: dict[str, Any] = field(compare=False, default_factory=dict)

    @property
    def vocabulary(self) -> int:
        return self.codebooks * self.codebook_size

    @property
    def token_rate(self) -> float:
        return self.codebooks * self.frame_rate

    def __str__(self) -> str:
        return f"{self.name} (revision {self.revision}, {self.codebooks} x {self.codebook_size} codes)"

    def require_same(self, other: "CodecIdentity", ours: str, theirs: str) -> None:
        if self != other:
            raise VoicegraftError(
                f"{theirs} uses the codec {other}, but {ours} uses {self}. Their tokens are not interchangeable."
            )

    def load(self) -> "Codec":
        codec = Codec.from_spec(self.spec)
        self.require_same(codec.identity, "the model", "this machine")
        return codec


class Codec(Component, ABC):
    """A frozen codec. Models see its codebooks as one flat stream: frame by frame, with an id offset per codebook."""

    @property
    @abstractmethod
    def identity(self) -> CodecIdentity: ...

    @abstractmethod
    def encode_frames(self, audio: Audio) -> Tensor:
        """Codes of shape [frames, codebooks], each below the codebook size."""

    @abstractmethod
    def decode_frames(self, codes: Tensor) -> Audio: ...

    def to(self, device: torch.device) -> None:
        """Move the weights, if there are any."""

    def encode(self, audio: Audio) -> Tensor:
        return (self.encode_frames(audio).cpu() + self._offsets()).flatten()

    def decode(self, tokens: Tensor) -> Audio:
        return self.decode_frames(tokens.cpu().view(-1, self.identity.codebooks) - self._offsets())

    def _offsets(self) -> Tensor:
        return torch.arange(self.identity.codebooks) * self.identity.codebook_size


def codec_from_name(description: str) -> Codec:
    """`mimi`, a class path, or either with arguments: `mimi:codebooks=8,name=./weights`."""
    name, _, arguments = description.partition(":")
    if "." not in name and name not in BUILT_IN_CODECS:
        raise VoicegraftError(f"--codec {name}: choose {', '.join(BUILT_IN_CODECS)} or give a class path.")
    pairs = [argument.partition("=") for argument in arguments.split(",") if argument]
    init_args = {key: yaml.safe_load(value) for key, _, value in pairs}
    return Codec.from_spec({"class_path": BUILT_IN_CODECS.get(name, name), "init_args": init_args})
