"""What the stream hands to a LightningModule, and the layout that a method gives its rows."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, fields, is_dataclass, replace
from itertools import groupby
from random import Random
from typing import Any, Self

import torch
from torch import Tensor

from voicegraft.corpus.dialogue import Dialogue
from voicegraft.datamodules.packing import Encoding, Row
from voicegraft.errors import VoicegraftError
from voicegraft.training.schedule import Stage


@dataclass
class StepContents:
    """Counts what some rows of one step hold, and what was met while reading them. Parts add up to the whole step."""

    term_counts: Counter[int] = field(default_factory=Counter)
    seconds: Counter[str] = field(default_factory=Counter)  # by source; text with no speech counts as if read aloud
    audio_seconds: float = 0.0
    dialogues: int = 0
    rows: int = 0
    fill: float = 0.0  # summed over rows, of the budget that binds
    dropped: Counter[str] = field(default_factory=Counter)  # by reason
    damaged: list[str] = field(default_factory=list)
    failures: list[VoicegraftError] = field(default_factory=list)
    waited: float = 0.0  # seconds, summed over ranks

    def __add__(self, other: "StepContents") -> "StepContents":
        return StepContents(*(getattr(self, part.name) + getattr(other, part.name) for part in fields(self)))


Cursor = dict[str, Any]  # a lane's place in its sources, in plain values
Cursors = dict[int, Cursor]  # by lane


@dataclass(frozen=True, kw_only=True)
class Stamp:
    """Gives a training micro-batch's place in its optimizer step."""

    step: int
    first_row: int
    opens_step: bool
    closes_step: bool
    contents: StepContents  # of the whole step, on all ranks
    cursors: Cursors  # of this rank's lanes, after the step


@dataclass(frozen=True, kw_only=True)
class Batch:
    """Holds one micro-batch of packed rows. Each method's subclass adds the tensors that its network reads."""

    sample_ids: list[list[str]]  # for each row, the original ids in it
    sample_sources: list[list[str]]
    target_terms: Tensor  # [targets]: the term of the loss that each belongs to
    target_samples: Tensor  # [targets]: its sample, counting through the rows
    stamp: Stamp | None = None  # None in validation

    def to(self, device: torch.device) -> Self:
        return _moved(self, device)

    def outline(self) -> dict[str, list[str]]:
        """Returns the method's masks and positions in words, for `voicegraft check --show`."""
        return {}


def run_lengths(labels: Iterable[str]) -> str:
    """Returns a mask in words: each label, and how many positions in a row have it."""
    return ", ".join(f"{label} {len(list(run))}" for label, run in groupby(labels))


def restarting_positions(lengths: Iterable[int]) -> str:
    """Returns the positions of spans that each count from 0, with a bar at each reset."""
    return " | ".join(f"0-{length - 1}" for length in lengths)


def _moved(value: Any, device: torch.device) -> Any:
    if isinstance(value, Tensor):
        return value.to(device, non_blocking=True)
    if isinstance(value, list) and value and isinstance(value[0], Tensor):
        return [_moved(item, device) for item in value]
    if is_dataclass(value) and not isinstance(value, type | Stamp):
        return replace(value, **{part.name: _moved(getattr(value, part.name), device) for part in fields(value)})
    return value


class RowLayout(ABC):
    """Turns dialogues into one method's tensors. It runs in the loader, which may be another process."""

    @abstractmethod
    def encode(self, dialogue: Dialogue, stage: Stage, random: Random) -> Encoding:
        """Lays out one dialogue, or raises `UnusableSample` to have it dropped and counted."""

    def preload(self, row: Row) -> None:  # noqa: B027
        """Does slow work that is better done in a loader worker, such as decoding audio."""

    @abstractmethod
    def collate(self, rows: list[Row]) -> Batch:
        """Makes a batch. With no rows it must still run the whole network, since ranks move in step."""

    @staticmethod
    def provenance(rows: list[Row]) -> dict[str, Any]:
        """Returns a batch's `sample_ids` and `sample_sources`."""
        examples = [[example for dialogue in row for example in dialogue] for row in rows]
        return {
            "sample_ids": [[example.id for example in row] for row in examples],
            "sample_sources": [[example.ref.source for example in row] for row in examples],
        }
