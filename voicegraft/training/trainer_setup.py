"""From a recipe's `trainer` section to a Lightning Trainer."""

import inspect
import os
from datetime import timedelta
from typing import Any

import torch
from lightning import Trainer
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins import Precision
from lightning.pytorch.plugins.environments import SLURMEnvironment, TorchElasticEnvironment
from lightning.pytorch.strategies import Strategy

from voicegraft.configs import as_list
from voicegraft.errors import VoicegraftError
from voicegraft.training.strategies import DDP, FSDP2, BF16Mixed, SingleDevice

DEFAULTS = {"val_check_interval": 1000, "log_every_n_steps": 10, "gradient_clip_val": 1.0, "num_sanity_val_steps": 0}
# Lightning options that would break the guarantees of the stream or the run folder, and what to use instead.
REPLACED = {
    "accumulate_grad_batches": "data.rows_per_step and data.rows_per_batch",
    "max_epochs": "a stage's passes",
    "min_epochs": "a stage's passes",
    "min_steps": "a stage's steps",
    "limit_train_batches": "trainer.max_steps",
    "fast_dev_run": "trainer.max_steps",
    "overfit_batches": "a small data.train",
    "check_val_every_n_epoch": "trainer.val_check_interval",
    "reload_dataloaders_every_n_epochs": "stages",
    "default_root_dir": "run_dir",
    "enable_checkpointing": "checkpoint_every",
    "barebones": "trainer.log_every_n_steps",
}
STRATEGIES = {"auto": "auto", "ddp": "ddp", "zero2": "zero2", "deepspeed_stage_2": "zero2", "fsdp": "fsdp"}


def new_trainer(options: dict[str, Any], logger: Logger, parameters: int, timeout: timedelta, **fixed: Any) -> Trainer:
    """`options` are the user's. `max_time` and the progress bar are left to our callbacks."""
    _refuse_unsupported(options)
    accelerator = options["accelerator"]
    on_gpu = accelerator in ("gpu", "cuda") or (accelerator == "auto" and torch.cuda.is_available())
    options = options | _launcher_layout(options) | {"accelerator": "cuda" if on_gpu else "cpu"}
    options["precision"] = _precision(options["precision"], on_gpu)
    own_loggers = [] if isinstance(options["logger"], bool | None) else as_list(options["logger"])
    options["logger"] = False if options["logger"] is False else [logger, *own_loggers]
    options |= {"max_time": None, "enable_progress_bar": False, "check_val_every_n_epoch": None, "max_epochs": -1}
    options |= {"use_distributed_sampler": False, "enable_autolog_hparams": False, **fixed}
    options["enable_model_summary"] = bool(options["enable_model_summary"])
    try:
        strategy, precision = _strategy(options, parameters, timeout)
        plugins = [*as_list(options["plugins"]), precision]
        options |= {"strategy": strategy, "plugins": plugins, "precision": None}
        trainer = Trainer(**options)
    except (MisconfigurationException, ValueError, RuntimeError) as error:
        raise VoicegraftError(f"trainer: {error}") from error
    # Lightning's handlers exit without saving, or deadlock when one rank is signalled. `StopControl` has its own.
    trainer._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]
    return trainer


def _refuse_unsupported(options: dict[str, Any]) -> None:
    signature = inspect.signature(Trainer.__init__).parameters
    for name, instead in REPLACED.items():
        if options[name] not in (signature[name].default, *([True] if name == "enable_checkpointing" else [])):
            raise VoicegraftError(f"trainer.{name} is not supported. Use {instead}.")
    if options["limit_val_batches"] not in (None, 0):
        raise VoicegraftError("trainer.limit_val_batches would depend on the ranks. Give 0, or a smaller data.val.")
    if not isinstance(options["val_check_interval"], int) or options["val_check_interval"] < 1:
        raise VoicegraftError("trainer.val_check_interval must be a whole number of optimizer steps.")
    if not isinstance(options["strategy"], str) or options["strategy"] not in STRATEGIES:
        raise VoicegraftError("trainer.strategy must be auto, ddp, zero2 or fsdp.")
    if options["accelerator"] not in ("auto", "cpu", "gpu", "cuda"):
        raise VoicegraftError("trainer.accelerator must be auto, cpu or cuda.")


def _precision(wanted: Any, on_gpu: bool) -> str:
    if wanted is None:
        native = torch.cuda.is_bf16_supported(False) if on_gpu else torch.cpu._is_avx512_bf16_supported()
        return "bf16-mixed" if native else "32-true"
    if str(wanted) not in ("32", "32-true", "bf16", "bf16-mixed"):
        raise VoicegraftError(f"trainer.precision must be 32-true or bf16-mixed, not {wanted}.")
    return "32-true" if str(wanted).startswith("32") else "bf16-mixed"


def _launcher_layout(options: dict[str, Any]) -> dict[str, int]:
    """torchrun and srun have already decided how many ranks there are."""
    if TorchElasticEnvironment.detect():
        ranks = int(os.environ["WORLD_SIZE"])
        nodes = ranks // int(os.environ["LOCAL_WORLD_SIZE"])
    elif SLURMEnvironment.detect():
        ranks, nodes = int(os.environ["SLURM_NTASKS"]), int(os.environ.get("SLURM_NNODES", 1))
    else:
        return {}
    # A count that the user gave stays, and Lightning checks it against the launcher's.
    layout = {"devices": ranks // nodes} if options["devices"] == "auto" else {}
    return layout | ({"num_nodes": nodes} if options["num_nodes"] == 1 else {})


def _strategy(options: dict[str, Any], parameters: int, timeout: timedelta) -> tuple[Strategy, Precision]:
    name, accelerator = STRATEGIES[options["strategy"]], options["accelerator"]
    if name == "zero2":
        from voicegraft.training.zero2 import Zero2, Zero2Precision

        return Zero2(accelerator, parameters, timeout), Zero2Precision(options["precision"])
    precision = BF16Mixed("bf16-mixed", accelerator) if options["precision"] == "bf16-mixed" else Precision()
    if name == "auto":  # let Lightning count the devices
        layout = {key: options[key] for key in ("accelerator", "devices", "num_nodes")}
        probe = Trainer(**layout, logger=False, enable_checkpointing=False, enable_progress_bar=False)
        if probe.world_size == 1:
            return SingleDevice(probe.strategy.root_device), precision
    return (FSDP2 if name == "fsdp" else DDP)(timeout=timeout), precision
