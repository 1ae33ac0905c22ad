"""Sums of losses and hits, by source and by term of the loss. Sums, unlike means, do not depend on the ranks."""

from collections.abc import Sequence
from typing import Self

import torch
import torch.distributed as dist
from torch import Tensor

from voicegraft.datamodules.batch import Batch


class Tally:
    def __init__(self, sources: Sequence[str], terms: dict[str, float], device: torch.device) -> None:
        """`terms` maps each term's name to its weight in the objective."""
        self._sources, self._terms = sorted(sources), terms
        self._sums = torch.zeros(len(sources) * len(terms), 4, dtype=torch.float64, device=device)

    def add(self, batch: Batch, loss: Tensor, weighted_loss: Tensor, correct: Tensor) -> None:
        numbers = [self._sources.index(source) for row in batch.sample_sources for source in row]
        sources = torch.tensor(numbers, dtype=torch.long).to(loss.device, non_blocking=True)[batch.target_samples]
        values = torch.stack([torch.ones_like(loss), loss, weighted_loss, correct], dim=1).detach().double()
        self._sums.index_add_(0, sources * len(self._terms) + batch.target_terms, values)

    def over_ranks(self) -> Self:
        """Adds up all ranks' sums. Each must call it, once."""
        if dist.is_initialized():
            dist.all_reduce(self._sums)
        return self

    def objective(self) -> Tensor:
        """On the device."""
        counts, _, weighted, _ = self._sums.view(len(self._sources), len(self._terms), 4).sum(dim=0).T
        weights = torch.tensor(list(self._terms.values()), dtype=torch.float64).to(counts.device, non_blocking=True)
        return (weights * weighted / counts.clamp(min=1)).sum()

    def metrics(self, prefix: str) -> dict[str, float]:
        sums = self._sums.cpu().view(len(self._sources), len(self._terms), 4)
        by_term = dict(zip(self._terms, sums.sum(dim=0).tolist(), strict=True))
        by_source = dict(zip(self._sources, sums.sum(dim=1).tolist(), strict=True))
        metrics = {f"{prefix}/loss": float(self.objective())} if sums[..., 0].any() else {}
        for kind, groups in (("", by_term), ("source_", by_source)):
            for name, (count, loss, _, hits) in groups.items():
                if count:
                    metrics[f"{prefix}_loss/{kind}{name}"] = loss / count
                    metrics[f"{prefix}_accuracy/{kind}{name}"] = hits / count
        return metrics
