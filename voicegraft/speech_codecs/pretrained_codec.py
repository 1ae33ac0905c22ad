"""What the residual codecs of transformers share."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import groupby
from typing import TYPE_CHECKING, NamedTuple

import torch
from einops import rearrange
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from voicegraft.audio import Audio
from voicegraft.errors import VoicegraftError
from voicegraft.pretrained import load_weights, weights_fingerprint
from voicegraft.speech_codecs.base import Codec, CodecIdentity

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

# A long clip is encoded in windows, each with some of its neighbours' sound, so memory does not grow with it.
WINDOW_SECONDS = 40
LEFT_SECONDS = 10
RIGHT_SECONDS = 1
BATCH_SECONDS = {"cpu": 20, "cuda": 400}
GRID_FRAMES = 64


class _Window(NamedTuple):
    clip: int
    waveform: Tensor
    kept: slice  # the frames that are the window's own, not its neighbours'


class PretrainedCodec(Codec):
    """A clip is padded with silence to whole frames, and its tokens do not depend on what it is batched with."""

    model_class: str
    is_causal: bool  # if so, sound that follows a frame cannot change it, and clips of any length may share a batch

    def __init__(self, codebooks: int, name: str, revision: str | None) -> None:
        if not isinstance(codebooks, int) or codebooks < 1:
            raise VoicegraftError(f"A codec's codebooks must be a whole number above 0, not {codebooks}.")
        self.codebooks = codebooks
        self.name = name
        self.revision = revision

    @property
    @abstractmethod
    def hop(self) -> int:
        """This is the number of samples in a frame."""

    @abstractmethod
    def available_codebooks(self, config: "PreTrainedConfig") -> int: ...

    @abstractmethod
    def _encode(self, waveforms: Tensor) -> Tensor:
        """Maps [clips, 1, time] to [clips, at least `codebooks`, frames]."""

    @abstractmethod
    def _decode(self, codes: Tensor) -> Tensor: ...

    @cached_property
    def model(self) -> "PreTrainedModel":
        import transformers

        model = load_weights(getattr(transformers, self.model_class), self.name, self.revision).requires_grad_(False)
        if self.codebooks > (most := self.available_codebooks(model.config)):
            raise VoicegraftError(f"{self.name} has {most} codebooks, not {self.codebooks}.")
        return model

    @cached_property
    def identity(self) -> CodecIdentity:
        config = self.model.config
        return CodecIdentity(
            name=self.name,
            revision=weights_fingerprint(self.model),
            codebooks=self.codebooks,
            codebook_size=config.codebook_size,
            frame_rate=config.sampling_rate / self.hop,
            spec=self.spec(),
        )

    def to(self, device: torch.device) -> None:
        self.model.to(device)

    def encode_frames(self, audio: Audio) -> Tensor:
        return self.encode_batch([audio])[0]

    @torch.no_grad()
    def encode_batch(self, audios: Sequence[Audio]) -> list[Tensor]:
        windows = [window for clip, audio in enumerate(audios) for window in self._windows(clip, audio)]
        codes: dict[int, Tensor] = {}
        for batch in self._batches([len(window.waveform) for window in windows]):
            waveforms = pad_sequence([windows[number].waveform for number in batch], batch_first=True)
            encoded = self._encode(waveforms[:, None].to(self.model.device))[:, : self.codebooks].cpu()
            codes |= zip(batch, rearrange(encoded, "clips codebooks frames -> clips frames codebooks"), strict=True)
        kept = ((window.clip, codes[number][window.kept]) for number, window in enumerate(windows))
        return [torch.cat([part for _, part in parts]) for _, parts in groupby(kept, key=lambda item: item[0])]

    def _windows(self, clip: int, audio: Audio) -> Iterator[_Window]:
        rate = self.model.config.sampling_rate
        hop = self.hop
        waveform = audio.at_rate(rate)
        frames = -(-len(waveform) // hop)
        window, left, right = (round(seconds * rate / hop) for seconds in (WINDOW_SECONDS, LEFT_SECONDS, RIGHT_SECONDS))
        for first in range(0, frames, window):
            start = max(first - left, 0)
            stop = min(first + window, frames)
            piece = waveform[start * hop : (stop + right) * hop]
            unit = hop * (1 if self.is_causal else GRID_FRAMES)
            yield _Window(clip, waveform=pad(piece, (0, -len(piece) % unit)), kept=slice(first - start, stop - start))

    def _batches(self, lengths: list[int]) -> list[list[int]]:
        """Groups the numbers of windows of like length, with the longest first in each group."""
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
