"""What a saved PRIME-Speech model says of itself."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from voicegraft.backbones import Backbone
from voicegraft.component import Spec
from voicegraft.generation import ModelCard
from voicegraft.methods.prime_speech.decoding import PrimeSpeechModel
from voicegraft.methods.prime_speech.network import PrimeSpeechConfig, PrimeSpeechNetwork


@dataclass(frozen=True, kw_only=True)
class PrimeSpeechCard(ModelCard):
    """Names the frozen backbone, the layer that is tapped, and the block sizes that the model can decode at."""

    backbone: Spec
    network: PrimeSpeechConfig
    tap_layer: int
    block_sizes: tuple[int, ...]  # the default comes first
    block_size_steps: dict[int, float] = field(default_factory=dict)  # how long each was trained on

    @property
    def speakers(self) -> Sequence[str]:
        return self.network.speakers

    def new_model(self) -> PrimeSpeechModel:
        with torch.device("meta"):
            network = PrimeSpeechNetwork(self.network)
        return PrimeSpeechModel(self, Backbone.from_spec(self.backbone), network)
