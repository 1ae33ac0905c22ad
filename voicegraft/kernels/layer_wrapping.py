"""How the layers of a stack run in training: compiled, and recomputed in the backward pass."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from voicegraft.kernels import self_check
from voicegraft.kernels.attention import Spans

FEWEST_POSITIONS = 2  # torch specialises on sizes below it, and would compile again
MOST_VERSIONS = 64  # by stack, with and without gradients, and in and out of training


def wrap_layers(name: str, layers: Iterable[nn.Module], compiles: bool, recomputes: bool) -> None:
    """Only passes over packed spans are compiled. Their lengths are symbolic, so that happens once for a stack.

    Hooks and sharding surround a layer's `forward`, and so stay outside.
    """
    if compiles or recomputes:
        stack = _Stack(name, compiles, recomputes)
        for layer in layers:
            layer.forward = partial(stack.run, layer)


def _plain(layer: nn.Module, states: Tensor, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    return type(layer).forward(layer, states, *arguments, **options)


class _Stack:
    def __init__(self, name: str, compiles: bool, recomputes: bool) -> None:
        self._name, self._recomputes, self._compiled = name, recomputes, None
        self._trusted: dict[bool, bool] = {}  # by whether there is a backward pass
        if compiles:
            torch._dynamo.config.recompile_limit = max(MOST_VERSIONS, torch._dynamo.config.recompile_limit)
            # With torch's own random numbers, dropout is the same on both paths.
            self._compiled = torch.compile(_plain, dynamic=True, options={"fallback_random": True})

    def run(self, layer: nn.Module, states: Tensor, *arguments: Any, **options: Any) -> Any:
        path = self._path(layer, states, arguments, options)
        if self._recomputes and torch.is_grad_enabled():
            return checkpoint(path, layer, states, arguments, options, use_reentrant=False)
        return path(layer, states, arguments, options)

    def _path(
        self, layer: nn.Module, states: Tensor, arguments: tuple[Any, ...], options: dict[str, Any]
    ) -> Callable[..., Any]:
        spans = next((each for each in (*arguments, *options.values()) if isinstance(each, Spans)), None)
        if self._compiled is None or spans is None or len(spans.positions) < FEWEST_POSITIONS:
            return _plain
        if (backward := states.requires_grad) not in self._trusted:
            quick, plain = (
                partial(_trial, path, layer, states, arguments, options) for path in (self._compiled, _plain)
            )
            self._trusted[backward] = self_check.agrees(f"torch.compile for {self._name}", quick, plain())
        return self._compiled if self._trusted[backward] else _plain


def _trial(path: Callable[..., Any], layer: nn.Module, states: Tensor, *others: Any) -> list[Tensor]:
    """What the layer adds to its input, and likewise for the gradient. It leaves no trace in the step around it."""
    own = states.detach().requires_grad_(states.requires_grad)
    with torch.random.fork_rng([states.device] if states.is_cuda else []):
        output = path(layer, own, *others)
        change = (output[0] if isinstance(output, tuple) else output) - own
        return [change, *torch.autograd.grad(change, own, torch.randn_like(change))] if own.requires_grad else [change]
