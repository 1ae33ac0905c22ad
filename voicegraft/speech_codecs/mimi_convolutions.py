"""A quicker way through the convolutions of Mimi's encoder, which are most of the cost of `prepare`."""

import math

import torch
from torch import Tensor, nn

from voicegraft.kernels.convolution import channels_last, conv1d
from voicegraft.kernels.elu import elu

EARLY_LAYERS = 7  # up to the second downsampling. Their activations are large, and their weights small
PIECE_SAMPLES = 9600  # so much of a clip stays in a processor's cache through those layers


class MimiConvolutions:
    """Takes the place of the `forward` of transformers' `MimiEncoder`, for waveforms of whole frames."""

    def __init__(self, layers: nn.ModuleList) -> None:
        self._early = layers[:EARLY_LAYERS]
        self._late = layers[EARLY_LAYERS:]
        self._stride = 1  # of the early layers together
        reach = 0
        for conv in _convolutions(self._early):
            reach += _left_padding(conv) * self._stride
            self._stride *= conv.stride[0]
        self._context = math.ceil(reach / self._stride) * self._stride
        for conv in _convolutions(layers):
            conv.weight.data = channels_last(conv.weight.data)

    def __call__(self, waveforms: Tensor, padding_cache: None = None) -> Tensor:
        """Maps [clips, 1, time] to [clips, channels, steps]."""
        if not waveforms.is_cpu:
            return _apply(self._late, _apply(self._early, waveforms))
        clips = [torch.cat(self._early_pieces(waveform), dim=1) for waveform in waveforms.split(1)]
        return _apply(self._late, torch.cat(clips).transpose(1, 2))

    def _early_pieces(self, waveform: Tensor) -> list[Tensor]:
        """Each piece is [1, steps, channels]."""
        size = PIECE_SAMPLES // self._stride * self._stride
        pieces = []
        for first in range(0, waveform.shape[-1], size):
            context = min(first, self._context)
            output = _apply(self._early, waveform[..., first - context : first + size])
            pieces.append(output[..., context // self._stride :].transpose(1, 2))
        return pieces


def _convolutions(layers: nn.Module) -> list[nn.Conv1d]:
    return [module for module in layers.modules() if isinstance(module, nn.Conv1d)]


def _left_padding(conv: nn.Conv1d) -> int:
    return (conv.kernel_size[0] - 1) * conv.dilation[0] + 1 - conv.stride[0]


def _apply(layers: nn.ModuleList | list[nn.Module], signal: Tensor) -> Tensor:
    for layer in layers:
        if isinstance(block := getattr(layer, "block", None), nn.ModuleList):
            signal = _apply([layer.get_submodule("shortcut")], signal) + _apply(block, signal)
        elif isinstance(conv := getattr(layer, "conv", None), nn.Conv1d):
            stride = conv.stride[0]
            # Padding both ends and dropping the surplus saves a padded copy of the input.
            padding = _left_padding(conv)
            output = conv1d(signal, conv.weight, conv.bias, stride=stride, padding=padding, dilation=conv.dilation[0])
            signal = output[..., : signal.shape[-1] // stride]
        else:
            signal = elu(signal) if isinstance(layer, nn.ELU) else layer(signal)
    return signal
