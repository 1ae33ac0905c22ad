"""The checkpoint plugin that `voicegraft fit` uses unless it is given another."""

from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins import TorchCheckpointIO

from voicegraft.errors import VoicegraftError
from voicegraft.files import atomic_write
from voicegraft.training.checkpoint_files import Checkpoint, is_url, read_checkpoint


class VerifiedCheckpointIO(TorchCheckpointIO):
    """Writes a file that appears only once it is whole, with no copy in memory, and verifies what it reads."""

    def save_checkpoint(self, checkpoint: Checkpoint, path: str | Path, storage_options: Any = None) -> None:
        if is_url(path):
            return super().save_checkpoint(checkpoint, path, storage_options)
        with atomic_write(Path(path)) as partial:
            with partial.open("wb") as file:
                torch.save(checkpoint, file)
            # A state that could not be loaded must fail now, not on resume.
            if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(partial):
                raise VoicegraftError(
                    f"The state of a callback or scheduler holds {', '.join(unsafe)}. Use tensors and plain values."
                )

    def load_checkpoint(self, path: str | Path, map_location: Any = None, weights_only: Any = None) -> Checkpoint:
        return read_checkpoint(path)
