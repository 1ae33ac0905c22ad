"""DeepSpeed ZeRO-2 with the shared checkpoint format, on GPUs or CPU ranks."""

import os
import sys
from collections.abc import Callable
from contextlib import nullcontext
from datetime import timedelta
from typing import Any

import lightning
import torch
from lightning.pytorch.plugins import DeepSpeedPrecision
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy
from torch import Tensor
from torch.optim import Optimizer

from voicegraft.errors import VoicegraftError
from voicegraft.training.strategies import PortableStrategy

BUCKET_ELEMENTS = 200_000_000


class Zero2(PortableStrategy, DeepSpeedStrategy):
    def __init__(self, device_type: str, parameters: int, timeout: timedelta) -> None:
        os.environ["DS_ACCELERATOR"] = device_type
        # On the CPU DeepSpeed compiles an extension with ninja, which lies beside this interpreter.
        os.environ["PATH"] += os.pathsep + os.path.dirname(sys.executable)
        try:
            import deepspeed  # noqa: F401
        except ImportError as error:
            raise VoicegraftError('ZeRO-2 needs an extra. Install it with: pip install ".[deepspeed]"') from error
        bucket = min(parameters + 1024, BUCKET_ELEMENTS) // 8 * 8
        super().__init__(
            stage=2,
            timeout=timeout,
            logging_batch_size_per_gpu=1,
            overlap_comm=device_type == "cuda",
            allgather_bucket_size=bucket,
            reduce_bucket_size=bucket,
        )

    # Lightning's own versions of the next three refuse the CPU, which DeepSpeed itself supports.
    def setup_environment(self) -> None:
        DDPStrategy.setup_environment(self)

    def setup_distributed(self) -> None:
        if self.root_device.type == "cuda":
            return super().setup_distributed()
        self.set_world_ranks()
        self._init_deepspeed_distributed()

    @property
    def root_device(self) -> torch.device:
        device = super().root_device
        return device if device.type == "cuda" else torch.device("cpu", self.local_rank)

    @property
    def adam(self) -> Optimizer:
        return self.optimizers[0].optimizer  # type: ignore[attr-defined]

    def setup(self, trainer: "lightning.Trainer") -> None:
        # DeepSpeed casts the whole module to bf16, rotary frequencies too, and only then copies its fp32 masters.
        weights = {name: weight.data for name, weight in self.module.named_parameters() if weight.requires_grad}
        buffers = [(owner, *item) for owner in self.module.modules() for item in owner.named_buffers(recurse=False)]
        super().setup(trainer)
        self.optimizers[0]._lazy_init_hp_params_optimizer_state()  # type: ignore[attr-defined]
        for name, value in weights.items():
            self.write(name, value)
        for owner, name, value in buffers:
            setattr(owner, name, value.to(self.root_device))

    def read(self, name: str, moment: str | None = None) -> Tensor:
        from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state

        weight = self.weights[name]
        if not weight.requires_grad:
            return super().read(name)
        return safe_get_full_optimizer_state(weight, moment) if moment else safe_get_full_fp32_param(weight)

    def write(self, name: str, value: Tensor, moment: str | None = None) -> None:
        from deepspeed.utils import safe_set_full_fp32_param, safe_set_full_optimizer_state

        if moment:
            safe_set_full_optimizer_state(self.weights[name], value, moment)
        else:  # both the master, or the next step undoes the edit, and the working copy that the next forward reads
            safe_set_full_fp32_param(self.weights[name], value)
            super().write(name, value)

    def gradient_norm(self) -> Tensor:
        norm = self.optimizers[0].scaled_global_norm()  # type: ignore[attr-defined]
        return torch.where(norm >= 0, norm, torch.nan)  # DeepSpeed reports a non-finite norm as -1


class Zero2Precision(DeepSpeedPrecision):
    """Leaves batches in fp32, and calls `on_before_optimizer_step` once a step, as the other strategies do."""

    def convert_input(self, data: Any) -> Any:
        return data

    def forward_context(self) -> Any:
        return torch.autocast(os.environ["DS_ACCELERATOR"], torch.bfloat16, enabled=self.precision == "bf16-mixed")

    # The engine switches off an autocast around it, so the module enters `forward_context` itself.
    def train_step_context(self) -> Any:
        return nullcontext()

    val_step_context = train_step_context

    def backward(self, tensor: Tensor, model: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        # Lightning has already divided by the accumulation, and the engine would do so again.
        model.trainer.model.backward(tensor, scale_wrt_gas=False)

    def optimizer_step(self, optimizer: Any, model: Any, closure: Callable[[], Any], **kwargs: Any) -> Any:  # type: ignore[override]
        closure()
        engine = model.trainer.model
        if engine.is_gradient_accumulation_boundary():
            self._after_closure(model, optimizer)
        return engine.step(**kwargs)
