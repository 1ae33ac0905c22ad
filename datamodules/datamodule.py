"""The WebDataset DataModule."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from lightning import LightningDataModule

from voicegraft.console import say
from voicegraft.corpus.shard_reader import ShardSet
from voicegraft.datamodules.batch import Batch, RowLayout, StepContents
from voicegraft.datamodules.lanes import Lane, StreamPlan
from voicegraft.datamodules.loaders import Cursors, RankStream, TrainingLoader, ValidationLoader, lanes_of
from voicegraft.datamodules.packing import Size
from voicegraft.errors import VoicegraftError
from voicegraft.evaluation.judge import DEFAULT_JUDGE
from voicegraft.evaluation.measures import Match
from voicegraft.speech_codecs import CodecIdentity
from voicegraft.training.ranks import Ranks
from voicegraft.training.schedule import Schedule, Stage

MOST_DEFAULT_LANES = 64
ROWS_TO_ESTIMATE_A_PASS = 64


class DataStop(VoicegraftError):
    """Raised on every rank at once and between steps, so the run can still save."""


@dataclass(frozen=True)
class Source:
    """
    Args:
        shards: Folders, brace patterns, fsspec URLs or `pipe:` commands.
        weight: This source's share of the hours of speech, against the other weights.
    """

    shards: str | list[str]
    weight: float = 1.0


class DialogueDataModule(LightningDataModule):
    """Streams weighted sources into packed rows. A step's rows depend on seed, recipe and shards alone."""

    def __init__(
        self,
        train: str | dict[str, Source],
        val: str | dict[str, Source] | None = None,
        test: str | None = None,
        test_match: Match = "exact",
        judge: str = DEFAULT_JUDGE,
        language: str = "en",
        rows_per_step: int = 8,
        rows_per_batch: int = 1,
        row_positions: int = 2048,
        row_audio_steps: int = 4096,
        turns_per_dialogue: int = 6,
        lanes: int | None = None,
        pack_buffer: int = 32,
        shuffle_block: int = 64,
        num_workers: int = 0,
        retries: int = 3,
        max_damaged: int = 100,
        skip_ids: list[str] | None = None,
    ) -> None:
        """
        Args:
            train: Shards, or named sources with weights.
            val: The same, for validation. Every sample is used once, whatever its weight.
            test: The shards that `evaluate` uses by default.
            test_match: What of the reference `evaluate` asks of a correct answer, by default.
            judge: The Whisper or CTC model that transcribes replies, in training and by default in `evaluate`.
            language: The code of the replies' language, for the judge.
            rows_per_step: The global batch, whatever the number of devices.
            rows_per_batch: The most rows that one device takes at once. Accumulation follows from it.
            row_positions: A row's budget of backbone or LLM positions.
            row_audio_steps: A row's budget of steps of the network that speaks.
            turns_per_dialogue: How many single-turn samples are joined into one pseudo-dialogue.
            lanes: Must divide `rows_per_step`, and the ranks must divide it. Defaults to the most up to 64.
            pack_buffer: How many samples each lane holds back to fill its rows.
            shuffle_block: How many neighbouring samples are read at once and shuffled.
            num_workers: Loader processes for each rank.
            retries: Further tries for each failed read.
            max_damaged: How many damaged samples the run skips before it stops.
            skip_ids: Samples to leave out, such as those that gave a non-finite loss.
        """
        super().__init__()
        counts = {"rows_per_step": rows_per_step, "rows_per_batch": rows_per_batch, "row_positions": row_positions}
        counts |= {"row_audio_steps": row_audio_steps, "turns_per_dialogue": turns_per_dialogue}
        counts |= {"pack_buffer": pack_buffer, "shuffle_block": shuffle_block, "lanes": 1 if lanes is None else lanes}
        for name, count in counts.items():
            if count < 1:
                raise VoicegraftError(f"data.{name} must be at least 1.")
        if min(num_workers, retries, max_damaged) < 0:
            raise VoicegraftError("data.num_workers, data.retries and data.max_damaged cannot be negative.")
        self.train, self.val, self.test = _named(train, "train"), _named(val or {}, "val"), test
        self.test_match, self.judge, self.language = test_match, judge, language
        self.rows_per_step, self.rows_per_batch = rows_per_step, rows_per_batch
        self.budget, self.turns_per_dialogue = Size(row_positions, row_audio_steps), turns_per_dialogue
        self.lanes = lanes or _largest_divisor(rows_per_step, MOST_DEFAULT_LANES)
        if rows_per_step % self.lanes:
            raise VoicegraftError(f"data.lanes, {self.lanes}, must divide data.rows_per_step, {rows_per_step}.")
        self.pack_buffer, self.shuffle_block, self.num_workers = pack_buffer, shuffle_block, num_workers
        self.retries, self.max_damaged, self.skip_ids = retries, max_damaged, frozenset(skip_ids or ())

        self.stage_seconds: Counter[str] = Counter()  # by source, drawn so far in this stage
        self.dropped: Counter[str] = Counter()
        self.damaged: set[str] = set()
        self._cursors: Cursors = {}
        self._reported: set[str] = set()

    @cached_property
    def train_shards(self) -> dict[str, ShardSet]:
        if not self.train:
            raise VoicegraftError("data.train names no source.")
        return {name: ShardSet.open(source.shards, self.retries) for name, source in self.train.items()}

    @cached_property
    def val_shards(self) -> dict[str, ShardSet]:
        return {name: ShardSet.open(source.shards, self.retries) for name, source in self.val.items()}

    @cached_property
    def codec(self) -> CodecIdentity:
        first, *others = [*self.train_shards.values(), *self.val_shards.values()]
        for other in others:
            first.codec.require_same(other.codec, first.location, other.location)
        return first.codec

    def plan_stream(self, layout: RowLayout, stages: dict[str, Stage], seed: int) -> None:
        weights = {name: source.weight for name, source in self.train.items()}
        for name, stage in stages.items():
            if unknown := stage.weights.keys() - weights.keys():
                raise VoicegraftError(f"stages.{name}.weights names {min(unknown)!r}; the sources are {list(weights)}.")
            mix = (weights | stage.weights).values()
            if min(mix) < 0 or not 0 < sum(mix) < math.inf:
                raise VoicegraftError(f"In stages.{name}, source weights must be 0 or more, and not all 0.")
        settings = (self.lanes, self.budget, self.turns_per_dialogue, self.pack_buffer, self.shuffle_block)
        self.plan = StreamPlan(
            seed, self.train_shards, weights, tuple(stages.values()), layout, *settings, self.skip_ids
        )

    def dialogues_per_step(self, stage: int) -> float:
        """Measured on some rows."""
        lanes = min(self.lanes, 8)
        parts = [Lane(self.plan, lane).rows(ROWS_TO_ESTIMATE_A_PASS // lanes, stage)[1] for lane in range(lanes)]
        contents = sum(parts, StepContents())
        return contents.dialogues / contents.rows * self.rows_per_step

    def steps_for_passes(self, passes: float, stage: int) -> int:
        """A pass is as many dialogues as the stage's sources hold."""
        weights = self.plan.draw_weights[stage]
        dialogues = sum(shards.dialogues for name, shards in self.train_shards.items() if weights[name])
        return math.ceil(passes * dialogues / self.dialogues_per_step(stage))

    def place(self, schedule: Schedule, ranks: Ranks) -> None:
        if self.lanes % ranks.size:
            raise VoicegraftError(
                f"{ranks.size} ranks do not divide the {self.lanes} lanes. Use a rank count that does, or start "
                "a run with data.rows_per_step and data.lanes that are multiples of it."
            )
        self.schedule, self.ranks = schedule, ranks

    def setup(self, stage: str) -> None:
        self.ranks.connect()

    @property
    def accumulation(self) -> int:
        rows = self.rows_per_step // self.ranks.size
        return rows // _largest_divisor(rows, self.rows_per_batch)

    def loader(self, steps: range, cursors: Cursors, workers: int = 0) -> TrainingLoader:
        lanes = lanes_of(self.ranks, self.lanes)
        stream = RankStream(self.plan, self.schedule, lanes, self.rows_per_step // self.lanes, cursors, steps)
        return TrainingLoader(stream, self.ranks, workers, self.accumulation, self._review)

    def train_dataloader(self) -> TrainingLoader:
        assert self.trainer
        return self.loader(range(self.trainer.global_step, self.trainer.max_steps), self._cursors, self.num_workers)

    def val_dataloader(self) -> ValidationLoader:
        def current_stage() -> int:
            assert self.trainer
            return self.schedule.index_at(self.trainer.global_step - 1)

        plan = replace(self.plan, sources=self.val_shards)
        return ValidationLoader(plan, self.ranks, self.rows_per_batch, current_stage, self._review)

    def _review(self, contents: StepContents) -> None:
        notes = [f"Skipping: {damage}." for damage in contents.damaged]
        notes += [f"Dropping each sample where {reason}." for reason in contents.dropped]
        for note in notes:
            if note not in self._reported and self.ranks.rank == 0:
                say(note)
            self._reported.add(note)
        if contents.failures:
            raise DataStop(contents.failures[0])
        if len(damaged := self.damaged | set(contents.damaged)) > self.max_damaged:
            raise DataStop(
                f"{len(damaged)} damaged samples are more than data.max_damaged, {self.max_damaged}. The last: "
                f"{(contents.damaged or sorted(damaged))[-1]}. Restore the shard, or raise the budget."
            )
        self.damaged = damaged

    def on_before_batch_transfer(self, batch: Batch, dataloader_idx: int) -> Batch:
        """The cursor moves when a step is trained on, however far the workers have read ahead."""
        if (stamp := batch.stamp) and stamp.closes_step:
            self._cursors = stamp.cursors
            drawn_before = Counter() if stamp.step in self.schedule.starts else self.stage_seconds
            self.stage_seconds = drawn_before + stamp.contents.seconds
            self.dropped += stamp.contents.dropped
        return batch

    def state_dict(self) -> dict[str, Any]:
        return {
            "cursors": {lane: cursor for part in self.ranks.gather(self._cursors) for lane, cursor in part.items()},
            "sources": {name: shards.fingerprint for name, shards in self.train_shards.items()},
            "stage_seconds": dict(self.stage_seconds),
            "dropped": dict(self.dropped),
            "damaged": sorted(self.damaged),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._cursors, self.damaged = state["cursors"], set(state["damaged"])
        self.stage_seconds, self.dropped = Counter(state["stage_seconds"]), Counter(state["dropped"])


def _named(sources: str | dict[str, Source], default_name: str) -> dict[str, Source]:
    return {default_name: Source(sources)} if isinstance(sources, str) else sources


def _largest_divisor(number: int, limit: int) -> int:
    return max(divisor for divisor in range(1, min(number, limit) + 1) if number % divisor == 0)
