"""Frozen speech-to-text models, one adapter per family, and DrVoice's pretrained parts."""

from pathlib import Path

from voicegraft.backbones.audio_families import (
    GraniteSpeechBackbone,
    Phi4MultimodalBackbone,
    Qwen2AudioBackbone,
    Qwen25OmniBackbone,
)
from voicegraft.backbones.audio_lm import AudioLMBackbone
from voicegraft.backbones.base import Backbone, TextStream
from voicegraft.backbones.causal_lm import CausalLMBackbone
from voicegraft.backbones.drvoice import DrVoiceBackbone
from voicegraft.backbones.passage import Modality, Passage
from voicegraft.backbones.speech_encoder import WhisperEncoder
from voicegraft.backbones.tiny import TinyBackbone, TinyEncoder
from voicegraft.backbones.transcribing import TranscribingBackbone
from voicegraft.backbones.voxtral import VoxtralBackbone
from voicegraft.backbones.whisper import WhisperBackbone
from voicegraft.generation.saved_model import CARD_NAME
from voicegraft.pretrained import load_pretrained

__all__ = [
    "AudioLMBackbone",
    "Backbone",
    "CausalLMBackbone",
    "DrVoiceBackbone",
    "GraniteSpeechBackbone",
    "Modality",
    "Passage",
    "Phi4MultimodalBackbone",
    "Qwen2AudioBackbone",
    "Qwen25OmniBackbone",
    "TextStream",
    "TinyBackbone",
    "TinyEncoder",
    "TranscribingBackbone",
    "VoxtralBackbone",
    "WhisperBackbone",
    "WhisperEncoder",
    "backbone_for",
]

_FAMILIES: dict[str, type[CausalLMBackbone | WhisperBackbone]] = {
    "whisper": WhisperBackbone,
    "phi4_multimodal": Phi4MultimodalBackbone,
    "qwen2_audio": Qwen2AudioBackbone,
    "qwen2_5_omni": Qwen25OmniBackbone,
    "qwen2_5_omni_thinker": Qwen25OmniBackbone,
    "voxtral": VoxtralBackbone,
    "granite_speech": GraniteSpeechBackbone,
}


def backbone_for(name: str) -> Backbone:
    """Returns the adapter for a hub name, a model folder or a DrVoice export."""
    from transformers import AutoConfig

    if Path(name, CARD_NAME).is_file():
        return DrVoiceBackbone(name)
    return _FAMILIES.get(load_pretrained(AutoConfig, name).model_type, CausalLMBackbone)(name)
