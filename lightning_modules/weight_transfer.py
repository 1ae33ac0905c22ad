"""Starting a network from another run's weights."""

import torch
from torch import Tensor, nn

from voicegraft.errors import VoicegraftError
from voicegraft.models.prime_speech import speaker_number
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
