"""What both methods share: the normalised loss, metrics, the optimizer and the model card."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import torch
from lightning import LightningModule
from torch import Tensor, nn

from voicegraft.datamodules import Batch, DialogueDataModule
from voicegraft.datamodules.batch import RowLayout
from voicegraft.datamodules.state_cache import CacheSettings, StateCache
from voicegraft.errors import VoicegraftError
from voicegraft.generation import Sampling, SpeechModel
from voicegraft.kernels.layer_wrapping import wrap_layers
from voicegraft.lightning_modules.tally import Tally
from voicegraft.pretrained import require_fingerprint
from voicegraft.saved_models import SavedModel
from voicegraft.seeding import stable_seed
from voicegraft.speech_codecs import Codec, CodecIdentity
from voicegraft.training.schedule import Stage

if TYPE_CHECKING:
    from voicegraft.training.strategies import PortableStrategy


@dataclass(frozen=True)
class AdamWSettings:
    """The learning rate belongs to the stages.

    Args:
        weight_decay: On matrices only.
        betas: Adam's two decay rates.
        eps: Adam's epsilon.
    """

    weight_decay: float = 0.01
    betas: tuple[float, float] = (0.9, 0.95)
    eps: float = 1e-8


class SpeechModule(LightningModule, ABC):
    method: str
    network: nn.Module
    layout: RowLayout
    activation_checkpointing: bool

    def __init__(
        self, codec: Codec | None, optimizer: AdamWSettings, speech_sampling: Sampling, compile_layers: bool | None
    ) -> None:
        super().__init__()
        self._compiles = compile_layers
        self.named_codec, self.optimizer_settings, self.speech_sampling = codec, optimizer, speech_sampling
        self.left_out: list[str] = []  # parts of the network that keep their pretrained weights, and are not saved
        self._step_metrics: Callable[[], dict[str, float]] = dict
        self._sample_losses: list[tuple[list[str], Tensor]] = []

    @property
    @abstractmethod
    def terms(self) -> dict[str, float]:
        """The terms of the loss, each a mean over its own targets, and their weights."""

    @property
    @abstractmethod
    def frozen_fingerprint(self) -> str:
        """Identifies the pretrained weights that checkpoints leave out."""

    @abstractmethod
    def frozen_models(self) -> list[nn.Module]:
        """Those that stay outside this module, where no strategy casts, shards or saves them."""

    @abstractmethod
    def new_network(self) -> nn.Module: ...

    @abstractmethod
    def new_layout(self) -> RowLayout: ...

    @abstractmethod
    def check_recipe(self, data: DialogueDataModule, stages: dict[str, Stage]) -> None: ...

    @abstractmethod
    def score(self, batch: Any) -> tuple[Tensor, Tensor, Tensor]:
        """For each target: its cross-entropy, the same as the objective weights it, and whether it was predicted."""

    @abstractmethod
    def stacks(self) -> dict[str, Sequence[nn.Module]]:
        """The layers that a training step runs, by the name of their network."""

    @abstractmethod
    def shard_units(self) -> list[nn.Module]:
        """The blocks that FSDP gathers one at a time. Each must run once in every forward pass."""

    @abstractmethod
    def method_card(self) -> dict[str, Any]: ...

    @abstractmethod
    def speech_model(self, network: Any) -> SpeechModel:
        """For replies during training, from `network` or an unsharded copy of it."""

    @abstractmethod
    def adopt(self, saved: SavedModel, name: str) -> None:
        """Take over the weights of another run of this method, which messages call `name`."""

    def recall(self, card: dict[str, Any]) -> None:
        """Take over what an earlier job of this run decided."""

    def build(self, codec: CodecIdentity) -> None:
        """The networks' sizes follow from the frozen parts and from the codec that the shards name."""
        if self.named_codec:
            self.named_codec.identity.require_same(codec, "model.codec", "The data")
        self.codec = self.named_codec.identity if self.named_codec else codec
        self.network = self.new_network()
        self.layout = self.new_layout()

    def require_compatible(self, card: dict[str, Any], name: str) -> None:
        if card["method"] != self.method:
            raise VoicegraftError(f"{name} is a {card['method']} model, and this recipe trains {self.method}.")
        CodecIdentity(**card["codec"]).require_same(self.codec, name, "The data")
        require_fingerprint(f"the frozen model of {name}", self.frozen_fingerprint, card["frozen_fingerprint"])

    def open_cache(self, settings: CacheSettings, *producer: Any) -> StateCache | None:
        if not settings.max_gigabytes:
            return None
        trainer = self.trainer
        key = repr((*producer, trainer.precision, self.device.type))
        return StateCache(settings, Path(trainer.default_root_dir), key, trainer.world_size)

    def card(self) -> dict[str, Any]:
        test = self.data.test
        return {
            "method": self.method,
            "step": self.trainer.global_step,
            "codec": asdict(self.codec),
            "frozen_fingerprint": self.frozen_fingerprint,
            "speech_sampling": asdict(self.speech_sampling),
            "test_data": str(Path(test).absolute()) if test and ":" not in test else test,
            "test_match": self.data.test_match,
            "judge": {"name": self.data.judge, "language": self.data.language},
            **self.method_card(),
        }

    @property
    def data(self) -> DialogueDataModule:
        return self.trainer.datamodule  # type: ignore[attr-defined]

    @property
    def strategy(self) -> "PortableStrategy":
        """Reads and writes whole weights, however they are sharded."""
        return cast("PortableStrategy", self.trainer.strategy)

    @property
    def stage(self) -> Stage:
        """Of the latest step."""
        return self.data.schedule.stages[self.data.schedule.index_at(self.trainer.global_step - 1)]

    def setup(self, stage: str) -> None:
        for model in self.frozen_models():
            model.to(self.trainer.strategy.root_device)

    def on_train_start(self) -> None:
        self.wrap_stacks(self.device.type == "cuda" if self._compiles is None else self._compiles)

    def wrap_stacks(self, compiles: bool) -> None:
        for name, layers in self.stacks().items():
            wrap_layers(name, layers, compiles, self.activation_checkpointing)

    def configure_optimizers(self) -> torch.optim.AdamW:
        trained = [parameter for parameter in self.parameters() if parameter.requires_grad]
        groups: list[dict[str, Any]] = [
            {"params": [parameter for parameter in trained if parameter.ndim > 1]},
            {"params": [parameter for parameter in trained if parameter.ndim <= 1], "weight_decay": 0.0},
        ]
        return torch.optim.AdamW(groups, lr=0.0, fused=True, **asdict(self.optimizer_settings))

    def training_step(self, batch: Batch) -> Tensor:
        stamp = batch.stamp
        assert stamp
        if stamp.opens_step:
            self._tally, self._sample_losses = Tally(list(self.data.train), self.terms, self.device), []
        self._closes_step = stamp.closes_step
        # Dropout then depends on the step alone, and a resumed run needs no saved random state.
        torch.manual_seed(stable_seed(self.data.plan.seed, stamp.step, stamp.first_row))
        weighted = self._score_into(self._tally, batch)

        ids = [sample_id for row in batch.sample_ids for sample_id in row]
        self._sample_losses.append(
            (ids, weighted.new_zeros(len(ids)).index_add(0, batch.target_samples, weighted.detach()))
        )
        counts = stamp.contents.term_counts
        scales = torch.tensor([weight / max(counts[term], 1) for term, weight in enumerate(self.terms.values())])
        share_of_step = (weighted * scales.to(self.device, non_blocking=True)[batch.target_terms]).sum()
        # Lightning divides by the accumulation and the ranks average, but these shares must add up.
        return share_of_step * self.trainer.accumulate_grad_batches * self.trainer.world_size

    def on_after_backward(self) -> None:
        if self._closes_step:
            tally, norm = self._tally.over_ranks(), self.strategy.gradient_norm()
            self._step_metrics = cache(lambda: tally.metrics("train") | {"train/gradient_norm": float(norm)})
            self.log("train/loss", tally.objective(), logger=False, batch_size=1)

    @property
    def step_metrics(self) -> dict[str, float]:
        """Of the latest optimizer step, over all ranks. The first look at them waits for the device."""
        return self._step_metrics()

    def sample_losses(self) -> list[tuple[str, float]]:
        """The summed loss of each sample that this rank had in the latest step."""
        return [item for ids, losses in self._sample_losses for item in zip(ids, losses.tolist(), strict=True)]

    def on_validation_epoch_start(self) -> None:
        self._validation = Tally(list(self.data.val), self.terms, self.device)

    def validation_step(self, batch: Batch) -> None:
        self._score_into(self._validation, batch)

    def on_validation_epoch_end(self) -> None:
        self.log_dict(self._validation.over_ranks().metrics("val"), batch_size=1)

    def _score_into(self, tally: Tally, batch: Batch) -> Tensor:
        with self.trainer.precision_plugin.forward_context():
            loss, weighted, correct = self.score(batch)
        tally.add(batch, loss, weighted, correct)
        return weighted
