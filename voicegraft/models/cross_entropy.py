"""Cross-entropy from states and an output matrix, a few rows at a time, so that all the logits never exist at once."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

CHUNK_LOGITS = {"cpu": 2**21, "cuda": 2**27}  # small enough for a CPU's cache, large enough to fill a GPU
FEWEST_ROWS = 256  # or reading the matrix would cost more than multiplying by it


@dataclass(frozen=True)
class TokenScores:
    """One entry for each predicted token."""

    loss: Tensor  # cross-entropy, fp32
    correct: Tensor

    @classmethod
    def from_logits(cls, logits: Tensor, targets: Tensor) -> "TokenScores":
        return cls(cross_entropy(logits.float(), targets, reduction="none"), logits.argmax(dim=-1) == targets)

    @classmethod
    def from_states(cls, states: Tensor, weight: Tensor, targets: Tensor) -> "TokenScores":
        """As `from_logits(states @ weight.T, targets)`. The backward pass computes the logits again."""
        device = states.device.type
        autocast = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
        dtype = torch.get_autocast_dtype(device) if autocast else weight.dtype
        return cls(*_Chunked.apply(states.to(dtype), weight, targets))


def _chunks(states: Tensor, weight: Tensor) -> list[slice]:
    most = max(FEWEST_ROWS, CHUNK_LOGITS.get(states.device.type, CHUNK_LOGITS["cpu"]) // len(weight))
    return [slice(first, first + most) for first in range(0, len(states), most)]


class _Chunked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        matrix = weight.to(states.dtype)
        loss = states.new_empty(len(states), dtype=torch.float32)
        correct = states.new_empty(len(states), dtype=torch.bool)
        for rows in _chunks(states, matrix):
            logits, wanted = (states[rows] @ matrix.T).float(), targets[rows, None]
            best = logits.argmax(dim=1, keepdim=True)
            # From the best token's chance, which cannot underflow. On a CPU, log_softmax takes six times as long.
            log_sums = logits.gather(1, best) - logits.softmax(dim=1).gather(1, best).log()
            loss[rows], correct[rows] = (log_sums - logits.gather(1, wanted))[:, 0], (best == wanted)[:, 0]
        ctx.save_for_backward(states, matrix, targets)
        ctx.mark_non_differentiable(correct)
        ctx.weight_dtype = weight.dtype
        return loss, correct

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor, Tensor | None, None]:
        states, matrix, targets = ctx.saved_tensors
        for_states = torch.empty_like(states)
        for_weight = torch.zeros_like(matrix, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        for rows in _chunks(states, matrix):
            chances, wanted = (states[rows] @ matrix.T).float().softmax(dim=1), targets[rows, None]
            errors = chances.scatter_(1, wanted, chances.gather(1, wanted) - 1).to(states.dtype)
            # Each row's weight goes on the narrow side of the products.
            for_states[rows] = (errors @ matrix) * gradient[rows, None]
            if for_weight is not None:
                for_weight += errors.T @ (states[rows] * gradient[rows, None]).to(states.dtype)
        return for_states, None if for_weight is None else for_weight.to(ctx.weight_dtype), None
