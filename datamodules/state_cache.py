"""A disk cache for the outputs of frozen networks."""

import hashlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from voicegraft.console import say
from voicegraft.files import atomic_write

SUFFIX = ".safetensors"


@dataclass(frozen=True)
class CacheSettings:
    """
    Args:
        max_gigabytes: The cap on the folder. 0 turns the cache off.
        folder: Defaults to `cache` in the run folder. Runs may share one.
    """

    max_gigabytes: float = 0.0
    folder: str | None = None


class StateCache:
    """A full cache keeps what it has: passes are cyclic, so evicting would drop each entry before its next use."""

    def __init__(self, settings: CacheSettings, run: Path, producer: str, writers: int) -> None:
        """`producer` names all that decides a value besides its input: weights, layer and precision."""
        self._folder = Path(settings.folder or run / "cache")
        self._producer = producer.encode()
        used = sum(path.stat().st_size for path in self._folder.glob(f"*/*{SUFFIX}"))
        self._room = (settings.max_gigabytes * 1e9 - used) / writers
        self._said_full = False

    def path(self, *inputs: bytes) -> str:
        digest = hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in (self._producer, *inputs)))
        name = digest.hexdigest()[:32]
        return os.path.join(self._folder, name[:2], name + SUFFIX)

    def fetch(self, path: str, compute: Callable[[], Tensor], device: torch.device) -> Tensor:
        try:
            with open(path, "rb") as file:
                return safetensors.torch.load(file.read())["states"].to(device, non_blocking=True)
        except (FileNotFoundError, SafetensorError):
            states = compute()
        data = safetensors.torch.save({"states": states.cpu().contiguous()})
        if len(data) <= self._room:
            self._room -= len(data)
            with atomic_write(Path(path)) as partial:
                partial.write_bytes(data)
        elif not self._said_full:
            self._said_full = True
            say(f"The cache in {self._folder} has reached max_gigabytes; the rest is computed on each pass.")
        return states
