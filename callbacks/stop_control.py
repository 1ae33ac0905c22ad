"""Turns a signal or a time limit on any one rank into an orderly stop of all."""

import math
import signal
import threading
import time
from datetime import timedelta
from types import FrameType
from typing import Any

from lightning import LightningModule, Trainer
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.callbacks import Timer

from voicegraft.callbacks.base import StepCallback
from voicegraft.datamodules import Batch
from voicegraft.errors import VoicegraftError
from voicegraft.internals.lightning_private import leave_signals_alone
from voicegraft.lightning_modules import SpeechModule
from voicegraft.training.trainer_settings import validation_follows

SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)


class StopControl(StepCallback):
    """Stops all ranks after the step in which one gets SIGTERM, SIGUSR1 or Ctrl-C, or in which the time runs out."""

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
        self._received: str | None = None
        self._earlier_handlers: dict[signal.Signals, Any] = {}
        self.reason: str | None = None  # set on all ranks at once

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._received = None
        self.reason = None
        if stage == "fit" and threading.current_thread() is threading.main_thread():
            leave_signals_alone(trainer)
            self._earlier_handlers = {number: signal.signal(number, self._note) for number in SIGNALS}

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        while self._earlier_handlers:
            signal.signal(*self._earlier_handlers.popitem())

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.teardown(trainer, pl_module, "fit")

    def _note(self, number: int, frame: FrameType | None) -> None:
        self._received = signal.Signals(number).name
        if number == signal.SIGINT:  # a second Ctrl-C does not wait for the step to end
            signal.signal(signal.SIGINT, signal.default_int_handler)

    def on_step_end(self, trainer: Trainer, module: SpeechModule, batch: Batch) -> None:
        own = self._received or ("trainer.max_time" if time.monotonic() > self._deadline else None)
        self.reason = next(filter(None, module.data.ranks.gather(own)), None)
        if self.reason:
            if not validation_follows(trainer):
                trainer.limit_val_batches = 0  # Lightning would validate on stopping, and might find a new best
            trainer.should_stop = True
