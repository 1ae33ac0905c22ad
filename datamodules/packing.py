"""Filling rows with examples, and joining single turns into pseudo-dialogues."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple


class Size(NamedTuple):
    """Holds the two lengths of a row, each of which has a budget."""

    positions: int  # of the backbone or LLM
    audio_steps: int  # of the network that speaks


class SampleRef(NamedTuple):
    """Finds a sample again: by its source, and its position in one pass over it."""

    source: str
    pass_number: int
    position: int


@dataclass(frozen=True)
class Encoding:
    """Holds a dialogue as one method lays it out."""

    size: Size
    size_as_later_turn: Size | None  # None if it must be a dialogue of its own
    term_counts: tuple[int, ...]  # its targets in each term of the loss
    content: Any


@dataclass(frozen=True)
class Example:
    """Holds one encoded sample, and where it came from."""

    id: str
    ref: SampleRef
    audio_seconds: float
    seconds: float  # the same, or for text alone the time to read it aloud
    encoding: Encoding


Row = list[list[Example]]  # dialogues, each of one or more examples


def row_size(row: Row) -> Size:
    sizes = [_size(example, later=turn > 0) for dialogue in row for turn, example in enumerate(dialogue)]
    return Size(sum(size.positions for size in sizes), sum(size.audio_steps for size in sizes))


def _size(example: Example, later: bool) -> Size:
    return (later and example.encoding.size_as_later_turn) or example.encoding.size


def pack_row(held: list[Example], refill: Callable[[], None], budget: Size, turns_per_dialogue: int) -> Row:
    """Takes from `held`, oldest first, until nothing more fits. The last place goes to whatever fills it best."""
    row: Row = []
    joinable: list[Example] = []
    positions, audio_steps = budget
    while True:
        refill()
        later = 0 < len(joinable) < turns_per_dialogue
        sizes = [_size(example, later) for example in held]
        fitting = [n for n, size in enumerate(sizes) if size.positions <= positions and size.audio_steps <= audio_steps]
        if not fitting:
            return row
        chosen = fitting[0]
        oldest = sizes[chosen]
        if row and not any(
            sizes[n].positions + oldest.positions <= positions
            and sizes[n].audio_steps + oldest.audio_steps <= audio_steps
            for n in fitting[1:]
        ):
            chosen = min(
                fitting,
                key=lambda n: min(
                    (positions - sizes[n].positions) / budget.positions,
                    (audio_steps - sizes[n].audio_steps) / budget.audio_steps,
                ),
            )
        example = held.pop(chosen)
        positions -= sizes[chosen].positions
        audio_steps -= sizes[chosen].audio_steps
        if example.encoding.size_as_later_turn is None:
            row.append([example])
        elif later:
            joinable.append(example)
        else:
            joinable = [example]
            row.append(joinable)
