"""Meta's EnCodec, in its mono form."""

import math
from typing import TYPE_CHECKING

from torch import Tensor

from voicegraft.errors import VoicegraftError
from voicegraft.speech_codecs.pretrained_codec import PretrainedCodec

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


class EncodecCodec(PretrainedCodec):
    """EnCodec is a residual codec. Only its mono models, whose tokens alone describe the sound, can be used."""

    model_class = "EncodecModel"
    is_causal = False  # its reflected padding looks ahead at the start of a clip

    def __init__(self, codebooks: int = 4, name: str = "facebook/encodec_24khz", revision: str | None = None) -> None:
        super().__init__(codebooks, name, revision)

    @property
    def hop(self) -> int:
        return math.prod(self.model.config.upsampling_ratios)

    def available_codebooks(self, config: "PreTrainedConfig") -> int:
        if config.audio_channels != 1 or config.normalize or config.chunk_length_s:
            raise VoicegraftError(
                f"{self.name} is stereo, chunked or scaled, so tokens alone do not describe its sound."
            )
        return config.num_quantizers

    def _encode(self, waveforms: Tensor) -> Tensor:
        counted = self.model.quantizer.get_num_quantizers_for_bandwidth
        bandwidths = sorted(self.model.config.target_bandwidths)
        enough = next((each for each in bandwidths if counted(each) >= self.codebooks), bandwidths[-1])
        return self.model.encode(waveforms, bandwidth=enough).audio_codes[0]

    def _decode(self, codes: Tensor) -> Tensor:
        return self.model.decode(codes[None], [None]).audio_values
