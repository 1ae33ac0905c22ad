"""Replies from a trained model. Nothing here imports Lightning."""

import pkgutil
from pathlib import Path

import torch

from voicegraft.audio import Audio
from voicegraft.errors import ContextFull, UnusableSample, VoicegraftError
from voicegraft.generation.base import Conversation, SpeechModel
from voicegraft.generation.reply import AudioChunk, Reply, ReplyOptions, TextChunk
from voicegraft.generation.sampling import Sampling
from voicegraft.kernels.stepper import cuda_graph
from voicegraft.pretrained import inference_dtype
from voicegraft.saved_models import SavedModel
from voicegraft.speech_codecs import Codec

__all__ = [
    "Audio",
    "AudioChunk",
    "ContextFull",
    "Conversation",
    "Reply",
    "ReplyOptions",
    "Sampling",
    "SpeechModel",
    "TextChunk",
    "UnusableSample",
    "load_model",
]

_METHODS: dict[str, str] = {
    "prime-speech": "voicegraft.methods.prime_speech.decoding.PrimeSpeechModel",
    "drvoice": "voicegraft.methods.drvoice.decoding.DrVoiceModel",
}


def load_model(
    path: str | Path, device: str | torch.device = "cpu", codec: Codec | None = None, dtype: torch.dtype | None = None
) -> SpeechModel:
    """From a run folder, a checkpoint or an export. `dtype` is of the trained weights: by default bf16 on a GPU."""
    saved, device = SavedModel.read(Path(path)), torch.device(device)
    if saved.card["method"] not in _METHODS:
        raise VoicegraftError(f"{path} holds a {saved.card['method']} model. Upgrade voicegraft.")
    model = pkgutil.resolve_name(_METHODS[saved.card["method"]]).restore(saved.card, saved.weights, device)
    model.place(device, dtype or inference_dtype(device))
    model.given_codec, model.capture = codec, cuda_graph if device.type == "cuda" else None
    return model
