"""A stateful callback. From this folder:

voicegraft fit --config tiny-prime --trainer.callbacks+=my_callbacks.SampleCounter
"""

from typing import Any

from lightning import Callback


class SampleCounter(Callback):
    """Counts the samples trained on in each stage, across all ranks and restarts."""

    def __init__(self, metric: str = "counter/samples") -> None:
        self.metric = metric
        self.counts: dict[str, int] = {}

    def on_stage_start(self, trainer: Any, pl_module: Any, name: str, stage: Any) -> None:
        self.counts[name] = 0

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        # Rank 0's state is the one that is saved, so every rank keeps the total.
        own = sum(len(row) for row in batch.sample_ids)
        current = list(self.counts)[-1]
        self.counts[current] += sum(trainer.datamodule.ranks.gather(own))
        pl_module.log(self.metric, float(self.counts[current]), batch_size=1)

    def state_dict(self) -> dict[str, Any]:
        return {"counts": self.counts}  # tensors and plain values only

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.counts = state_dict["counts"]
