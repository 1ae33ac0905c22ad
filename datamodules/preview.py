"""Packed rows in words, for `voicegraft check --show`."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import cycle, islice
from typing import Any

from voicegraft.corpus.dialogue import Dialogue, Turn
from voicegraft.datamodules.lanes import Lane, StreamPlan
from voicegraft.datamodules.packing import Example, Row, row_size
from voicegraft.datamodules.shuffling import SourceReader


def first_rows(plan: StreamPlan, count: int, rows_per_lane: int) -> list[dict[str, Any]]:
    """Describes the rows with which a run on the plan's sources, at equal weights, would begin."""
    plan = replace(plan, draw_weights=[dict.fromkeys(plan.sources, 1.0)])
    return [_described(plan, row) for row in islice(_rows(plan, rows_per_lane), count)]


def _rows(plan: StreamPlan, rows_per_lane: int) -> Iterator[Row]:
    for lane in cycle(Lane(plan, number) for number in range(plan.lanes)):
        yield from lane.rows(rows_per_lane, stage=0)[0]


def _described(plan: StreamPlan, row: Row) -> dict[str, Any]:
    size = row_size(row)
    return {
        "positions": f"{size.positions} of {plan.budget.positions}",
        "audio_steps": f"{size.audio_steps} of {plan.budget.audio_steps}",
        "dialogues": [[line for example in dialogue for line in _lines(plan, example)] for dialogue in row],
        **plan.layout.collate([row]).outline(),
    }


def _lines(plan: StreamPlan, example: Example) -> list[str]:
    dialogue = _read_again(plan, example)
    token_rate = plan.sources[example.ref.source].codec.token_rate
    return [f"{dialogue.id}  {turn.role}: {_contents(turn, token_rate)}" for turn in dialogue.turns]


def _read_again(plan: StreamPlan, example: Example) -> Dialogue:
    source, pass_number, position = example.ref
    stored = SourceReader(plan.orders[source]).read(pass_number, position).decode()
    return plan.transform(stored, source, pass_number)


def _contents(turn: Turn, token_rate: float) -> str:
    parts = [repr(turn.content)] if turn.content else []
    if turn.clip:
        parts.append(f"[{turn.clip.seconds:.1f} s of audio{f': {turn.transcript!r}' if turn.transcript else ''}]")
    if turn.tokens is not None:
        parts.append(f"[{len(turn.tokens) / token_rate:.1f} s of speech in {len(turn.tokens)} tokens]")
    return " ".join(parts)
