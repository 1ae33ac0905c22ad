"""When to save, what a checkpoint says of its run, and which ones to keep."""

import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning.pytorch.callbacks import Checkpoint

from voicegraft.callbacks.stop_control import StopControl, validation_follows
from voicegraft.console import say
from voicegraft.datamodules.datamodule import DataStop
from voicegraft.errors import VoicegraftError
from voicegraft.files import PARTIAL_SUFFIX
from voicegraft.saved_models import CHECKPOINT_FORMAT_VERSION, CHECKPOINT_KEY, checkpoint_path, checkpoint_steps

if TYPE_CHECKING:
    from voicegraft.training.job import RunSettings

BEST_NAME = "best.ckpt"


class Checkpoints(Checkpoint):
    """Lightning runs it after all other callbacks, so it saves their state as of the end of the step."""

    def __init__(self, run: Path, settings: "RunSettings", recipe: dict[str, Any], stop: StopControl) -> None:
        self._run, self._settings, self._recipe, self._stop = run, settings, recipe, stop
        self._best: dict[str, Any] = {}
        self._due = False

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if len(set(trainer.datamodule.ranks.gather(trainer.global_step))) > 1:
            raise VoicegraftError(f"The ranks found different checkpoints in {self._run}. All nodes must share it.")
        self._saved_step, self._saved_at = trainer.global_step, time.monotonic()
        if trainer.is_global_zero:
            self._tidy(trainer.global_step)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if not batch.stamp.closes_step:
            return
        self._due = trainer.global_step % self._settings.checkpoint_every == 0 or bool(self._stop.reason)
        if not self._due and (minutes := self._settings.checkpoint_minutes):
            self._due = trainer.datamodule.ranks.gather(time.monotonic() - self._saved_at > 60 * minutes)[0]
        # A checkpoint should hold its step's validation, but a preempted job may not live to see it.
        if self._stop.reason or (self._due and not validation_follows(trainer)):
            self._save(trainer)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if not trainer.sanity_checking and (self._crown(trainer) or self._due):
            self._save(trainer)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if self._saved_step != trainer.global_step:
            self._save(trainer)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        if isinstance(exception, DataStop) and trainer.global_step:
            self.on_train_end(trainer, pl_module)
            if trainer.is_global_zero:
                say(f"Saved step {trainer.global_step}.")

    def _crown(self, trainer: Any) -> bool:
        data, name = trainer.datamodule, self._settings.best_metric
        if name not in trainer.callback_metrics:
            known = sorted(key for key in trainer.callback_metrics if key.startswith("val"))
            raise DataStop(f"Validation gave no {name}. Give --best_metric one of {known}, or usable data.val.")
        value = data.ranks.gather(float(trainer.callback_metrics[name]))[0]
        # Values are comparable only within one stage, on the same data.
        scope = [
            name,
            data.schedule.index_at(trainer.global_step - 1),
            *(s.fingerprint for s in data.val_shards.values()),
        ]
        sign = -1 if "accuracy" in name else 1
        if not sign * value < (sign * self._best["value"] if self._best.get("scope") == scope else float("inf")):
            return False
        self._best = {"scope": scope, "value": value, "step": trainer.global_step}
        return True

    def _save(self, trainer: Any) -> None:
        for logger in trainer.loggers if trainer.is_global_zero else []:
            getattr(logger.experiment, "flush", lambda: None)()  # so that a kill leaves no gap before this step
        trainer.save_checkpoint(checkpoint_path(self._run, trainer.global_step), weights_only=False)
        self._saved_step, self._saved_at = trainer.global_step, time.monotonic()
        if trainer.is_global_zero:
            self._tidy(trainer.global_step)

    def _tidy(self, now: int) -> None:
        if best := self._best and checkpoint_path(self._run, self._best["step"]):
            link = best.with_name(BEST_NAME + PARTIAL_SUFFIX)
            link.symlink_to(best.name)
            link.replace(best.with_name(BEST_NAME))
        # Any later file is one that could not be read, and must not count as one of the few that are kept.
        for step in [step for step in checkpoint_steps(self._run) if step <= now][self._settings.keep_checkpoints :]:
            if step != self._best.get("step"):
                checkpoint_path(self._run, step).unlink()

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        schedule = trainer.datamodule.schedule
        checkpoint[CHECKPOINT_KEY] = {
            "format_version": CHECKPOINT_FORMAT_VERSION,
            "model": pl_module.card(),
            "recipe": self._recipe,
            "stage_steps": dict(zip(schedule.names, schedule.lengths, strict=True)),
        }

    def state_dict(self) -> dict[str, Any]:
        return {"best": self._best}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._best = state_dict["best"]
