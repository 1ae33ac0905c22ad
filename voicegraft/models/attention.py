"""Causal attention over packed spans for training, and over a cache for decoding."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from einops import rearrange
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

BUCKET_SPREAD = 0.7  # a span shares a bucket with the longest one if it is at least this share of its length


class Spans:
    """Consecutive runs of a flat sequence that cannot see each other.

    Spans of like length are attended together, so the cost follows their own lengths and not the row's.
    """

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        starts = [0, *accumulate(lengths)]
        groups: list[list[int]] = []
        for span in sorted(range(len(lengths)), key=lambda span: -lengths[span]):
            if not groups or lengths[span] < BUCKET_SPREAD * lengths[groups[-1][0]]:
                groups.append([])
            groups[-1].append(span)
        self._shapes = [(len(group), lengths[group[0]]) for group in groups]
        sources, real = [], []
        for group in groups:
            offsets = torch.arange(lengths[group[0]])
            first, length = torch.tensor([(starts[span], lengths[span]) for span in group]).T[:, :, None]
            sources.append((first + torch.minimum(offsets, length - 1)).flatten())
            real.append((offsets < length).flatten())
        gather, kept = torch.cat(sources), torch.cat(real).nonzero()[:, 0]
        self._gather = gather.to(device, non_blocking=True)
        self._scatter = kept[gather[kept].argsort()].to(device, non_blocking=True)
        self.positions = torch.cat([torch.arange(length) for length in lengths]).to(device, non_blocking=True)

    def attend(self, layer: int, qkv: Tensor) -> Tensor:
        """[positions, 3, heads, head width] to [positions, heads, head width]."""
        if qkv.device.type == "cpu":  # whose bf16 attention has a very slow backward pass
            with torch.autocast("cpu", enabled=False):
                return self._attend(qkv.float())
        return self._attend(qkv)

    def _attend(self, qkv: Tensor) -> Tensor:
        buckets = qkv.index_select(0, self._gather).split([spans * length for spans, length in self._shapes])
        outputs = []
        for bucket, (spans, _) in zip(buckets, self._shapes, strict=True):
            query, key, value = rearrange(bucket, "(s t) n h d -> n s h t d", s=spans)
            attended = scaled_dot_product_attention(query, key, value, is_causal=True)
            outputs.append(rearrange(attended, "s h t d -> (s t) h d"))
        return torch.cat(outputs).index_select(0, self._scatter)


class DecodeCache:
    """Keys and values of one span, filled one position at a time."""

    def __init__(self, device: torch.device) -> None:
        self.length = 0
        self._device = device
        self._stored: dict[int, Tensor] = {}  # by layer: [2, heads, capacity, head width]

    def advance(self) -> "DecodeCache":
        self.length += 1
        return self

    @property
    def positions(self) -> Tensor:
        return torch.tensor([self.length - 1], device=self._device)

    def attend(self, layer: int, qkv: Tensor) -> Tensor:
        if layer not in self._stored:
            self._stored[layer] = qkv.new_empty(2, qkv.shape[2], 256, qkv.shape[3])
        if self.length > self._stored[layer].shape[2]:
            self._stored[layer] = self._stored[layer].repeat(1, 1, 2, 1)
        self._stored[layer][:, :, self.length - 1] = qkv[0, 1:]
        key, value = self._stored[layer][:, None, :, : self.length]
        return scaled_dot_product_attention(qkv[:, 0, :, None], key, value)[:, :, 0]


AttentionScope = Spans | DecodeCache
