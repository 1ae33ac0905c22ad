"""The lock that lets one job at a time write a run's folder.

It is a POSIX lock: the system drops it when its process dies, and loader workers do not inherit it. Between nodes that
is not enough. Lustre frees a dead node's lock minutes late, and under `localflock` other nodes never see it. So the
holder also writes its name into the file, and keeps touching it.
"""

import fcntl
import os
import re
import socket
import threading
import time
from contextlib import suppress
from pathlib import Path

from voicegraft import signals
from voicegraft.console import say
from voicegraft.errors import PassingFault, VoicegraftError

HOLDER = re.compile(r"(process \d+ on (?P<host>\S*))?")  # empty once a job has let go
BEAT_SECONDS = 15.0
BEATS_TO_BE_DEAD = 5  # longer than the minute for which NFS may show a file's old time
BEATS_TO_GIVE_UP = 24


class RunLock:
    """Holds the file `lock` of a folder, from `acquire` to `release`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._path = folder / "lock"
        self._file: int | None = None
        self._released = threading.Event()

    @property
    def is_held(self) -> bool:
        return self._file is not None

    def acquire(self) -> None:
        file = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            self._take_over(file)
        except BaseException:
            os.close(file)
            raise
        self._file = file
        with suppress(OSError):  # on a full disk the lock still holds, and only lacks its holder's name
            os.ftruncate(file, 0)
            os.pwrite(file, f"process {os.getpid()} on {socket.gethostname()}".encode(), 0)
        self._released.clear()
        self._heart = threading.Thread(target=self._beat, args=(file,), daemon=True, name="run lock")
        self._heart.start()

    def release(self) -> None:
        if self._file is None:
            return
        self._released.set()
        self._heart.join()
        with suppress(OSError):
            os.ftruncate(self._file, 0)
        os.close(self._file)
        self._file = None

    def _beat(self, file: int) -> None:
        while not self._released.wait(BEAT_SECONDS):
            with suppress(OSError):
                os.utime(file)

    def _take_over(self, file: int) -> None:
        holder = HOLDER.fullmatch(os.read(file, 200).decode(errors="replace"))
        if not holder:
            raise VoicegraftError(
                f"{self._path} was not written by a run, and would be replaced. Move it, or use another --run_dir."
            )
        is_elsewhere = holder["host"] not in (None, socket.gethostname())
        if not (self._outlasts(file, holder[0]) if is_elsewhere else self._try_lock(file)):
            raise VoicegraftError(
                f"{self._folder} is in use by {holder[0] or 'another job'}. Wait for it, or give another --run_dir."
            )

    def _outlasts(self, file: int, holder: str) -> bool:
        """Takes the lock from a job on another node, unless that shows a sign of life."""
        before = os.fstat(file)
        if time.time() - before.st_mtime > BEATS_TO_GIVE_UP * BEAT_SECONDS and self._try_lock(file):
            return True
        say(f"Waiting to see that {holder}, which last used {self._folder}, has ended.")
        for beats in range(1, BEATS_TO_GIVE_UP + 1):
            time.sleep(BEAT_SECONDS)
            now = os.fstat(file)
            has_let_go = not now.st_size
            if now.st_mtime_ns != before.st_mtime_ns and not has_let_go:
                return False
            if (has_let_go or beats >= BEATS_TO_BE_DEAD) and self._try_lock(file):
                return True
            if signals.received():
                break
        raise PassingFault(f"{self._folder} is still locked for {holder}, which shows no sign of life.")

    def _try_lock(self, file: int) -> bool:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            return False
        except OSError as error:
            raise VoicegraftError(
                f"Cannot lock {self._folder}: {error.strerror}. Use a file system with locks."
            ) from error
        return True
