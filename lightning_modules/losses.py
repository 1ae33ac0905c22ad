"""Losses and accuracies, by source and by term of the loss. They are kept as sums, which no sharing-out changes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torchmetrics import Metric

from voicegraft.datamodules import Batch
from voicegraft.errors import VoicegraftError, require_range
from voicegraft.models.speech_output import SpeechTargets


class Scores(NamedTuple):
    """What `SpeechModule.score` gives. Each field is [targets], in the order of `batch.target_terms`."""

    loss: Tensor  # cross-entropy
    weighted_loss: Tensor  # the same with any weights on single targets, as it enters the objective
    correct: Tensor  # whether the target was the likeliest token


class CodebookWeights:
    """`model.codebook_weights`: the weight in the loss of the first codebooks' tokens. The others count once."""

    def __init__(self, weights: Sequence[float] | None) -> None:
        self._given = [float(weight) for weight in weights or ()]
        for weight in self._given:
            require_range("model.codebook_weights", weight)

    def require_fitting(self, codebooks: int) -> None:
        if len(self._given) > codebooks:
            raise VoicegraftError(f"model.codebook_weights is longer than the codec's {codebooks} codebooks.")
        if len(self._given) == codebooks and not any(self._given):
            raise VoicegraftError("model.codebook_weights are all 0, so nothing would be learned.")

    def of(self, targets: SpeechTargets) -> Tensor:
        """Returns the weight of each target."""
        weights = torch.tensor(self._given + [1.0] * (len(targets.rows) - len(self._given)))
        return weights.to(targets.codebook.device, non_blocking=True)[targets.codebook]


class Sums(NamedTuple):
    """Sums over some targets."""

    count: float  # type: ignore[assignment]
    loss: float
    weighted_loss: float
    correct: float


class LossTable(Metric):
    """Adds up `Scores` on the device. `compute` gives all ranks' sums, as [sources, terms, fields of `Sums`]."""

    sums: Tensor
    full_state_update = False

    def __init__(self, sources: Sequence[str], terms: Mapping[str, float]) -> None:
        """`terms` maps each term's name to its weight in the objective."""
        super().__init__(dist_sync_fn=_summed_over_ranks)
        self.sources = sorted(sources)
        self.terms = dict(terms)
        self.add_state("sums", torch.zeros(len(sources), len(terms), len(Sums._fields), dtype=torch.float64), "sum")

    def update(self, batch: Batch, scores: Scores) -> None:
        numbers = [self.sources.index(source) for row in batch.sample_sources for source in row]
        sources = torch.tensor(numbers, dtype=torch.long).to(self.sums.device, non_blocking=True)[batch.target_samples]
        values = torch.stack([torch.ones_like(scores.loss), *scores], dim=1).detach().double()
        self.sums.flatten(0, 1).index_add_(0, sources * len(self.terms) + batch.target_terms, values)

    def compute(self) -> Tensor:
        return self.sums

    def take(self) -> "Losses":
        """Returns the sums so far, and starts afresh. Call it on all ranks. It does not wait for the device."""
        losses = Losses(self.compute(), self.sources, self.terms)
        self.reset()
        return losses


def _summed_over_ranks(sums: Tensor, group: Any = None) -> list[Tensor]:
    """Replaces torchmetrics' gathering, which makes the host wait while it compares the ranks' shapes."""
    total = sums.clone()
    dist.all_reduce(total, group=group)
    return [total]


@dataclass(frozen=True)
class Losses:
    """Reads a `LossTable`'s sums. The first look at them waits for the device."""

    sums: Tensor
    sources: Sequence[str]
    terms: Mapping[str, float]

    @cached_property
    def _on_host(self) -> Tensor:
        return self.sums.cpu()

    @property
    def by_term(self) -> dict[str, Sums]:
        return _present(list(self.terms), self._on_host.sum(dim=0))

    @property
    def by_source(self) -> dict[str, Sums]:
        return _present(self.sources, self._on_host.sum(dim=1))

    @property
    def objective(self) -> float:
        """The weighted sum of the terms, each of which is a mean over its own targets."""
        return sum(self.terms[name] * sums.weighted_loss / sums.count for name, sums in self.by_term.items())

    def details(self, prefix: str) -> dict[str, float]:
        """Returns the loss and accuracy of each term and source that had any target."""
        groups = self.by_term | {f"source_{name}": sums for name, sums in self.by_source.items()}
        metrics = {}
        for name, sums in groups.items():
            metrics[f"{prefix}_loss/{name}"] = sums.loss / sums.count
            metrics[f"{prefix}_accuracy/{name}"] = sums.correct / sums.count
        return metrics


def _present(names: Sequence[str], sums: Tensor) -> dict[str, Sums]:
    return {name: Sums(*row) for name, row in zip(names, sums.tolist(), strict=True) if row[0]}
