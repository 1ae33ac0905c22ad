"""Lanes: a fixed number of independent row streams. Ranks and workers only decide where each one runs."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from voicegraft.corpus.dialogue import Dialogue
from voicegraft.corpus.shard_format import DamagedSample
from voicegraft.corpus.shard_reader import ShardSet
from voicegraft.datamodules.batch import RowLayout, StepContents
from voicegraft.datamodules.packing import Encoding, Example, Row, SampleRef, Size, pack_row, row_size
from voicegraft.datamodules.shuffling import PassOrder, SourceReader
from voicegraft.errors import UnusableSample, VoicegraftError
from voicegraft.seeding import seeded_random
from voicegraft.training.schedule import Stage

CHARACTERS_A_SECOND = 12  # about 3 text tokens: how text with no speech counts towards a source's share
MOST_DROPS_IN_A_ROW = 2000


@dataclass(frozen=True)
class StreamPlan:
    """All that decides which rows a lane makes."""

    seed: int
    sources: dict[str, ShardSet]
    weights: dict[str, float]
    stages: tuple[Stage, ...]
    layout: RowLayout
    lanes: int
    budget: Size
    turns_per_dialogue: int
    pack_buffer: int
    shuffle_block: int
    skip_ids: frozenset[str] = frozenset()

    @cached_property
    def orders(self) -> dict[str, PassOrder]:
        return {name: PassOrder(shards, self.seed, name, self.shuffle_block) for name, shards in self.sources.items()}

    @cached_property
    def draw_weights(self) -> list[dict[str, float]]:
        """For each stage. A weight is a share of hours, so a source of short samples is drawn more often."""
        mean_seconds = {}
        for name, shards in sorted(self.sources.items()):
            characters = sum(shard.summary.unspoken_characters for shard in shards.shards)
            mean_seconds[name] = (shards.audio_seconds + characters / CHARACTERS_A_SECOND) / shards.dialogues
        return [
            {name: (self.weights | stage.weights)[name] / seconds for name, seconds in mean_seconds.items()}
            for stage in self.stages
        ]

    def encode(self, dialogue: Dialogue, stage: int, pass_number: int) -> Encoding:
        """Raises `UnusableSample` for what this stream drops."""
        if dialogue.id in self.skip_ids:
            raise UnusableSample("it is in data.skip_ids")
        encoding = self.layout.encode(dialogue, self.stages[stage], seeded_random(self.seed, pass_number, dialogue.id))
        if encoding.size.positions > self.budget.positions:
            raise UnusableSample(f"it is longer than data.row_positions, {self.budget.positions}")
        if encoding.size.audio_steps > self.budget.audio_steps:
            raise UnusableSample(f"it is longer than data.row_audio_steps, {self.budget.audio_steps}")
        return encoding

    def share(self, source: str, lane: int, pass_number: int) -> range:
        """A lane's positions in one pass. Shares rotate, so each lane gets some even of a tiny source."""
        count, part = self.sources[source].dialogues, (lane + pass_number) % self.lanes
        return range(count * part // self.lanes, count * (part + 1) // self.lanes)


class Lane:
    def __init__(self, plan: StreamPlan, number: int, cursor: dict[str, Any] | None = None) -> None:
        cursor = cursor or {"stage": 0, "draws": 0, "next": {}, "held": [], "returned": []}
        self.plan, self.number = plan, number
        self._stage, self._draws = cursor["stage"], cursor["draws"]
        self._next = {name: tuple(cursor["next"].get(name, (0, 0))) for name in plan.sources}  # pass, offset in share
        self._unread = [SampleRef(*ref) for ref in cursor["held"]]
        self._returned = [SampleRef(*ref) for ref in cursor["returned"]]
        self._held: list[Example] = []
        self._readers = {name: SourceReader(order) for name, order in plan.orders.items()}
        self._drops_in_a_row = dict.fromkeys(plan.sources, 0)
        self._contents = StepContents()

    def cursor(self) -> dict[str, Any]:
        """Plain values from which a new `Lane` goes on exactly as this one would."""
        return {
            "stage": self._stage,
            "draws": self._draws,
            "next": {name: list(place) for name, place in self._next.items()},
            "held": [list(ref) for ref in self._held_refs()],
            "returned": [list(ref) for ref in self._returned],
        }

    def rows(self, count: int, stage: int) -> tuple[list[Row], StepContents]:
        self._contents = contents = StepContents()
        if stage != self._stage:
            # Held samples were drawn by the old mix. They go back to the front of their sources, so none is lost.
            self._returned = self._held_refs() + self._returned
            self._stage, self._held, self._unread = stage, [], []
        while self._unread:
            self._admit(self._unread.pop(0))
        plan = self.plan
        packed = (pack_row(self._held, self._refill, plan.budget, plan.turns_per_dialogue) for _ in range(count))
        rows = [row for row in packed if row]
        for row in rows:
            size = row_size(row)
            contents.rows += 1
            contents.fill += max(used / limit for used, limit in zip(size, plan.budget, strict=True))
            for example in (example for dialogue in row for example in dialogue):
                contents.dialogues += 1
                contents.audio_seconds += example.audio_seconds
                contents.seconds[example.ref.source] += example.seconds  # type: ignore[assignment]
                contents.term_counts.update(dict(enumerate(example.encoding.term_counts)))
        return rows, contents

    def _held_refs(self) -> list[SampleRef]:
        return self._unread + [example.ref for example in self._held]

    def _refill(self) -> None:
        while len(self._held) < self.plan.pack_buffer and (ref := self._draw()):
            self._admit(ref)

    def _draw(self) -> SampleRef | None:
        weights = self.plan.draw_weights[self._stage]
        random = seeded_random(self.plan.seed, "source", self.number, self._draws)
        source = random.choices(list(weights), list(weights.values()))[0]
        self._draws += 1
        if self._drops_in_a_row[source] > MOST_DROPS_IN_A_ROW:
            reasons = [reason for reason, _ in self._contents.dropped.most_common(1)] + self._contents.damaged
            raise VoicegraftError(f"Source {source!r} gives no usable sample: {reasons[0] if reasons else 'skip_ids'}.")
        for ref in self._returned:
            if ref.source == source:
                self._returned.remove(ref)
                return ref
        pass_number, offset = self._next[source]
        while offset >= len(share := self.plan.share(source, self.number, pass_number)):
            pass_number, offset = pass_number + 1, 0
        self._next[source] = (pass_number, offset + 1)
        return SampleRef(source, pass_number, share[offset])

    def _admit(self, ref: SampleRef) -> None:
        plan = self.plan
        self._drops_in_a_row[ref.source] += 1
        try:
            dialogue = self._readers[ref.source].read(ref.pass_number, ref.position).decode()
            encoding = plan.encode(dialogue, self._stage, ref.pass_number)
        except DamagedSample as error:
            self._contents.damaged.append(str(error))
        except UnusableSample as error:
            self._contents.dropped[str(error)] += 1
        else:
            self._drops_in_a_row[ref.source] = 0
            audio_seconds = dialogue.audio_seconds(plan.sources[ref.source].codec.token_rate)
            seconds = audio_seconds or sum(len(turn.as_text or "") for turn in dialogue.turns) / CHARACTERS_A_SECOND
            self._held.append(Example(dialogue.id, ref, audio_seconds, seconds, encoding))


class ValidationLane(Lane):
    """Gives its share of every source once, and then no more rows."""

    def __init__(self, plan: StreamPlan, number: int) -> None:
        super().__init__(plan, number)
        self._refs = (
            SampleRef(name, 0, place) for name in sorted(plan.sources) for place in plan.share(name, number, 0)
        )

    def _draw(self) -> SampleRef | None:
        return next(self._refs, None)
