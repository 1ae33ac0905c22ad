"""Replies from a trained model. Nothing here imports Lightning."""

from pathlib import Path

import torch

from voicegraft.backbones import drvoice_parts
from voicegraft.errors import VoicegraftError
from voicegraft.generation import prime_speech
from voicegraft.generation.base import Conversation, Reply, ReplyOptions, SpeechModel
from voicegraft.generation.drvoice import DrVoiceModel
from voicegraft.generation.sampling import Sampling
from voicegraft.saved_models import SavedModel
from voicegraft.speech_codecs import Codec

__all__ = ["Conversation", "Reply", "ReplyOptions", "Sampling", "SpeechModel", "load_model"]

_METHODS: dict[str, type[SpeechModel]] = {
    prime_speech.METHOD: prime_speech.PrimeSpeechModel,
    drvoice_parts.METHOD: DrVoiceModel,
}


def load_model(path: str | Path, device: str | torch.device = "cpu", codec: Codec | None = None) -> SpeechModel:
    """From a run folder, a checkpoint or an export."""
    saved = SavedModel.read(Path(path))
    if saved.card["method"] not in _METHODS:
        raise VoicegraftError(f"{path} holds a {saved.card['method']} model. Upgrade voicegraft.")
    model = _METHODS[saved.card["method"]].restore(saved.card, saved.weights, torch.device(device))
    model.given_codec = codec
    return model
