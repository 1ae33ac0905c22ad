"""Finding, verifying and reading checkpoints. None of it needs Lightning."""

import errno
import pickle
import re
import struct
import zipfile
import zlib
from pathlib import Path
from typing import IO, Any

import fsspec
import torch

from voicegraft.console import say
from voicegraft.errors import VoicegraftError
from voicegraft.training.migrations import CHECKPOINT_KEY, migrate_checkpoint

CHECKPOINT_FOLDER = "checkpoints"
CHECKPOINT_NAME = re.compile(r"step-(\d{8,})\.ckpt")
NETWORK_PREFIX = "network."
# What zipfile raises for damaged headers, besides its own error.
_ZIP_DAMAGE = (zipfile.BadZipFile, zlib.error, struct.error, EOFError, ValueError, RuntimeError, OverflowError)

Checkpoint = dict[str, Any]


class DamagedCheckpoint(VoicegraftError):
    """A checkpoint whose bytes are not those that were written. No other failure to read one is passed over."""


def checkpoint_path(run: Path, step: int) -> Path:
    return run / CHECKPOINT_FOLDER / f"step-{step:08d}.ckpt"


def checkpoint_steps(run: Path) -> list[int]:
    """Returns the steps that a run folder has checkpoints of, newest first."""
    folder = run / CHECKPOINT_FOLDER
    # Not `glob`, which takes a folder that cannot be read for an empty one.
    names = (CHECKPOINT_NAME.fullmatch(path.name) for path in folder.iterdir()) if folder.is_dir() else ()
    return sorted((int(name.group(1)) for name in names if name), reverse=True)


def is_url(location: str | Path) -> bool:
    return "://" in str(location)


def verify_checkpoint(location: str | Path) -> None:
    """Compares each tensor with the CRC-32 that `torch.save` wrote beside it, which `torch.load` never does."""
    try:
        with _open(location) as file, zipfile.ZipFile(file) as archive:
            is_whole = archive.testzip() is None
    except _ZIP_DAMAGE:
        is_whole = False
    except OSError as error:
        if error.errno != errno.EINVAL:  # which a damaged offset gives, by a seek to before the start
            raise VoicegraftError(f"Cannot read {location}: {error.strerror or repr(error)}.") from error
        is_whole = False
    if not is_whole:
        raise DamagedCheckpoint(f"{location} is not a whole checkpoint: it is cut short or damaged.")


def read_checkpoint(location: str | Path) -> Checkpoint:
    """Returns a verified checkpoint in the present format, from a file or an fsspec URL. It unpickles no code."""
    verify_checkpoint(location)
    try:
        if is_url(location):
            with _open(location) as file:
                checkpoint = torch.load(file, map_location="cpu", weights_only=True)
        else:
            checkpoint = torch.load(location, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError as error:
        raise VoicegraftError(f"{location} holds more than tensors and plain values, so it is not loaded.") from error
    except (RuntimeError, OSError, MemoryError) as error:
        cause = str(error).strip().partition("\n")[0] or "out of memory"
        raise VoicegraftError(f"Cannot load {location}: {cause}") from error
    if not isinstance(checkpoint, dict) or CHECKPOINT_KEY not in checkpoint:
        raise VoicegraftError(f"{location} is not a checkpoint of a voicegraft model.")
    migrate_checkpoint(checkpoint, str(location))
    return checkpoint


def newest_checkpoint(run: Path) -> tuple[Path, Checkpoint] | None:
    """Returns a run's newest whole checkpoint, and says which damaged ones it passes over."""
    steps = checkpoint_steps(run)
    for step in steps:
        path = checkpoint_path(run, step)
        try:
            return path, read_checkpoint(path)
        except DamagedCheckpoint as error:
            say(f"{error} Passing over it.")
    if steps:
        raise VoicegraftError(f"No checkpoint in {run / CHECKPOINT_FOLDER} is whole. Restore one, or use a new folder.")
    return None


def _open(location: str | Path) -> IO[bytes]:
    return fsspec.open(str(location), "rb").open() if is_url(location) else open(location, "rb")
