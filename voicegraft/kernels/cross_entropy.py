"""Cross-entropy from states and an output matrix, a few rows at a time, so that all the logits never exist at once."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

# The most values in one matrix product, and in one piece of fp32 work. A CPU wants the second within its cache.
CPU_CHUNKS, GPU_CHUNKS = (15 * 2**20, 2**20), (2**27, 2**27)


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


def _chunks(rows: int, width: int, most_values: int) -> list[slice]:
    size = max(1, most_values // width)
    return [slice(first, first + size) for first in range(0, rows, size)]


def _logits(states: Tensor, matrix: Tensor) -> Iterator[tuple[slice, Tensor, list[slice]]]:
    """Each product's rows, its logits, and the pieces in which to take their softmax."""
    product, softmax = GPU_CHUNKS if states.is_cuda else CPU_CHUNKS
    for rows in _chunks(len(states), len(matrix), product):
        logits = states[rows] @ matrix.T
        yield rows, logits, _chunks(len(logits), len(matrix), softmax)


class _Chunked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        matrix = weight.to(states.dtype)
        loss = states.new_empty(len(states), dtype=torch.float32)
        correct = states.new_empty(len(states), dtype=torch.bool)
        for rows, product, pieces in _logits(states, matrix):
            for piece in pieces:
                logits, wanted = product[piece].float(), targets[rows][piece, None]
                best = logits.argmax(dim=1, keepdim=True)
                # From the best token's chance, which cannot underflow. On a CPU, log_softmax takes six times as long.
                log_sums = logits.gather(1, best) - logits.softmax(dim=1).gather(1, best).log()
                loss[rows][piece] = (log_sums - logits.gather(1, wanted))[:, 0]
                correct[rows][piece] = (best == wanted)[:, 0]
        ctx.save_for_backward(states, matrix, targets)
        ctx.mark_non_differentiable(correct)
        ctx.weight_dtype = weight.dtype
        return loss, correct

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor, Tensor | None, None]:
        states, matrix, targets = ctx.saved_tensors
        for_states = torch.empty_like(states)
        for_weight = torch.zeros_like(matrix, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        for rows, errors, pieces in _logits(states, matrix):
            for piece in pieces:
                chances, wanted = errors[piece].float().softmax(dim=1), targets[rows][piece, None]
                errors[piece] = chances.scatter_(1, wanted, chances.gather(1, wanted) - 1)
            # Each row's weight goes on the narrow side of the products.
            for_states[rows] = (errors @ matrix) * gradient[rows, None]
            if for_weight is not None:
                weighted = (states[rows] * gradient[rows, None]).to(states.dtype)
                for words in _chunks(len(matrix), matrix.shape[1], (GPU_CHUNKS if states.is_cuda else CPU_CHUNKS)[1]):
                    for_weight[words].add_(errors[:, words].T @ weighted)
        return for_states, None if for_weight is None else for_weight.to(ctx.weight_dtype), None
