"""A callback that acts on whole optimizer steps."""

from typing import Any

from lightning import Callback, LightningModule, Trainer

from voicegraft.datamodules import Batch
from voicegraft.lightning_modules import SpeechModule


def speech_module(pl_module: LightningModule) -> SpeechModule:
    """Returns the module of a hook's arguments with its type."""
    assert isinstance(pl_module, SpeechModule), "This callback needs one of voicegraft's LightningModules."
    return pl_module


class StepCallback(Callback):
    """Lightning's batch hooks run for each micro-batch. Subclasses of this override `on_step_end` instead."""

    def on_step_end(self, trainer: Trainer, module: SpeechModule, batch: Batch) -> None:
        """Runs on every rank after each optimizer step. `batch` is the step's last."""

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Batch, batch_idx: int
    ) -> None:
        if batch.stamp and batch.stamp.closes_step:
            self.on_step_end(trainer, speech_module(pl_module), batch)
