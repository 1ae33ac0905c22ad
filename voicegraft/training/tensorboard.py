"""One TensorBoard run for all the jobs of a training run, counted in optimizer steps."""

from collections.abc import Mapping
from pathlib import Path

from lightning import Trainer
from lightning.pytorch.loggers import TensorBoardLogger
from torch.utils.tensorboard import SummaryWriter


class RunLogger(TensorBoardLogger):
    trainer: Trainer

    def __init__(self, folder: Path) -> None:
        super().__init__(folder, name="", version="", default_hp_metric=False)

    def continue_from(self, trainer: Trainer, step: int) -> None:
        """TensorBoard then forgets what an earlier job logged after that step."""
        self.trainer = trainer
        self._kwargs["purge_step"] = step + 1 if step else 0

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        # Lightning's own count lags the optimizer's by one, which would give callbacks' values another step unit.
        super().log_metrics(
            {name: value for name, value in metrics.items() if name != "epoch"}, self.trainer.global_step
        )


def summary_writer(trainer: Trainer) -> SummaryWriter | None:
    """None on every rank but the first."""
    loggers = [logger for logger in trainer.loggers if isinstance(logger, RunLogger)]
    return loggers[0].experiment if loggers and trainer.is_global_zero else None


def verbatim(text: str) -> str:
    """TensorBoard renders Markdown; an indented block stays text."""
    return "\n".join(f"    {line}" for line in text.splitlines())
