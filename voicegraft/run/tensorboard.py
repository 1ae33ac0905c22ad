"""One TensorBoard run for all the jobs of a training run."""

from argparse import Namespace
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.utilities import rank_zero_only
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from torch.utils.tensorboard.summary import hparams

HPARAMS_METRICS = ("train/loss", "val/loss", "val/speech_wer")


class RunLogger(TensorBoardLogger):
    """Writes into one folder, with the recipe in the HParams tab beside the run's own losses."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder, name="", version="", default_hp_metric=False)

    @rank_zero_only
    def continue_from(self, step: int) -> None:
        """Makes TensorBoard forget what an earlier job logged after that step."""
        start = Event(session_log=SessionLog(status=SessionLog.START))
        self.experiment.file_writer.add_event(start, step=step + 1 if step else 0)

    @rank_zero_only
    def log_hyperparams(self, params: dict[str, Any] | Namespace, metrics: Any = None, step: Any = None) -> None:
        # Lightning's own shows nothing without a value for each metric, which it would add to the curves.
        settings = _flattened(vars(params) if isinstance(params, Namespace) else params)
        for summary in hparams(settings, dict.fromkeys(HPARAMS_METRICS, 0.0)):
            self.experiment.file_writer.add_summary(summary)

    def save(self) -> None:
        """Writes no `hparams.yaml`, which only the first job's settings would reach."""


def _flattened(settings: dict[str, Any], prefix: str = "") -> dict[str, str | float | bool]:
    flat: dict[str, str | float | bool] = {}
    for key, value in settings.items():
        if isinstance(value, dict) and value:
            flat |= _flattened(value, prefix if key == "init_args" else f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value if isinstance(value, str | int | float) else str(value)
    return flat
