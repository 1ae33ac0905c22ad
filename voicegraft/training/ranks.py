"""Agreement among ranks on small Python values."""

from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

from voicegraft.errors import VoicegraftError

T = TypeVar("T")


class Ranks:
    """Talks over a CPU group of its own, so that it never waits for an accelerator's queue."""

    def __init__(self, rank: int = 0, size: int = 1, timeout: timedelta | None = None) -> None:
        self.rank, self.size, self._timeout = rank, size, timeout
        self._group: Any = None

    def connect(self) -> None:
        if self.size > 1:
            self._group = dist.new_group(backend="gloo", timeout=self._timeout)

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            try:
                dist.all_gather_object(values, value, group=self._group)
            except RuntimeError as error:
                raise VoicegraftError(
                    f"Rank {self.rank} lost contact with another rank. The same command continues the run."
                ) from error
        return values
