"""Whisper's encoder alone, through which DrVoice hears."""

import math
from functools import cached_property
from typing import TYPE_CHECKING, Literal

import torch
from torch import Tensor
from torch.nn.functional import gelu

from voicegraft.audio import Audio
from voicegraft.backbones.whisper import FRAME_RATE, WINDOW_SECONDS, log_mel
from voicegraft.component import Component
from voicegraft.corpus.dialogue import Clip
from voicegraft.pretrained import load_pretrained, load_weights, weight_dtype, weights_fingerprint

if TYPE_CHECKING:
    from transformers import PreTrainedModel, WhisperFeatureExtractor


class WhisperEncoder(Component):
    """Turns a clip of any length into 50 frames a second, [frames, width]."""

    def __init__(
        self,
        name: str = "openai/whisper-tiny",
        revision: str | None = None,
        dtype: Literal["float32", "bfloat16"] = "float32",
        pads_to_window: bool = True,
    ) -> None:
        """
        Args:
            name: A Whisper model's hub name or folder.
            revision: A hub revision.
            dtype: Of the weights while they are frozen.
            pads_to_window: Whether a clip is padded to 30 s, as Whisper itself hears it. Without that a 3 s clip costs
                a tenth as much, and its frames differ, which an adapter that learns from them does not mind.
        """
        self.name = name
        self.revision = revision
        self.dtype = dtype
        self.pads_to_window = pads_to_window

    def load(self) -> "PreTrainedModel":
        from transformers import WhisperModel

        return load_weights(WhisperModel, self.name, self.revision, weight_dtype(self.dtype)).encoder

    @cached_property
    def feature_extractor(self) -> "WhisperFeatureExtractor":
        from transformers import WhisperFeatureExtractor

        return load_pretrained(WhisperFeatureExtractor, self.name, self.revision)

    @cached_property
    def model(self) -> "PreTrainedModel":
        return self.load().eval().requires_grad_(False)

    @cached_property
    def fingerprint(self) -> str:
        return weights_fingerprint(self.model)

    @property
    def window_seconds(self) -> int:
        return WINDOW_SECONDS

    @staticmethod
    def frame_count(clip: Clip) -> int:
        """Counts the frames that are more than padding."""
        return math.ceil(clip.seconds * FRAME_RATE)

    def features(self, clip: Clip) -> Tensor:
        """Returns spectrograms, [windows, bins, time]. A long clip is heard window by window, never cut."""
        windows = math.ceil(self.frame_count(clip) / (self.window_seconds * FRAME_RATE))
        size = self.window_seconds * clip.audio.rate
        audio = clip.audio
        pieces = [Audio(audio.samples[n * size : (n + 1) * size], audio.rate) for n in range(windows)]
        return log_mel(self.feature_extractor, pieces)

    @torch.no_grad()
    def frames(self, clip: Clip) -> Tensor:
        """Returns [frames, width] from the frozen weights."""
        features = self.features(clip).to(self.model.device, self.model.dtype, non_blocking=True)
        count = self.frame_count(clip)
        if self.pads_to_window:
            return self.model(features)[0].flatten(0, 1)[:count].clone()
        size = self.window_seconds * FRAME_RATE
        windows = (window[:, : 2 * (count - number * size)] for number, window in enumerate(features))
        return torch.cat([self._encode_unpadded(window) for window in windows])

    def _encode_unpadded(self, features: Tensor) -> Tensor:
        """Maps [bins, time] to [time / 2, width]. The model's own `forward` refuses all but a whole window."""
        model = self.model
        states = gelu(model.conv2(gelu(model.conv1(features[None])))).transpose(1, 2)
        states = states + model.embed_positions.weight[: states.shape[1]]
        for layer in model.layers:
            states = layer(states, attention_mask=None)
        return model.layer_norm(states)[0]
