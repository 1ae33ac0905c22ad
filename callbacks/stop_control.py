"""Turns a signal or a time limit on any one rank into an orderly stop of all."""

import math
import signal
import time
from contextlib import ExitStack
from datetime import timedelta

from lightning import LightningModule, Trainer
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.callbacks import Timer, WeightAveraging

from voicegraft import signals
from voicegraft.callbacks.base import StepCallback, speech_module
from voicegraft.datamodules import Batch
from voicegraft.datamodules.datamodule import DataStop
from voicegraft.errors import VoicegraftError
from voicegraft.internals.lightning_private import leave_signals_alone
from voicegraft.lightning_modules import SpeechModule
from voicegraft.training.trainer_settings import callbacks_of, validation_follows

OUT_OF_TIME = signal.NSIG  # ranks agree on a signal's number, and this is none


class ValidationCut(DataStop):
    """Ends a job in the middle of a validation, for which Lightning has no orderly way. `Run.fit` catches it."""


class StopControl(StepCallback):
    """Stops all ranks once one gets SIGTERM, SIGUSR1 or Ctrl-C, or the time runs out.

    A signal is heeded before the first step, and after each step, validation batch and checkpoint. A validation that
    was due is left to the job that continues the run.
    """

    def __init__(self, max_time: str | timedelta | dict[str, int] | None = None) -> None:
        """
        Args:
            max_time: As the Trainer's, but for this job alone, so that a requeued job gets it afresh.
        """
        try:
            seconds = Timer(max_time).time_remaining()
        except (MisconfigurationException, TypeError) as error:
            raise VoicegraftError(f"trainer.max_time must look like DD:HH:MM:SS, not {max_time}.") from error
        self._deadline = time.monotonic() + (math.inf if seconds is None else seconds)
        self._listening = ExitStack()
        self.reason: str | None = None  # set on all ranks at once

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.reason = None
        if stage == "fit":
            leave_signals_alone(trainer)
            self._listening.enter_context(signals.noted([*signals.FROM_SCHEDULERS, signal.SIGINT]))

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._listening.close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._listening.close()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.check(trainer)

    def on_step_end(self, trainer: Trainer, module: SpeechModule, batch: Batch) -> None:
        is_due = validation_follows(trainer)
        if self.check(trainer, is_out_of_time=time.monotonic() > self._deadline):
            module.owes_validation = is_due and not _is_last_step(trainer)

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Batch, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        # Weight averaging has swapped out the weights that training goes on from, so they could not be saved now.
        if _validates_a_step(trainer) and not callbacks_of(trainer, WeightAveraging) and self.check(trainer):
            speech_module(pl_module).owes_validation = True
            raise ValidationCut(f"Stopped in the validation of step {trainer.global_step}, for {self.reason}.")

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if _validates_a_step(trainer):
            self.check(trainer)

    def check(self, trainer: Trainer, is_out_of_time: bool = False) -> bool:
        """Stops the Trainer if any rank has cause to, and returns whether it is stopping. Call it on all ranks."""
        own = signals.received() or (OUT_OF_TIME if is_out_of_time else 0)
        if cause := speech_module(trainer.lightning_module).data.ranks.largest(int(own)):
            self.reason = "trainer.max_time" if cause == OUT_OF_TIME else signal.Signals(cause).name
            trainer.should_stop = True
            if not (_is_last_step(trainer) and validation_follows(trainer)):
                trainer.limit_val_batches = 0  # Lightning would validate on stopping, and might find a new best
        return bool(cause)


def _is_last_step(trainer: Trainer) -> bool:
    """No later job could make up for this step's validation, since it would have no step to take."""
    return trainer.global_step == trainer.max_steps


def _validates_a_step(trainer: Trainer) -> bool:
    return trainer.state.fn == "fit" and not trainer.sanity_checking and not _is_last_step(trainer)
