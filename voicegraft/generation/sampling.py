"""Choosing the next token."""

from dataclasses import dataclass

import torch
from torch import Tensor

from voicegraft.errors import VoicegraftError


@dataclass(frozen=True)
class Sampling:
    """
    Args:
        temperature: 0 is greedy.
        top_k: Draw among this many of the likeliest tokens.
        top_p: Draw among the likeliest tokens that together reach this probability.
    """

    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0

    def __post_init__(self) -> None:
        if not (self.temperature >= 0 and 0 < self.top_p <= 1 and (self.top_k is None or self.top_k > 0)):
            raise VoicegraftError(f"{self} needs temperature >= 0, top_k > 0 and 0 < top_p <= 1.")

    def choose(self, logits: Tensor, generator: torch.Generator) -> int:
        if self.temperature == 0:
            return int(logits.argmax())
        best, choices = logits.float().topk(min(self.top_k or len(logits), len(logits)))
        probabilities = ((best - best[0]) / self.temperature).softmax(dim=0).cpu()
        probabilities[probabilities.cumsum(dim=0) - probabilities >= self.top_p] = 0
        return int(choices[int(probabilities.multinomial(1, generator=generator))])
