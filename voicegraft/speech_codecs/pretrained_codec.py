"""What the residual codecs of transformers share."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import groupby
from typing import Any

import torch
from einops import rearrange
from torch import Tensor
from torch.nn.functional import pad

from voicegraft.audio import Audio
from voicegraft.errors import VoicegraftError
from voicegraft.pretrained import load_weights, weights_fingerprint
from voicegraft.speech_codecs.base import Codec, CodecIdentity

# A long clip is encoded in windows, each with some of its neighbours' sound, so memory does not grow with it.
WINDOW_SECONDS, LEFT_SECONDS, RIGHT_SECONDS = 40, 10, 1
BATCH_SECONDS = {"cpu": 20, "cuda": 400}
GRID_FRAMES = 64


class PretrainedCodec(Codec):
    """A clip is padded with silence to whole frames, and its tokens do not depend on what it is batched with."""

    model_class: str
    is_causal: bool  # if so, sound that follows a frame cannot change it, and clips of any length may share a batch

    def __init__(self, codebooks: int, name: str, revision: str | None) -> None:
        if not isinstance(codebooks, int) or codebooks < 1:
            raise VoicegraftError(f"A codec's codebooks must be a whole number above 0, not {codebooks}.")
        self.codebooks, self.name, self.revision = codebooks, name, revision

    @property
    @abstractmethod
    def hop(self) -> int:
        """Samples a frame."""

    @abstractmethod
    def available_codebooks(self, config: Any) -> int: ...

    @abstractmethod
    def _encode(self, waveforms: Tensor) -> Tensor:
        """[clips, 1, time] to [clips, at least `codebooks`, frames]."""

    @abstractmethod
    def _decode(self, codes: Tensor) -> Tensor: ...

    @cached_property
    def model(self) -> Any:
        import transformers

        model = load_weights(getattr(transformers, self.model_class), self.name, self.revision).requires_grad_(False)
        if self.codebooks > (most := self.available_codebooks(model.config)):
            raise VoicegraftError(f"{self.name} has {most} codebooks, not {self.codebooks}.")
        return model

    @cached_property
    def identity(self) -> CodecIdentity:
        config = self.model.config
        sizes = (self.codebooks, config.codebook_size, config.sampling_rate / self.hop)
        return CodecIdentity(self.name, weights_fingerprint(self.model), *sizes, self.spec())

    def to(self, device: torch.device) -> None:
        self.model.to(device)

    def encode_frames(self, audio: Audio) -> Tensor:
        return self.encode_batch([audio])[0]

    @torch.no_grad()
    def encode_batch(self, audios: Sequence[Audio]) -> list[Tensor]:
        pieces = [(clip, *piece) for clip, audio in enumerate(audios) for piece in self._windows(audio)]
        codes: dict[int, Tensor] = {}
        for batch in self._batches([len(waveform) for _, waveform, _ in pieces]):
            width = len(pieces[batch[0]][1])
            waveforms = torch.stack([pad(pieces[n][1], (0, width - len(pieces[n][1]))) for n in batch])
            encoded = self._encode(waveforms[:, None].to(self.model.device))[:, : self.codebooks].cpu()
            codes |= zip(batch, rearrange(encoded, "clips codebooks frames -> clips frames codebooks"), strict=True)
        kept = ((clip, codes[number][frames]) for number, (clip, _, frames) in enumerate(pieces))
        return [torch.cat([part for _, part in parts]) for _, parts in groupby(kept, key=lambda item: item[0])]

    def _windows(self, audio: Audio) -> Iterator[tuple[Tensor, slice]]:
        """Waveforms, and the frames to keep of each."""
        rate, hop = self.model.config.sampling_rate, self.hop
        waveform = audio.at_rate(rate)
        frames = -(-len(waveform) // hop)
        window, left, right = (round(seconds * rate / hop) for seconds in (WINDOW_SECONDS, LEFT_SECONDS, RIGHT_SECONDS))
        for first in range(0, frames, window):
            start, stop = max(first - left, 0), min(first + window, frames)
            piece = waveform[start * hop : (stop + right) * hop]
            unit = hop * (1 if self.is_causal else GRID_FRAMES)
            yield pad(piece, (0, -len(piece) % unit)), slice(first - start, stop - start)

    def _batches(self, lengths: list[int]) -> list[list[int]]:
        """Longest first in each."""
        budget = BATCH_SECONDS.get(self.model.device.type, BATCH_SECONDS["cpu"]) * self.model.config.sampling_rate
        batches: list[list[int]] = []
        for number in sorted(range(len(lengths)), key=lambda number: -lengths[number]):
            longest = lengths[batches[-1][0]] if batches else 0
            alike = lengths[number] >= longest * (0.8 if self.is_causal else 1)
            if not (batches and alike and longest * (len(batches[-1]) + 1) <= budget):
                batches.append([])
            batches[-1].append(number)
        return batches

    @torch.no_grad()
    def decode_frames(self, codes: Tensor) -> Audio:
        rate = self.model.config.sampling_rate
        if not len(codes):
            return Audio(torch.zeros(0), rate)
        with torch.autocast(self.model.device.type, enabled=False):
            return Audio(self._decode(codes.T[None].to(self.model.device)).flatten().cpu(), rate)
