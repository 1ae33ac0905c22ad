"""From states to speech tokens, for both methods."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from voicegraft.models.transformer import linear
from voicegraft.names import keyword

NO_TOKEN = -1


def speaker_number(speakers: tuple[str, ...], speaker: str | None) -> int:
    """0 stands for every voice that the recipe does not list."""
    listed = [keyword(name) for name in speakers]
    return listed.index(keyword(speaker)) + 1 if speaker and keyword(speaker) in listed else 0


@dataclass(frozen=True)
class TokenScores:
    """One entry for each predicted token."""

    loss: Tensor  # cross-entropy, fp32
    correct: Tensor

    @classmethod
    def from_logits(cls, logits: Tensor, targets: Tensor) -> "TokenScores":
        return cls(cross_entropy(logits.float(), targets, reduction="none"), logits.argmax(dim=-1) == targets)


class SpeechOutput(nn.Module):
    """Scores only the codebook that is due. The end token, id `vocabulary`, competes only where a frame starts."""

    def __init__(self, width: int, codebooks: int, codebook_size: int) -> None:
        super().__init__()
        self.codebooks, self.codebook_size = codebooks, codebook_size
        self.end_id = codebooks * codebook_size
        self.heads = nn.ModuleList(linear(width, codebook_size + (number == 0)) for number in range(codebooks))

    def logits(self, states: Tensor, position: int) -> Tensor:
        """The choices for token number `position` of a reply."""
        return self.heads[position % self.codebooks](states)

    def token_id(self, choice: int, position: int) -> int:
        return self.end_id if choice == self.codebook_size else position % self.codebooks * self.codebook_size + choice

    def codebook_of(self, tokens: Tensor) -> Tensor:
        return tokens // self.codebook_size % self.codebooks

    def forward(self, states: Tensor, targets: Tensor) -> TokenScores:
        """`states` is [tokens, width]. Every head runs, on no rows if need be, so that each has a gradient."""
        choices = torch.where(targets == self.end_id, self.codebook_size, targets % self.codebook_size)
        codebooks, order = self.codebook_of(targets).sort(stable=True)
        counts = codebooks.bincount(minlength=self.codebooks).tolist()
        groups = zip(self.heads, states.index_select(0, order).split(counts), choices[order].split(counts), strict=True)
        parts = [TokenScores.from_logits(head(rows), wanted) for head, rows, wanted in groups]
        restore = order.argsort()
        return TokenScores(
            torch.cat([part.loss for part in parts]).index_select(0, restore),
            torch.cat([part.correct for part in parts])[restore],
        )
