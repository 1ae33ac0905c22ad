"""Preallocated keys and values, and the scopes that decode over them."""

from collections.abc import Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from voicegraft.kernels.attention import AttentionScope, heads_first, on_device, repeat_kv

if TYPE_CHECKING:
    from transformers import Cache

SMALLEST_CAPACITY = 256
DecodeCache: TypeAlias = "KeyValues | Cache"  # ours, or that of transformers for a model that takes no scopes


def capacity_for(length: int) -> int:
    """Returns a power of two, so that a cache is seldom copied and few sizes occur."""
    return max(SMALLEST_CAPACITY, 1 << (length - 1).bit_length())


class KeyValues:
    """The cache of one sequence holds each layer's keys and values, and doubles when it is full."""

    def __init__(self) -> None:
        self.length = 0
        self.stored: dict[nn.Module, Tensor] = {}  # by layer: [2, heads, capacity, head width]

    def copy(self) -> "KeyValues":
        twin = KeyValues()
        twin.length = self.length
        twin.stored = {layer: stored.clone() for layer, stored in self.stored.items()}
        return twin

    def with_room(self, layer: nn.Module, like: Tensor) -> Tensor:
        """Returns a layer's store, large enough for `length` positions. `like` is a part of such a store."""
        old = self.stored.get(layer)
        if old is None or old.shape[2] < self.length:
            larger = like.new_zeros(2, like.shape[1], capacity_for(self.length), like.shape[3])
            if old is not None:
                larger[:, :, : old.shape[2]] = old
            self.stored = self.stored | {layer: larger}  # a new dict, since a recording may own the old one
        return self.stored[layer]


class DecodeScope(AttentionScope):
    """The scope of a pass that appends positions to cached sequences."""

    def last(self, states: Tensor) -> Tensor:
        """Picks each sequence's newest row from [positions, ...]."""
        return states


class Steps(DecodeScope):
    """Appends `counts` positions to several sequences. They share every matrix product, and need no padding."""

    def __init__(self, caches: Sequence[KeyValues], counts: Sequence[int], device: torch.device) -> None:
        self._caches = caches
        self._counts = list(counts)
        positions: list[int] = []
        for cache, count in zip(caches, counts, strict=True):
            positions += range(cache.length, cache.length + count)
            cache.length += count
        self.positions = on_device(positions, device)

    def last(self, states: Tensor) -> Tensor:
        if len(states) == len(self._counts):
            return states
        return states.index_select(0, on_device([end - 1 for end in accumulate(self._counts)], states.device))

    def attend(self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
        if q.dtype != v.dtype:  # under autocast the rotation leaves queries and keys in fp32
            q = q.to(v.dtype)
            k = k.to(v.dtype)
        new_kv = torch.stack([k, v]).transpose(1, 2)  # [2, heads, positions, head width]
        if len(self._caches) == 1:
            return _append_and_attend(self._caches[0], layer, q, new_kv, scale)
        parts = zip(self._caches, q.split(self._counts), new_kv.split(self._counts, dim=2), strict=True)
        return torch.cat([_append_and_attend(cache, layer, own_q, own_kv, scale) for cache, own_q, own_kv in parts])


class FixedStep(DecodeScope):
    """Appends one position to one sequence, with the same shapes and addresses each time, as a CUDA graph needs."""

    def __init__(self, stored: dict[nn.Module, Tensor], position: Tensor) -> None:
        self._stored = stored
        self.positions = position
        example = next(iter(stored.values()))
        unseen = torch.arange(example.shape[2], device=position.device) > position
        self._mask = example.new_zeros(1, 1, 1, example.shape[2]).masked_fill(unseen, -torch.inf)

    def attend(self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
        self._stored[layer].index_copy_(2, self.positions, torch.stack([k, v]).transpose(1, 2))
        return _attend_once(q, self._stored[layer], self._mask, scale)


class LibraryStep:
    """Stands for a decoding scope on the plain path: one sequence, in transformers' own cache."""

    def __init__(self, cache: "Cache") -> None:
        self.cache = cache

    def last(self, states: Tensor) -> Tensor:
        return states[-1:]


def _append_and_attend(cache: KeyValues, layer: nn.Module, q: Tensor, new_kv: Tensor, scale: float | None) -> Tensor:
    kv = cache.with_room(layer, new_kv).narrow(2, 0, cache.length)
    kv.narrow(2, cache.length - len(q), len(q)).copy_(new_kv)
    return _attend_once(q, kv, None, scale) if len(q) == 1 else _attend_many(q, kv, scale)


def _attend_once(q: Tensor, kv: Tensor, mask: Tensor | None, scale: float | None) -> Tensor:
    """Attends from one position. The heads that share a key stand where positions would, so nothing is repeated."""
    grouped_q = q.reshape(1, kv.shape[1], -1, q.shape[2])  # [1, key heads, heads for each key, head width]
    k, v = kv.chunk(2)
    return scaled_dot_product_attention(grouped_q, k, v, mask, scale=scale).reshape(q.shape)


def _attend_many(q: Tensor, kv: Tensor, scale: float | None) -> Tensor:
    """Attends from the newest positions of a cache, causally."""
    positions, heads, _ = q.shape
    _, kv_heads, length, _ = kv.shape
    if length == positions:  # the quickest kernels take no mask but this one
        k, v = (heads_first(repeat_kv(each.transpose(0, 1), heads)) for each in kv)
        return scaled_dot_product_attention(heads_first(q), k, v, is_causal=True, scale=scale)[0].transpose(0, 1)
    # The heads that share a key stand as further positions, so that the earlier turns' keys are not repeated.
    grouped_q = q.transpose(0, 1).reshape(1, kv_heads, -1, q.shape[2])
    mask = q.new_ones(positions, length, dtype=torch.bool).tril(length - positions).repeat(heads // kv_heads, 1)
    k, v = kv.chunk(2)
    output = scaled_dot_product_attention(grouped_q, k, v, mask, scale=scale)
    return output.reshape(heads, positions, -1).transpose(0, 1)
