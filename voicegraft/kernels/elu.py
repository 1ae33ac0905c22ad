"""ELU for bf16 on a processor. PyTorch's own uses `expm1`, which is slow, and more exact than bf16 can show."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from voicegraft.kernels import self_check


def elu(signal: Tensor) -> Tensor:
    """`signal` is [batch, channels, time], best with its channels last."""
    if not (signal.is_cpu and signal.dtype == torch.bfloat16):
        return functional.elu(signal)
    by_time = signal.transpose(1, 2)
    return _quickest()(by_time.flatten().detach()).view(by_time.shape).transpose(1, 2)


def _through_exp(values: Tensor) -> Tensor:
    return torch.where(values > 0, values, (values.float().exp() - 1).to(values.dtype))


@cache
def _quickest() -> Callable[[Tensor], Tensor]:
    compiled = torch.compile(_through_exp, dynamic=True)
    values = torch.linspace(-4, 1, 2**16, dtype=torch.bfloat16)
    if self_check.quick_paths_are_on() and self_check.agrees(
        "a compiled ELU", lambda: [compiled(values)], [functional.elu(values)]
    ):
        return compiled
    return functional.elu
