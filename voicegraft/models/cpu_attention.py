"""Causal attention within spans on the CPU, as matrix products over blocks of queries.

It is one operator, so that a compiled layer does not depend on the spans' number or lengths. In bf16 it takes half the
time of torch's own kernel, and for short spans a sixth of that in the backward pass.
"""

from collections.abc import Iterator
from functools import cache
from itertools import pairwise, starmap
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

BLOCK = 96
GRAIN = 16  # spans are padded to it, since each new shape of product costs a kernel's compilation


def _spans(bounds: Tensor) -> Iterator[slice]:
    return starmap(slice, pairwise(bounds.tolist()))


def _padded(states: Tensor, keys: int) -> Tensor:
    """One span as [key heads, padded positions x heads for each key, head width]."""
    grouped = states.unflatten(1, (keys, -1)).transpose(0, 1)
    return pad(grouped, (0, 0, 0, 0, 0, -len(states) % GRAIN)).contiguous().flatten(1, 2)


def _put(padded: Tensor, target: Tensor) -> None:
    """The reverse, into `target`."""
    grouped = target.unflatten(1, (len(padded), -1)).transpose(0, 1)
    grouped.copy_(padded.unflatten(1, (-1, grouped.shape[2]))[:, : len(target)])


@cache
def _causal_mask(share: int, dtype: torch.dtype) -> Tensor:
    return torch.full((BLOCK, BLOCK), -torch.inf, dtype=dtype).triu(1).repeat_interleave(share, dim=0)


def _blocks(query: Tensor, key: Tensor) -> Iterator[tuple[slice, slice, Tensor]]:
    """Of one padded span: each block's rows of queries, the keys that they see, and their weights."""
    share = query.shape[1] // key.shape[1]
    for first in range(0, key.shape[1], BLOCK):
        size = min(BLOCK, key.shape[1] - first)
        rows, seen = slice(first * share, (first + size) * share), slice(first + size)
        scores = torch.bmm(query[:, rows], key[:, seen].mT)
        scores[:, :, first:].add_(_causal_mask(share, query.dtype)[: size * share, :size])
        yield rows, seen, scores.softmax(dim=2)


@torch.library.custom_op("voicegraft::cpu_attention", mutates_args=())
@torch.autocast("cpu", enabled=False)
def cpu_attention(query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, scale: float) -> Tensor:
    """All are [positions, heads, head width]. `bounds` holds where each span starts, and where the last one ends."""
    output = query.new_empty(query.shape)
    for span in _spans(bounds):
        q, k, v = (_padded(each, key.shape[1]) for each in (query[span], key[span] * scale, value[span]))
        _put(torch.cat([torch.bmm(weights, v[:, seen]) for _, seen, weights in _blocks(q, k)], dim=1), output[span])
    return output


@torch.library.custom_op("voicegraft::cpu_attention_backward", mutates_args=())
@torch.autocast("cpu", enabled=False)
def _gradients(
    gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    for_query, for_key, for_value = (each.new_empty(each.shape) for each in (query, key, value))
    for span in _spans(bounds):
        g, q, k, v = (
            _padded(each, key.shape[1]) for each in (gradient[span], query[span], key[span] * scale, value[span])
        )
        for_q, (for_k, for_v) = torch.empty_like(q), k.new_zeros(2, *k.shape, dtype=torch.float32)
        for rows, seen, weights in _blocks(q, k):
            for_weights = torch.bmm(g[:, rows], v[:, seen].mT)
            for_scores = torch.ops.aten._softmax_backward_data(for_weights, weights, 2, weights.dtype)
            for_q[:, rows] = torch.bmm(for_scores, k[:, seen])
            for_k[:, seen].add_(torch.bmm(for_scores.mT, q[:, rows]), alpha=scale)
            for_v[:, seen].add_(torch.bmm(weights.mT, g[:, rows]))
        for padded, target in ((for_q, for_query), (for_k, for_key), (for_v, for_value)):
            _put(padded, target[span])
    return for_query, for_key, for_value


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.scale = inputs
    ctx.save_for_backward(*tensors)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    return (*_gradients(gradient, *ctx.saved_tensors, ctx.scale), None, None)


cpu_attention.register_autograd(_backward, setup_context=_save)
cpu_attention.register_fake(lambda query, *_: query.new_empty(query.shape))
_gradients.register_fake(lambda _, *inputs: tuple(each.new_empty(each.shape) for each in inputs[:3]))
