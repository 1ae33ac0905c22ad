"""Agreement among ranks on small Python values."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

from voicegraft.errors import VoicegraftError

T = TypeVar("T")


class Ranks:
    """The processes of a job. They talk over a CPU group of their own, which never waits for an accelerator's queue."""

    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank = rank
        self.size = size
        self._group: Any = None

    def connect(self, timeout: timedelta | None = None) -> None:
        if self.size > 1:
            self._group = dist.new_group(backend="gloo", timeout=timeout)

    def gather(self, value: T) -> list[T]:
        """Returns every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            try:
                dist.all_gather_object(values, value, group=self._group)
            except RuntimeError as error:
                raise VoicegraftError(
                    f"Rank {self.rank} lost contact with another rank. The same command continues the run."
                ) from error
        return values

    def from_first(self, work: Callable[[], T]) -> T:
        """Runs `work` on rank 0 alone. Every rank gets its result, or raises its refusal."""
        outcome: T | VoicegraftError | None = None
        if self.rank == 0:
            try:
                outcome = work()
            except VoicegraftError as error:
                if self.size == 1:
                    raise
                outcome = VoicegraftError(str(error))
        outcome = self.gather(outcome)[0]
        if isinstance(outcome, VoicegraftError):
            raise outcome
        return outcome  # type: ignore[return-value]
