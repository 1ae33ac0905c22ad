"""For decoding on a CPU: matrices stored as its kernels read them, which otherwise rearrange them at every step."""

import torch
from torch import Tensor, nn

from voicegraft.models.speech_output import SpeechOutput
from voicegraft.models.transformer import Transformer


class PrepackedLinear(nn.Module):
    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self._matrix = torch.ops.mkldnn._reorder_linear_weight(weight.detach(), 1)

    def forward(self, states: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(states, self._matrix, None, "none", [], "")


def prepack(network: nn.Module) -> None:
    """Replaces the matrices of our own transformers and speech outputs. The network can then only decode."""
    if not (torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()):  # where it was measured
        return
    for part in [module for module in network.modules() if isinstance(module, Transformer | SpeechOutput)]:
        for name in [name for name, module in part.named_modules() if isinstance(module, nn.Linear)]:
            part.set_submodule(name, PrepackedLinear(part.get_parameter(f"{name}.weight")))
