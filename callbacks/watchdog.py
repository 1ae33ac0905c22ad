"""Ends a job that has stopped making progress, so that it does not hold its nodes."""

import faulthandler
import os
import sys
import threading
import time
from datetime import timedelta
from typing import Any

from lightning import Callback

from voicegraft.console import say
from voicegraft.datamodules.loaders import end_workers
from voicegraft.training.run_folder import RunFolder


class Watchdog(Callback):
    def __init__(self, limit: timedelta, folder: RunFolder) -> None:
        self._limit, self._folder = limit.total_seconds(), folder
        self._stopped = threading.Event()
        self._beat()

    def _beat(self, *hook_arguments: Any, **hook_options: Any) -> None:
        self._last_progress = time.monotonic()

    on_train_start = on_train_batch_start = on_train_batch_end = on_validation_batch_end = on_save_checkpoint = _beat

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        self._beat()
        threading.Thread(target=self._watch, args=(trainer,), daemon=True, name="watchdog").start()

    def stop(self) -> None:
        self._stopped.set()

    def _watch(self, trainer: Any) -> None:
        while not self._stopped.wait(min(self._limit / 10, 5)):
            if time.monotonic() - self._last_progress > self._limit:
                self._end_job(trainer)

    def _end_job(self, trainer: Any) -> None:
        reason = (
            f"Rank {trainer.global_rank} has made no progress for {self._limit:.0f} s after step "
            f"{trainer.global_step}: it or another rank hangs. The same command continues the run; "
            "raise --hang_minutes if steps really take this long."
        )
        try:
            say(f"{reason} This rank was at:")
            faulthandler.dump_traceback(sys.stderr)
            self._folder.set_state("failed", trainer.global_step, reason)
            end_workers()
            for rank in getattr(trainer.strategy.launcher, "procs", []):
                rank.kill()
        finally:
            os._exit(1)  # the main thread is stuck, so nothing gentler would end the process
