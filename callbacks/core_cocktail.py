"""DrVoice's Core-Cocktail: between two stages, pull the LLM back towards its base."""

from typing import Any

from lightning import Callback

from voicegraft.console import say
from voicegraft.errors import VoicegraftError
from voicegraft.lightning_modules import DrVoice
from voicegraft.methods.drvoice.merging import base_weights, cocktail, require_alpha
from voicegraft.saved_models import NETWORK_PREFIX
from voicegraft.training.resuming import refuse_changes
from voicegraft.training.schedule import Stage


class CoreCocktail(Callback):
    """The merge is part of its stage's first step, so a checkpoint is either wholly before it or after it."""

    def __init__(self, stage: str | None = None, alpha: float = 0.0) -> None:
        """
        Args:
            stage: The stage that starts from the merged weights. With none there is no merge.
            alpha: The trained LLM's share: 0 restores the base LLM.
        """
        require_alpha(alpha, "cocktail.alpha")
        self.stage, self.alpha = stage, alpha
        self._applied: list[Any] = []

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        schedule, due = trainer.datamodule.schedule, []
        if self.stage is not None:
            if not isinstance(pl_module, DrVoice) or "llm" in pl_module.frozen:
                raise VoicegraftError("cocktail.stage needs a DrVoice model whose LLM trains. Set it to null.")
            if self.stage not in schedule.names:
                raise VoicegraftError(f"cocktail.stage must be one of {', '.join(schedule.names)}, or null.")
            if trainer.global_step > schedule.starts[schedule.names.index(self.stage)]:
                due = [self.stage, self.alpha]
        if due != self._applied:
            refuse_changes([f"cocktail.stage and cocktail.alpha (the merge so far: {self._applied or 'none'})"])

    def on_stage_start(self, trainer: Any, pl_module: DrVoice, name: str, stage: Stage) -> None:
        if name != self.stage:
            return
        strategy = pl_module.strategy
        for key, base in base_weights(pl_module.parts.reread_llm()):
            strategy.write(NETWORK_PREFIX + key, cocktail(strategy.read(NETWORK_PREFIX + key), base, self.alpha))
        strategy.reset_optimizer()
        self._applied = [self.stage, self.alpha]
        if trainer.is_global_zero:
            say(f"Core-Cocktail: merged the LLM with its base at alpha {self.alpha}.")

    def state_dict(self) -> dict[str, Any]:
        return {"applied": self._applied}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._applied = state_dict["applied"]
