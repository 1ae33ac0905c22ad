"""Carries out the schedule."""

from typing import Any

from lightning import Callback

from voicegraft.console import say


class StageSwitch(Callback):
    """Sets the learning rate and opens each stage. The stream reads the same schedule for its mix and block sizes.

    Any callback may define `on_stage_start(trainer, pl_module, name, stage)`. Checkpoints fall between steps and
    a stage opens within its first step, so in the history that a run keeps, the hook runs once for each stage.
    """

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if not batch.stamp.opens_step:
            return
        schedule, step = trainer.datamodule.schedule, trainer.global_step
        pl_module.strategy.set_learning_rate(schedule.learning_rate(step))
        index = schedule.index_at(step)
        if step != schedule.starts[index]:
            return
        name, stage = schedule.names[index], schedule.stages[index]
        if trainer.is_global_zero:
            say(f"Stage {index + 1} of {len(schedule.names)}, {name}: {schedule.lengths[index]} steps.")
        if stage.reset_optimizer:
            pl_module.strategy.reset_optimizer()
        for callback in trainer.callbacks:
            if hook := getattr(callback, "on_stage_start", None):
                hook(trainer, pl_module, name, stage)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if trainer.global_step == trainer.datamodule.schedule.total_steps:
            trainer.should_stop = True  # which also makes Lightning validate the final weights
