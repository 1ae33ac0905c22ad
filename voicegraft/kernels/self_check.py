"""Decides which quick paths are used.

A quick path is trusted only after it has agreed with the plain one on this machine, and a refusal is said aloud.
Ranks must also choose alike. ZeRO-2 reduces gradients by the order in which they arrive, which depends on the path,
so ranks on unlike paths would add up unlike tensors.
"""

import os
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from voicegraft.console import say
from voicegraft.errors import VoicegraftError

SWITCH = "VOICEGRAFT_QUICK_PATHS"
TOLERANCE = 0.05  # relative; rounding in bf16 stays well below it, and a wrong mask or position goes far above
_ALL_PATHS = "any quick path"
# The CPU's allocator and CUDA's libraries raise a plain RuntimeError.
_OUT_OF_MEMORY = re.compile(r"out of memory|(can't|cannot) allocate memory|alloc_failed|bad_alloc", re.IGNORECASE)

refused: dict[str, str] = {}  # by the name of each path that is not used, the reason
_vetoed: set[str] = set()  # the paths that some rank of this job has refused


class _Vote(NamedTuple):
    approves: bool
    quick_paths_are_on: bool
    refused: dict[str, str]


def quick_paths_are_on() -> bool:
    """The one switch: `VOICEGRAFT_QUICK_PATHS=0` leaves only the plain paths."""
    value = os.environ.get(SWITCH) or "1"
    if value not in ("0", "1"):
        raise VoicegraftError(f"The environment variable {SWITCH} must be 0 or 1, not {value!r}.")
    return value == "1" and _ALL_PATHS not in _vetoed


def agrees(name: str, quick: Callable[[], Sequence[Tensor]], wanted: Sequence[Tensor]) -> bool:
    """Whether the path called `name` runs and gives the tensors that the plain path gave. If not, it is refused."""
    try:
        errors = [_relative_error(found, right) for found, right in zip(quick(), wanted, strict=True)]
        error = float(torch.stack(errors).max())
    except Exception as failure:  # compilers and kernels fail in ways of their own
        if _is_out_of_memory(failure):  # that says nothing about the path, and the plain one needs more
            raise
        first_line = str(failure).strip().partition("\n")[0]
        refuse(name, f"{first_line.rstrip('.')} ({type(failure).__name__})")
        return False
    if not error <= TOLERANCE:
        refuse(name, f"it differs from the plain path by a relative {error:.2g}")
    return error <= TOLERANCE


def refuse(name: str, reason: str) -> None:
    """Records that the path called `name` is not used, and says so once."""
    if refused.get(name) != reason:
        say(f"Not using {name}, so this will be slower: {reason}.")
    refused[name] = reason


def has_other_ranks() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def agree_across_ranks(approves: bool = True) -> bool:
    """Vetoes on every rank the paths that any rank has refused so far, and returns whether all ranks approve.

    It is a collective, so all ranks must call it at the same point.
    """
    if not has_other_ranks():
        return approves
    votes = [_Vote(approves, quick_paths_are_on(), refused)] * dist.get_world_size()
    dist.all_gather_object(votes, votes[0])
    for rank, vote in enumerate(votes):
        if quick_paths_are_on() and not vote.quick_paths_are_on:
            _vetoed.add(_ALL_PATHS)
            refuse(_ALL_PATHS, f"rank {rank} has {SWITCH}=0")
        for name, reason in list(vote.refused.items()):
            _vetoed.add(name)
            if name not in refused:
                refuse(name, f"on rank {rank}, {reason}")
    return all(vote.approves for vote in votes)


def is_vetoed(name: str) -> bool:
    """Whether `agree_across_ranks` found that some rank has refused the path called `name`."""
    return name in _vetoed


def _relative_error(found: Tensor, wanted: Tensor) -> Tensor:
    wanted = wanted.detach().float()
    return (found.detach().float() - wanted).norm() / (wanted.norm() + 1e-12)


def _is_out_of_memory(error: BaseException | None) -> bool:
    """The compiler wraps the errors that it meets, so their causes count too."""
    while error is not None:
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or _OUT_OF_MEMORY.search(str(error)):
            return True
        error = error.__cause__ or error.__context__
    return False
