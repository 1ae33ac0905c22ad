"""A DrVoice model that was trained with the S2T pattern, as a frozen speech LLM for PRIME-Speech."""

from collections.abc import Sequence
from functools import cached_property
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor, nn

from voicegraft.backbones.causal_lm import CausalLMBackbone
from voicegraft.backbones.chat_format import ChatFormat
from voicegraft.backbones.passage import Grid, Passage
from voicegraft.corpus.dialogue import Clip, Turn
from voicegraft.errors import VoicegraftError
from voicegraft.generation import SavedModel


@runtime_checkable
class Listener(Protocol):
    """A trained model of ours whose LLM hears speech and answers in writing."""

    @property
    def chat(self) -> ChatFormat: ...

    def release_listener(self) -> nn.Module:
        """Returns the LLM with the parts that hear as its submodules, and frees the parts that speak."""

    def listening_prompt(self, user: Turn, system: str | None, opens: bool) -> Passage: ...

    def frames(self, clips: Sequence[Clip]) -> list[Tensor]:
        """Returns each clip's encoder output, [frames, encoder width]."""

    def embed_speech(self, clips: Sequence[Clip]) -> Tensor:
        """Returns the LLM's input for the clips, [positions, width]."""


class DrVoiceBackbone(CausalLMBackbone):
    """Adapts the export of a model that is a `Listener`, as DrVoice is."""

    def __init__(self, name: str) -> None:
        """
        Args:
            name: The folder that `voicegraft export` wrote.
        """
        super().__init__(name)

    @cached_property
    def _listener(self) -> Listener:
        model = SavedModel.read(self.name).restore()
        if not isinstance(model, Listener):
            raise VoicegraftError(f"{self.name} is not a DrVoice model that was trained with the S2T pattern.")
        return model

    def load(self) -> nn.Module:
        return self._listener.release_listener()

    @cached_property
    def chat(self) -> ChatFormat:
        return self._listener.chat

    def prompt(self, user: Turn, system: str | None, opens: bool, clips_before: int = 0) -> Passage:
        return self._listener.listening_prompt(user, system, opens)

    def past_prompt(self, user: Turn, system: str | None, opens: bool, clips_before: int = 0) -> None:
        """DrVoice trains on prompts that never change."""

    def inputs(self, grid: Grid) -> dict[str, Tensor]:
        embeddings = self.embed(grid.token_ids)
        if grid.clips:
            embeddings = grid.with_speech(embeddings, self._listener.embed_speech(grid.clips))
        return {"inputs_embeds": embeddings}

    def speech_mean(self, clip: Clip) -> Tensor:
        return self._listener.frames([clip])[0].float().mean(dim=0)

    @torch.no_grad()
    def reference_reply(self, history: Sequence[Turn], max_tokens: int) -> list[int]:
        return self._generate(self.inputs(Grid.pack([[Passage.join(self.read(history))]])), max_tokens)
