"""The causal transformer that speaks: pre-norm, rotary positions, SwiGLU."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm, silu

from voicegraft.errors import VoicegraftError, require_probability, require_range
from voicegraft.kernels.attention import AttentionScope, Spans
from voicegraft.kernels.decode_cache import KeyValues
from voicegraft.kernels.prepacked import Prepackable

INIT_STD = 0.02
ROTARY_BASE = 10_000


@dataclass(frozen=True)
class TransformerShape:
    """The sizes of a transformer that starts from scratch.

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

    def validate(self, key: str) -> None:
        """Refuses a size that is out of range, by its key in a recipe."""
        require_range(f"{key}.layers", self.layers, least=1)
        require_range(f"{key}.width", self.width, least=1)
        require_range(f"{key}.head_width", self.head_width, least=2)
        require_probability(f"{key}.dropout", self.dropout)


def linear(inputs: int, outputs: int, std: float = INIT_STD) -> nn.Linear:
    """Makes a linear layer with no bias and normally distributed weights."""
    layer = nn.Linear(inputs, outputs, bias=False)
    nn.init.normal_(layer.weight, std=std)
    return layer


def normalise(states: Tensor) -> Tensor:
    """Scales each vector to a root mean square of 1."""
    return rms_norm(states, states.shape[-1:], eps=1e-6)


def rotary_cos_sin(positions: Tensor, head_width: int, base: float = ROTARY_BASE) -> tuple[Tensor, Tensor]:
    """Returns the factors of `apply_rotary_emb`, each [positions, 1, 1, head width]: (cos, cos) and (-sin, sin)."""
    # Computed here, not kept in a buffer, so that casting the module to bf16 cannot round the frequencies.
    exponents = torch.arange(0, head_width, 2, device=positions.device, dtype=torch.float32) / head_width
    angles = positions[:, None, None, None] * base**-exponents
    cos = angles.cos()
    sin = angles.sin()
    return torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1)


def apply_rotary_emb(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turns the halves (x1, x2) of each head into (x1 cos - x2 sin, x2 cos + x1 sin)."""
    halves = x.unflatten(-1, (2, -1))
    x2_x1 = halves.flip(-2).flatten(-2)
    return torch.addcmul(x * cos, x2_x1, sin).to(x.dtype)


class RMSNorm(nn.Module):
    """Computes weight * x / sqrt(mean(x ** 2)) over the last axis, in the weight's precision."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, states: Tensor) -> Tensor:
        return rms_norm(states.to(self.weight.dtype), self.weight.shape, self.weight, eps=1e-6)


class Block(nn.Module):
    """One layer of the transformer maps x, [positions, width], to the same shape.

    x = x + dropout(attention(norm(x)))
    x = x + dropout(down(silu(gate(norm(x))) * up(norm(x))))
    """

    def __init__(self, width: int, shape: TransformerShape) -> None:
        super().__init__()
        self.head_width = shape.head_width
        hidden = 64 * math.ceil(width * 8 / 3 / 64)
        output_std = INIT_STD / math.sqrt(2 * shape.layers)
        self.attention_norm = RMSNorm(width)
        self.mlp_norm = RMSNorm(width)
        self.qkv = linear(width, 3 * width)
        self.attention_out = linear(width, width, std=output_std)
        self.gate_and_up = linear(width, 2 * hidden)
        self.down = linear(hidden, width, std=output_std)
        self.dropout = nn.Dropout(shape.dropout)

    def forward(self, states: Tensor, cos: Tensor, sin: Tensor, scope: AttentionScope) -> Tensor:
        states = states + self.dropout(self._attention(self.attention_norm(states), cos, sin, scope))
        return states + self.dropout(self._mlp(self.mlp_norm(states)))

    def _attention(self, x: Tensor, cos: Tensor, sin: Tensor, scope: AttentionScope) -> Tensor:
        qkv = self.qkv(x).unflatten(1, (3, -1, self.head_width))  # [positions, 3, heads, head width]
        qk, v = qkv.split([2, 1], dim=1)
        q, k = apply_rotary_emb(qk, cos, sin).unbind(dim=1)
        heads = scope.attend(self, q, k, v.squeeze(1), scale=None)
        return self.attention_out(heads.flatten(1))

    def _mlp(self, x: Tensor) -> Tensor:
        gate, up = self.gate_and_up(x).chunk(2, dim=-1)
        return self.down(silu(gate) * up)


class Transformer(Prepackable):
    """A stack of `Block`s and a final norm map [positions, width] to the same shape.

    The input is a flat run of several sequences. The scope says which positions see each other, and numbers them.
    """

    def __init__(self, width: int, shape: TransformerShape) -> None:
        super().__init__()
        if width % shape.head_width or shape.head_width % 2:
            raise VoicegraftError(f"head_width {shape.head_width} must be even and divide the width, {width}.")
        self.head_width = shape.head_width
        self.blocks = nn.ModuleList(Block(width, shape) for _ in range(shape.layers))
        self.norm = RMSNorm(width)

    def over_spans(self, states: Tensor, lengths: Sequence[int]) -> Tensor:
        """Runs whole sequences of these lengths, as training does."""
        return self(states, Spans(lengths, states.device))

    def open_cache(self) -> KeyValues:
        return KeyValues()

    def forward(self, states: Tensor, scope: AttentionScope) -> Tensor:
        cos, sin = rotary_cos_sin(scope.positions, self.head_width)
        for block in self.blocks:
            states = block(states, cos, sin, scope)
        return self.norm(states)
