"""A quick path is trusted only after it has agreed with the plain one on this machine."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from voicegraft.console import say

TOLERANCE = 0.05  # relative; rounding in bf16 stays well below it, and a wrong mask or position goes far above
refused: dict[str, str] = {}  # why each path that failed did so


def agrees(name: str, quick: Callable[[], Sequence[Tensor]], wanted: Sequence[Tensor]) -> bool:
    try:
        pairs = zip(quick(), wanted, strict=True)
        errors = [(found.float() - right.float()).norm() / (right.float().norm() + 1e-12) for found, right in pairs]
        if (error := float(torch.stack(errors).detach().max())) <= TOLERANCE:
            return True
        refused[name] = f"it differs from the plain path by a relative {error:.2g}"
    except Exception as failure:  # compilers and kernels fail in ways of their own
        refused[name] = f"{type(failure).__name__}: {str(failure).strip().splitlines()[:1]}"
    say(f"Not using {name}, so this will be slower: {refused[name]}.")
    return False
