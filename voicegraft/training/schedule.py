"""The stages of a run: one immutable schedule that the data stream and `StageSwitch` both read."""

import math
from bisect import bisect_right
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import Literal

from voicegraft.errors import VoicegraftError


@dataclass(frozen=True)
class Stage:
    """
    Args:
        steps: The length in optimizer steps.
        passes: The length in passes over the data, where `steps` is not given. It is resolved to steps once.
        lr: The peak learning rate.
        final_lr: Where the decay ends.
        decay: The shape of the decay.
        warmup: The share of the stage in which the rate rises from zero.
        block_sizes: For PRIME-Speech, the weight of each MTP block size. Defaults to next-token training.
        weights: Source weights that replace the sources' own in this stage.
        reset_optimizer: Whether Adam's moments start afresh with this stage.
    """

    steps: int | None = None
    passes: float | None = None
    lr: float = 1e-4
    final_lr: float = 0.0
    decay: Literal["linear", "cosine", "constant"] = "linear"
    warmup: float = 0.02
    block_sizes: dict[int, float] = field(default_factory=dict)
    weights: dict[str, float] = field(default_factory=dict)
    reset_optimizer: bool = True

    @property
    def block_size_weights(self) -> dict[int, float]:
        """In a fixed order, the heaviest first."""
        ordered = sorted((self.block_sizes or {1: 1.0}).items(), key=lambda item: (-item[1], -item[0]))
        return {size: weight for size, weight in ordered if weight > 0}

    def validate(self, name: str) -> None:
        length = self.passes if self.steps is None else self.steps
        problems = {
            "needs steps or passes above 0": length is None or not 0 < length < math.inf,
            "has both steps and passes; set one to null": self.steps is not None and self.passes is not None,
            "needs lr and final_lr of 0 or more": not (self.lr >= 0 and self.final_lr >= 0),
            "needs a warmup from 0 to 1, as a share of the stage": not 0 <= self.warmup <= 1,
            "has a negative weight": min([0, *self.weights.values(), *self.block_sizes.values()]) < 0,
            "needs a block size with a weight above 0": not self.block_size_weights,
        }
        for problem, found in problems.items():
            if found:
                raise VoicegraftError(f"stages.{name} {problem}.")


@dataclass(frozen=True)
class Schedule:
    """Steps count from 0 here: step n is the one taken when `trainer.global_step` is n."""

    names: tuple[str, ...]
    stages: tuple[Stage, ...]
    lengths: tuple[int, ...]

    @cached_property
    def starts(self) -> tuple[int, ...]:
        return (0, *accumulate(self.lengths[:-1]))

    @property
    def total_steps(self) -> int:
        return sum(self.lengths)

    def index_at(self, step: int) -> int:
        return bisect_right(self.starts, max(step, 0)) - 1

    def learning_rate(self, step: int) -> float:
        index = self.index_at(step)
        stage, length, done = self.stages[index], self.lengths[index], step - self.starts[index]
        warmup = round(stage.warmup * length)
        if done < warmup:
            return stage.lr * (done + 1) / warmup
        progress = (done - warmup) / max(length - warmup, 1)
        left = {"linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2, "constant": 1}[stage.decay]
        return stage.final_lr + (stage.lr - stage.final_lr) * left
