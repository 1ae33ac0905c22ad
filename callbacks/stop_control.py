"""Turns a signal or a time limit on any one rank into an orderly stop of all."""

import signal
import time
from datetime import timedelta
from types import FrameType
from typing import Any

from lightning import Callback
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.callbacks import Timer

from voicegraft.errors import VoicegraftError

SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)


def validation_follows(trainer: Any) -> bool:
    """Whether the step that just ended is one that an unbroken run validates after."""
    due = trainer.global_step * trainer.accumulate_grad_batches % trainer.val_check_interval == 0
    return trainer.enable_validation and (due or trainer.global_step == trainer.datamodule.schedule.total_steps)


class StopControl(Callback):
    def __init__(self, max_time: str | timedelta | dict[str, int] | None = None) -> None:
        """`max_time` counts for this job alone, so that a requeued job gets it afresh."""
        try:
            seconds = Timer(max_time).time_remaining()
        except (MisconfigurationException, TypeError) as error:
            raise VoicegraftError(f"trainer.max_time must look like DD:HH:MM:SS, not {max_time}.") from error
        self._deadline = time.monotonic() + (float("inf") if seconds is None else seconds)
        self._received: str | None = None
        self._handlers: dict[signal.Signals, Any] = {}
        self.reason: str | None = None  # set on all ranks at once

    def catch_signals(self) -> None:
        self._handlers = {number: signal.signal(number, self._note) for number in SIGNALS}

    def release_signals(self) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def _note(self, number: int, frame: FrameType | None) -> None:
        self._received = signal.Signals(number).name
        if number == signal.SIGINT:  # a second Ctrl-C does not wait for the step to end
            signal.signal(signal.SIGINT, signal.default_int_handler)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if not batch.stamp.closes_step:
            return
        own = self._received or ("trainer.max_time" if time.monotonic() > self._deadline else None)
        self.reason = next(filter(None, trainer.datamodule.ranks.gather(own)), None)
        if self.reason:
            if not validation_follows(trainer):
                trainer.limit_val_batches = 0  # Lightning would validate on stopping, and might crown a new best
            trainer.should_stop = True
