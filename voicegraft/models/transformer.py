"""The causal transformer that speaks: pre-norm, rotary positions, SwiGLU."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm, silu

from voicegraft.errors import VoicegraftError
from voicegraft.kernels.attention import AttentionScope, Spans
from voicegraft.kernels.decode_cache import KeyValues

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
    return rms_norm(states, states.shape[-1:], eps=1e-6)


class RMSNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, states: Tensor) -> Tensor:
        return rms_norm(states.to(self.weight.dtype), self.weight.shape, self.weight, eps=1e-6)


class Block(nn.Module):
    def __init__(self, width: int, shape: TransformerShape) -> None:
        super().__init__()
        self.head_width = shape.head_width
        hidden = 64 * math.ceil(width * 8 / 3 / 64)
        output_std = INIT_STD / math.sqrt(2 * shape.layers)
        self.attention_norm, self.mlp_norm = RMSNorm(width), RMSNorm(width)
        self.qkv, self.attention_out = linear(width, 3 * width), linear(width, width, output_std)
        self.gate_and_up, self.down = linear(width, 2 * hidden), linear(hidden, width, output_std)
        self.dropout = nn.Dropout(shape.dropout)

    def forward(self, states: Tensor, cos: Tensor, sin: Tensor, scope: AttentionScope) -> Tensor:
        qkv = self.qkv(self.attention_norm(states)).unflatten(1, (3, -1, self.head_width))
        turning, value = qkv.split([2, 1], dim=1)
        swapped = turning.unflatten(3, (2, -1)).flip(3).flatten(3)
        query, key = torch.addcmul(turning * cos, swapped, sin).to(qkv.dtype).unbind(dim=1)
        attended = scope.attend(self, query, key, value.squeeze(1), None)
        states = states + self.dropout(self.attention_out(attended.flatten(1)))
        gate, up = self.gate_and_up(self.mlp_norm(states)).chunk(2, dim=-1)
        return states + self.dropout(self.down(silu(gate) * up))


class Transformer(nn.Module):
    def __init__(self, width: int, shape: TransformerShape) -> None:
        super().__init__()
        if width % shape.head_width or shape.head_width % 2:
            raise VoicegraftError(f"head_width {shape.head_width} must be even and divide the width, {width}.")
        self.head_width = shape.head_width
        self.blocks = nn.ModuleList(Block(width, shape) for _ in range(shape.layers))
        self.norm = RMSNorm(width)

    def over_spans(self, states: Tensor, lengths: Sequence[int]) -> Tensor:
        return self(states, Spans(lengths, states.device))

    def open_cache(self) -> KeyValues:
        return KeyValues()

    def forward(self, states: Tensor, scope: AttentionScope) -> Tensor:
        """[positions, width] to the same."""
        # Computed here, not kept in a buffer, so that casting the module to bf16 cannot round the frequencies.
        exponents = torch.arange(0, self.head_width, 2, device=states.device, dtype=torch.float32) / self.head_width
        angles = scope.positions[:, None, None, None] * ROTARY_BASE**-exponents
        cos, sin = torch.cat([angles.cos()] * 2, dim=3), torch.cat([-angles.sin(), angles.sin()], dim=3)
        for block in self.blocks:
            states = block(states, cos, sin, scope)
        return self.norm(states)
