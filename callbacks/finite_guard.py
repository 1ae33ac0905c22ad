"""Stops a run before a non-finite step can reach a checkpoint."""

import json
import math
import shlex
from typing import Any

from lightning import Callback

from voicegraft.errors import VoicegraftError


class FiniteGuard(Callback):
    """It looks once the update is queued: looking earlier would make the host wait in the middle of the step."""

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if not batch.stamp.closes_step:
            return
        # Both figures cover all ranks, so all of them stop here together.
        loss, norm = (pl_module.step_metrics[name] for name in ("train/loss", "train/gradient_norm"))
        if math.isfinite(loss) and math.isfinite(norm):
            return
        losses = [item for part in trainer.datamodule.ranks.gather(pl_module.sample_losses()) for item in part]
        suspects = {name for name, value in losses if not math.isfinite(value)} or {name for name, _ in losses}
        skipped = json.dumps(sorted(suspects | trainer.datamodule.skip_ids), ensure_ascii=False)
        raise VoicegraftError(
            f"Step {trainer.global_step} has a non-finite {'gradient' if math.isfinite(loss) else 'loss'}, from "
            f"the samples {sorted(suspects)}. The last checkpoint is untouched. To continue without them, add: "
            f"--data.skip_ids {shlex.quote(skipped)}"
        )
