"""Core-Cocktail's merge."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from voicegraft.errors import VoicegraftError

LLM_PREFIX = "llm."


def base_weights(base_llm: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """By their names in DrVoice's network. A tied weight comes once, so it is not merged twice."""
    return ((LLM_PREFIX + name, weight.detach()) for name, weight in base_llm.named_parameters())


def require_alpha(alpha: float, option: str) -> None:
    if not 0 <= alpha <= 1:
        raise VoicegraftError(f"{option} must be from 0 (the base LLM) to 1 (no merge).")


def cocktail(trained: Tensor, base: Tensor, alpha: float) -> Tensor:
    """`alpha * trained + (1 - alpha) * base`. Rows that the base lacks, those of added tokens, stay as trained."""
    shared = alpha * trained[: len(base)] + (1 - alpha) * base.to(trained)
    return torch.cat([shared, trained[len(base) :]])
