"""From shards to packed batches. It knows no method: each one supplies its own `RowLayout`."""

from voicegraft.datamodules.batch import Batch, RowLayout
from voicegraft.datamodules.datamodule import DialogueDataModule
from voicegraft.datamodules.packing import Encoding, Row, Size
from voicegraft.datamodules.sources import Source
from voicegraft.datamodules.state_cache import CacheSettings
from voicegraft.datamodules.transforms import AddNoise, Transform

__all__ = [
    "AddNoise",
    "Batch",
    "CacheSettings",
    "DialogueDataModule",
    "Encoding",
    "Row",
    "RowLayout",
    "Size",
    "Source",
    "Transform",
]
