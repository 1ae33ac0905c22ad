"""For decoding on a CPU: matrices stored as its kernels read them, which otherwise rearrange them at every step."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from voicegraft.models.speech_output import SpeechOutput
from voicegraft.models.transformer import Transformer

MOST_COPIED_BYTES = 2e9


def is_quicker(device: torch.device) -> bool:
    """On the processors where that was measured."""
    return device.type == "cpu" and torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()


class PrepackedLinear(nn.Module):
    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self._matrix, self.bias = torch.ops.mkldnn._reorder_linear_weight(linear.weight.detach(), 1), linear.bias

    def forward(self, states: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(states, self._matrix, self.bias, "none", [], "")


def prepack(network: nn.Module) -> None:
    """Replaces the matrices of our own transformers and speech outputs. The network can then only decode."""
    for part in [module for module in network.modules() if isinstance(module, Transformer | SpeechOutput)]:
        for name, module in list(part.named_modules()):
            if isinstance(module, nn.Linear):
                part.set_submodule(name, PrepackedLinear(module))


class PrepackedCopies:
    """For a frozen model, which must stay untouched outside our own steps. A large one gets none."""

    def __init__(self, parts: Iterable[nn.Module] = ()) -> None:
        linears = [module for part in parts for module in part.modules() if type(module) is nn.Linear]
        fits = sum(linear.weight.nbytes for linear in linears) <= MOST_COPIED_BYTES
        self._copies = {linear: PrepackedLinear(linear).forward for linear in linears if fits}

    @contextmanager
    def in_use(self) -> Iterator[None]:
        for linear, forward in self._copies.items():
            vars(linear)["forward"] = forward
        try:
            yield
        finally:
            for linear in self._copies:
                del vars(linear)["forward"]
