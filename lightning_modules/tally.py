"""Sums of losses and hits, by source and by term of the loss. Sums, unlike means, do not depend on the ranks."""

from collections.abc import Sequence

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

    def metrics(self, prefix: str) -> dict[str, float]:
        """Over all ranks, which must all call it."""
        sums = self._sums.clone()
        if dist.is_initialized():
            dist.all_reduce(sums)
        sums = sums.cpu().view(len(self._sources), len(self._terms), 4)
        by_term = dict(zip(self._terms, sums.sum(dim=0).tolist(), strict=True))
        by_source = dict(zip(self._sources, sums.sum(dim=1).tolist(), strict=True))
        parts = [self._terms[name] * weighted / count for name, (count, _, weighted, _) in by_term.items() if count]
        metrics = {f"{prefix}/loss": sum(parts)} if parts else {}
        for kind, groups in (("", by_term), ("source_", by_source)):
            for name, (count, loss, _, hits) in groups.items():
                if count:
                    metrics[f"{prefix}_loss/{kind}{name}"] = loss / count
                    metrics[f"{prefix}_accuracy/{kind}{name}"] = hits / count
        return metrics
