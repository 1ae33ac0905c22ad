"""The DataModule, which streams WebDataset shards."""

import json
import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import timedelta
from functools import cached_property
from pathlib import Path
from typing import Any

from lightning import LightningDataModule

from voicegraft.component import to_plain
from voicegraft.console import say
from voicegraft.corpus.shard_reader import ShardSet
from voicegraft.datamodules.batch import Batch, Cursors, RowLayout, StepContents
from voicegraft.datamodules.lanes import StreamPlan, share_of
from voicegraft.datamodules.loaders import RankStream, TrainingLoader, ValidationLoader
from voicegraft.datamodules.mixing import Mix, require_valid_weights
from voicegraft.datamodules.packing import Size
from voicegraft.datamodules.sources import Source, known_sources, named_sources, require_same_sources
from voicegraft.datamodules.transforms import Transform, described
from voicegraft.defaults import DEFAULT_JUDGE, Match
from voicegraft.errors import VoicegraftError, require_range
from voicegraft.names import language_code
from voicegraft.speech_codecs import CodecIdentity
from voicegraft.training import trainer_settings
from voicegraft.training.hooks import require_super_calls
from voicegraft.training.ranks import Ranks
from voicegraft.training.schedule import Schedule, Stage
from voicegraft.training.trainer_settings import option

MOST_DEFAULT_LANES = 64
WORKING_HOOKS = ("setup", "on_before_batch_transfer", "teardown", "on_exception", "state_dict", "load_state_dict")


class DataStop(VoicegraftError):
    """Raised on every rank at once and between steps, so that the run can still save."""


@dataclass(frozen=True, kw_only=True)
class Progress:
    """Says where the stream stands after some step."""

    cursors: Cursors = field(default_factory=dict)
    stage_seconds: Counter[str] = field(default_factory=Counter)  # by source, drawn so far in this stage
    dropped: Counter[str] = field(default_factory=Counter)  # by reason


class DialogueDataModule(LightningDataModule):
    """Streams weighted sources into packed rows. A step's rows depend on the seed, the settings and the shards alone.

    A row is one sequence that holds as many dialogues as fit its two budgets. The DataModule sets the Trainer's
    accumulation, so that a step has `rows_per_step` rows on any number of devices.
    """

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
        retries: int | None = None,
        max_damaged: int = 100,
        max_dropped: float = 0.5,
        skip_ids: list[str] | str | None = None,
        transforms: list[Transform] | None = None,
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
            lanes: Independent streams of rows. Must divide `rows_per_step`. Defaults to the most up to 64.
            pack_buffer: How many samples each lane holds back to fill its rows.
            shuffle_block: How many neighbouring samples are read at once and shuffled.
            num_workers: Loader processes for each rank.
            retries: Further tries for each failed read. By default a store that is down gets 5 minutes of them, and
                a file that is missing, forbidden or short gets 3.
            max_damaged: How many damaged samples the run skips before it stops.
            max_dropped: The share of a source's samples that may be unusable. A new source with more is refused.
            skip_ids: Samples to leave out: a list of ids, or a file with a JSON list of them or one on each line.
            transforms: Callables that get each training dialogue and a `torch.Generator`, in this order, and return a
                dialogue, or None to leave it out.
        """
        super().__init__()
        require_super_calls(type(self), DialogueDataModule, WORKING_HOOKS)
        self.save_hyperparameters(ignore="transforms", logger=False)
        self.transforms = list(transforms or ())
        if not all(map(callable, self.transforms)):
            raise VoicegraftError("data.transforms must be callables. A checkpoint holds only their names.")
        self.hparams.update(to_plain(dict(self.hparams)), transforms=[described(each) for each in self.transforms])
        require_range("data.rows_per_step", rows_per_step, least=1)
        require_range("data.rows_per_batch", rows_per_batch, least=1)
        require_range("data.row_positions", row_positions, least=1)
        require_range("data.row_audio_steps", row_audio_steps, least=1)
        require_range("data.turns_per_dialogue", turns_per_dialogue, least=1)
        require_range("data.lanes", lanes, least=1)
        require_range("data.pack_buffer", pack_buffer, least=1)
        require_range("data.shuffle_block", shuffle_block, least=1)
        require_range("data.num_workers", num_workers)
        require_range("data.retries", retries)
        require_range("data.max_damaged", max_damaged)
        require_range("data.max_dropped", max_dropped, most=1)
        self.train = named_sources(train, "train")
        self.val = named_sources(val or {}, "val")
        self.test = test and str(test)
        self.test_match = test_match
        self.judge = judge
        self.language = language_code(language, "data.language")
        self.rows_per_step = rows_per_step
        self.rows_per_batch = rows_per_batch
        self.budget = Size(positions=row_positions, audio_steps=row_audio_steps)
        self.turns_per_dialogue = turns_per_dialogue
        self.lanes = lanes or _largest_divisor(rows_per_step, MOST_DEFAULT_LANES)
        if rows_per_step % self.lanes:
            raise VoicegraftError(f"data.lanes, {self.lanes}, must divide data.rows_per_step, {rows_per_step}.")
        self.pack_buffer = pack_buffer
        self.shuffle_block = shuffle_block
        self.num_workers = num_workers
        self.retries = retries
        self.max_damaged = max_damaged
        self.max_dropped = max_dropped
        self.skip_ids = _read_ids(Path(skip_ids)) if isinstance(skip_ids, str | Path) else frozenset(skip_ids or ())

        self.ranks = Ranks()
        self.rank_timeout: timedelta | None = None  # for `ranks`; set it before `setup`
        self.damaged: set[str] = set()
        self._forget_progress()

    def _forget_progress(self) -> None:
        self._progress = {0: Progress()}  # by the number of steps before it
        self._saved_mix: dict[str, Any] = {}
        self._mix: Mix | None = None
        self._loaders: list[TrainingLoader] = []
        self._said: set[str] = set()

    @cached_property
    def train_shards(self) -> dict[str, ShardSet]:
        return {name: ShardSet.open(source.shards, self.retries) for name, source in self.train.items()}

    @cached_property
    def val_shards(self) -> dict[str, ShardSet]:
        return {name: ShardSet.open(source.shards, self.retries) for name, source in self.val.items()}

    @cached_property
    def codec(self) -> CodecIdentity:
        """The codec that all the shards name."""
        if not (self.train or self.val):
            raise VoicegraftError("data.train names no source.")
        first, *others = [*self.train_shards.values(), *self.val_shards.values()]
        for other in others:
            first.codec.require_same(other.codec, first.location, other.location)
        return first.codec

    def accumulation(self, ranks: int) -> int:
        """Returns the micro-batches of a step on each of so many ranks."""
        if ranks > self.rows_per_step:
            raise VoicegraftError(
                f"{ranks} ranks are more than the {self.rows_per_step} rows of a step. Use fewer, or start a run "
                "with a larger data.rows_per_step."
            )
        return math.ceil(self.most_rows(ranks) / self.rows_per_batch)

    def most_rows(self, ranks: int) -> int:
        """Returns the rows of a step on the busiest of so many ranks."""
        return math.ceil(self.rows_per_step / ranks)

    def setup(self, stage: str) -> None:
        trainer = self.trainer
        if trainer is None:  # called by hand: `plan_stream` is all that a loader needs
            return
        trainer_settings.require_supported(trainer, is_fitting=stage == "fit")
        self.ranks = Ranks(trainer.global_rank, trainer.world_size)
        self.ranks.connect(self.rank_timeout)
        if stage == "fit":
            if not self.train:
                raise VoicegraftError("data.train names no source.")
            trainer_settings.count_in_steps(trainer, self.accumulation(trainer.world_size), validates=bool(self.val))
            if not trainer.global_step:
                self._forget_progress()
        elif not self.val:
            raise VoicegraftError("data.val names no source.")
        # The network's sizes follow from our codec, and the callbacks, which are set up next, may need the network.
        trainer.lightning_module.configure_model()

    def plan_stream(self, layout: RowLayout, stages: Mapping[str, Stage]) -> None:
        """Takes the method's layout and the run's stages. The LightningModule calls it."""
        self._layout = layout
        self._stages = stages
        self._mix = None

    def unweighted_plan(self, sources: dict[str, ShardSet], stages: list[Stage]) -> StreamPlan:
        return StreamPlan(
            seed=trainer_settings.global_seed(),
            sources=sources,
            stages=stages,
            layout=self._layout,
            lanes=self.lanes,
            budget=self.budget,
            turns_per_dialogue=self.turns_per_dialogue,
            pack_buffer=self.pack_buffer,
            shuffle_block=self.shuffle_block,
            skip_ids=self.skip_ids,
            max_damaged=self.max_damaged,
            transforms=self.transforms,
        )

    @property
    def weights(self) -> dict[str, float]:
        return {name: source.weight for name, source in self.train.items()}

    @property
    def _known_sources(self) -> dict[str, str]:
        """The fingerprint of every source that earlier jobs of the run had."""
        return known_sources(self._saved_mix)

    @property
    def mix(self) -> Mix:
        """Made at its first use, which comes after a checkpoint has brought what earlier jobs measured."""
        if self._mix is None:
            if not hasattr(self, "_layout"):
                raise VoicegraftError("The rows depend on the method. Call `plan_stream`, or let a Trainer do so.")
            ended = self._saved_mix.get("ended_stages", [])
            to_come = {name: stage for name, stage in self._stages.items() if name not in ended}
            require_valid_weights(self.weights, to_come, retired=self._known_sources)
            mix = Mix(
                self.unweighted_plan(self.train_shards, list(self._stages.values())),
                stage_names=list(self._stages),
                weights=self.weights,
                transforms=self.hparams["transforms"],
                rows_per_step=self.rows_per_step,
                ranks=self.ranks,
                saved=self._saved_mix,
            )
            self._review_drops(mix)
            self._mix = mix
        return self._mix

    @property
    def schedule(self) -> Schedule:
        return self.mix.schedule

    def _review_drops(self, mix: Mix) -> None:
        for name, found in mix.dropped_shares().items():
            share = 1 - found.usable_dialogues
            note = f"Source {name!r} drops about {share:.1%} of its samples, most where {found.commonest_reason}."
            is_new = max(self._progress) == 0 or name not in self._known_sources
            if share > self.max_dropped and is_new:
                raise VoicegraftError(f"{note} Mend that, or allow it with a data.max_dropped above {share:.2f}.")
            self._say_once(note)

    @property
    def progress(self) -> Progress:
        """Where the stream stands after the last whole step, however far the loader has read ahead."""
        step = self.trainer.global_step if self.trainer else 0
        return self._progress.get(step) or self._progress[max(self._progress)]

    @property
    def stage_seconds(self) -> Counter[str]:
        return self.progress.stage_seconds

    @property
    def dropped(self) -> Counter[str]:
        return self.progress.dropped

    def metrics(self) -> dict[str, float]:
        """Returns the mix and the losses of samples, up to the step that is being taken."""
        progress = self._progress[max(self._progress)]
        drawn = progress.stage_seconds
        return {
            "data/dropped_samples": progress.dropped.total(),
            "data/damaged_samples": len(self.damaged),
            **{f"mix/{source}": drawn[source] / drawn.total() for source in self.train},
        }

    def loader(self, steps: range, cursors: Cursors | None = None, workers: int = 0) -> TrainingLoader:
        """Returns this rank's micro-batches for some steps, from the given cursors or else from the start."""
        stream = RankStream(
            plan=self.mix.plan,
            schedule=self.schedule,
            rows=share_of(self.rows_per_step, self.ranks.rank, self.ranks.size),
            rows_per_lane=self.rows_per_step // self.lanes,
            cursors=cursors or {},
            step_range=steps,
            restart_every=int(option(self.trainer, "overfit_batches")) if self.trainer else 0,
        )
        accumulation = self.accumulation(self.ranks.size)
        loader = TrainingLoader(
            stream=stream, ranks=self.ranks, workers=workers, accumulation=accumulation, review=self._review
        )
        self._loaders.append(loader)
        return loader

    def train_dataloader(self) -> TrainingLoader:
        if self.trainer is None:
            return self.loader(range(self.schedule.total_steps), workers=self.num_workers)
        if self.trainer.global_step not in self._progress:
            raise VoicegraftError(
                f"This DataModule does not know its place at step {self.trainer.global_step}. Give `fit` a ckpt_path."
            )
        steps = range(self.trainer.global_step, self.trainer.max_steps)
        return self.loader(steps, self.progress.cursors, self.num_workers)

    def val_dataloader(self) -> ValidationLoader:
        def current_plan() -> StreamPlan:
            stage = self.trainer.lightning_module.stage if self.trainer else next(iter(self._stages.values()))
            return replace(self.unweighted_plan(self.val_shards, [stage]), transforms=())  # type: ignore[list-item]

        return ValidationLoader(
            current_plan=current_plan,
            ranks=self.ranks,
            rows_per_batch=self.rows_per_batch,
            review=self._review,
            report=self._report_validation,
        )

    def _review(self, contents: StepContents) -> None:
        for damage in contents.damaged:
            self._say_once(f"Skipping: {damage}.")
        for reason in contents.dropped:
            self._say_once(f"Dropping each sample where {reason}.")
        if contents.failures:
            raise DataStop(str(contents.failures[0])) from contents.failures[0]
        if len(damaged := self.damaged | set(contents.damaged)) > self.max_damaged:
            raise DataStop(
                f"{len(damaged)} damaged samples are more than data.max_damaged, {self.max_damaged}. The last: "
                f"{(contents.damaged or sorted(damaged))[-1]}. Restore the shard, or raise the budget."
            )
        self.damaged = damaged

    def _report_validation(self, contents: StepContents) -> None:
        if dropped := contents.dropped.total():
            self._say_once(f"Validation drops {dropped} of its {dropped + contents.dialogues} samples.")

    def _say_once(self, note: str) -> None:
        if note not in self._said and self.ranks.rank == 0:
            say(note)
        self._said.add(note)

    def on_before_batch_transfer(self, batch: Batch, dataloader_idx: int) -> Batch:
        if (stamp := batch.stamp) and stamp.closes_step:
            before = self._progress[stamp.step]
            drawn_before = Counter() if stamp.step in self.schedule.starts else before.stage_seconds
            after = Progress(
                cursors=stamp.cursors,
                stage_seconds=drawn_before + stamp.contents.seconds,
                dropped=before.dropped + stamp.contents.dropped,
            )
            # The earlier one holds until the optimizer has stepped, so a checkpoint is right whenever it is saved.
            self._progress = {stamp.step: before, stamp.step + 1: after}
        return batch

    def teardown(self, stage: str) -> None:
        while self._loaders:
            self._loaders.pop().close()

    def on_exception(self, exception: BaseException) -> None:
        self.teardown("fit")

    def state_dict(self) -> dict[str, Any]:
        if self._mix is None:  # nothing has been trained on
            return {}
        progress = self.progress
        step = self.trainer.global_step if self.trainer else 0
        return {
            "step": step,
            "cursors": {lane: cursor for part in self.ranks.gather(progress.cursors) for lane, cursor in part.items()},
            "sources": {name: shards.fingerprint for name, shards in self.train_shards.items()},
            "retired": {name: known for name, known in self._known_sources.items() if name not in self.train},
            "ended_stages": [name for name, end in zip(self._stages, self.schedule.ends, strict=True) if end <= step],
            "stage_seconds": dict(progress.stage_seconds),
            "dropped": dict(progress.dropped),
            "damaged": sorted(self.damaged),
            **self.mix.state_dict(),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self.trainer and self.trainer.state.fn != "fit":
            return
        self.require_same_shards(state_dict)
        progress = Progress(
            cursors=state_dict["cursors"],
            stage_seconds=Counter(state_dict["stage_seconds"]),
            dropped=Counter(state_dict["dropped"]),
        )
        self._progress = {state_dict["step"]: progress}
        self.damaged = set(state_dict["damaged"])
        self._saved_mix = state_dict
        self._mix = None

    def require_same_shards(self, state_dict: dict[str, Any]) -> None:
        """Refuses training shards whose contents are not those that the saved cursors point into."""
        require_same_sources(state_dict, self.train_shards)


def _read_ids(path: Path) -> frozenset[str]:
    try:
        text = path.read_text(encoding="utf-8-sig")
        ids = json.loads(text) if path.suffix.lower() == ".json" else map(str.strip, text.splitlines())
        return frozenset(filter(None, map(str, ids)))
    except (OSError, ValueError, TypeError) as error:
        raise VoicegraftError(f"data.skip_ids is neither a list nor a readable file of ids: {error}.") from error


def _largest_divisor(number: int, limit: int) -> int:
    return max(divisor for divisor in range(1, min(number, limit) + 1) if number % divisor == 0)
