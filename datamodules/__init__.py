"""From shards to packed batches. It knows no method: each one supplies its own `RowLayout`."""

from voicegraft.datamodules.batch import Batch, RowLayout
from voicegraft.datamodules.datamodule import DialogueDataModule, Source
from voicegraft.datamodules.packing import Encoding, Row, Size
from voicegraft.datamodules.state_cache import CacheSettings

__all__ = ["Batch", "CacheSettings", "DialogueDataModule", "Encoding", "Row", "RowLayout", "Size", "Source"]
