"""How the processes of a batch job share its work, and keep other jobs out of its folder."""

import errno
import fcntl
import heapq
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from voicegraft.errors import VoicegraftError
from voicegraft.files import writing
from voicegraft.seeding import stable_seed

LOCK_NAME = ".lock"
MAX_RANKS = 1 << 20
NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)


@dataclass(frozen=True, kw_only=True)
class Share:
    """One process's part of a job: every `world_size`-th piece of work, starting from piece `rank`."""

    rank: int = 0
    world_size: int = 1

    def owns(self, piece: int) -> bool:
        return piece % self.world_size == self.rank

    def balanced(self, sizes: Mapping[int, int]) -> set[int]:
        """Returns this rank's pieces when each, from the largest down, goes to the rank that has the least so far."""
        loads = [(0, rank) for rank in range(min(self.world_size, len(sizes)))]
        own = set()
        for piece in sorted(sizes, key=lambda piece: -sizes[piece]):
            load, rank = loads[0]
            heapq.heapreplace(loads, (load + sizes[piece], rank))
            if rank == self.rank:
                own.add(piece)
        return own


class JobLock:
    """Admits each rank of one job once, and no other job while any of those ranks lives.

    It locks bytes of one empty file, which the system releases when a process dies. Each job has a range of bytes
    that follows from its identity, with one byte for each rank. Byte 0 is for `exclusive`.
    """

    def __init__(self, path: Path, *, job: str, share: Share, guarded: Path) -> None:
        self._path = path
        self._guarded = guarded
        self._first_byte = (stable_seed(job, share.world_size) % (1 << 40) + 1) * MAX_RANKS
        self._rank = share.rank

    def __enter__(self) -> "JobLock":
        with writing(self._path):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            with self.exclusive():
                self._require_free(start=1, length=self._first_byte - 1)
                self._require_free(start=self._first_byte + MAX_RANKS, length=0)  # a length of 0 has no end
                self._lock(fcntl.LOCK_EX | fcntl.LOCK_NB, start=self._first_byte + self._rank)
        except (BlockingIOError, PermissionError) as error:
            os.close(self._descriptor)
            raise VoicegraftError(
                f"{self._guarded} is in use by another job. Wait for it, or give another --out."
            ) from error
        return self

    def __exit__(self, *exception: object) -> None:
        os.close(self._descriptor)

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """Only one rank at a time is within this block."""
        self._lock(fcntl.LOCK_EX, start=0)
        try:
            yield
        finally:
            self._lock(fcntl.LOCK_UN, start=0)

    def _require_free(self, *, start: int, length: int) -> None:
        self._lock(fcntl.LOCK_EX | fcntl.LOCK_NB, start=start, length=length)
        self._lock(fcntl.LOCK_UN, start=start, length=length)

    def _lock(self, operation: int, *, start: int, length: int = 1) -> None:
        try:
            fcntl.lockf(self._descriptor, operation, length, start)
        except OSError as error:
            if error.errno not in NO_LOCKS:  # some cluster file systems are mounted without them
                raise
