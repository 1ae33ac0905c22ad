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
            params: Groups, each with the `part` of the network that it belongs to.
            lr: Of both.
            weight_decay: Of both.
            betas: AdamW's.
            momentum: Muon's.
            parts: Those whose matrices Muon updates. Embeddings and output layers do better with AdamW.
        """
        stand_in = [torch.zeros(1, 1)]  # each gets its real groups at every step
        self._muon = Muon(stand_in, lr, weight_decay, momentum, adjust_lr_fn="match_rms_adamw")
        self._adamw = AdamW(stand_in, lr, betas, weight_decay=weight_decay, fused=True)
        super().__init__(params, self._muon.defaults | self._adamw.defaults)
        known = {group["part"] for group in self.param_groups if "part" in group}
        if known and not known.issuperset(parts):
            raise ValueError(f"parts must be among {', '.join(sorted(known))}, not {', '.join(parts)}")
        for group in self.param_groups:
            group["uses_muon"] = group.get("part") in parts and all(weight.ndim == 2 for weight in group["params"])

    def step(self, closure: Callable[[], float] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for optimizer in (self._muon, self._adamw):
            # Loading a checkpoint replaces both the groups and the state, so they are handed over anew.
            optimizer.param_groups = [
                each for each in self.param_groups if each["uses_muon"] == (optimizer is self._muon)
            ]
            optimizer.state = self.state
            optimizer.step()
        return loss
