"""Causal attention over a flat sequence of several dialogues or replies, which cannot see each other."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cache
from itertools import accumulate

import torch
from torch import Tensor, nn
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention

from voicegraft.kernels import self_check
from voicegraft.kernels.cpu_attention import cpu_attention

MOST_VARLEN_HEAD_WIDTH = 256


def on_device(values: Sequence[int], device: torch.device) -> Tensor:
    """Without waiting for the device's queue."""
    return torch.tensor(values, dtype=torch.long).to(device, non_blocking=True)


def heads_first(states: Tensor) -> Tensor:
    """[positions, heads, width] as [1, heads, positions, width]."""
    return states.transpose(0, 1)[None]


def for_each_head(shared: Tensor, heads: int) -> Tensor:
    """Grouped keys or values, [positions, groups, width], repeated for the heads of each group."""
    return shared if shared.shape[1] == heads else shared.repeat_interleave(heads // shared.shape[1], dim=1)


class AttentionScope(ABC):
    """Decides what each position sees."""

    positions: Tensor  # [positions], counted within each sequence

    @abstractmethod
    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """All are [positions, heads, head width]; keys and values may have fewer heads."""


class Spans(AttentionScope):
    """For training. No pair of positions in different spans is ever scored, so the cost is linear in their number."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        self.lengths = list(lengths)
        self.positions = torch.cat([torch.arange(length) for length in lengths]).to(device, non_blocking=True)
        self.bounds = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)
        self.has_varlen = _has_varlen(device)
        self._device_bounds, self._longest = self.bounds.to(device, non_blocking=True), max(2, *lengths)

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        # Under autocast the rotation leaves queries and keys in fp32.
        query, key = query.to(value.dtype), key.to(value.dtype)
        if query.device.type == "cpu":
            return cpu_attention(query, key, value, self.bounds, scale or query.shape[2] ** -0.5)
        key, value = for_each_head(key, query.shape[1]), for_each_head(value, query.shape[1])
        width = query.shape[2]
        if self.has_varlen and value.dtype == torch.bfloat16 and width % 8 == 0 and width <= MOST_VARLEN_HEAD_WIDTH:
            return varlen_attention(query, key, value, self._device_bounds, self._longest, scale)
        return plain_attention(query, key, value, self.lengths, scale)


@torch.compiler.disable
def plain_attention(query: Tensor, key: Tensor, value: Tensor, lengths: list[int], scale: float | None) -> Tensor:
    spans = zip(*(heads_first(each).split(lengths, dim=2) for each in (query, key, value)), strict=True)
    outputs = [scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale) for q, k, v in spans]
    return torch.cat([output[0].transpose(0, 1) for output in outputs])


def varlen_attention(
    query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, longest: int, scale: float | None
) -> Tensor:
    """FlashAttention's kernel for spans of any length."""
    output = varlen_attn(query, key, value, bounds, bounds, longest, longest, scale=scale, window_size=(-1, 0))
    assert isinstance(output, Tensor)
    return output


def _has_varlen(device: torch.device) -> bool:
    return device.type == "cuda" and _varlen_is_right(device)


@cache
def _varlen_is_right(device: torch.device) -> bool:
    lengths = [1, 70, 200, 33]
    bounds = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)

    def with_gradients(attend: Callable[..., Tensor]) -> list[Tensor]:
        values = torch.randn(4, sum(lengths), 2, 64, generator=torch.Generator().manual_seed(0))
        direction, *inputs = (each.to(device, torch.bfloat16).requires_grad_() for each in values)
        output = attend(*inputs)
        return [output, *torch.autograd.grad(output, inputs, direction)]

    with torch.inference_mode(False), torch.enable_grad():
        return self_check.agrees(
            "variable-length attention",
            lambda: with_gradients(lambda q, k, v: varlen_attention(q, k, v, bounds.to(device), max(lengths), 0.1)),
            with_gradients(lambda q, k, v: plain_attention(q, k, v, lengths, 0.1)),
        )
