"""Finds out before training whether its result could be loaded back."""

import json
from collections.abc import Iterable

import torch
from torch import nn

from voicegraft.component import require_importable
from voicegraft.errors import VoicegraftError
from voicegraft.generation import ModelCard
from voicegraft.generation.saved_model import new_model
from voicegraft.pretrained import without_weights


def require_loadable(card: ModelCard, network: nn.Module, named_classes: Iterable[type]) -> None:
    """Rebuilds the network from the card's file form, with no pretrained weights, and compares the two."""
    for cls in (type(card), *named_classes):
        require_importable(cls)
    problem = "The trained model could not be loaded back"
    try:
        written = ModelCard.from_plain(json.loads(json.dumps(card.to_plain())), "this run")
        with without_weights(), torch.random.fork_rng(devices=[]):
            rebuilt = new_model(written).network
    except VoicegraftError as error:
        raise VoicegraftError(f"{problem}. {error}") from error
    ours = _structure(network)
    theirs = _structure(rebuilt)
    if odd := [name for name in ours | theirs if ours.get(name) != theirs.get(name)]:
        raise VoicegraftError(
            f"{problem}: rebuilt from its card, it differs at {odd[0] or 'the network itself'}. "
            "Make each change to the network in the LightningModule's `new_network`."
        )


def _structure(network: nn.Module) -> dict[str, object]:
    classes = {name: type(module) for name, module in network.named_modules()}
    return classes | {name: weight.shape for name, weight in network.state_dict().items()}
