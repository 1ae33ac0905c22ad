"""Two additions of ours, not the paper's, with which hours of speech teach a voice to say words that it never heard.

Both work on UTF-8 bytes, so they need no alphabet, and suit any tokenizer and script.
"""

import math
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn.functional import ctc_loss, pad
from torch.nn.utils.rnn import pad_sequence

from voicegraft.kernels.cross_entropy import TokenScores
from voicegraft.models.transformer import INIT_STD, linear

NO_BYTE = 0  # pads a spelling, and is CTC's blank. No word holds a NUL
BYTE_VALUES = 256
BYTE_WIDTH = 32
# CTC needs a frame for each byte. English has about 15 bytes a second, and Tamil or Thai up to 50.
USUAL_FRAME_RATE = 37.5
HIGHEST_FRAME_RATE = 100


def spelling_of(token: bytes, length: int) -> list[int]:
    """Returns a token's first `length` bytes, padded."""
    return list(token[:length].ljust(length, bytes([NO_BYTE])))


class SpellingEncoder(nn.Module):
    """Reads a text token by its bytes, so that a rare token sounds like the common ones that it resembles.

    spelling = mlp(concat(embedding(byte_1), ..., embedding(byte_n)))        [tokens, n] to [tokens, width]
    """

    def __init__(self, length: int, width: int) -> None:
        super().__init__()
        self.byte_embedding = nn.Embedding(BYTE_VALUES, BYTE_WIDTH)
        self.mlp = nn.Sequential(
            linear(length * BYTE_WIDTH, 2 * width),
            nn.SiLU(),
            linear(2 * width, width, 4 * INIT_STD / (2 * width) ** 0.5),
        )

    def forward(self, spellings: Tensor) -> Tensor:
        letters = self.byte_embedding(spellings) * (spellings != NO_BYTE)[..., None]
        return self.mlp(letters.flatten(1))


def audible_bytes(text: str) -> bytes:
    """Returns what can be heard of a text: its letters, marks and digits without case, with a space between words."""
    plain = unicodedata.normalize("NFKC", text).casefold().replace("'", "").replace("\u2019", "")
    kept = (character if unicodedata.category(character)[0] in "LMN" else " " for character in plain)
    return " ".join("".join(kept).split()).encode()


def frames_per_step(steps_a_second: float, frame_rate: float) -> int:
    """Returns into how many CTC frames an audio step must be split to reach `frame_rate`."""
    return math.ceil(frame_rate / steps_a_second)


class Transcript(NamedTuple):
    """One reply's audible bytes, and into how many CTC frames each of its audio steps is split."""

    text: bytes
    splits: int

    @classmethod
    def fitting(cls, audible: bytes, steps: int, steps_a_second: float) -> "Transcript | None":
        """Returns None if there is nothing to spell, or more than anyone could say in that many steps."""
        if not (audible and steps):
            return None
        needed = len(audible) + sum(first == second for first, second in pairwise(audible))  # a blank parts twins
        splits = max(frames_per_step(steps_a_second, USUAL_FRAME_RATE), math.ceil(1.5 * needed / steps))
        splits = min(splits, frames_per_step(steps_a_second, HIGHEST_FRAME_RATE))
        return cls(audible, splits) if needed <= splits * steps else None


@dataclass(frozen=True)
class CTCTargets:
    """The replies of a micro-batch that are to be spelled."""

    frames: Tensor  # [replies, frames]: step * splits + split, padded with 0
    frame_counts: tuple[int, ...]
    text: Tensor  # [replies, bytes], padded with NO_BYTE
    byte_counts: tuple[int, ...]
    splits: int  # the most that any reply uses

    @classmethod
    def of(cls, replies: Sequence[tuple[range, Transcript]]) -> "CTCTargets":
        """Each reply comes with its audio steps, as numbered in the batch."""
        if not replies:
            nothing = torch.zeros(0, 0, dtype=torch.long)
            return cls(frames=nothing, frame_counts=(), text=nothing, byte_counts=(), splits=1)
        splits = max(transcript.splits for _, transcript in replies)
        frames = [np.add.outer(np.array(steps) * splits, range(each.splits)).ravel() for steps, each in replies]
        return cls(
            frames=pad_sequence([torch.from_numpy(each) for each in frames], batch_first=True),
            frame_counts=tuple(map(len, frames)),
            text=pad_sequence([torch.tensor(list(transcript.text)) for _, transcript in replies], batch_first=True),
            byte_counts=tuple(len(transcript.text) for _, transcript in replies),
            splits=splits,
        )


class CTCHead(nn.Module):
    """Spells the reply from the post-decoder's states, in training only.

    That teaches the post-decoder where in the text its speech is, with no aligner. Each state gives several frames.
    """

    def __init__(self, width: int, most_splits: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(most_splits * BYTE_VALUES, width) * INIT_STD)

    def forward(self, states: Tensor, targets: CTCTargets) -> TokenScores:
        return self.score(self.log_probs(states, targets), targets)

    def log_probs(self, states: Tensor, targets: CTCTargets) -> Tensor:
        """Maps [steps, width] to [frames, replies, byte values]."""
        logits = nn.functional.linear(states, self.weight[: targets.splits * BYTE_VALUES]).float()
        logits = rearrange(logits, "steps (splits values) -> (steps splits) values", values=BYTE_VALUES)
        return logits.log_softmax(dim=-1)[targets.frames.T]

    @staticmethod
    def score(log_probs: Tensor, targets: CTCTargets) -> TokenScores:
        """Returns each reply's loss for a byte, and whether its likeliest frames spell it without a mistake."""
        if not targets.byte_counts:  # the head still gets a gradient, since ranks move in step
            return TokenScores(loss=log_probs.flatten(), correct=log_probs.flatten().bool())
        loss = ctc_loss(log_probs, targets.text, targets.frame_counts, targets.byte_counts, NO_BYTE, "none")  # type: ignore[arg-type]
        byte_counts = (targets.text != NO_BYTE).sum(dim=1)
        return TokenScores(loss=loss / byte_counts, correct=_spells_text(log_probs.argmax(dim=-1).T, targets))


def _spells_text(path: Tensor, targets: CTCTargets) -> Tensor:
    """`path` is [replies, frames]. It spells a byte wherever it changes to one that is no blank."""
    is_real = pad(targets.frames[:, 1:] > 0, (1, 0), value=True)
    spells = is_real & (path != NO_BYTE) & (path != pad(path, (1, -1), value=NO_BYTE))
    place = (spells.cumsum(dim=1) - 1).clamp(0, targets.text.shape[1] - 1)
    is_wrong = spells & (path != targets.text.gather(1, place))
    return ~is_wrong.any(dim=1) & (spells.sum(dim=1) == (targets.text != NO_BYTE).sum(dim=1))
