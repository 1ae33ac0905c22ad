"""Frozen speech-to-text models, one adapter per family."""

from voicegraft.backbones.base import Backbone, TextStream
from voicegraft.backbones.causal_lm import CausalLMBackbone
from voicegraft.backbones.passage import Modality, Passage
from voicegraft.backbones.tiny import TinyBackbone
from voicegraft.backbones.whisper import WhisperBackbone

__all__ = ["Backbone", "CausalLMBackbone", "Modality", "Passage", "TextStream", "TinyBackbone", "WhisperBackbone"]
