"""Causal attention within spans on the CPU, as matrix products over blocks of queries.

It is one operator, so that a compiled layer does not depend on the spans' number or lengths. In bf16 it is also
quicker than torch's own kernel, above all in the backward pass.
"""

from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

BLOCK, GROUP_POSITIONS = 128, 512  # so that the scores stay in the cache
GRAIN = 16  # spans are padded to it, since each new shape of product costs a kernel's compilation


class _Group:
    """Spans of the same padded length, as one batch of [spans x key heads, positions x heads for each key, width]."""

    def __init__(self, spans: list[tuple[int, int]], length: int, keys: int) -> None:
        self._spans, self._length, self._keys = spans, length, keys

    def _views(self, batch: Tensor, flat: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        batch = batch.view(len(self._spans), self._keys, self._length, -1, flat.shape[2]).transpose(1, 2)
        flat = flat.unflatten(1, (self._keys, -1))
        return ((own[: stop - start], flat[start:stop]) for own, (start, stop) in zip(batch, self._spans, strict=True))

    def take(self, flat: Tensor) -> Tensor:
        rows = self._length * flat.shape[1] // self._keys
        batch = flat.new_zeros(len(self._spans) * self._keys, rows, flat.shape[2])
        for padded, span in self._views(batch, flat):
            padded.copy_(span)
        return batch

    def put(self, batch: Tensor, flat: Tensor) -> None:
        for padded, span in self._views(batch, flat):
            span.copy_(padded)


def _groups(bounds: Tensor, keys: int) -> Iterator[_Group]:
    by_length = defaultdict(list)
    for start, stop in pairwise(bounds.tolist()):
        by_length[-((start - stop) // GRAIN) * GRAIN].append((start, stop))
    for length, spans in by_length.items():
        while spans:  # in powers of two, again for the sake of few shapes
            count = 1 << (min(len(spans), max(1, GROUP_POSITIONS // length)).bit_length() - 1)
            yield _Group([spans.pop() for _ in range(count)], length, keys)


@cache
def _causal_mask(share: int, dtype: torch.dtype) -> Tensor:
    return torch.full((BLOCK, BLOCK), -torch.inf, dtype=dtype).triu(1).repeat_interleave(share, dim=0)


def _blocks(query: Tensor, key: Tensor) -> Iterator[tuple[slice, slice, Tensor]]:
    """Each block's rows of queries, the keys that they see, and their weights."""
    share = query.shape[1] // key.shape[1]
    for first in range(0, key.shape[1], BLOCK):
        size = min(BLOCK, key.shape[1] - first)
        rows, seen = slice(first * share, (first + size) * share), slice(first + size)
        scores = torch.bmm(query[:, rows], key[:, seen].mT)
        scores[:, :, first:].add_(_causal_mask(share, query.dtype)[: size * share, :size])
        yield rows, seen, scores.softmax(dim=2)


def _joined(blocks: list[Tensor]) -> Tensor:
    return blocks[0] if len(blocks) == 1 else torch.cat(blocks, dim=1)


@torch.library.custom_op("voicegraft::cpu_attention", mutates_args=())
@torch.autocast("cpu", enabled=False)
def cpu_attention(query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, scale: float) -> Tensor:
    """All are [positions, heads, head width]. `bounds` holds where each span starts, and where the last one ends."""
    output = query.new_empty(query.shape)
    for group in _groups(bounds, key.shape[1]):
        q, k, v = group.take(query), group.take(key).mul_(scale), group.take(value)
        group.put(_joined([torch.bmm(weights, v[:, seen]) for _, seen, weights in _blocks(q, k)]), output)
    return output


@torch.library.custom_op("voicegraft::cpu_attention_backward", mutates_args=())
@torch.autocast("cpu", enabled=False)
def _gradients(
    gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    for_query, for_key, for_value = (each.new_empty(each.shape) for each in (query, key, value))
    for group in _groups(bounds, key.shape[1]):
        g, q, k, v = group.take(gradient), group.take(query), group.take(key).mul_(scale), group.take(value)
        for_q, for_k, for_v = [], None, None
        for rows, seen, weights in _blocks(q, k):
            for_weights = torch.bmm(g[:, rows], v[:, seen].mT)
            for_scores = torch.ops.aten._softmax_backward_data(for_weights, weights, 2, weights.dtype)
            for_q.append(torch.bmm(for_scores, k[:, seen]))
            for_k = _added(for_k, torch.bmm(for_scores.mT, q[:, rows]))
            for_v = _added(for_v, torch.bmm(weights.mT, g[:, rows]))
        assert for_k is not None and for_v is not None
        for batch, flat in ((_joined(for_q), for_query), (for_k.mul_(scale), for_key), (for_v, for_value)):
            group.put(batch, flat)
    return for_query, for_key, for_value


def _added(earlier: Tensor | None, longer: Tensor) -> Tensor:
    """Sums in fp32. Each block sees the keys of the one before it, and more."""
    if earlier is not None:
        longer = longer.float()
        longer[:, : earlier.shape[1]].add_(earlier)
    return longer


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.scale = inputs
    ctx.save_for_backward(*tensors)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    return (*_gradients(gradient, *ctx.saved_tensors, ctx.scale), None, None)


cpu_attention.register_autograd(_backward, setup_context=_save)
cpu_attention.register_fake(lambda query, *_: query.new_empty(query.shape))
_gradients.register_fake(lambda _, *inputs: tuple(each.new_empty(each.shape) for each in inputs[:3]))
