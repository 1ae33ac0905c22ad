"""The folder that holds everything of one run."""

import fcntl
import os
import platform
import socket
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any, Literal

import yaml

from voicegraft.errors import VoicegraftError
from voicegraft.files import PARTIAL_SUFFIX, atomic_write, write_json
from voicegraft.saved_models import CHECKPOINT_FOLDER

State = Literal["running", "finished", "stopped", "interrupted", "failed"]
PACKAGES = ("voicegraft", "torch", "torchaudio", "lightning", "transformers", "webdataset", "deepspeed", "numpy")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.tensorboard = path / "tensorboard"
        self.samples = path / "samples"
        self._lock: int | None = None

    def acquire(self) -> None:
        """A POSIX lock: the system drops it when its process dies, and loader workers do not inherit it."""
        self.path.mkdir(parents=True, exist_ok=True)
        lock = os.open(self.path / "lock", os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError) as error:
            holder = os.read(lock, 200).decode(errors="replace")
            os.close(lock)
            raise VoicegraftError(
                f"{self.path} is in use by {holder}. Wait for it, or give another --run_dir."
            ) from error
        except OSError as error:
            os.close(lock)
            raise VoicegraftError(
                f"Cannot lock {self.path}: {error.strerror}. Use a file system with locks."
            ) from error
        self._lock = lock
        os.ftruncate(lock, 0)
        os.write(lock, f"process {os.getpid()} on {socket.gethostname()}".encode())
        for leftover in (self.path / CHECKPOINT_FOLDER).glob(f"*{PARTIAL_SUFFIX}"):
            leftover.unlink()

    def release(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def record_job(self, recipe: dict[str, Any]) -> None:
        if self._lock is None:
            return
        with atomic_write(self.path / "recipe.yaml") as partial:
            partial.write_text(yaml.safe_dump(recipe, sort_keys=False, allow_unicode=True), encoding="utf-8")
        write_json(
            self.path / "versions.json", {"python": platform.python_version()} | {p: _version(p) for p in PACKAGES}
        )

    def set_state(self, state: State, step: int, reason: str = "") -> None:
        """Only the job that holds the lock may speak for the run. A scheduler should requeue on `interrupted`."""
        if self._lock is not None:
            write_json(self.path / "status.json", {"state": state, "step": step, "reason": reason})


def _version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None
