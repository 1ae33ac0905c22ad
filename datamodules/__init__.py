"""Shards to packed batches."""

from voicegraft.datamodules.batch import Batch
from voicegraft.datamodules.datamodule import DialogueDataModule, Source

__all__ = ["Batch", "DialogueDataModule", "Source"]
