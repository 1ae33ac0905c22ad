"""From states to speech tokens, for both methods."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from voicegraft.kernels.cross_entropy import TokenScores
from voicegraft.kernels.prepacked import Prepackable
from voicegraft.models.transformer import linear
from voicegraft.names import keyword

NO_TOKEN = -1


def speaker_number(speakers: tuple[str, ...], speaker: str | None) -> int:
    """Returns a voice's row of the speaker embedding. Row 0 stands for every voice that the recipe does not list."""
    listed = [keyword(name) for name in speakers]
    return listed.index(keyword(speaker)) + 1 if speaker and keyword(speaker) in listed else 0


@dataclass(frozen=True)
class SpeechTargets:
    """The tokens to predict. The loader sorts them into codebooks, so that a step needs no count from the device."""

    tokens: Tensor  # [tokens]
    codebook: Tensor  # [tokens]: the codebook of each
    rows: list[Tensor]  # for each codebook, where its tokens are

    @classmethod
    def of(cls, tokens: Tensor, codebooks: int, codebook_size: int) -> "SpeechTargets":
        codebook = tokens // codebook_size % codebooks
        rows = [(codebook == number).nonzero()[:, 0] for number in range(codebooks)]
        return cls(tokens=tokens, codebook=codebook, rows=rows)


class SpeechOutput(Prepackable):
    """The output layer has a matrix for each codebook, and scores only the codebook that is due.

        logits_t = heads[t % codebooks](state_t)        [width] to [codebook size]

    Token t of a reply has the id (t % codebooks) * codebook_size + its code. The end token, `end_id`, is one more
    choice of the first codebook, so speech ends only between frames.
    """

    def __init__(self, width: int, codebooks: int, codebook_size: int) -> None:
        super().__init__()
        self.codebooks = codebooks
        self.codebook_size = codebook_size
        self.end_id = codebooks * codebook_size
        self.heads = nn.ModuleList(linear(width, codebook_size + (number == 0)) for number in range(codebooks))

    def logits(self, states: Tensor, positions: Sequence[int]) -> list[Tensor]:
        """Returns each row's logits on the CPU. `positions` says which token of its reply each row predicts."""
        found: dict[int, Tensor] = {}
        for number, head in enumerate(self.heads):
            if rows := [row for row, position in enumerate(positions) if position % self.codebooks == number]:
                chosen = states if len(rows) == len(states) else states[rows]
                found |= zip(rows, head(chosen).float().cpu(), strict=True)
        return [found[row] for row in range(len(positions))]

    def token_id(self, choice: int, position: int) -> int:
        """Turns an index into the logits at `position` into a token."""
        return self.end_id if choice == self.codebook_size else position % self.codebooks * self.codebook_size + choice

    def forward(self, states: Tensor, targets: SpeechTargets) -> TokenScores:
        """`states` is [tokens, width]. Every head runs, on no rows if need be, so that each has a gradient."""
        choices = torch.where(targets.tokens == self.end_id, self.codebook_size, targets.tokens % self.codebook_size)
        if self.codebooks == 1:
            return TokenScores.from_states(states[: len(choices)], self.heads[0].get_parameter("weight"), choices)
        parts = [
            TokenScores.from_states(states.index_select(0, rows), head.get_parameter("weight"), choices[rows])
            for head, rows in zip(self.heads, targets.rows, strict=True)
        ]
        order = torch.cat(targets.rows)
        loss = torch.cat([part.loss for part in parts])
        correct = torch.cat([part.correct for part in parts])
        return TokenScores(
            loss=torch.empty_like(loss).index_copy(0, order, loss),
            correct=torch.empty_like(correct).index_copy(0, order, correct),
        )
