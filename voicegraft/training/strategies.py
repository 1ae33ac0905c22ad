"""Lightning strategies that share one checkpoint format: whole fp32 tensors, by parameter name."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import lightning
import torch
from lightning.pytorch.plugins import MixedPrecision, Precision
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy, Strategy
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.optim import Optimizer

from voicegraft.errors import VoicegraftError
from voicegraft.files import atomic_write
from voicegraft.saved_models import NETWORK_PREFIX, read_checkpoint

MOMENTS = ("exp_avg", "exp_avg_sq")


class PortableStrategy(Strategy):
    """Every method that touches weights or moments must be called on all ranks, in the same order."""

    weights: dict[str, nn.Parameter]  # by their names in the LightningModule

    @property
    def module(self) -> Any:
        return self.lightning_module

    @property
    def adam(self) -> Optimizer:
        return self.optimizers[0]

    def setup(self, trainer: "lightning.Trainer") -> None:
        super().setup(trainer)
        self.weights = dict(self.module.named_parameters())
        # Adam would make these at its first step; made now, they can be loaded, reset and saved at any time.
        for group in self.adam.param_groups:
            for parameter in group["params"]:
                moments = {key: torch.zeros_like(parameter) for key in MOMENTS}
                self.adam.state[parameter] = {"step": torch.zeros((), device=parameter.device), **moments}

    def read(self, name: str, moment: str | None = None) -> Tensor:
        """A whole weight, or one of its Adam moments."""
        stored = self._stored(name, moment)
        return (stored.full_tensor() if isinstance(stored, DTensor) else stored).detach().float()

    @torch.no_grad()
    def write(self, name: str, value: Tensor, moment: str | None = None) -> None:
        stored = self._stored(name, moment)
        if isinstance(stored, DTensor):
            value = distribute_tensor(
                value.to(stored.device), stored.device_mesh, stored.placements, src_data_rank=None
            )
        stored.copy_(value)

    def _stored(self, name: str, moment: str | None) -> Tensor:
        return self.adam.state[self.weights[name]][moment] if moment else self.weights[name]

    def reset_optimizer(self) -> None:
        for state in self.adam.state.values():
            for value in state.values():
                value.zero_()

    def set_learning_rate(self, rate: float) -> None:
        for group in self.adam.param_groups:
            group["lr"] = rate

    def gradient_norm(self) -> Tensor:
        """Before clipping."""
        norm = nn.utils.get_total_norm([weight.grad for weight in self.weights.values() if weight.grad is not None])
        return norm.full_tensor() if isinstance(norm, DTensor) else norm

    @contextmanager
    def network_for_inference(self) -> Iterator[nn.Module | None]:
        """On rank 0, a network that it can run alone."""
        training = [module for module in self.module.network.modules() if module.training]
        yield self.module.network.eval() if self.is_global_zero else None
        for module in training:
            module.training = True

    def _gathered(self, names: list[str], moment: str | None = None) -> dict[str, Tensor]:
        """Only rank 0 keeps the tensors, and it takes them off the device one at a time."""
        values = ((name, self.read(name, moment)) for name in names)
        return {name: value.to("cpu", copy=True) for name, value in values if self.is_global_zero}

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return self._gathered(list(filter(self._is_saved, self.weights)))

    def _is_saved(self, name: str) -> bool:
        return name.removeprefix(NETWORK_PREFIX).partition(".")[0] not in self.module.left_out

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        # This runs before any sharding.
        for name, parameter in self.module.named_parameters():
            if self._is_saved(name):
                parameter.data.copy_(checkpoint["state_dict"][name])

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        trained = [name for name, weight in self.weights.items() if weight.requires_grad]
        step = int(next(iter(self.adam.state.values()))["step"])
        return {"step": step, **{moment: self._gathered(trained, moment) for moment in MOMENTS}}

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        saved = checkpoint["optimizer_states"][0]
        for moment in MOMENTS:
            for name, value in saved[moment].items():
                self.write(name, value, moment)
        for state in self.adam.state.values():
            state["step"].fill_(saved["step"])

    @property
    def lightning_restore_optimizer(self) -> bool:
        return True

    @property
    def restore_checkpoint_after_setup(self) -> bool:
        return False

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        del checkpoint["loops"]  # counted in micro-batches, whose number changes with the ranks
        if self.is_global_zero:
            with atomic_write(Path(filepath)) as partial:
                torch.save(checkpoint, partial)
                # A state that could not be loaded must fail now, not on resume.
                if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(partial):
                    raise VoicegraftError(
                        f"A callback's state holds {', '.join(unsafe)}. Use tensors and plain values."
                    )

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        checkpoint = read_checkpoint(Path(checkpoint_path))
        trainer, step = self.module.trainer, checkpoint["global_step"]
        loop = trainer.fit_loop.epoch_loop
        loop.automatic_optimization.optim_progress.optimizer.step.total.completed = step
        loop._batches_that_stepped = step
        batches = loop.batch_progress.total
        batches.ready = batches.started = batches.processed = batches.completed = step * trainer.accumulate_grad_batches
        return checkpoint


class BF16Mixed(MixedPrecision):
    """Lightning refuses to clip for a fused optimizer, because of the loss scaling that only fp16 has."""

    clip_gradients = Precision.clip_gradients


class SingleDevice(PortableStrategy, SingleDeviceStrategy):
    pass


class DDP(PortableStrategy, DDPStrategy):
    pass


class FSDP2(PortableStrategy, DDPStrategy):
    """Lightning's process handling, with `fully_shard` where DDP would wrap the module."""

    def model_to_device(self) -> None:
        mesh = init_device_mesh(self.root_device.type, (self.world_size,))
        dtype = torch.bfloat16 if self.precision_plugin.precision == "bf16-mixed" else None
        policy = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        for unit in [*self.module.shard_units(), self.module.network]:
            fully_shard(unit, mesh=mesh, mp_policy=policy, reshard_after_forward=True)
        super().model_to_device()

    def configure_ddp(self) -> None:
        pass

    @contextmanager
    def network_for_inference(self) -> Iterator[nn.Module | None]:
        weights = self.lightning_module_state_dict()
        if not self.is_global_zero:
            yield None
            return
        network = self.module.new_network()
        network.load_state_dict({name.removeprefix(NETWORK_PREFIX): value for name, value in weights.items()}, False)
        yield network.to(self.root_device).eval()
