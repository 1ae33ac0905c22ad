"""From a recipe's `trainer` section to the arguments of a Lightning Trainer."""

import os
from datetime import timedelta
from typing import Any

import torch
from lightning import Trainer
from lightning.pytorch.plugins.environments import SLURMEnvironment, TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy, Strategy

from voicegraft.errors import VoicegraftError
from voicegraft.internals.torch_private import cpu_has_bf16
from voicegraft.training.strategies import FSDP2
from voicegraft.training.trainer_settings import REPLACED_OPTIONS

DEFAULTS = {"val_check_interval": 1000, "log_every_n_steps": 10, "gradient_clip_val": 1.0, "num_sanity_val_steps": 0}
# Options that a run decides for itself, or that would do nothing in one, and what to use instead.
UNAVAILABLE = REPLACED_OPTIONS | {
    "default_root_dir": "run_dir",
    "enable_checkpointing": "checkpoint_every",
    "barebones": "trainer.log_every_n_steps",
    "use_distributed_sampler": "data.lanes",
    "limit_test_batches": "`voicegraft evaluate --limit`",
    "limit_predict_batches": "`voicegraft evaluate --limit`",
    "model_registry": "a ModelCheckpoint among trainer.callbacks",
}
ZERO2_NAMES = ("zero2", "deepspeed_stage_2")


def hardware_options(options: dict[str, Any], timeout: timedelta) -> dict[str, Any]:
    """Returns the accelerator, ranks, precision and strategy, with our defaults and names resolved."""
    accelerator = options.get("accelerator", "auto")
    if accelerator not in ("auto", "cpu", "gpu", "cuda"):
        raise VoicegraftError("trainer.accelerator must be auto, cpu or cuda.")
    on_gpu = accelerator in ("gpu", "cuda") or (accelerator == "auto" and torch.cuda.is_available())
    layout = {"accelerator": "cuda" if on_gpu else "cpu", **_ranks(options)}
    strategy = _strategy(options.get("strategy", "auto"), layout, timeout)
    return layout | {"precision": _precision(options.get("precision"), on_gpu), "strategy": strategy}


def _precision(wanted: Any, on_gpu: bool) -> str:
    if wanted is None:
        native = torch.cuda.is_bf16_supported(False) if on_gpu else cpu_has_bf16()
        return "bf16-mixed" if native else "32-true"
    if str(wanted) not in ("32", "32-true", "bf16", "bf16-mixed"):
        raise VoicegraftError(f"trainer.precision must be 32-true or bf16-mixed, not {wanted}.")
    return "32-true" if str(wanted).startswith("32") else "bf16-mixed"


def _ranks(options: dict[str, Any]) -> dict[str, Any]:
    """torchrun and srun have already decided how many ranks there are."""
    devices = options.get("devices", "auto")
    num_nodes = options.get("num_nodes", 1)
    if TorchElasticEnvironment.detect():
        ranks = int(os.environ["WORLD_SIZE"])
        nodes = ranks // int(os.environ["LOCAL_WORLD_SIZE"])
    elif SLURMEnvironment.detect():
        ranks = int(os.environ["SLURM_NTASKS"])
        nodes = int(os.environ.get("SLURM_NNODES", 1))
    else:
        return {"devices": devices, "num_nodes": num_nodes}
    # A count that the user gave stays, and Lightning checks it against the launcher's.
    return {
        "devices": ranks // nodes if devices == "auto" else devices,
        "num_nodes": nodes if num_nodes == 1 else num_nodes,
    }


def _strategy(wanted: str | Strategy, layout: dict[str, Any], timeout: timedelta) -> str | Strategy:
    if wanted in ZERO2_NAMES:
        from voicegraft.training.zero2 import Zero2

        return Zero2(device_type=layout["accelerator"], timeout=timeout)
    if wanted == "fsdp":
        return FSDP2(timeout=timeout)
    if wanted == "auto":  # let Lightning count the devices
        probe = Trainer(**layout, logger=False, enable_checkpointing=False, enable_progress_bar=False)
        wanted = "ddp" if probe.world_size > 1 else "auto"
    if isinstance(wanted, str) and wanted not in ("auto", "ddp") and not wanted.startswith("ddp_find_unused"):
        raise VoicegraftError("trainer.strategy must be auto, ddp, zero2 or fsdp, or a class with its arguments.")
    return DDPStrategy(timeout=timeout) if wanted == "ddp" else wanted
