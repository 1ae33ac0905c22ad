"""Kyutai's Mimi: 12.5 frames a second."""

from typing import Any

from torch import Tensor

from voicegraft.speech_codecs.pretrained_codec import PretrainedCodec


class MimiCodec(PretrainedCodec):
    model_class, is_causal = "MimiModel", True

    def __init__(self, codebooks: int = 4, name: str = "kyutai/mimi", revision: str | None = None) -> None:
        """
        Args:
            codebooks: How many to keep. Two give 25 tokens a second; four give 50 and are far clearer.
            name: A hub name or a folder.
            revision: A hub revision.
        """
        super().__init__(codebooks, name, revision)

    @property
    def hop(self) -> int:
        return round(self.model.config.sampling_rate / self.model.config.frame_rate)

    def available_codebooks(self, config: Any) -> int:
        return config.num_quantizers

    def _encode(self, waveforms: Tensor) -> Tensor:
        return self.model.encode(waveforms, num_quantizers=self.codebooks).audio_codes

    def _decode(self, codes: Tensor) -> Tensor:
        return self.model.decode(codes).audio_values
