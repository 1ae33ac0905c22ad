"""The Descript Audio Codec."""

import math
from typing import TYPE_CHECKING

from torch import Tensor

from voicegraft.speech_codecs.pretrained_codec import PretrainedCodec

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


class DacCodec(PretrainedCodec):
    """DAC is a residual codec that looks ahead, so a reply is decoded once it has ended."""

    model_class = "DacModel"
    is_causal = False

    def __init__(self, codebooks: int = 4, name: str = "descript/dac_16khz", revision: str | None = None) -> None:
        super().__init__(codebooks, name, revision)

    @property
    def hop(self) -> int:
        return math.prod(self.model.config.downsampling_ratios)

    def available_codebooks(self, config: "PreTrainedConfig") -> int:
        return config.n_codebooks

    def _encode(self, waveforms: Tensor) -> Tensor:
        return self.model.encode(waveforms, n_quantizers=self.codebooks).audio_codes

    def _decode(self, codes: Tensor) -> Tensor:
        return self.model.decode(audio_codes=codes).audio_values
