"""`torch.compile` for the layers of a stack, whenever they run over packed spans."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from voicegraft import self_check
from voicegraft.models.attention import Spans

FEWEST_POSITIONS = 2  # torch specialises on sizes below it, and would compile again
MOST_VERSIONS = 64  # of one layer class: by stack, with and without gradients, and in and out of training


def compile_layers(name: str, layers: Iterable[nn.Module]) -> None:
    """Lengths are symbolic and the layers share their code, so one compilation serves all layers and batches.

    Hooks, sharding and activation checkpointing wrap a layer's `forward`, and so stay outside. Decoding is untouched.
    """
    torch._dynamo.config.recompile_limit = max(MOST_VERSIONS, torch._dynamo.config.recompile_limit)
    stack = _Stack(name)
    for layer in layers:
        layer.forward = partial(stack.run, layer)


def _plain(layer: nn.Module, states: Tensor, *arguments: Any, **options: Any) -> Any:
    return type(layer).forward(layer, states, *arguments, **options)


class _Stack:
    def __init__(self, name: str) -> None:
        self._name, self._trusted = name, dict[bool, bool]()
        # With torch's own random numbers, dropout is the same on both paths.
        self._compiled = torch.compile(_plain, dynamic=True, options={"fallback_random": True})

    def run(self, layer: nn.Module, states: Tensor, *arguments: Any, **options: Any) -> Any:
        spans = next((each for each in (*arguments, *options.values()) if isinstance(each, Spans)), None)
        if spans is None or len(spans.positions) < FEWEST_POSITIONS:
            return _plain(layer, states, *arguments, **options)
        if (backward := states.requires_grad) not in self._trusted:
            quick, plain = (
                partial(_trial, path, layer, states, arguments, options) for path in (self._compiled, _plain)
            )
            self._trusted[backward] = self_check.agrees(f"torch.compile for {self._name}", quick, plain())
        return (self._compiled if self._trusted[backward] else _plain)(layer, states, *arguments, **options)


def _trial(
    path: Callable[..., Any], layer: nn.Module, states: Tensor, arguments: tuple[Any, ...], options: dict[str, Any]
) -> list[Tensor]:
    """What the layer adds to its input, and likewise for the gradient. It leaves no trace in the step around it."""
    own = states.detach().requires_grad_(states.requires_grad)
    devices = [states.device] if states.is_cuda else []
    with torch.random.fork_rng(devices), saved_tensors_hooks(Tensor.detach, lambda saved: saved):
        output = path(layer, own, *arguments, **options)
        change = (output[0] if isinstance(output, tuple) else output) - own
        return [change, *torch.autograd.grad(change, own, torch.randn_like(change))] if own.requires_grad else [change]
