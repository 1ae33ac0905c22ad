"""Progress as plain lines, which read as well in a scheduler's log as on a terminal."""

import time
from datetime import timedelta

from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar

from voicegraft.callbacks.base import StepCallback
from voicegraft.console import LOG_LINE_SECONDS, say
from voicegraft.datamodules import Batch
from voicegraft.lightning_modules import SpeechModule


class ProgressLines(StepCallback, ProgressBar):
    """Prints the step, stage, loss, pace and time left now and then, and the result of each validation."""

    def __init__(self) -> None:
        super().__init__()
        self._is_enabled = True

    def disable(self) -> None:
        self._is_enabled = False

    def enable(self) -> None:
        self._is_enabled = True

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._first_step = trainer.global_step
        self._start_time = time.perf_counter()
        self._line_step = self._first_step
        self._line_time = self._start_time

    def on_step_end(self, trainer: Trainer, module: SpeechModule, batch: Batch) -> None:
        step = trainer.global_step
        now = time.perf_counter()
        is_due = now - self._line_time >= LOG_LINE_SECONDS or step in (self._first_step + 1, trainer.max_steps)
        if not (self._is_enabled and is_due):
            return
        schedule = module.data.schedule
        pace = (now - self._line_time) / (step - self._line_step)
        # The estimate uses this job's mean pace, which includes validation and saving.
        left = (trainer.max_steps - step) * (now - self._start_time) / (step - self._first_step)
        say(
            f"step {step}/{schedule.total_steps}  {schedule.name_at(step - 1)}  "
            f"loss {module.step_metrics['train/loss']:.3f}  {pace:.2f} s a step  {timedelta(seconds=round(left))} left"
        )
        self._line_step = step
        self._line_time = now

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        metrics = trainer.callback_metrics
        if self._is_enabled and "val/loss" in metrics:
            judged = f"  speech WER {metrics['val/speech_wer']:.3f}" if "val/speech_wer" in metrics else ""
            say(f"step {trainer.global_step}  validation loss {metrics['val/loss']:.3f}{judged}")
