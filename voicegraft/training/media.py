"""Sound, text and figures for the loggers that can show them: TensorBoard and Weights & Biases."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from lightning import Trainer
from lightning.pytorch.loggers import TensorBoardLogger, WandbLogger
from torch.utils.tensorboard import SummaryWriter

from voicegraft.audio import Audio

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def log_audio(trainer: Trainer, name: str, audio: Audio) -> None:
    samples = audio.samples.clamp(-1, 1)
    for writer in _summary_writers(trainer):
        writer.add_audio(name, samples, trainer.global_step, audio.rate)
    for logger in _wandb_loggers(trainer):
        logger.log_audio(name, [samples.numpy()], trainer.global_step, sample_rate=[audio.rate])


def log_text(trainer: Trainer, name: str, text: str) -> None:
    for writer in _summary_writers(trainer):
        # TensorBoard renders Markdown, in which an indented block stays text.
        writer.add_text(name, "\n".join(f"    {line}" for line in text.splitlines()), trainer.global_step)
    for logger in _wandb_loggers(trainer):
        logger.log_text(name, columns=["text"], data=[[text]], step=trainer.global_step)


def log_figure(trainer: Trainer, name: str, figure: "Figure") -> None:
    for writer in _summary_writers(trainer):
        writer.add_figure(name, figure, trainer.global_step)
    for logger in _wandb_loggers(trainer):
        logger.log_image(name, [figure], trainer.global_step)


def flush(trainer: Trainer) -> None:
    """Writes out what TensorBoard still holds in memory."""
    for writer in _summary_writers(trainer):
        writer.flush()


def _summary_writers(trainer: Trainer) -> Iterator[SummaryWriter]:
    loggers = trainer.loggers if trainer.is_global_zero else []
    return (logger.experiment for logger in loggers if isinstance(logger, TensorBoardLogger))


def _wandb_loggers(trainer: Trainer) -> Iterator[WandbLogger]:
    loggers = trainer.loggers if trainer.is_global_zero else []
    return (logger for logger in loggers if isinstance(logger, WandbLogger))
