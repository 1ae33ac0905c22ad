"""The causal transformer that speaks: pre-norm, rotary positions, SwiGLU."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn.functional import rms_norm, silu
from torch.utils.checkpoint import checkpoint

from voicegraft.errors import VoicegraftError
from voicegraft.models.attention import AttentionScope, DecodeCache, Spans

INIT_STD = 0.02
ROTARY_BASE = 10_000


@dataclass(frozen=True)
class TransformerShape:
    """
    Args:
        layers: How many blocks.
        width: Defaults to the backbone's.
        head_width: Of one attention head.
        dropout: On each block's two outputs.
    """

    layers: int = 10
    width: int | None = None
    head_width: int = 64
    dropout: float = 0.0


def linear(inputs: int, outputs: int, std: float = INIT_STD) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias=False)
    nn.init.normal_(layer.weight, std=std)
    return layer


def normalise(states: Tensor) -> Tensor:
    return rms_norm(states.float(), states.shape[-1:], eps=1e-6)


class RMSNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, states: Tensor) -> Tensor:
        return normalise(states) * self.weight


class Block(nn.Module):
    def __init__(self, number: int, width: int, shape: TransformerShape) -> None:
        super().__init__()
        self.number, self.head_width = number, shape.head_width
        hidden = 64 * math.ceil(width * 8 / 3 / 64)
        output_std = INIT_STD / math.sqrt(2 * shape.layers)
        self.attention_norm, self.mlp_norm = RMSNorm(width), RMSNorm(width)
        self.qkv, self.attention_out = linear(width, 3 * width), linear(width, width, output_std)
        self.gate_and_up, self.down = linear(width, 2 * hidden), linear(hidden, width, output_std)
        self.dropout = nn.Dropout(shape.dropout)

    def forward(self, states: Tensor, cos: Tensor, sin: Tensor, scope: AttentionScope) -> Tensor:
        qkv = rearrange(self.qkv(self.attention_norm(states)), "t (n h d) -> t n h d", n=3, d=self.head_width)
        first, second = qkv[:, :2].chunk(2, dim=-1)
        rotated = torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)
        attended = scope.attend(self.number, torch.cat([rotated.to(qkv.dtype), qkv[:, 2:]], dim=1))
        states = states + self.dropout(self.attention_out(attended.flatten(1)))
        gate, up = self.gate_and_up(self.mlp_norm(states)).chunk(2, dim=-1)
        return states + self.dropout(self.down(silu(gate) * up))


class Transformer(nn.Module):
    def __init__(self, width: int, shape: TransformerShape) -> None:
        super().__init__()
        if width % shape.head_width or shape.head_width % 2:
            raise VoicegraftError(f"head_width {shape.head_width} must be even and divide the width, {width}.")
        self.head_width = shape.head_width
        self.blocks = nn.ModuleList(Block(number, width, shape) for number in range(shape.layers))
        self.norm = RMSNorm(width)
        self.recompute_activations = False

    def over_spans(self, states: Tensor, lengths: Sequence[int]) -> Tensor:
        return self(states, Spans(lengths, states.device))

    def open_cache(self) -> DecodeCache:
        return DecodeCache(self.norm.weight.device)

    def step(self, state: Tensor, cache: DecodeCache) -> Tensor:
        return self(state, cache.advance())

    def forward(self, states: Tensor, scope: AttentionScope) -> Tensor:
        """[positions, width] to the same."""
        # Computed here, not kept in a buffer, so that casting the module to bf16 cannot round the frequencies.
        exponents = torch.arange(0, self.head_width, 2, device=states.device, dtype=torch.float32) / self.head_width
        angles = scope.positions[:, None, None, None] * ROTARY_BASE**-exponents
        cos, sin = angles.cos(), angles.sin()
        for block in self.blocks:
            if self.recompute_activations and torch.is_grad_enabled():
                states = checkpoint(block, states, cos, sin, scope, use_reentrant=False)
            else:
                states = block(states, cos, sin, scope)
        return self.norm(states)
