"""Kyutai's Mimi: 12.5 frames a second."""

from functools import cached_property
from typing import TYPE_CHECKING, Literal

import torch
from torch import Tensor, nn

from voicegraft.component import Spec
from voicegraft.errors import VoicegraftError
from voicegraft.speech_codecs.base import SoundStream
from voicegraft.speech_codecs.mimi_convolutions import MimiConvolutions
from voicegraft.speech_codecs.mimi_streaming import MimiStream, Past, StreamingDecoder
from voicegraft.speech_codecs.pretrained_codec import PretrainedCodec

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

FRAMES_AT_ONCE = 64  # in decoding, so that memory does not grow with a reply


class MimiCodec(PretrainedCodec):
    """Mimi is a causal residual codec, so a reply can be heard while it is being made."""

    model_class = "MimiModel"
    is_causal = True

    def __init__(
        self,
        codebooks: int = 4,
        name: str = "kyutai/mimi",
        revision: str | None = None,
        precision: Literal["32-true", "bf16-mixed"] = "32-true",
    ) -> None:
        """
        Args:
            codebooks: How many to keep. Two give 25 tokens a second; four give 50 and are far clearer.
            name: A hub name or a folder.
            revision: A hub revision.
            precision: Of encoding. Where the hardware has bf16, that is about twice as quick, and changes some codes.
        """
        super().__init__(codebooks, name, revision)
        if precision not in ("32-true", "bf16-mixed"):
            raise VoicegraftError(f"Mimi's precision must be 32-true or bf16-mixed, not {precision!r}.")
        self.precision = precision

    def spec(self) -> Spec:
        """Leaves out the precision, which suits one machine and means nothing to those who read the tokens."""
        spec = super().spec()
        spec["init_args"].pop("precision", None)
        return spec

    @property
    def hop(self) -> int:
        return round(self.model.config.sampling_rate / self.model.config.frame_rate)

    def available_codebooks(self, config: "PreTrainedConfig") -> int:
        return config.num_quantizers

    @cached_property
    def model(self) -> "PreTrainedModel":
        model = super().model
        seanet = getattr(model.encoder, "encoder_seanet", model.encoder)
        if model.config.use_causal_conv and model.config.pad_mode == "constant":
            seanet.forward = MimiConvolutions(seanet.layers)
        if self.precision == "bf16-mixed":  # autocast would convert these frozen weights again for every batch
            for stage in (seanet, getattr(model.encoder, "encoder_transformer", None) or model.encoder_transformer):
                for layer in stage.modules():
                    if isinstance(layer, nn.Linear | nn.Conv1d):
                        layer.bfloat16()
        return model

    def _encode(self, waveforms: Tensor) -> Tensor:
        with torch.autocast(waveforms.device.type, torch.bfloat16, enabled=self.precision == "bf16-mixed"):
            return self.model.encode(waveforms, num_quantizers=self.codebooks).audio_codes

    def _decode(self, codes: Tensor) -> Tensor:
        past = Past()
        return torch.cat([self._decoder.sounds([piece], [past])[0] for piece in codes[0].split(FRAMES_AT_ONCE, dim=1)])

    def to(self, device: torch.device) -> None:
        super().to(device)
        vars(self).pop("_decoder", None)

    @cached_property
    def _decoder(self) -> StreamingDecoder:
        return StreamingDecoder(self, self.model)

    def open_stream(self) -> SoundStream:
        return MimiStream(self, self._decoder)
