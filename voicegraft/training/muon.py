"""Muon for a transformer's matrices and AdamW for all else, as the one optimizer that a run has."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.optim import AdamW, Muon, Optimizer
from torch.optim.optimizer import ParamsT


class MuonAdamW(Optimizer):
    """Muon orthogonalises each matrix's update. Here that is scaled to the size of AdamW's, so both share a rate."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        weight_decay: float = 0.1,
        betas: tuple[float, float] = (0.9, 0.95),
        momentum: float = 0.95,
        parts: Sequence[str] = ("post_decoder",),
    ) -> None:
        """
        Args:
            params: Weights with their names in the network, or groups of those. Without names, Muon takes every matrix.
            lr: Of both.
            weight_decay: Of both.
            betas: AdamW's.
            momentum: Muon's.
            parts: The modules whose matrices Muon updates, such as `speech_head.refiner`. Embeddings and output
                layers do better with AdamW.
        """
        stand_in = [torch.zeros(1, 1)]  # each gets its real groups at every step
        self._muon = Muon(stand_in, lr, weight_decay, momentum, adjust_lr_fn="match_rms_adamw")
        self._adamw = AdamW(stand_in, lr, betas, weight_decay=weight_decay, fused=True)
        super().__init__(params, self._muon.defaults | self._adamw.defaults)
        weights = [weight for group in self.param_groups for weight in group["params"]]
        names = [name for group in self.param_groups for name in group.get("param_names", ())]
        if names:
            for part in parts:
                if not any(name.startswith(f"{part}.") for name in names):
                    known = sorted({name.partition(".")[0] for name in names})
                    raise ValueError(f"parts must be among {', '.join(known)} or lie within them, not {part}")
            prefixes = tuple(f"{part}." for part in parts)
            weights = [weight for name, weight in zip(names, weights, strict=True) if name.startswith(prefixes)]
        self._matrices = {weight for weight in weights if weight.ndim == 2}

    def step(self, closure: Callable[[], float] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for optimizer in (self._muon, self._adamw):
            # Loading a checkpoint replaces both the groups and the state, so they are handed over anew.
            is_muon = optimizer is self._muon
            optimizer.param_groups = [
                group | {"params": [weight for weight in group["params"] if (weight in self._matrices) == is_muon]}
                for group in self.param_groups
            ]
            optimizer.state = self.state
            optimizer.step()
        return loss
