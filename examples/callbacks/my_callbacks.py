"""A stateful callback. From this folder:

voicegraft fit --config tiny-prime --trainer.callbacks+=my_callbacks.SampleCounter
"""

from typing import Any

from lightning import Callback, Trainer

from voicegraft.datamodules import Batch
from voicegraft.lightning_modules import SpeechModule


class SampleCounter(Callback):
    """Counts the samples trained on in each stage, across all ranks and restarts."""

    def __init__(self, metric: str = "counter/samples") -> None:
        self.metric = metric
        self.counts: dict[str, int] = {}

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: SpeechModule, outputs: Any, batch: Batch, batch_idx: int
    ) -> None:
        stage = pl_module.data.schedule.name_at(batch.stamp.step)
        # Rank 0's state is the one that is saved, so every rank keeps the total.
        own = sum(len(row) for row in batch.sample_ids)
        self.counts[stage] = self.counts.get(stage, 0) + sum(pl_module.data.ranks.gather(own))
        pl_module.log(self.metric, float(self.counts[stage]), batch_size=1)

    def state_dict(self) -> dict[str, Any]:
        return {"counts": self.counts}  # tensors and plain values only

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.counts = state_dict["counts"]
