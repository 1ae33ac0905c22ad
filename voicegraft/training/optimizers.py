"""The optimizer that a recipe names, and the scheduler that makes it follow the stages."""

import inspect
import sys
from collections.abc import Iterable
from functools import partial
from typing import Any

from lightning import Trainer
from lightning.pytorch.strategies import DeepSpeedStrategy
from torch import nn
from torch.optim import LBFGS, Adam, Optimizer, SparseAdam
from torch.optim.lr_scheduler import LambdaLR

from voicegraft.component import Spec, resolve_class
from voicegraft.errors import VoicegraftError
from voicegraft.training.checkpoint_files import NETWORK_PREFIX
from voicegraft.training.muon import MuonAdamW
from voicegraft.training.schedule import Schedule

DEFAULT_OPTIMIZER = "torch.optim.AdamW"
DEFAULT_ARGUMENTS = {"weight_decay": 0.01, "betas": [0.9, 0.95], "eps": 1e-8}


def optimizer_spec(settings: dict[str, Any] | None) -> Spec:
    """Returns `model.optimizer` as a class path and arguments. Without a class path the settings are AdamW's."""
    settings = dict(settings or {})
    path = settings.pop("class_path", None)
    arguments = (settings.pop("init_args", None) or {}) | settings
    if "lr" in arguments:
        raise VoicegraftError("model.optimizer takes no lr. Give the rate as each stage's lr.")
    if path is None:
        return {"class_path": DEFAULT_OPTIMIZER, "init_args": DEFAULT_ARGUMENTS | arguments}
    return {"class_path": path, "init_args": arguments}


def part_of(name: str) -> str:
    """Returns the part that a weight belongs to: the network's attribute, or the module's, under which it lies."""
    return name.removeprefix(NETWORK_PREFIX).partition(".")[0]


def new_optimizer(spec: Spec, weights: Iterable[tuple[str, nn.Parameter]]) -> Optimizer:
    """Makes one group for each part's matrices, and one without weight decay for its vectors."""
    cls: Any = resolve_class(spec["class_path"], Optimizer)
    if issubclass(cls, LBFGS | SparseAdam):
        raise VoicegraftError(f"model.optimizer {cls.__name__} cannot be used: a step has one dense gradient.")
    takes_names = issubclass(cls, MuonAdamW)
    groups: dict[str, dict[str, Any]] = {}
    for name, weight in weights:
        part = part_of(name)
        is_vector = weight.ndim <= 1
        label = f"{part}_vectors" if is_vector else part
        if label not in groups:
            groups[label] = {"name": label, "part": part, "params": []}
            if is_vector and "weight_decay" in inspect.signature(cls).parameters:
                groups[label]["weight_decay"] = 0.0
        groups[label]["params"].append((name.removeprefix(NETWORK_PREFIX), weight) if takes_names else weight)
    arguments = {key: tuple(value) if isinstance(value, list) else value for key, value in spec["init_args"].items()}
    if issubclass(cls, Adam) and "foreach" not in arguments:
        arguments.setdefault("fused", True)
    try:
        return cls(list(groups.values()), lr=1.0, **arguments)
    except (TypeError, ValueError) as error:
        raise VoicegraftError(f"model.optimizer: {error}.") from error


class StageLR(LambdaLR):
    """Gives each group the schedule's rate for its part. It saves nothing, since the rates follow from the step."""

    def __init__(self, optimizer: Optimizer, schedule: Schedule, first_step: int) -> None:
        def rate(part: str | None, steps_taken: int) -> float:
            return schedule.learning_rate(first_step + steps_taken, part)

        if len({group["lr"] for group in optimizer.param_groups}) > 1:
            raise VoicegraftError(
                'The stages would replace the rates that the optimizer\'s groups have. Give each group a "part" '
                "instead, and the stages an lr_scale for it."
            )
        for group in optimizer.param_groups:
            group["initial_lr"] = 1.0  # which LambdaLR multiplies by the function's value
        super().__init__(optimizer, [partial(rate, group.get("part")) for group in optimizer.param_groups])

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        pass


def require_usable_optimizer(trainer: Trainer, optimizer: Optimizer, schedule: Schedule) -> bool:
    """Refuses what `configure_optimizers` gave if a setting could not take effect with it.

    Returns whether the stages set the rates. A scheduler's `frequency` is made to count optimizer steps.
    """
    if len(trainer.optimizers) != 1 or not trainer.lightning_module.automatic_optimization:
        raise VoicegraftError("`configure_optimizers` must give one optimizer, for automatic optimization.")
    for config in trainer.lr_scheduler_configs:
        if config.reduce_on_plateau:
            if not trainer.enable_validation:
                raise VoicegraftError("ReduceLROnPlateau acts after each validation, and this run has none.")
            config.frequency = sys.maxsize  # so that Lightning leaves it to `step_on_plateau`
        elif config.interval != "step":
            raise VoicegraftError(
                f"{type(config.scheduler).__name__} would never act, since a run is one epoch. "
                'Give it "interval": "step" in `configure_optimizers`.'
            )
        else:
            config.frequency *= trainer.accumulate_grad_batches
    follows_stages = any(isinstance(config.scheduler, StageLR) for config in trainer.lr_scheduler_configs)
    scheduled_parts = {group.get("part") for group in optimizer.param_groups} if follows_stages else set()
    optimized = {name for name, weight in trainer.lightning_module.named_parameters() if weight.requires_grad}
    for name, stage in zip(schedule.names, schedule.stages, strict=True):
        if idle := stage.lr_scale.keys() - scheduled_parts:
            raise VoicegraftError(
                f"stages.{name}.lr_scale.{min(idle)} cannot take effect: that part never trains, or "
                "`configure_optimizers` sets its rate."
            )
        held_by_rate = {*stage.frozen} & set(map(part_of, optimized))
        if isinstance(trainer.strategy, DeepSpeedStrategy) and held_by_rate - scheduled_parts:
            raise VoicegraftError(f"stages.{name}.frozen cannot be used under zero2 with an optimizer of your own.")
    return follows_stages


def step_on_plateau(trainer: Trainer) -> None:
    """Shows a validation's result to each `ReduceLROnPlateau`. Lightning would do so only as the one epoch ends."""
    for config in trainer.lr_scheduler_configs:
        if config.reduce_on_plateau:
            if config.monitor not in trainer.callback_metrics:
                raise VoicegraftError(f"ReduceLROnPlateau monitors {config.monitor}, which nothing has logged.")
            values = trainer.callback_metrics
            config.scheduler.step(trainer.strategy.broadcast(float(values[config.monitor])))  # type: ignore[arg-type]
