"""The multi-token prediction head."""

from itertools import islice

import torch
from torch import Tensor, nn

from voicegraft.kernels.cross_entropy import TokenScores
from voicegraft.models.speech_output import SpeechOutput, SpeechTargets
from voicegraft.models.transformer import linear


class MTPHead(nn.Module):
    """Predicts all tokens of a block from one state, with a residual MLP for each *slot*, or place in the block.

        logits_i = output(z + slots[i](z))        [steps, width] to [steps, codebook size], for each slot i

    Slot 1 is the same path at every block size, so turning MTP on starts from the next-token prediction.
    """

    def __init__(self, width: int, hidden: int, slots: int, codebooks: int, codebook_size: int) -> None:
        super().__init__()
        self.slots = nn.ModuleList(
            nn.Sequential(linear(width, hidden), nn.SiLU(), linear(hidden, width, std=0.0)) for _ in range(slots)
        )
        self.output = SpeechOutput(width, codebooks, codebook_size)

    def block_states(self, states: Tensor, block_size: int) -> Tensor:
        """Maps [steps, width] to [steps, block size, width], which the output layer reads."""
        return torch.stack([mlp(states) for mlp in islice(self.slots, block_size)], dim=1) + states[:, None]

    def forward(self, states: Tensor, steps_by_slot: list[Tensor], targets: SpeechTargets) -> TokenScores:
        """`steps_by_slot[i]` indexes the steps that have a target in slot i; `targets` follows that order."""
        chosen = [states.index_select(0, steps) for steps in steps_by_slot]
        return self.output(torch.cat([rows + mlp(rows) for mlp, rows in zip(self.slots, chosen, strict=True)]), targets)
