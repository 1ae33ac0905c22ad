"""Ends a job that has stopped making progress, so that it does not hold its nodes."""

import faulthandler
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from lightning import Callback, LightningModule, Trainer

from voicegraft.console import say
from voicegraft.errors import PASSING_FAULT_STATUS, require_positive, require_range

LONGEST_MINUTES = 10**6  # the ranks' timeouts follow from the limit, and must fit their libraries' integers


class Watchdog(Callback):
    """Ends the process, with its stack, when no batch or checkpoint has begun or finished for some minutes."""

    def __init__(self, minutes: float = 30.0, on_hang: Callable[[int, str], None] | None = None) -> None:
        """
        Args:
            minutes: The limit.
            on_hang: Called with the step and the reason before the process ends.
        """
        require_positive("--hang_minutes", minutes)
        require_range("--hang_minutes", minutes, most=LONGEST_MINUTES)
        self._limit = 60 * minutes
        self._on_hang = on_hang
        self._stopped = threading.Event()
        self._beat()

    def _beat(self, *hook_arguments: Any, **hook_options: Any) -> None:
        self._last_progress = time.monotonic()

    on_train_start = on_train_batch_start = on_train_batch_end = on_validation_batch_end = on_save_checkpoint = _beat

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._beat()
        self._stopped.clear()
        threading.Thread(target=self._watch, args=(trainer,), daemon=True, name="watchdog").start()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._stopped.set()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._stopped.set()

    def _watch(self, trainer: Trainer) -> None:
        while not self._stopped.wait(min(self._limit / 10, 5)):
            if time.monotonic() - self._last_progress > self._limit:
                self._end_job(trainer)

    def _end_job(self, trainer: Trainer) -> None:
        reason = (
            f"Rank {trainer.global_rank} has made no progress for {self._limit:.0f} s after step "
            f"{trainer.global_step}: it or another rank hangs. The same command continues the run; "
            "raise --hang_minutes if steps really take this long."
        )
        try:
            say(f"{reason} This rank was at:")
            faulthandler.dump_traceback(sys.stderr)
            if self._on_hang:
                self._on_hang(trainer.global_step, reason)
            if trainer.strategy.launcher:
                trainer.strategy.launcher.kill(signal.SIGKILL)
        finally:
            os._exit(PASSING_FAULT_STATUS)  # the main thread is stuck, so nothing gentler would end the process
