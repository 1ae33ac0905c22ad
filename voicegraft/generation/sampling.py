"""Choosing the next token."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from voicegraft.errors import VoicegraftError


@dataclass(frozen=True)
class Sampling:
    """Says how the next token is drawn from its logits.

    Args:
        temperature: 0 is greedy.
        top_k: Draw among this many of the likeliest tokens.
        top_p: Draw among the likeliest tokens that together reach this probability.
    """

    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0

    def __post_init__(self) -> None:
        if not (0 <= self.temperature < math.inf and 0 < self.top_p <= 1 and (self.top_k is None or self.top_k > 0)):
            raise VoicegraftError(f"{self} needs a finite temperature >= 0, top_k > 0 and 0 < top_p <= 1.")

    def chooser(self, seed: int) -> Callable[[Tensor], int]:
        """Returns a function from logits to a token, with a random generator of its own."""
        return partial(self.choose, generator=torch.Generator().manual_seed(seed))

    def choose(self, logits: Tensor, generator: torch.Generator) -> int:
        if self.temperature == 0:
            return int(logits.argmax())
        best, choices = logits.float().topk(min(self.top_k or len(logits), len(logits)))
        probs = ((best - best[0]) / self.temperature).softmax(dim=0).cpu()
        probs[probs.cumsum(dim=0) - probs >= self.top_p] = 0
        return int(choices[int(probs.multinomial(1, generator=generator))])
