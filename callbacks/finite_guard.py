"""Stops a run before a non-finite step can reach a checkpoint."""

import math
import shlex
from pathlib import Path

from lightning import Trainer

from voicegraft.callbacks.base import StepCallback
from voicegraft.datamodules import Batch
from voicegraft.errors import VoicegraftError
from voicegraft.files import write_json
from voicegraft.lightning_modules import SpeechModule

IDS_SHOWN = 3


class FiniteGuard(StepCallback):
    """Names the samples of a step whose loss or gradient is not finite, and ends the run.

    It looks once the update is queued: looking earlier would make the host wait in the middle of the step.
    """

    def on_step_end(self, trainer: Trainer, module: SpeechModule, batch: Batch) -> None:
        # Both figures cover all ranks, so all of them stop here together.
        loss = module.step_metrics["train/loss"]
        if math.isfinite(loss) and math.isfinite(module.step_metrics["train/gradient_norm"]):
            return
        data = module.data
        losses = [item for part in data.ranks.gather(module.sample_losses()) for item in part]
        suspects = sorted({name for name, value in losses if not math.isfinite(value)} or {name for name, _ in losses})
        path = Path(trainer.default_root_dir, f"skip_ids-step-{trainer.global_step}.json")
        data.ranks.from_first(lambda: write_json(path, sorted({*suspects, *data.skip_ids})))
        more = f" and {len(suspects) - IDS_SHOWN} more" if len(suspects) > IDS_SHOWN else ""
        raise VoicegraftError(
            f"Step {trainer.global_step} has a non-finite {'gradient' if math.isfinite(loss) else 'loss'}, from "
            f"the samples {suspects[:IDS_SHOWN]}{more}. The last checkpoint is untouched. To continue without them, "
            f"add: --data.skip_ids {shlex.quote(str(path))}"
        )
