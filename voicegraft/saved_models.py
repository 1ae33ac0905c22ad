"""Reading checkpoints and exports, and writing exports. None of it needs Lightning."""

import json
import pickle
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from voicegraft.console import say
from voicegraft.errors import VoicegraftError, require_format
from voicegraft.files import atomic_write, require_empty_folder, write_json

CHECKPOINT_FORMAT_VERSION = 1
EXPORT_FORMAT_VERSION = 1
CHECKPOINT_FOLDER = "checkpoints"
CHECKPOINT_KEY = "voicegraft"
NETWORK_PREFIX = "network."
CARD_NAME, WEIGHTS_NAME = "voicegraft.json", "model.safetensors"


class UnreadableCheckpoint(VoicegraftError):
    pass


def checkpoint_path(run: Path, step: int) -> Path:
    return run / CHECKPOINT_FOLDER / f"step-{step:08d}.ckpt"


def checkpoint_steps(run: Path) -> list[int]:
    """Newest first."""
    names = (re.fullmatch(r"step-(\d{8,})\.ckpt", path.name) for path in (run / CHECKPOINT_FOLDER).glob("*"))
    return sorted((int(name.group(1)) for name in names if name), reverse=True)


def read_checkpoint(path: Path) -> dict[str, Any]:
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        version = checkpoint[CHECKPOINT_KEY]["format_version"]
    except (RuntimeError, OSError, ValueError, KeyError, TypeError, IndexError, pickle.UnpicklingError) as error:
        raise UnreadableCheckpoint(f"{path} is not a whole voicegraft checkpoint.") from error
    require_format(version, CHECKPOINT_FORMAT_VERSION, str(path))
    return checkpoint


def newest_checkpoint(run: Path) -> tuple[Path, dict[str, Any]] | None:
    steps = checkpoint_steps(run)
    for step in steps:
        path = checkpoint_path(run, step)
        try:
            return path, read_checkpoint(path)
        except UnreadableCheckpoint as error:
            say(f"{error} Passing over it.")
    if steps:
        raise VoicegraftError(f"No checkpoint in {run / CHECKPOINT_FOLDER} is whole. Restore one, or use a new folder.")
    return None


@dataclass(frozen=True)
class SavedModel:
    card: dict[str, Any]
    weights: dict[str, Tensor]

    @classmethod
    def read(cls, path: Path) -> "SavedModel":
        """From an export, a checkpoint file, or a run folder's newest checkpoint."""
        if (path / CARD_NAME).is_file():
            return cls._read_export(path)
        found = (path, read_checkpoint(path)) if path.is_file() else newest_checkpoint(path)
        if found is None:
            raise VoicegraftError(f"{path} is neither an export nor a run folder with a checkpoint.")
        weights = {name.removeprefix(NETWORK_PREFIX): value for name, value in found[1]["state_dict"].items()}
        return cls(found[1][CHECKPOINT_KEY]["model"], weights)

    @classmethod
    def _read_export(cls, folder: Path) -> "SavedModel":
        try:
            card = json.loads((folder / CARD_NAME).read_bytes())
            require_format(card.pop("format_version"), EXPORT_FORMAT_VERSION, str(folder))
            return cls(card, safetensors.torch.load_file(folder / WEIGHTS_NAME))
        except (ValueError, KeyError, OSError, SafetensorError) as error:
            raise VoicegraftError(f"The export in {folder} is damaged ({error}). Export it again.") from error

    def export(self, folder: Path) -> None:
        require_empty_folder(folder)
        with atomic_write(folder / WEIGHTS_NAME) as partial:
            safetensors.torch.save_file({name: value.contiguous() for name, value in self.weights.items()}, partial)
        write_json(folder / CARD_NAME, {"format_version": EXPORT_FORMAT_VERSION, **self.card})
