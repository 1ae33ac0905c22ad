"""Runs of backbone positions, and the padded grid that several of them make."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from itertools import chain

import torch
from torch import Tensor

from voicegraft.corpus.dialogue import Clip


class Modality(IntEnum):
    """A modality says what stands at a position."""

    PADDING = 0
    PROMPT_TEXT = 1
    USER_SPEECH = 2
    REPLY = 3


@dataclass(frozen=True)
class Passage:
    """A passage is a run of positions, each with a token and a `Modality`, and the clips that are heard in it."""

    token_ids: tuple[int, ...] = ()
    modality: tuple[int, ...] = ()
    clips: tuple[Clip, ...] = ()

    @classmethod
    def of(cls, token_ids: Sequence[int], modality: Modality, clips: Sequence[Clip] = ()) -> "Passage":
        return cls(tuple(token_ids), (int(modality),) * len(token_ids), tuple(clips))

    @classmethod
    def around_speech(cls, before: Sequence[int], heard: Sequence[int], after: Sequence[int], clip: Clip) -> "Passage":
        text = Modality.PROMPT_TEXT
        return cls.join([cls.of(before, text), cls.of(heard, Modality.USER_SPEECH, [clip]), cls.of(after, text)])

    @classmethod
    def join(cls, passages: Iterable["Passage"]) -> "Passage":
        parts = list(passages)
        return cls(
            token_ids=tuple(chain.from_iterable(part.token_ids for part in parts)),
            modality=tuple(chain.from_iterable(part.modality for part in parts)),
            clips=tuple(chain.from_iterable(part.clips for part in parts)),
        )

    def __len__(self) -> int:
        return len(self.token_ids)

    @property
    def predicting_ids(self) -> list[int]:
        """Lists the token at each position that predicts a reply token."""
        return [token for token, kind in zip(self.token_ids, self.modality[1:], strict=False) if kind == Modality.REPLY]


@dataclass(frozen=True)
class Grid:
    """A grid holds rows of passages, padded on the right to one length."""

    token_ids: Tensor  # [rows, positions]
    modality: Tensor  # [rows, positions]
    lengths: tuple[int, ...]  # of the passages, row by row
    clips: tuple[Clip, ...]

    @classmethod
    def pack(cls, rows: Sequence[Sequence[Passage]]) -> "Grid":
        joined = [Passage.join(row) for row in rows]
        width = max(map(len, joined))
        whole = [Passage.join([row, Passage.of([0] * (width - len(row)), Modality.PADDING)]) for row in joined]
        return cls(
            token_ids=torch.tensor([row.token_ids for row in whole]),
            modality=torch.tensor([row.modality for row in whole]),
            lengths=tuple(len(passage) for row in rows for passage in row),
            clips=Passage.join(joined).clips,
        )

    def with_speech(self, embeddings: Tensor, heard: Tensor) -> Tensor:
        """Returns `embeddings` with `heard`, [positions, width], where users speak."""
        places = (self.modality.flatten() == Modality.USER_SPEECH).nonzero()[:, 0].to(heard.device, non_blocking=True)
        return embeddings.flatten(0, 1).index_copy(0, places, heard.to(embeddings.dtype)).view_as(embeddings)

    @property
    def predicting_index(self) -> Tensor:
        """These are the flat indices of the positions that predict a reply token. No row starts with a reply."""
        return (self.modality.flatten() == Modality.REPLY).nonzero()[:, 0] - 1
