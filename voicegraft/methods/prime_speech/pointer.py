"""An addition of ours, not the paper's: the post-decoder reads its text through a window that it moves itself.

The *pointer* is a place in the reply's UTF-8 bytes: just past the last one that the step's block of speech says. Each
step reads the bytes around it, and predicts by how many bytes the next step *advances*. In training, a small *aligner*
learns by CTC to spell the speech, and its best path through the text gives the pointers. It reads *full blocks*, of the
network's largest size, so that a reply is aligned in the same way at every block size.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torchaudio.functional import forced_align

from voicegraft.kernels.cross_entropy import TokenScores
from voicegraft.methods.prime_speech.spelling import NO_BYTE, CTCHead, CTCTargets, SpellingEncoder, Transcript
from voicegraft.models.speech_output import NO_TOKEN
from voicegraft.models.transformer import linear

UNWRITTEN = 0xFF  # stands for text that the backbone has yet to write. No UTF-8 holds this byte
MOST_ADVANCE = 31
ALIGNER_EMBEDDING_WIDTH = 32
ALIGNER_WIDTH = 128
ALIGNER_REACH = 2  # full blocks to either side. With many more, CTC could place a letter far from its sound


class Pointer(NamedTuple):
    """A place in a reply's bytes, and by how many it last advanced."""

    place: int = 0
    advance: int = 0
    rest_probability: float = 1.0  # that none of the steps since it last moved should have moved it

    def window(self, written: bytes, is_whole: bool, size: int) -> bytes:
        """Returns `size` bytes of the text so far, a third of them behind the pointer, and then the last advance."""
        behind = size // 3
        shown = bytes([NO_BYTE]) * (behind - self.place) + written[max(self.place - behind, 0) : self.place + size]
        return shown[:size].ljust(size, bytes([NO_BYTE if is_whole else UNWRITTEN])) + bytes([1 + self.advance])

    def moved(self, logits: Tensor) -> "Pointer":
        """Moves once it is likelier than not that a move is due, and then by the median of the possible moves.

        The odds add up over the steps at rest, because a short step alone seldom makes a move the likelier case.
        """
        rest_probability = self.rest_probability * float(logits.float().softmax(dim=0)[0])
        if rest_probability >= 0.5:
            return Pointer(self.place, 0, rest_probability)
        advance = 1 + int((logits[1:].float().softmax(dim=0).cumsum(dim=0) < 0.5).sum())
        return Pointer(self.place + advance, advance)


class Reading(NamedTuple):
    """One reply's text, as the aligner and the windows need it."""

    text: bytes
    written: list[int]  # for each step at which the text is not yet whole, how many of its bytes are known
    ends: list[int]  # for each byte of the transcript, the place just past it in `text`
    transcript: Transcript  # whose frames split full blocks, and not steps
    steps: int
    block_share: Fraction  # of a full block, that one step says

    @classmethod
    def of(
        cls, tokens: Sequence[bytes], steps: int, steps_a_second: float, block_share: Fraction = Fraction(1)
    ) -> "Reading | None":
        """Returns None if the text cannot be aligned. ASCII's spaces and punctuation have no sound to align."""
        text = b"".join(tokens)
        ends = [end for end, byte in enumerate(text, start=1) if byte > 0x7F or chr(byte).isalnum()]
        audible = bytes(text[end - 1] for end in ends).lower()
        transcript = Transcript.fitting(audible, math.ceil(steps * block_share), steps_a_second * block_share)
        return transcript and cls(text, [0, *accumulate(map(len, tokens))], ends, transcript, steps, block_share)

    def pointers(self, log_probs: Tensor) -> list[Pointer]:
        """Returns each step's pointer, and one more, by the likeliest path through `log_probs`, [frames, values]."""
        finite = log_probs.nan_to_num(nan=0.0, neginf=-1e4)  # a diverged run must reach the guard that reports it
        (path,), _ = forced_align(finite[None], torch.tensor([list(self.transcript.text)]), blank=NO_BYTE)
        labels = path.numpy()
        spells = (labels != NO_BYTE) & (labels != np.append(NO_BYTE, labels[:-1]))
        spelled = np.append(0, spells.cumsum())  # how many bytes, after each number of frames
        frames_a_step = self.transcript.splits * self.block_share
        frames_said = np.arange(2, self.steps + 1) * frames_a_step.numerator // frames_a_step.denominator
        wanted = np.array([0, *self.ends])[[*spelled[frames_said], spelled[-1]]]
        pointers = [Pointer()]
        for place in wanted.tolist():
            advance = min(place - pointers[-1].place, MOST_ADVANCE)
            pointers.append(Pointer(pointers[-1].place + advance, advance))
        return pointers

    def window(self, step: int, pointer: Pointer, size: int) -> bytes:
        is_whole = step >= len(self.written)
        return pointer.window(self.text if is_whole else self.text[: self.written[step]], is_whole, size)


@dataclass(frozen=True)
class PointerTargets:
    """What the aligner reads of a micro-batch, and the replies that it aligns."""

    blocks: Tensor  # [full blocks, max_block_size]: the replies' speech, padded with NO_TOKEN
    neighbours: Tensor  # [full blocks, 2 * ALIGNER_REACH + 1]: those of the same reply, whose first and last repeat
    readings: list[tuple[range, Reading]]  # each with its steps
    steps: int  # in the micro-batch
    ctc: CTCTargets

    @classmethod
    def of(cls, replies: Sequence[tuple[np.ndarray, Reading | None]], max_block_size: int) -> "PointerTargets":
        """Each reply comes with its speech, [steps, block size]."""
        blocks = [_full_blocks(speech, max_block_size) for speech, _ in replies]
        block_spans = _spans([len(each) for each in blocks])
        step_spans = _spans([len(speech) for speech, _ in replies])
        reach = np.arange(-ALIGNER_REACH, ALIGNER_REACH + 1)
        neighbours = [np.add.outer(span, reach).clip(span.start, span.stop - 1) for span in block_spans if span]
        readings = {number: reading for number, (_, reading) in enumerate(replies) if reading}
        return cls(
            blocks=torch.from_numpy(np.concatenate(blocks)),
            neighbours=torch.from_numpy(np.concatenate(neighbours)),
            readings=[(step_spans[number], reading) for number, reading in readings.items()],
            steps=step_spans[-1].stop,
            ctc=CTCTargets.of([(block_spans[number], reading.transcript) for number, reading in readings.items()]),
        )


def _full_blocks(speech: np.ndarray, size: int) -> np.ndarray:
    return np.pad(speech.ravel(), (0, -speech.size % size), constant_values=NO_TOKEN).reshape(-1, size)


def _spans(lengths: list[int]) -> list[range]:
    return [range(start, stop) for start, stop in pairwise(accumulate(lengths, initial=0))]


class Alignment(NamedTuple):
    """The aligner's verdict on a micro-batch."""

    windows: Tensor  # [steps, size + 1]
    aligned_steps: Tensor  # those of the replies that have a `Reading`
    advances: Tensor  # [aligned steps]: to the next step
    scores: TokenScores  # of the aligner itself, for each such reply


class Aligner(nn.Module):
    """Spells each full block from the few around it. It serves only in training, and makes the host wait once."""

    def __init__(self, vocabulary: int, most_splits: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary + 1, ALIGNER_EMBEDDING_WIDTH)
        nn.init.normal_(self.embedding.weight, std=0.1)
        inputs = (2 * ALIGNER_REACH + 1) * ALIGNER_EMBEDDING_WIDTH
        self.mlp = nn.Sequential(linear(inputs, ALIGNER_WIDTH, std=4 * inputs**-0.5), nn.SiLU())
        self.head = CTCHead(ALIGNER_WIDTH, most_splits)

    def forward(self, targets: PointerTargets, size: int) -> Alignment:
        present = (targets.blocks != NO_TOKEN)[..., None]
        blocks = (self.embedding(targets.blocks.clamp(min=0)) * present).sum(dim=1)
        log_probs = self.head.log_probs(self.mlp(blocks[targets.neighbours].flatten(1)), targets.ctc)
        on_host = log_probs.detach().cpu()
        windows = [Pointer().window(b"", True, size)] * targets.steps
        aligned_steps: list[int] = []
        advances: list[int] = []
        for number, (steps, reading) in enumerate(targets.readings):
            pointers = reading.pointers(on_host[: targets.ctc.frame_counts[number], number].contiguous())
            for step, (pointer, following) in enumerate(pairwise(pointers)):
                windows[steps[step]] = reading.window(step, pointer, size)
                advances.append(following.advance)
            aligned_steps += steps
        return Alignment(
            windows=torch.frombuffer(bytearray(b"".join(windows)), dtype=torch.uint8)
            .view(targets.steps, -1)
            .to(targets.blocks),
            aligned_steps=targets.blocks.new_tensor(aligned_steps),
            advances=targets.blocks.new_tensor(advances),
            scores=self.head.score(log_probs, targets.ctc),
        )


class PointerParts(nn.Module):
    """The three small networks that a post-decoder with a pointer has."""

    def __init__(self, size: int, width: int, vocabulary: int, most_splits: int) -> None:
        super().__init__()
        self.window_encoder = SpellingEncoder(size + 1, width)
        self.advance_head = linear(width, MOST_ADVANCE + 1)
        self.aligner = Aligner(vocabulary, most_splits)
