"""Starting the Speech Refined Head from a small LM that was trained as a text-to-speech model."""

import torch
from torch import Tensor

from voicegraft.errors import VoicegraftError
from voicegraft.methods.drvoice.card import DrVoiceCard
from voicegraft.methods.drvoice.merging import LLM_PREFIX
from voicegraft.methods.drvoice.speech_head import SpeechRefinedHead


@torch.no_grad()
def speech_head_from_tts(head: SpeechRefinedHead, card: DrVoiceCard, weights: dict[str, Tensor]) -> None:
    """Copies the layers, speech embeddings and output of a DrVoice with groups of one, which is such a model."""
    output = "speech_head.output."
    output_fits = weights[f"{output}heads.0.weight"].shape == head.output.get_parameter("heads.0.weight").shape
    is_tts = card.network.group_size == 1 and card.network.head_kind == "parallel"
    if not (is_tts and output_fits) or card.left_out or card.lora:
        raise VoicegraftError(
            "To start the speech head, --init_from needs a model whose whole LLM trained, with group_size 1, "
            "head_kind parallel and no speech_head.width."
        )
    assert head.refiner
    decoder = head.refiner.get_submodule("decoder")
    prefix = f"{LLM_PREFIX}{decoder.base_model_prefix}."
    for name, parameter in decoder.named_parameters():
        if prefix + name in weights and weights[prefix + name].shape == parameter.shape:  # not the text embeddings
            parameter.copy_(weights[prefix + name])
    for name, parameter in head.output.named_parameters():
        parameter.copy_(weights[output + name])
    embeddings = weights["grouping.embedding.weight"] @ weights["grouping.projection.weight"].T
    head.embedding.weight.copy_(embeddings[: len(head.embedding.weight)])
