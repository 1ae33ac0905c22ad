"""Preallocated keys and values, and the scopes that decode over them."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from voicegraft.kernels.attention import AttentionScope, for_each_head, heads_first, on_device

SMALLEST_CAPACITY = 256


def capacity_for(length: int) -> int:
    """A power of two, so that a cache is seldom copied and few sizes occur."""
    return max(SMALLEST_CAPACITY, 1 << (length - 1).bit_length())


class KeyValues:
    """Of one sequence."""

    def __init__(self) -> None:
        self.length = 0
        self.stored: dict[nn.Module, Tensor] = {}  # by layer: [2, heads, capacity, head width]

    def with_room(self, layer: nn.Module, like: Tensor) -> Tensor:
        old = self.stored.get(layer)
        if old is None or old.shape[2] < self.length:
            larger = like.new_zeros(2, like.shape[1], capacity_for(self.length), like.shape[2])
            if old is not None:
                larger[:, :, : old.shape[2]] = old
            self.stored = self.stored | {layer: larger}  # a new dict, since a recording may own the old one
        return self.stored[layer]


def _attend_once(query: Tensor, stored: Tensor, mask: Tensor | None, scale: float | None) -> Tensor:
    """For one position. The heads that share a key stand where positions would, so nothing is repeated."""
    grouped = query.reshape(1, stored.shape[1], -1, query.shape[2])
    return scaled_dot_product_attention(grouped, stored[:1], stored[1:], mask, scale=scale).reshape(query.shape)


class DecodeScope(AttentionScope):
    def last(self, states: Tensor) -> Tensor:
        """Of [positions, ...], each sequence's newest."""
        return states


class Steps(DecodeScope):
    """Appends `counts` positions to several sequences. They share every matrix product, and need no padding."""

    def __init__(self, caches: Sequence[KeyValues], counts: Sequence[int], device: torch.device) -> None:
        self._caches, self._counts = caches, list(counts)
        positions: list[int] = []
        for cache, count in zip(caches, counts, strict=True):
            positions += range(cache.length, cache.length + count)
            cache.length += count
        self.positions = on_device(positions, device)

    def last(self, states: Tensor) -> Tensor:
        if len(states) == len(self._counts):
            return states
        return states.index_select(0, on_device([end - 1 for end in accumulate(self._counts)], states.device))

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        query, fresh = query.to(value.dtype), torch.stack([key.to(value.dtype), value]).transpose(1, 2)
        outputs, first = [], 0
        for cache, count in zip(self._caches, self._counts, strict=True):
            stored = cache.with_room(layer, value).narrow(2, 0, cache.length)
            stored.narrow(2, cache.length - count, count).copy_(fresh.narrow(2, first, count))
            own = query.narrow(0, first, count)
            outputs.append(_attend_once(own, stored, None, scale) if count == 1 else _attend_many(own, stored, scale))
            first += count
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


def _attend_many(query: Tensor, stored: Tensor, scale: float | None) -> Tensor:
    key, value = (heads_first(for_each_head(each.transpose(0, 1), query.shape[1])) for each in stored)
    past = stored.shape[2] - len(query)
    mask = query.new_ones(len(query), stored.shape[2], dtype=torch.bool).tril(past) if past else None
    output = scaled_dot_product_attention(heads_first(query), key, value, mask, is_causal=not past, scale=scale)
    return output[0].transpose(0, 1)


class FixedStep(DecodeScope):
    """One position of one sequence, with the same shapes and addresses at every step, as a CUDA graph needs."""

    def __init__(self, stored: dict[nn.Module, Tensor], position: Tensor) -> None:
        self._stored, self.positions = stored, position
        example = next(iter(stored.values()))
        unseen = torch.arange(example.shape[2], device=position.device) > position
        self._mask = example.new_zeros(1, 1, 1, example.shape[2]).masked_fill(unseen, -torch.inf)

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        self._stored[layer].index_copy_(2, self.positions, torch.stack([key, value]).transpose(1, 2))
        return _attend_once(query, self._stored[layer], self._mask, scale)
