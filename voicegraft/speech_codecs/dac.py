"""The Descript Audio Codec."""

import math
from typing import Any

from torch import Tensor

from voicegraft.speech_codecs.pretrained_codec import PretrainedCodec


class DacCodec(PretrainedCodec):
    model_class, is_causal = "DacModel", False

    def __init__(self, codebooks: int = 4, name: str = "descript/dac_16khz", revision: str | None = None) -> None:
        super().__init__(codebooks, name, revision)

    @property
    def hop(self) -> int:
        return math.prod(self.model.config.downsampling_ratios)

    def available_codebooks(self, config: Any) -> int:
        return config.n_codebooks

    def _encode(self, waveforms: Tensor) -> Tensor:
        return self.model.encode(waveforms, n_quantizers=self.codebooks).audio_codes

    def _decode(self, codes: Tensor) -> Tensor:
        return self.model.decode(audio_codes=codes).audio_values
