"""For decoding on a CPU: matrices stored as its kernels read them, which otherwise rearrange them at every step.

The plain twin is `nn.Linear`.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from voicegraft.internals.torch_private import cpu_has_bf16, prepack_weight, prepacked_linear
from voicegraft.kernels import self_check

MOST_COPIED_BYTES = 2e9


def is_quicker(device: torch.device) -> bool:
    """Whether to prepack on this device. The gain was measured only on processors with native bf16."""
    has_kernels = device.type == "cpu" and torch.backends.mkldnn.is_available() and cpu_has_bf16()
    return has_kernels and self_check.quick_paths_are_on()


class Prepackable(nn.Module):
    """Marks a module that, in decoding, only calls its linear layers and never reads their weights."""


class PrepackedLinear(nn.Module):
    """Computes what `linear` does from a prepacked copy of its matrix. It has no backward pass."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self._matrix = prepack_weight(linear.weight.detach())
        self.bias = linear.bias

    def forward(self, states: Tensor) -> Tensor:
        return prepacked_linear(states, self._matrix, self.bias)


def prepack(network: nn.Module) -> None:
    """Replaces the linear layers within each `Prepackable` part. The network can then only decode."""
    for part in [module for module in network.modules() if isinstance(module, Prepackable)]:
        for name, module in list(part.named_modules()):
            if isinstance(module, nn.Linear):
                part.set_submodule(name, PrepackedLinear(module))


class PrepackedCopies:
    """Holds copies for a frozen model, which must stay untouched outside our own steps. A large one gets none."""

    def __init__(self, parts: Iterable[nn.Module] = ()) -> None:
        linears = [module for part in parts for module in part.modules() if type(module) is nn.Linear]
        fits = sum(linear.weight.nbytes for linear in linears) <= MOST_COPIED_BYTES
        self._copies = {linear: PrepackedLinear(linear).forward for linear in linears if fits}

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Within it, the model's linear layers compute from the copies."""
        for linear, forward in self._copies.items():
            vars(linear)["forward"] = forward
        try:
            yield
        finally:
            for linear in self._copies:
                del vars(linear)["forward"]
