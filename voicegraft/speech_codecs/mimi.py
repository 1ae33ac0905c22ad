"""Kyutai's Mimi: 12.5 frames a second, up to 32 codebooks."""

from functools import cached_property
from typing import Any

import torch
from einops import rearrange
from torch import Tensor

from voicegraft.audio import Audio
from voicegraft.errors import VoicegraftError
from voicegraft.pretrained import load_weights, weights_fingerprint
from voicegraft.speech_codecs.base import Codec, CodecIdentity


class MimiCodec(Codec):
    def __init__(self, codebooks: int = 4, name: str = "kyutai/mimi", revision: str | None = None) -> None:
        """
        Args:
            codebooks: How many to keep. Two give 25 tokens a second; four give 50 and are far clearer.
            name: A hub name or a folder.
            revision: A hub revision.
        """
        if not isinstance(codebooks, int) or not 1 <= codebooks <= 32:
            raise VoicegraftError(f"Mimi has 1 to 32 codebooks, not {codebooks}.")
        self.codebooks, self.name, self.revision = codebooks, name, revision

    @cached_property
    def model(self) -> Any:
        from transformers import MimiModel

        return load_weights(MimiModel, self.name, self.revision).requires_grad_(False)

    @cached_property
    def identity(self) -> CodecIdentity:
        config = self.model.config
        revision = weights_fingerprint(self.model)
        return CodecIdentity(self.name, revision, self.codebooks, config.codebook_size, config.frame_rate, self.spec())

    def to(self, device: torch.device) -> None:
        self.model.to(device)

    @torch.no_grad()
    def encode_frames(self, audio: Audio) -> Tensor:
        waveform = audio.at_rate(self.model.config.sampling_rate).to(self.model.device)
        codes = self.model.encode(waveform[None, None], num_quantizers=self.codebooks).audio_codes
        return rearrange(codes, "1 codebooks frames -> frames codebooks")

    @torch.no_grad()
    def decode_frames(self, codes: Tensor) -> Audio:
        rate = self.model.config.sampling_rate
        if not len(codes):
            return Audio(torch.zeros(0), rate)
        codes = rearrange(codes.to(self.model.device), "frames codebooks -> 1 codebooks frames")
        with torch.autocast(self.model.device.type, enabled=False):
            return Audio(self.model.decode(codes).audio_values[0, 0].cpu(), rate)
