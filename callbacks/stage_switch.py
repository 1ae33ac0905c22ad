"""Gives a run its stages, and opens each one."""

import math
from collections.abc import Mapping

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping

from voicegraft.callbacks.base import speech_module
from voicegraft.console import say
from voicegraft.datamodules import Batch
from voicegraft.training.schedule import Stage, StageSource
from voicegraft.training.trainer_settings import callbacks_of


class StageSwitch(Callback, StageSource):
    """Holds the stages, from which the module takes its rates and frozen parts, and the stream its mix.

    Any callback may define `on_stage_start(trainer, pl_module, name, stage)`. A stage opens within its first step, so
    in the history that a run keeps, the hook runs once for each stage.
    """

    def __init__(self, stages: Mapping[str, Stage]) -> None:
        """
        Args:
            stages: By name, in order.
        """
        self.stages = dict(stages)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Batch, batch_idx: int) -> None:
        module = speech_module(pl_module)
        schedule = module.data.schedule
        if not (batch.stamp and batch.stamp.opens_step and trainer.global_step in schedule.starts):
            return
        index = schedule.index_at(trainer.global_step)
        name = schedule.names[index]
        stage = schedule.stages[index]
        if trainer.is_global_zero:
            say(f"Stage {index + 1} of {len(schedule.names)}, {name}: {schedule.lengths[index]} steps.")
        if stage.reset_optimizer:
            module.strategy.reset_optimizer()
        for callback in callbacks_of(trainer, Callback):
            if isinstance(callback, EarlyStopping):
                _restart_patience(callback)
            if hook := getattr(callback, "on_stage_start", None):
                hook(trainer, module, name, stage)


def _restart_patience(stopper: EarlyStopping) -> None:
    """A stage may begin with a harder task or with merged weights, and is no failure for that."""
    stopper.wait_count = 0
    stopper.best_score = torch.tensor(math.inf if stopper.mode == "min" else -math.inf)
