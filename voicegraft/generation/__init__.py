"""Replies from a trained model. Nothing here imports Lightning, or names a method."""

from pathlib import Path

import torch

from voicegraft.audio import Audio
from voicegraft.errors import ContextFull, UnusableSample
from voicegraft.generation.base import Conversation, SpeechModel
from voicegraft.generation.card import ModelCard
from voicegraft.generation.reply import Abilities, AudioChunk, Reply, ReplyOptions, TextChunk
from voicegraft.generation.sampling import Sampling
from voicegraft.generation.saved_model import SavedModel
from voicegraft.kernels.stepper import cuda_graph
from voicegraft.pretrained import inference_dtype
from voicegraft.speech_codecs import Codec

__all__ = [
    "Abilities",
    "Audio",
    "AudioChunk",
    "ContextFull",
    "Conversation",
    "ModelCard",
    "Reply",
    "ReplyOptions",
    "Sampling",
    "SavedModel",
    "SpeechModel",
    "TextChunk",
    "UnusableSample",
    "load_model",
]


def load_model(
    path: str | Path, device: str | torch.device = "cpu", codec: Codec | None = None, dtype: torch.dtype | None = None
) -> SpeechModel:
    """Loads a run folder, a checkpoint, an export or its hub name.

    `dtype` is of the trained weights: by default bf16 on a GPU.
    """
    device = torch.device(device)
    model = SavedModel.read(path).restore()
    model.place(device, dtype or inference_dtype(device))
    model.given_codec = codec
    model.capture = cuda_graph if device.type == "cuda" else None
    return model
