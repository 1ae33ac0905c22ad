"""What every codec provides."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor

from voicegraft.audio import Audio
from voicegraft.component import Component
from voicegraft.errors import VoicegraftError, require_positive, require_range

PushMany = Callable[[Sequence["SoundStream"], Sequence[Tensor]], Sequence[Iterable[Audio]]]


@dataclass(frozen=True)
class CodecIdentity:
    """An identity travels with shards and models. Tokens are interchangeable only between equal identities."""

    name: str = field(compare=False)  # a copy of the same weights under another name is the same codec
    revision: str  # a fingerprint of the weights
    codebooks: int
    codebook_size: int
    frame_rate: float
    spec: dict[str, Any] = field(compare=False, default_factory=dict)

    def __post_init__(self) -> None:
        require_range(f"The codebooks of the codec {self.name}", self.codebooks, least=1)
        require_range(f"The codebook_size of the codec {self.name}", self.codebook_size, least=1)
        require_positive(f"The frame_rate of the codec {self.name}", self.frame_rate)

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

    def load(self, given: "Codec | None" = None) -> "Codec":
        """Returns the codec that was recorded, or the user's own set-up of the same one."""
        codec = given or Codec.from_saved_spec(self.spec)
        self.require_same(codec.identity, "the model", "--codec" if given else "This machine")
        return codec


class Codec(Component, ABC):
    """Models see a frozen codec's codebooks as one flat stream: frame by frame, with an id offset per codebook."""

    @property
    @abstractmethod
    def identity(self) -> CodecIdentity:
        """This names the weights and sizes, so that tokens of another codec are refused."""

    @abstractmethod
    def encode_frames(self, audio: Audio) -> Tensor:
        """Returns codes of shape [frames, codebooks], each below the codebook size."""

    @abstractmethod
    def decode_frames(self, codes: Tensor) -> Audio:
        """Turns codes of shape [frames, codebooks] into sound."""

    def to(self, device: torch.device) -> None:
        """Moves the weights, if there are any."""

    def in_voice(self, speaker: str | None) -> Self:
        """Returns a codec that decodes in a speaker's voice. Override it if the tokens do not carry the voice."""
        return self

    @property
    def decoder_problem(self) -> str | None:
        """Says why tokens cannot be turned back into sound, if they cannot. Training does not need them to be."""
        return None

    def encode_batch(self, audios: Sequence[Audio]) -> list[Tensor]:
        """Override it to be quicker. The codes must be those of `encode_frames`."""
        return [self.encode_frames(audio) for audio in audios]

    def encode_many(self, audios: Sequence[Audio]) -> list[Tensor]:
        return [(codes.cpu() + self._offsets()).flatten() for codes in self.encode_batch(audios)]

    def encode(self, audio: Audio) -> Tensor:
        return self.encode_many([audio])[0]

    def decode(self, tokens: Tensor) -> Audio:
        return self.decode_frames(self.frames_of(tokens))

    def frames_of(self, tokens: Tensor) -> Tensor:
        return tokens.cpu().view(-1, self.identity.codebooks) - self._offsets()

    def open_stream(self) -> "SoundStream":
        """Override it if the codec can sound a reply before it has all of it."""
        return SoundStream(self)

    def decode_stream(self, chunks: Iterable[Tensor]) -> Iterator[Audio]:
        """Yields sound as the tokens come. Each chunk is whole frames."""
        stream = self.open_stream()
        for chunk in chunks:
            yield from stream.push(chunk)
        yield from stream.finish()

    def _offsets(self) -> Tensor:
        return torch.arange(self.identity.codebooks) * self.identity.codebook_size


class SoundStream:
    """Decodes one reply. This one waits for its end, so that the sound is that of a whole decode."""

    def __init__(self, codec: Codec) -> None:
        self._codec = codec
        self._held = list[Tensor]()

    def push(self, tokens: Tensor) -> Iterator[Audio]:
        """Takes whole frames, and gives any sound that is ready."""
        self._held.append(tokens)
        yield from ()

    @property
    def push_many(self) -> PushMany:
        """Pushes to each of several streams. Those whose `push_many` is the same function are pushed to together."""
        return _push_each

    def finish(self) -> Iterator[Audio]:
        if self._held:
            yield self._codec.decode(torch.cat(self._held))


def _push_each(streams: Sequence[SoundStream], tokens: Sequence[Tensor]) -> list[Iterator[Audio]]:
    return [stream.push(each) for stream, each in zip(streams, tokens, strict=True)]
