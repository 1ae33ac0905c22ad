"""Frozen speech-to-text models, one adapter per family."""

from voicegraft.backbones.base import Backbone, TextStream
from voicegraft.backbones.causal_lm import CausalLMBackbone
from voicegraft.backbones.drvoice import DrVoiceBackbone
from voicegraft.backbones.passage import Modality, Passage
from voicegraft.backbones.speech_encoder import WhisperEncoder
from voicegraft.backbones.tiny import TinyBackbone, TinyEncoder
from voicegraft.backbones.whisper import WhisperBackbone

__all__ = [
    "Backbone",
    "CausalLMBackbone",
    "DrVoiceBackbone",
    "Modality",
    "Passage",
    "TextStream",
    "TinyBackbone",
    "TinyEncoder",
    "WhisperBackbone",
    "WhisperEncoder",
]
