"""Mimi's decoder, chunk by chunk and for several replies at once.

Its own `decode` caches the transformer but not the convolutions, and would click. Nor can it batch replies that have
got to different places.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from voicegraft.audio import Audio
from voicegraft.kernels.attention import heads_first, on_device
from voicegraft.kernels.prepacked import PrepackedCopies, product_with
from voicegraft.models.transformer import apply_rotary_emb, rotary_cos_sin
from voicegraft.speech_codecs.base import Codec, PushMany, SoundStream

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# The first convolutions have large weights, which a batch shares. The others have long signals, which a CPU takes
# in pieces that stay in its cache.
EARLY_LAYERS = 6
PIECE_STEPS = 384


@dataclass
class Past:
    """What one reply's next chunk needs of the earlier ones."""

    positions: int = 0  # of the transformer
    recent: dict[Any, Tensor] = field(default_factory=dict)  # by layer, the end of its input

    def before(self, layer: Any, signal: Tensor, reach: int) -> Tensor:
        """Puts up to `reach` earlier steps in front of a layer's input, [time, ...]."""
        joined = torch.cat([self.recent[layer], signal]) if layer in self.recent else signal
        self.recent[layer] = joined[-reach:].clone()
        return joined


class _CausalConvolution:
    """Maps [time, channels] as one matrix product over windows. It computes nothing twice, whatever the chunks."""

    def __init__(self, conv: nn.Conv1d | nn.ConvTranspose1d) -> None:
        self._channels = conv.out_channels
        assert conv.bias is not None
        if isinstance(conv, nn.Conv1d):
            self._taps = conv.kernel_size[0]
            self._dilation = conv.dilation[0]
            self._product = product_with(rearrange(conv.weight, "o i k -> o (k i)").contiguous(), conv.bias, False)
        else:  # each input step gives `stride` output steps, from itself and the steps before it
            stride = conv.stride[0]
            self._taps = conv.kernel_size[0] // stride
            self._dilation = 1
            oldest_first = conv.weight.unflatten(2, (self._taps, stride)).flip(2)
            weight = rearrange(oldest_first, "i o k s -> (s o) (k i)").contiguous()
            self._product = product_with(weight, conv.bias.repeat(stride), False)

    def __call__(self, signals: Sequence[Tensor], pasts: Sequence[Past]) -> list[Tensor]:
        windows = [self._windows(signal, past) for signal, past in zip(signals, pasts, strict=True)]
        outputs = self._product(windows[0] if len(windows) == 1 else torch.cat(windows))
        return [each.view(-1, self._channels) for each in outputs.split([len(signal) for signal in signals])]

    def _windows(self, signal: Tensor, past: Past) -> Tensor:
        if not (reach := (self._taps - 1) * self._dilation):
            return signal
        if self not in past.recent:
            past.recent[self] = signal.new_zeros(reach, signal.shape[1])
        joined = past.before(self, signal, reach)
        return torch.cat([joined[at : at + len(signal)] for at in range(0, reach + 1, self._dilation)], dim=1)


class StreamingDecoder:
    """Holds the decoder's stages in the form that all of a codec's streams share. Signals are [time, channels]."""

    def __init__(self, codec: Codec, model: "PreTrainedModel") -> None:
        self._codec = codec
        self._model: Any = model
        # transformers 5.27 moved the first two stages into `decoder`.
        stages = self._model.decoder if hasattr(self._model.decoder, "decoder_seanet") else self._model
        self._upsampler = stages.upsample
        self._blocks = stages.decoder_transformer.layers
        self._products = PrepackedCopies(self._blocks, copies=False)
        layers = getattr(stages, "decoder_seanet", self._model.decoder).layers
        self._early = layers[:EARLY_LAYERS]
        self._late = layers[EARLY_LAYERS:]
        convolutions = (each for each in layers.modules() if isinstance(each, nn.Conv1d | nn.ConvTranspose1d))
        self._convolutions = {conv: _CausalConvolution(conv) for conv in convolutions}

    def push_many(self, streams: Sequence[Any], tokens: Sequence[Tensor]) -> list[list[Audio]]:
        codes = [self._codec.frames_of(each).T for each in tokens]
        sounds = self.sounds(codes, [stream.past for stream in streams])
        return [[Audio(sound.cpu(), self._model.config.sampling_rate)] for sound in sounds]

    @torch.no_grad()
    def sounds(self, codes: Sequence[Tensor], pasts: Sequence[Past]) -> list[Tensor]:
        """Maps each reply's next codes, [codebooks, frames], to their samples."""
        device = self._model.device
        with torch.autocast(device.type, enabled=False), self._products.in_use():
            frames = self._model.quantizer.decode(torch.cat(list(codes), dim=1)[None].to(device))[0].T
            own_frames = frames.split([each.shape[1] for each in codes])
            states = self._transform(list(map(self._upsample, own_frames, pasts)), pasts)
            return list(map(self._samples, self._convolve(self._early, states, pasts), pasts))

    def _upsample(self, frames: Tensor, past: Past) -> Tensor:
        seen = past.before(self._upsampler, frames, reach=1)
        states = self._upsampler(seen.T[None])[0].T
        return states[-len(frames) * (len(states) // len(seen)) :]

    def _transform(self, signals: list[Tensor], pasts: Sequence[Past]) -> list[Tensor]:
        config = self._model.config
        counts = [len(signal) for signal in signals]
        positions: list[int] = []
        for past, count in zip(pasts, counts, strict=True):
            positions += range(past.positions, past.positions + count)
            past.positions += count
        states = torch.cat(signals)
        base = config.rope_parameters["rope_theta"]
        cos, sin = rotary_cos_sin(on_device(positions, states.device), config.head_dim, base)
        for block in self._blocks:
            attention = block.self_attn
            normed = block.input_layernorm(states)
            q, k, v = (each(normed) for each in (attention.q_proj, attention.k_proj, attention.v_proj))
            qk = torch.stack([q, k], dim=1).unflatten(2, (-1, config.head_dim))  # [positions, 2, heads, head width]
            q, k = apply_rotary_emb(qk, cos, sin).unbind(dim=1)
            kv = torch.stack([k, v.view_as(k)], dim=1)
            heads = [
                _attend(own_q, past.before(block, own_kv, config.sliding_window - 1), config.sliding_window)
                for own_q, own_kv, past in zip(q.split(counts), kv.split(counts), pasts, strict=True)
            ]
            states = states + block.self_attn_layer_scale(attention.o_proj(torch.cat(heads).flatten(1)))
            states = states + block.mlp_layer_scale(block.mlp(block.post_attention_layernorm(states)))
        return list(states.split(counts))

    def _samples(self, signal: Tensor, past: Past) -> Tensor:
        pieces = signal.split(PIECE_STEPS) if signal.is_cpu else [signal]
        return torch.cat([self._convolve(self._late, [piece], [past])[0] for piece in pieces]).flatten()

    def _convolve(self, layers: Any, signals: list[Tensor], pasts: Sequence[Past]) -> list[Tensor]:
        for layer in layers:
            if hasattr(layer, "block"):
                shortcuts = self._convolve([layer.shortcut], signals, pasts)
                signals = list(map(torch.add, shortcuts, self._convolve(layer.block, signals, pasts)))
            elif hasattr(layer, "conv"):
                signals = self._convolutions[layer.conv](signals, pasts)
            else:
                signals = list(map(layer, signals))
        return signals


def _attend(q: Tensor, kv: Tensor, window: int) -> Tensor:
    """Each of the newest positions of `kv`, [positions, 2, heads, head width], sees itself and `window` - 1 before."""
    earlier = len(kv) - len(q)
    mask = q.new_ones(len(q), len(kv), dtype=torch.bool).tril(earlier).triu(earlier - window + 1)
    k, v = map(heads_first, kv.unbind(dim=1))
    return scaled_dot_product_attention(heads_first(q), k, v, mask)[0].transpose(0, 1)


class MimiStream(SoundStream):
    """Gives the sound of each chunk as soon as it has the chunk."""

    def __init__(self, codec: Codec, decoder: StreamingDecoder) -> None:
        super().__init__(codec)
        self.past = Past()
        self._decoder = decoder

    @property
    def push_many(self) -> PushMany:
        return self._decoder.push_many

    def push(self, tokens: Tensor) -> Iterator[Audio]:
        yield from self._decoder.push_many([self], [tokens])[0]
