"""Scalars for TensorBoard, and progress for the terminal."""

import resource
import sys
import time
from typing import Any

import torch
from lightning import Callback

from voicegraft.console import LOG_LINE_SECONDS, say
from voicegraft.datamodules.batch import StepContents
from voicegraft.training.tensorboard import summary_writer, verbatim


class Monitor(Callback):
    """Losses are those of the logged step alone, so a resume changes none. Rates cover the time since the last log."""

    def __init__(self, show_progress: bool = True) -> None:
        self._show_progress = show_progress

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._window, self._window_start = StepContents(), time.perf_counter()
        self._line_step, self._line_time = trainer.global_step, time.perf_counter()
        self._damage_logged = set(trainer.datamodule.damaged)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if not batch.stamp.closes_step:
            return
        self._window += batch.stamp.contents
        data, step = trainer.datamodule, trainer.global_step
        if (fresh := data.damaged - self._damage_logged) and (writer := summary_writer(trainer)):
            writer.add_text("data/damaged", verbatim("\n".join(sorted(fresh))), step)
            self._damage_logged |= fresh
        if step % trainer.log_every_n_steps == 0 or step == data.schedule.total_steps:
            metrics = pl_module.step_metrics | self._schedule_and_data(data, step) | self._throughput(trainer)
            for logger in trainer.loggers:
                logger.log_metrics(metrics, step)
        if self._show_progress and trainer.is_global_zero:
            self._progress(trainer, pl_module.step_metrics["train/loss"])

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if self._show_progress and trainer.is_global_zero and "val/loss" in trainer.callback_metrics:
            metrics = trainer.callback_metrics
            judged = f"  speech WER {metrics['val/speech_wer']:.3f}" if "val/speech_wer" in metrics else ""
            say(f"step {trainer.global_step}  validation loss {metrics['val/loss']:.3f}{judged}")

    def _schedule_and_data(self, data: Any, step: int) -> dict[str, float]:
        drawn = data.stage_seconds
        return {
            "schedule/learning_rate": data.schedule.learning_rate(step - 1),
            "schedule/stage": data.schedule.index_at(step - 1) + 1,
            "data/dropped_samples": data.dropped.total(),
            "data/damaged_samples": len(data.damaged),
            **{f"mix/{source}": drawn[source] / drawn.total() for source in data.train},
        }

    def _throughput(self, trainer: Any) -> dict[str, float]:
        window, elapsed = self._window, time.perf_counter() - self._window_start
        self._window, self._window_start = StepContents(), time.perf_counter()
        if trainer.strategy.root_device.type == "cuda":
            peak = torch.cuda.max_memory_allocated()
        else:
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        return {
            "throughput/tokens_per_second": window.term_counts.total() / elapsed,
            "throughput/audio_seconds_per_second": window.audio_seconds / elapsed,
            "throughput/packing_fill": window.fill / window.rows,
            "throughput/data_wait_share": window.waited / trainer.world_size / elapsed,
            "throughput/peak_memory_gigabytes": max(trainer.datamodule.ranks.gather(peak)) / 1e9,
        }

    def _progress(self, trainer: Any, loss: float) -> None:
        step, elapsed = trainer.global_step, time.perf_counter() - self._line_time
        if elapsed < LOG_LINE_SECONDS and step not in (1, trainer.max_steps):
            return
        schedule, pace = trainer.datamodule.schedule, elapsed / (step - self._line_step)
        stage = schedule.names[schedule.index_at(step - 1)]
        say(f"step {step}/{schedule.total_steps}  {stage}  loss {loss:.3f}  {pace:.2f} s a step")
        self._line_step, self._line_time = step, time.perf_counter()
