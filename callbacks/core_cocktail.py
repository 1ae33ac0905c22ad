"""DrVoice's Core-Cocktail: between two stages, pull the LLM back towards its base."""

from typing import Any

from lightning import Callback, LightningModule, Trainer

from voicegraft.callbacks.base import speech_module
from voicegraft.console import say
from voicegraft.errors import VoicegraftError, require_range
from voicegraft.lightning_modules import DrVoice, SpeechModule
from voicegraft.methods.drvoice.merging import LLM_PREFIX, merged_weights
from voicegraft.training.checkpoint_files import NETWORK_PREFIX
from voicegraft.training.resuming import refuse_changes
from voicegraft.training.schedule import Stage


class CoreCocktail(Callback):
    """Makes the LLM `alpha * trained + (1 - alpha) * base` as a stage opens. With LoRA that scales the adapters."""

    def __init__(self, stage: str | None = None, alpha: float = 0.0) -> None:
        """
        Args:
            stage: The stage that starts from the merged weights. With none there is no merge.
            alpha: The trained LLM's share: 0 restores the base LLM.
        """
        require_range("cocktail.alpha, from the base LLM to no merge,", alpha, most=1)
        self.stage = stage
        self.alpha = alpha
        self._applied: list[Any] = []

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        module = speech_module(pl_module)
        schedule = module.data.schedule
        if not module.first_step:
            self._applied = []
        possible: list[list[Any]] = [[]]
        if self.stage is not None:
            if not isinstance(module, DrVoice) or not _saved_llm_weights(module):
                raise VoicegraftError("cocktail.stage needs a DrVoice model whose LLM trains. Set it to null.")
            if self.stage not in schedule.names:
                raise VoicegraftError(f"cocktail.stage must be one of {', '.join(schedule.names)}, or null.")
            start = schedule.starts[schedule.names.index(self.stage)]
            if module.first_step >= start:  # a checkpoint from within the stage's first step is already merged
                possible = [[self.stage, self.alpha], *([[]] if module.first_step == start else [])]
        if self._applied not in possible:
            refuse_changes([f"cocktail.stage and cocktail.alpha (the merge so far: {self._applied or 'none'})"])

    def on_stage_start(self, trainer: Trainer, pl_module: DrVoice, name: str, stage: Stage) -> None:
        if name != self.stage or self._applied:
            return
        access = pl_module.strategy
        parts = pl_module.parts
        merged = merged_weights(
            _saved_llm_weights(pl_module),
            lambda key: access.read(NETWORK_PREFIX + key),
            self.alpha,
            parts.llm,
            parts.facts.fingerprint,
        )
        for key, value in merged:
            access.write(NETWORK_PREFIX + key, value)
        access.reset_optimizer()
        self._applied = [self.stage, self.alpha]
        if trainer.is_global_zero:
            say(f"Core-Cocktail: merged the LLM with its base at alpha {self.alpha}.")

    def state_dict(self) -> dict[str, Any]:
        return {"applied": self._applied}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._applied = state_dict["applied"]


def _saved_llm_weights(module: SpeechModule) -> list[str]:
    """Returns the names of the LLM's weights that may differ from the base's. The others are not even saved."""
    names = (name for name, _ in module.network.named_parameters() if name.startswith(LLM_PREFIX))
    return [name for name in names if NETWORK_PREFIX + name not in module.saved_weights.left_out]
