"""Starting a network from another run's weights."""

import torch
from torch import Tensor, nn

from voicegraft.errors import VoicegraftError
from voicegraft.methods.drvoice.merging import LLM_PREFIX
from voicegraft.methods.drvoice.speech_head import SpeechRefinedHead
from voicegraft.models.speech_output import speaker_number
from voicegraft.saved_models import SavedModel

VOICES = "speaker_embedding.weight"


def with_voices_by_name(saved: SavedModel, speakers: tuple[str, ...]) -> dict[str, Tensor]:
    """A voice that both recipes list keeps its embedding. A new one starts from that for all others."""
    earlier = tuple(saved.card["network"]["speakers"])
    rows = torch.tensor([0, *(speaker_number(earlier, speaker) for speaker in speakers)])
    return saved.weights | {VOICES: saved.weights[VOICES][rows]}


def load_matching(network: nn.Module, weights: dict[str, Tensor]) -> None:
    wanted = {name: tuple(parameter.shape) for name, parameter in network.named_parameters()}
    given = {name: tuple(weight.shape) for name, weight in weights.items()}
    for name in sorted(wanted.keys() | given.keys()):
        if wanted.get(name) != given.get(name):
            raise VoicegraftError(
                f"--init_from has {name} as {given.get(name, 'absent')}, and this recipe as "
                f"{wanted.get(name, 'absent')}. Give the model the same sizes."
            )
    network.load_state_dict(weights, strict=False)  # tied weights have a second name


@torch.no_grad()
def speech_head_from_tts(head: SpeechRefinedHead, tts: SavedModel) -> None:
    """A DrVoice with groups of one is a text-to-speech LM. Its layers, speech embeddings and output start the head."""
    shape, weights = tts.card["network"], tts.weights
    output_fits = (
        weights["speech_head.output.heads.0.weight"].shape == head.output.get_parameter("heads.0.weight").shape
    )
    if shape["group_size"] != 1 or shape["head_kind"] != "parallel" or tts.card["left_out"] or not output_fits:
        raise VoicegraftError(
            "To start the speech head, --init_from needs a model whose LLM trained, with group_size 1, "
            "head_kind parallel and no speech_head.width."
        )
    assert head.refiner
    decoder = head.refiner.get_submodule("decoder")
    prefix = f"{LLM_PREFIX}{decoder.base_model_prefix}."
    for name, parameter in decoder.named_parameters():
        if parameter.requires_grad:
            parameter.copy_(weights[prefix + name])
    for name, parameter in head.output.named_parameters():
        parameter.copy_(weights[f"speech_head.output.{name}"])
    embeddings = weights["grouping.embedding.weight"] @ weights["grouping.projection.weight"].T
    head.embedding.weight.copy_(embeddings[: len(head.embedding.weight)])
