"""Fits a stock Trainer's loop to the data stream, and refuses by name what cannot work with it.

To Lightning, a run is one epoch of micro-batches. Every interval that a user gives counts optimizer steps.
"""

import os
from typing import Any, NoReturn, TypeVar

from lightning import Callback, Trainer
from lightning.pytorch.callbacks import (
    BatchSizeFinder,
    GradientAccumulationScheduler,
    LearningRateFinder,
    StochasticWeightAveraging,
    WeightAveraging,
)
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, SingleDeviceStrategy

from voicegraft.errors import VoicegraftError, require_range
from voicegraft.internals.lightning_private import validates_by_the_clock
from voicegraft.training.schedule import Stage, StageSource
from voicegraft.training.strategies import ShardingStrategy

T = TypeVar("T")
DEFAULT_STAGE_NAME = "train"
LIGHTNINGS_DEFAULT_EPOCHS = 1000
# Trainer options that count epochs or micro-batches, and what to use instead.
REPLACED_OPTIONS = {
    "accumulate_grad_batches": "data.rows_per_step and data.rows_per_batch",
    "max_epochs": "a stage's passes",
    "min_epochs": "a stage's passes",
    "min_steps": "a stage's steps",
    "limit_train_batches": "trainer.max_steps or trainer.overfit_batches",
    "check_val_every_n_epoch": "trainer.val_check_interval",
    "reload_dataloaders_every_n_epochs": "stages",
}
_REFUSED_CALLBACKS = {
    GradientAccumulationScheduler: "data.rows_per_step fixes the rows of a step, and the accumulation follows from it",
    BatchSizeFinder: "data.rows_per_step fixes the rows of a step. Raise data.rows_per_batch until memory is full",
    LearningRateFinder: "its trial would replace the stages' schedule. Try rates in short runs",
    StochasticWeightAveraging: "it counts epochs, and a run is one. Use WeightAveraging or EMAWeightAveraging",
}


def global_seed() -> int:
    """Returns what `seed_everything` was given, or 0."""
    return int(os.environ.get("PL_GLOBAL_SEED", 0))


def option(trainer: Trainer, name: str) -> Any:
    """Returns one of the Trainer's attributes that Lightning sets at run time, and so has no annotation for."""
    return getattr(trainer, name)


def callbacks_of(trainer: Trainer, kind: type[T]) -> list[T]:
    return [callback for callback in option(trainer, "callbacks") if isinstance(callback, kind)]


def is_trial(trainer: Trainer) -> bool:
    """Returns whether this is a `fast_dev_run`, which must leave nothing behind."""
    return bool(option(trainer, "fast_dev_run"))


def refuse_option(name: str, instead: str) -> NoReturn:
    raise VoicegraftError(f"trainer.{name} is not supported. Use {instead}.")


def stages_of(trainer: Trainer) -> dict[str, Stage]:
    """Returns the stages as they were given, or else one stage of `max_steps` steps or `max_epochs` passes."""
    sources = callbacks_of(trainer, StageSource)
    if len(sources) > 1:
        raise VoicegraftError("The Trainer has two StageSwitch callbacks. Give all the stages to one.")
    if sources:
        return sources[0].stages
    if trainer.max_steps >= 0:
        return {DEFAULT_STAGE_NAME: Stage(steps=trainer.max_steps)}
    if (trainer.max_epochs or 0) > 0:
        return {DEFAULT_STAGE_NAME: Stage(passes=trainer.max_epochs)}
    raise VoicegraftError("The run has no length. Give the Trainer max_steps, max_epochs or a StageSwitch.")


def require_supported(trainer: Trainer, is_fitting: bool) -> None:
    """Refuses strategies, precisions, callbacks and options that would give wrong results or could not resume."""
    _require_supported_strategy(trainer, is_fitting)
    if trainer.precision not in ("32-true", "bf16-mixed"):
        raise VoicegraftError(f"trainer.precision must be 32-true or bf16-mixed, not {trainer.precision}.")
    if isinstance(trainer.limit_val_batches, float) and 0 < trainer.limit_val_batches < 1:
        raise VoicegraftError("trainer.limit_val_batches must be a whole number: the batches are not known ahead.")
    if not is_fitting:
        return
    for callback in callbacks_of(trainer, Callback):
        name = type(callback).__name__
        for kind, reason in _REFUSED_CALLBACKS.items():
            if isinstance(callback, kind):
                raise VoicegraftError(f"{name} cannot be used: {reason}.")
        if isinstance(callback, WeightAveraging) and isinstance(trainer.strategy, ShardingStrategy):
            raise VoicegraftError(f"{name} needs whole weights on each rank. Use it with trainer.strategy ddp.")
    _require_supported_lengths(trainer)


def _require_supported_strategy(trainer: Trainer, is_fitting: bool) -> None:
    strategy = trainer.strategy
    if isinstance(strategy, ShardingStrategy):
        if not is_fitting:
            raise VoicegraftError(f"{type(strategy).__name__} only trains. To validate, use trainer.strategy ddp.")
    elif isinstance(strategy, DeepSpeedStrategy) or not isinstance(strategy, SingleDeviceStrategy | DDPStrategy):
        raise VoicegraftError(
            f"trainer.strategy {type(strategy).__name__} writes checkpoints that only it can read. Use "
            "voicegraft.training.zero2.Zero2 or voicegraft.training.strategies.FSDP2."
        )
    if hasattr(strategy.launcher, "get_extra_results"):  # it sends results back to a process that has no network
        raise VoicegraftError("trainer.strategy cannot spawn or fork its ranks. Use ddp, from a script.")


def _require_supported_lengths(trainer: Trainer) -> None:
    has_other_length = trainer.max_steps >= 0 or DEFAULT_STAGE_NAME not in stages_of(trainer)
    limits_batches = trainer.limit_train_batches != 1.0 or isinstance(trainer.limit_train_batches, int)
    is_set = {
        "max_epochs": has_other_length and trainer.max_epochs not in (None, -1, 1, LIGHTNINGS_DEFAULT_EPOCHS),
        "min_steps": trainer.min_steps,
        "min_epochs": trainer.min_epochs,
        "limit_train_batches": limits_batches and not (is_trial(trainer) or option(trainer, "overfit_batches")),
        "check_val_every_n_epoch": trainer.check_val_every_n_epoch not in (1, None),
        "reload_dataloaders_every_n_epochs": option(trainer, "reload_dataloaders_every_n_epochs"),
    }
    for name in filter(is_set.get, is_set):
        refuse_option(name, REPLACED_OPTIONS[name])
    if trainer.max_steps == 0:
        raise VoicegraftError("trainer.max_steps must be at least 1.")
    require_range("trainer.gradient_clip_val", trainer.gradient_clip_val)
    if option(trainer, "overfit_batches") and isinstance(option(trainer, "overfit_batches"), float):
        raise VoicegraftError("trainer.overfit_batches must be a whole number of optimizer steps.")
    if validates_by_the_clock(trainer) or not trainer.val_check_interval:
        raise VoicegraftError("trainer.val_check_interval must be a number of optimizer steps, or a share of the run.")


def count_in_steps(trainer: Trainer, accumulation: int, validates: bool) -> None:
    """Sets the accumulation that the stream needs, and turns the validation interval into micro-batches."""
    if trainer.accumulate_grad_batches not in (1, accumulation):
        refuse_option("accumulate_grad_batches", REPLACED_OPTIONS["accumulate_grad_batches"])
    if isinstance(trainer.val_check_interval, int) and trainer.accumulate_grad_batches != accumulation:
        trainer.val_check_interval *= accumulation
    elif isinstance(trainer.val_check_interval, int) and trainer.val_check_interval % accumulation:
        refuse_option("accumulate_grad_batches", REPLACED_OPTIONS["accumulate_grad_batches"])
    trainer.accumulate_grad_batches = accumulation
    trainer.limit_train_batches = 1.0  # `fast_dev_run` and `overfit_batches` set it in micro-batches
    if not validates:
        trainer.limit_val_batches = 0
    # With this, Lightning's callbacks act after each validation and not at the end of the only epoch.
    if trainer.limit_val_batches and (isinstance(trainer.val_check_interval, int) or trainer.val_check_interval != 1):
        trainer.check_val_every_n_epoch = None


def end_with_the_schedule(trainer: Trainer, total_steps: int) -> None:
    """Makes the run one epoch that ends with its last stage, or at `max_steps` if that comes first."""
    limit = trainer.max_steps
    trainer.fit_loop.epoch_loop.max_steps = total_steps if limit < 0 else min(limit, total_steps)
    trainer.fit_loop.max_epochs = 1
    if isinstance(share := trainer.val_check_interval, float) and share < 1:
        trainer.val_check_interval = max(1, int(share * total_steps)) * trainer.accumulate_grad_batches


def validation_follows(trainer: Trainer) -> bool:
    """Returns whether an unbroken run validates after the step that just ended."""
    batches = trainer.global_step * trainer.accumulate_grad_batches
    is_last = trainer.global_step == option(trainer, "datamodule").schedule.total_steps
    return trainer.enable_validation and (is_last or batches % (trainer.val_check_batch or 1) == 0)
