"""One job of a run: start it or continue it, and leave the run folder saying how it ended."""

from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

from lightning import Callback, Trainer

from voicegraft.callbacks import Checkpoints, FiniteGuard, Monitor, StageSwitch, StopControl, Watchdog
from voicegraft.callbacks.spoken_samples import ERROR_RATES, SpokenSamples
from voicegraft.console import say
from voicegraft.datamodules import DialogueDataModule
from voicegraft.datamodules.loaders import end_workers
from voicegraft.errors import VoicegraftError
from voicegraft.lightning_modules import SpeechModule
from voicegraft.saved_models import CHECKPOINT_KEY, SavedModel, newest_checkpoint
from voicegraft.training.allocator import keep_freed_memory
from voicegraft.training.ranks import Ranks
from voicegraft.training.resuming import refuse_changes, require_continuable
from voicegraft.training.run_folder import RunFolder, State
from voicegraft.training.schedule import Schedule, Stage
from voicegraft.training.tensorboard import RunLogger
from voicegraft.training.trainer_setup import new_trainer


@dataclass(frozen=True)
class RunSettings:
    """
    Args:
        run_dir: Where everything of the run goes. The same command continues it. Defaults to runs/RECIPE.
        init_from: A run folder, checkpoint or export whose weights start this run.
        checkpoint_every: In optimizer steps.
        checkpoint_minutes: Also save when this long has passed since the last checkpoint.
        keep_checkpoints: How many of the newest to keep, besides the best.
        best_metric: The validation metric that picks the best checkpoint of the latest stage.
        hang_minutes: End the job when no step has finished for this long.
    """

    run_dir: str | None = None
    init_from: str | None = None
    checkpoint_every: int = 1000
    checkpoint_minutes: float | None = 30.0
    keep_checkpoints: int = 3
    best_metric: str = "val/loss"
    hang_minutes: float = 30.0

    def __post_init__(self) -> None:
        for name in ("checkpoint_every", "checkpoint_minutes", "keep_checkpoints", "hang_minutes"):
            if getattr(self, name) is not None and not getattr(self, name) > 0:
                raise VoicegraftError(f"--{name} must be above 0.")


@dataclass
class Job:
    module: SpeechModule
    data: DialogueDataModule
    stages: dict[str, Stage]
    settings: RunSettings
    trainer_options: dict[str, Any]
    callbacks: list[Callback]  # the recipe's
    seed: int
    recipe: dict[str, Any]  # resolved, in plain values

    def run(self) -> dict[str, Any]:
        """How the job ended and where its results are; empty on every rank but the first."""
        assert self.settings.run_dir
        self.folder = RunFolder(Path(self.settings.run_dir))
        self.step = 0
        self.module.build(self.data.codec)
        self.check()
        self.data.plan_stream(self.module.layout, self.stages, self.seed)
        trainer = self._new_trainer()
        if trainer.strategy.root_device.type == "cpu":
            keep_freed_memory()
        if trainer.is_global_zero:
            self.folder.acquire()
        try:
            return self._train(trainer)
        except Exception as error:
            if trainer.lightning_module is not None:  # a refused command leaves the run as it was
                self.folder.set_state("failed", trainer.global_step, str(error))
            raise
        finally:
            self._watchdog.stop()
            self._stop.release_signals()
            end_workers()
            self.folder.release()

    def check(self) -> None:
        if not self.stages:
            raise VoicegraftError("The recipe has no stages.")
        for name, stage in self.stages.items():
            stage.validate(name)
        self.module.check_recipe(self.data, self.stages)
        judges = any(isinstance(callback, SpokenSamples) and callback.judged for callback in self.callbacks)
        if self.settings.best_metric in ERROR_RATES and not judges:
            raise VoicegraftError(f"--best_metric {self.settings.best_metric} needs --samples.judged above 0.")

    def _new_trainer(self) -> Trainer:
        options, settings = self.trainer_options, self.settings
        if options["max_steps"] == 0:
            raise VoicegraftError("trainer.max_steps must be at least 1.")
        self._timeout = timedelta(minutes=settings.hang_minutes)
        self._stop = StopControl(options["max_time"])
        self._watchdog = Watchdog(self._timeout, self.folder)
        self._logger = RunLogger(self.folder.tensorboard)
        monitor = Monitor(show_progress=options["enable_progress_bar"] is not False)
        checkpoints = Checkpoints(self.folder.path, settings, self.recipe, self._stop)
        callbacks = [self._watchdog, StageSwitch(), FiniteGuard(), monitor, self._stop, *self.callbacks, checkpoints]
        fixed: dict[str, Any] = {"callbacks": callbacks, "default_root_dir": self.folder.path}
        fixed |= {} if self.data.val else {"limit_val_batches": 0}
        parameters = sum(parameter.numel() for parameter in self.module.parameters())
        # Twice as long, so that the watchdog's message comes before the process group's.
        return new_trainer(options, self._logger, parameters, 2 * self._timeout, **fixed)

    def _train(self, trainer: Trainer) -> dict[str, Any]:
        path, checkpoint = newest_checkpoint(self.folder.path) or (None, None)
        schedule = self._continued_schedule(checkpoint) if checkpoint else self._fresh_schedule()
        del checkpoint
        ranks = Ranks(trainer.global_rank, trainer.world_size, 2 * self._timeout)
        self.data.place(schedule, ranks)
        limit = self.trainer_options["max_steps"]
        last_step = schedule.total_steps if limit < 0 else min(limit, schedule.total_steps)
        if self.step < last_step:
            trainer.fit_loop.epoch_loop.max_steps = last_step
            trainer.accumulate_grad_batches = self.data.accumulation
            trainer.val_check_interval = self.trainer_options["val_check_interval"] * self.data.accumulation
            self._logger.continue_from(trainer, self.step)
            self.folder.record_job(self.recipe)
            self.folder.set_state("running", self.step)
            if trainer.is_global_zero:
                say(f"Continuing from {path}, step {self.step}." if path else f"Starting a run in {self.folder.path}.")
            self._stop.catch_signals()
            trainer.fit(self.module, datamodule=self.data, ckpt_path=path)
            self.step = trainer.global_step
        return self._report(schedule, last_step) if trainer.is_global_zero else {}

    def _fresh_schedule(self) -> Schedule:
        if source := self.settings.init_from:
            self.module.adopt(SavedModel.read(Path(source)), f"--init_from {source}")
        return self.schedule({})

    def _continued_schedule(self, checkpoint: dict[str, Any]) -> Schedule:
        saved, self.step = checkpoint[CHECKPOINT_KEY], checkpoint["global_step"]
        require_continuable(saved["recipe"], self.recipe, saved["stage_steps"], self.step)
        before = checkpoint[DialogueDataModule.__qualname__]["sources"]
        now = {name: shards.fingerprint for name, shards in self.data.train_shards.items()}
        refuse_changes(
            [f"data.train, in the shards of {name!r}" for name in before | now if before.get(name) != now.get(name)]
        )
        self.module.require_compatible(saved["model"], str(self.folder.path))
        self.module.recall(saved["model"])

        passes = {name: stage["passes"] for name, stage in saved["recipe"]["stages"].items()}
        resolved = {n: saved["stage_steps"][n] for n, stage in self.stages.items() if stage.passes == passes.get(n, 0)}
        schedule, earlier = self.schedule(resolved), _schedule_of(saved["stage_steps"])
        current = earlier.index_at(self.step - 1)
        if schedule.starts[current] + schedule.lengths[current] < self.step:
            refuse_changes([f"stages.{schedule.names[current]}.steps, which would end before step {self.step}"])
        return schedule

    def schedule(self, resolved: dict[str, int]) -> Schedule:
        lengths = [
            stage.steps or resolved.get(name) or self.data.steps_for_passes(stage.passes or 0, number)
            for number, (name, stage) in enumerate(self.stages.items())
        ]
        return Schedule(tuple(self.stages), tuple(self.stages.values()), tuple(lengths))

    def _report(self, schedule: Schedule, last_step: int) -> dict[str, Any]:
        state: State = "finished" if self.step >= schedule.total_steps else "stopped"
        reason = "trainer.max_steps" if self.step >= last_step else "a callback"
        if self._stop.reason and self.step < last_step:
            state, reason = "interrupted", self._stop.reason
        if state == "finished":
            self.folder.set_state(state, self.step)
            say(f"Finished all {self.step} steps.")
        else:
            self.folder.set_state(state, self.step, reason)
            say(f"Saved and stopped at step {self.step} of {schedule.total_steps}, for {reason}.")
        reply = self.folder.samples / "reply.wav"
        places = {
            "run": self.folder.path,
            "reply": reply if reply.exists() else None,
            "tensorboard": self.folder.tensorboard,
        }
        return {"state": state, "step": self.step} | {name: path and str(path) for name, path in places.items()}


def _schedule_of(lengths: dict[str, int]) -> Schedule:
    return Schedule(tuple(lengths), (), tuple(lengths.values()))
