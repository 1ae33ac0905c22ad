"""A disk cache for the outputs of frozen networks."""

import hashlib
import os
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from voicegraft.console import say
from voicegraft.errors import VoicegraftError
from voicegraft.files import atomic_write

SUFFIX = ".safetensors"


@dataclass(frozen=True)
class CacheSettings:
    """Sets up a disk cache for a frozen network's outputs.

    Args:
        max_gigabytes: The cap on the folder. 0 turns the cache off.
        folder: Defaults to `cache` in the run folder. Runs may share one.
    """

    max_gigabytes: float = 0.0
    folder: str | None = None


class StateCache:
    """Keeps states by a hash of their input. Once full it evicts nothing, since passes come round in a cycle."""

    def __init__(self, settings: CacheSettings, run: Path, producer: str, writers: int) -> None:
        """`producer` names all that decides a value besides its input: weights, layer and precision."""
        self._folder = Path(settings.folder or run / "cache")
        self._producer = producer.encode()
        used = sum(path.stat().st_size for path in self._folder.glob(f"*/*{SUFFIX}"))
        self._room = (settings.max_gigabytes * 1e9 - used) / writers
        self._is_full = False

    def path(self, *inputs: bytes) -> str:
        digest = hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in (self._producer, *inputs)))
        name = digest.hexdigest()[:32]
        return os.path.join(self._folder, name[:2], name + SUFFIX)

    def fetch(self, path: str, compute: Callable[[], Tensor], device: torch.device) -> Tensor:
        """Returns the entry at `path`. One that is missing or damaged is computed, and kept if there is room."""
        with suppress(OSError, SafetensorError, KeyError), open(path, "rb") as file:
            entry = safetensors.torch.load(file.read())
            if int(entry["crc32"]) == _crc32(entry["states"]):
                return entry["states"].to(device, non_blocking=True)
        states = compute()
        if not self._is_full:
            self._store(path, states.cpu().contiguous())
        return states

    def _store(self, path: str, states: Tensor) -> None:
        data = safetensors.torch.save({"states": states, "crc32": torch.tensor(_crc32(states))})
        try:
            if len(data) > self._room:
                raise VoicegraftError(f"The cache in {self._folder} has reached max_gigabytes.")
            with atomic_write(Path(path)) as partial:
                partial.write_bytes(data)
            self._room -= len(data)
        except VoicegraftError as error:  # a cache only saves time, so a full disk stops nothing
            self._is_full = True
            say(f"{error} What is not cached is computed on each pass.")


def _crc32(states: Tensor) -> int:
    return zlib.crc32(states.flatten().view(torch.uint8).numpy().data)
