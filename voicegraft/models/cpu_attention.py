"""Causal attention within spans on the CPU, as matrix products over blocks of queries.

It is one operator, so that a compiled layer does not depend on the spans' number or lengths. In bf16 it takes half the
time of torch's own kernel, and for short spans a sixth of that in the backward pass.
"""

from collections.abc import Iterator
from typing import Any

import torch
from einops import rearrange
from torch import Tensor

BLOCK = 96
GRAIN = 16  # spans are padded to it, since each new shape of product costs a kernel's compilation


class _Blocks:
    """Holds tensors as [key heads, padded positions x heads for each key, head width]."""

    def __init__(self, query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, scale: float) -> None:
        lengths = bounds.long().diff()
        padded = -(-lengths // GRAIN) * GRAIN
        self._spans = list(zip((padded.cumsum(0) - padded).tolist(), padded.cumsum(0).tolist(), strict=True))
        self._places = torch.arange(len(query)) + (padded.cumsum(0) - padded - bounds[:-1]).repeat_interleave(lengths)
        self._keys, self._share = key.shape[1], query.shape[1] // key.shape[1]
        self.query, self.key, self.value = self.spread(query).mul_(scale), self.spread(key), self.spread(value)
        self._mask = query.new_full((BLOCK, BLOCK), -torch.inf).triu(1).repeat_interleave(self._share, dim=0)

    def spread(self, states: Tensor) -> Tensor:
        grid = states.new_zeros(self._spans[-1][1], *states.shape[1:]).index_copy_(0, self._places, states)
        return rearrange(grid, "t (k g) d -> k (t g) d", k=self._keys).contiguous()

    def gathered(self, states: Tensor) -> Tensor:
        grid = rearrange(states, "k (t g) d -> t (k g) d", t=self._spans[-1][1])
        return grid.index_select(0, self._places)

    def __iter__(self) -> Iterator[tuple[slice, slice, Tensor]]:
        """Each block's rows of queries, the keys that they see, and their weights."""
        for start, stop in self._spans:
            for first in range(start, stop, BLOCK):
                size = min(BLOCK, stop - first)
                rows, seen = slice(first * self._share, (first + size) * self._share), slice(start, first + size)
                scores = torch.bmm(self.query[:, rows], self.key[:, seen].mT)
                scores[:, :, -size:].add_(self._mask[: size * self._share, :size])
                yield rows, seen, scores.softmax(dim=2)


@torch.library.custom_op("voicegraft::cpu_attention", mutates_args=())
def cpu_attention(query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, scale: float) -> Tensor:
    """All are [positions, heads, head width]. `bounds` holds where each span starts, and where the last one ends."""
    with torch.autocast("cpu", enabled=False):
        blocks = _Blocks(query, key, value, bounds, scale)
        return blocks.gathered(torch.cat([torch.bmm(weights, blocks.value[:, seen]) for _, seen, weights in blocks], 1))


@torch.library.custom_op("voicegraft::cpu_attention_backward", mutates_args=())
def _gradients(
    gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    with torch.autocast("cpu", enabled=False):
        blocks = _Blocks(query, key, value, bounds, scale)
        gradient, for_query = blocks.spread(gradient), torch.empty_like(blocks.query)
        for_key, for_value = (torch.zeros_like(blocks.key, dtype=torch.float32) for _ in range(2))
        for rows, seen, weights in blocks:
            for_weights = torch.bmm(gradient[:, rows], blocks.value[:, seen].mT)
            for_scores = torch.ops.aten._softmax_backward_data(for_weights, weights, 2, weights.dtype)
            for_query[:, rows] = torch.bmm(for_scores, blocks.key[:, seen])
            for_key[:, seen].add_(torch.bmm(for_scores.mT, blocks.query[:, rows]))
            for_value[:, seen].add_(torch.bmm(weights.mT, gradient[:, rows]))
        for_key, for_value = (blocks.gathered(each.to(key.dtype)) for each in (for_key, for_value))
        return blocks.gathered(for_query).mul_(scale), for_key, for_value


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.scale = inputs
    ctx.save_for_backward(*tensors)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    return (*_gradients(gradient, *ctx.saved_tensors, ctx.scale), None, None)


cpu_attention.register_autograd(_backward, setup_context=_save)
cpu_attention.register_fake(lambda query, *_: query.new_empty(query.shape))
_gradients.register_fake(lambda _, *inputs: tuple(each.new_empty(each.shape) for each in inputs[:3]))
