"""One-dimensional convolutions whose channels lie side by side in memory.

That is the order in which oneDNN and cuDNN compute, so no layer transposes its input and its output. PyTorch keeps
it only for images, and a signal is therefore taken as an image of one row.
"""

from torch import Tensor
from torch.nn.functional import conv2d, conv_transpose2d, linear, pad

LARGE_WEIGHT = 2**20


def channels_last(tensor: Tensor) -> Tensor:
    """Maps a signal [batch, channels, time], or a convolution's weight, to the same values in that order."""
    return _as_image(tensor).squeeze(2)


def conv1d(
    signal: Tensor, weight: Tensor, bias: Tensor | None, *, stride: int, padding: int, dilation: int, groups: int = 1
) -> Tensor:
    # One channel has no order for conv2d to keep, and a large weight takes it longer to rearrange than to apply.
    if dilation == groups == 1 and (signal.shape[1] == 1 or weight.numel() >= LARGE_WEIGHT):
        windows = pad(signal.transpose(1, 2), (0, 0, padding, padding)).unfold(1, weight.shape[2], stride)
        inputs = windows.transpose(2, 3).flatten(2).contiguous()  # [batch, steps, kernel * channels]
        return linear(inputs, weight.transpose(1, 2).flatten(1), bias).transpose(1, 2)
    image = conv2d(_as_image(signal), _as_image(weight), bias, (1, stride), (0, padding), (1, dilation), groups)
    return image.squeeze(2)


def conv_transpose1d(signal: Tensor, weight: Tensor, bias: Tensor | None, *, stride: int, padding: int) -> Tensor:
    return conv_transpose2d(_as_image(signal), _as_image(weight), bias, (1, stride), (0, padding)).squeeze(2)


def _as_image(tensor: Tensor) -> Tensor:
    return tensor.transpose(1, 2).contiguous().unsqueeze(1).permute(0, 3, 1, 2)
