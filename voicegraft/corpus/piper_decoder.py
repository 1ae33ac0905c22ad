"""Runs the costly end of a Piper voice in PyTorch, since ONNX Runtime has no bf16 convolutions for a processor.

A voice is a VITS network. Its text encoder and duration predictor stay in ONNX Runtime, in fp32, so every sound keeps
its place and length. Its flow and vocoder, which do most of the work, are read here from the same file.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from torch import Tensor
from torch.nn.functional import leaky_relu, pad

from voicegraft.errors import VoicegraftError
from voicegraft.kernels.convolution import channels_last, conv1d, conv_transpose1d

GRID_FRAMES = 32  # lengths are rounded up to this, since oneDNN builds its kernels anew for each one


def _conv(signal: Tensor, weight: Tensor, bias: Tensor | None = None, **given: Any) -> Tensor:
    stride, padding, dilation = (given[name][0] for name in ("strides", "pads", "dilations"))
    return conv1d(signal, weight, bias, stride=stride, padding=padding, dilation=dilation, groups=given["group"])


def _conv_transpose(signal: Tensor, weight: Tensor, bias: Tensor | None = None, **given: Any) -> Tensor:
    return conv_transpose1d(signal, weight, bias, stride=given["strides"][0], padding=given["pads"][0])


def _slice(tensor: Tensor, start: Tensor, stop: Tensor, axis: Tensor, step: Tensor) -> Tensor:
    if step < 0:  # VITS steps backwards only to reverse all its channels
        return tensor.flip(int(axis))
    kept = range(tensor.shape[int(axis)])[int(start) : int(stop)]
    return tensor.narrow(int(axis), kept.start, len(kept))


OPERATORS: dict[str, Callable[..., Any]] = {
    "Add": torch.add,
    "Concat": lambda *parts, axis: torch.cat(parts, dim=axis),
    "Constant": lambda value: value,
    "ConstantOfShape": lambda shape, value: value,  # it is only added or multiplied, which broadcasts it
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "Div": torch.div,
    "Exp": torch.exp,
    "LeakyRelu": lambda tensor, alpha: leaky_relu(tensor, alpha),
    "Mul": torch.mul,
    "Neg": torch.neg,
    "Shape": lambda tensor: tensor.shape,
    "Sigmoid": torch.sigmoid,
    "Slice": _slice,
    "Split": lambda tensor, sizes, axis: tensor.split(sizes.tolist(), dim=axis),
    "Sub": torch.sub,
    "Tanh": torch.tanh,
    "Unsqueeze": lambda tensor, axis: tensor.unsqueeze(int(axis)),
}


class UnknownLayout(VoicegraftError):
    """A voice holds operators that only ONNX Runtime can run."""


class SplitSession:
    """Stands in for the ONNX Runtime session of a `piper.PiperVoice`."""

    def __init__(self, path: str, options: onnxruntime.SessionOptions, dtype: torch.dtype) -> None:
        model = onnx.load(path)
        graph = model.graph
        first = next((number for number, node in enumerate(graph.node) if node.name.startswith("/flow/")), 0)
        nodes = graph.node[first:]
        if any(node.op_type not in OPERATORS for node in nodes):
            raise UnknownLayout(f"{path} is not laid out as Piper's own voices are. Leave out Piper's precision.")
        read = {name for node in nodes for name in node.input}
        self._dtype = dtype
        self._output = graph.output[0].name
        self._weights = {each.name: self._value(each) for each in graph.initializer if each.name in read}
        self._latents = [name for node in graph.node[:first] for name in node.output if name in read]
        last_reader = {name: number for number, node in enumerate(nodes) for name in node.input}
        self._steps = [
            (
                OPERATORS[node.op_type],
                list(node.input),
                list(node.output),
                {each.name: self._value(onnx.helper.get_attribute_value(each)) for each in node.attribute},
                {name for name in node.input if last_reader[name] == number},
            )
            for number, node in enumerate(nodes)
        ]
        del graph.node[first:], graph.output[:]
        still_read = {name for node in graph.node for name in node.input}
        for unread in [each for each in graph.initializer if each.name not in still_read]:
            graph.initializer.remove(unread)
        graph.output.extend(onnx.helper.make_empty_tensor_value_info(name) for name in self._latents)
        self._encoder = onnxruntime.InferenceSession(
            model.SerializeToString(), options, providers=["CPUExecutionProvider"]
        )

    def _value(self, value: Any) -> Any:
        if not isinstance(value, onnx.TensorProto):
            return value
        tensor = torch.tensor(onnx.numpy_helper.to_array(value))
        tensor = tensor.to(self._dtype) if tensor.is_floating_point() else tensor
        return channels_last(tensor) if tensor.dim() == 3 else tensor

    @torch.inference_mode()
    def run(self, output_names: None, inputs: dict[str, np.ndarray]) -> list[np.ndarray]:
        latents = [torch.from_numpy(each) for each in self._encoder.run(None, inputs)]  # [1, channels, frames or 1]
        frames = max(latent.shape[-1] for latent in latents)
        padding = -frames % GRID_FRAMES
        values = dict(self._weights)
        for name, latent in zip(self._latents, latents, strict=True):
            padded = pad(latent, (0, padding)) if latent.shape[-1] == frames else latent
            values[name] = channels_last(padded.to(self._dtype))
        for operator, reads, writes, attributes, spent in self._steps:
            result = operator(*(values[name] for name in reads), **attributes)
            values.update(zip(writes, result if len(writes) > 1 else [result], strict=True))
            for name in spent:
                del values[name]
        samples = values[self._output].float().flatten()
        return [samples[: len(samples) // (frames + padding) * frames].numpy()]
