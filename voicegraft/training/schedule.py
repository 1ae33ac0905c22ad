"""The stages of a run, as one immutable schedule that the data stream and the optimizer both follow."""

import math
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from typing import Literal

from voicegraft.errors import VoicegraftError, require_positive, require_range


@dataclass(frozen=True, kw_only=True)
class Stage:
    """A stretch of training with its own learning rate, data mix and frozen parts.

    Args:
        steps: The length in optimizer steps.
        passes: The length in passes over the usable data, where `steps` is not given. It is resolved to steps once.
        lr: The peak learning rate.
        final_lr: Where the decay ends.
        decay: The shape of the decay.
        warmup: The share of the stage in which the rate rises from zero.
        lr_scale: A factor on the rate, by part of the network.
        frozen: The parts of the network that do not train in this stage.
        block_sizes: For PRIME-Speech, the weight of each number of speech tokens a step. Defaults to the stage
            before's, and to 1 in the first.
        weights: Source weights that replace the sources' own in this stage.
        reset_optimizer: Whether the optimizer's state, such as Adam's moments, starts afresh with this stage.
    """

    steps: int | None = None
    passes: float | None = None
    lr: float = 1e-4
    final_lr: float = 0.0
    decay: Literal["linear", "cosine", "constant"] = "linear"
    warmup: float = 0.02
    lr_scale: dict[str, float] = field(default_factory=dict)
    frozen: list[str] = field(default_factory=list)
    block_sizes: dict[int, float] = field(default_factory=dict)
    weights: dict[str, float] = field(default_factory=dict)
    reset_optimizer: bool = True

    @property
    def block_size_weights(self) -> dict[int, float]:
        """The block sizes that are drawn, in a fixed order with the heaviest first."""
        ordered = sorted((self.block_sizes or {1: 1.0}).items(), key=lambda item: (-item[1], -item[0]))
        return {size: weight for size, weight in ordered if weight > 0}

    def validate(self, name: str) -> None:
        """Refuses a setting that is out of range, by its key in a recipe."""
        key = f"stages.{name}"
        if (self.steps is None) == (self.passes is None):
            raise VoicegraftError(f"{key} needs either steps or passes. Set the other one to null.")
        require_range(f"{key}.steps", self.steps, least=1)
        require_positive(f"{key}.passes", self.passes)
        require_range(f"{key}.lr", self.lr)
        require_range(f"{key}.final_lr", self.final_lr)
        require_range(f"{key}.warmup, a share of the stage,", self.warmup, most=1)
        for setting in ("lr_scale", "block_sizes", "weights"):
            for entry, value in getattr(self, setting).items():
                require_range(f"{key}.{setting}.{entry}", value)
        if self.decay not in ("linear", "cosine", "constant"):
            raise VoicegraftError(f"{key}.decay must be linear, cosine or constant.")
        if not self.block_size_weights:
            raise VoicegraftError(f"{key}.block_sizes needs a weight above 0.")


class StageSource:
    """The callback that gives a run its stages. The LightningModule looks for it among the Trainer's."""

    stages: dict[str, Stage]


def with_inherited_block_sizes(stages: Mapping[str, Stage]) -> dict[str, Stage]:
    """Gives each stage that names no block sizes those of the stage before it."""
    resolved = {}
    block_sizes: dict[int, float] = {}
    for name, stage in stages.items():
        block_sizes = stage.block_sizes or block_sizes
        resolved[name] = replace(stage, block_sizes=block_sizes)
    return resolved


@dataclass(frozen=True)
class Schedule:
    """The stages with their lengths in steps. Step n is the one taken when `trainer.global_step` is n."""

    names: Sequence[str]
    stages: Sequence[Stage]
    lengths: Sequence[int]

    @cached_property
    def ends(self) -> tuple[int, ...]:
        return tuple(accumulate(self.lengths))

    @cached_property
    def starts(self) -> tuple[int, ...]:
        return (0, *self.ends[:-1])

    @property
    def total_steps(self) -> int:
        return self.ends[-1]

    def index_at(self, step: int) -> int:
        return bisect_right(self.starts, max(step, 0)) - 1

    def stage_at(self, step: int) -> Stage:
        return self.stages[self.index_at(step)]

    def name_at(self, step: int) -> str:
        return self.names[self.index_at(step)]

    def learning_rate(self, step: int, part: str | None = None) -> float:
        """Returns the stage's rate at a step or, given a part of the network, that part's own."""
        index = self.index_at(step)
        stage = self.stages[index]
        length = self.lengths[index]
        done = step - self.starts[index]
        warmup = round(stage.warmup * length)
        if done < warmup:
            rate = stage.lr * (done + 1) / warmup
        else:
            progress = (done - warmup) / max(length - warmup, 1)
            left = {"linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2, "constant": 1}
            rate = stage.final_lr + (stage.lr - stage.final_lr) * left[stage.decay]
        return 0.0 if part in stage.frozen else rate * stage.lr_scale.get(part or "", 1.0)
