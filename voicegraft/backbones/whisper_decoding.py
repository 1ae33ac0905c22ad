"""Steps of Whisper's decoder for several transcripts at once, each over a clip and a cache of its own."""

from collections.abc import Sequence
from typing import Any

import torch
from einops import einsum, rearrange
from torch import Tensor

from voicegraft.backbones.base import TextStream
from voicegraft.backbones.passage import Passage
from voicegraft.kernels.attention import on_device
from voicegraft.kernels.decode_cache import KeyValues, Steps


class WhisperStream(TextStream):
    """Holds the keys and values of one transcript so far, and its clip."""

    frames: Tensor  # [1500, width]: the encoder's output, which is set before the first step

    def __init__(self, backbone: Any) -> None:
        self._backbone = backbone
        self.cache = KeyValues()

    def feed(self, passage: Passage) -> Tensor:
        return self._backbone.feeder(1)([self], [passage])[1][0]


class _Clips:
    """The decoder's attention to the clips of a batch, computed with no keys or values.

        q . (W_k f) = (W_k^T q) . f        and        sum of p (W_v f) = W_v (sum of p f)

    So the projections act on a step's few queries, and not on a clip's 1,500 frames f. Every layer and head then
    reads the same frames, which take a twelfth of the memory of whisper-base's keys and values, and a 64th of large's.
    """

    def __init__(self, streams: Sequence[WhisperStream], counts: list[int]) -> None:
        self._frames = torch.stack([stream.frames for stream in streams])  # [clips, 1500, width]
        self._most = max(counts)
        # Each position's place in a grid that has `_most` for every clip.
        places = [row * self._most + column for row, count in enumerate(counts) for column in range(count)]
        self._places = on_device(places, self._frames.device)

    def attend(self, attention: Any, states: Tensor) -> Tensor:
        """Maps [positions, width] to the same, before the output projection."""
        frames = self._frames
        w_k, w_v = (each.weight.unflatten(0, (-1, attention.head_dim)) for each in (attention.k_proj, attention.v_proj))
        q = einsum(_by_head(attention, "q_proj", states) * attention.scaling, w_k, "p h d, h d w -> p h w")
        grid = q.new_zeros(len(frames) * self._most, *q.shape[1:]).index_copy_(0, self._places, q)
        scores = rearrange(grid, "(clips p) h w -> clips (p h) w", p=self._most) @ frames.mT
        mixed = (scores.softmax(dim=2) @ frames).view_as(grid).index_select(0, self._places)
        return einsum(mixed, w_v, "p h w, h d w -> p h d").flatten(1) + attention.v_proj.bias


def step(
    model: Any, streams: Sequence[WhisperStream], token_ids: Sequence[Sequence[int]], tap_layer: int
) -> tuple[Tensor, Tensor]:
    """Appends tokens to each stream. Returns a layer's newest states, and the logits of the next tokens."""
    decoder = model.model.decoder
    counts = [len(tokens) for tokens in token_ids]
    scope = Steps([stream.cache for stream in streams], counts, model.device)
    clips = _Clips(streams, counts)
    states = decoder.embed_tokens(on_device([token for tokens in token_ids for token in tokens], model.device))
    states = states + decoder.embed_positions.weight[scope.positions]
    for number, layer in enumerate(decoder.layers):
        attention = layer.self_attn
        normed = layer.self_attn_layer_norm(states)
        q, k, v = (_by_head(attention, part, normed) for part in ("q_proj", "k_proj", "v_proj"))
        states = states + attention.out_proj(scope.attend(attention, q, k, v, attention.scaling).flatten(1))

        attention = layer.encoder_attn
        states = states + attention.out_proj(clips.attend(attention, layer.encoder_attn_layer_norm(states)))

        states = states + layer.fc2(layer.activation_fn(layer.fc1(layer.final_layer_norm(states))))
        if number + 1 == tap_layer:
            taps = scope.last(states)
    for stream in streams:
        stream.length = stream.cache.length
    return taps, model.proj_out(decoder.layer_norm(scope.last(states)))


def _by_head(attention: Any, projection: str, states: Tensor) -> Tensor:
    """Maps [positions, width] to [positions, heads, head width]."""
    return getattr(attention, projection)(states).view(len(states), -1, attention.head_dim)
