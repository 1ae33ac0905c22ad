"""A DrVoice model that was trained with the S2T pattern, as a frozen speech LLM for PRIME-Speech."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from voicegraft.backbones.causal_lm import CausalLMBackbone
from voicegraft.backbones.chat_format import ChatFormat
from voicegraft.backbones.passage import Grid, Passage
from voicegraft.corpus.dialogue import Clip, Turn
from voicegraft.errors import VoicegraftError
from voicegraft.saved_models import SavedModel


class DrVoiceBackbone(CausalLMBackbone):
    def __init__(self, name: str) -> None:
        """
        Args:
            name: The folder that `voicegraft export` wrote.
        """
        super().__init__(name)

    @cached_property
    def _restored(self) -> tuple[Any, Any]:
        from voicegraft.methods.drvoice.parts import METHOD, DrVoiceParts

        saved = SavedModel.read(Path(self.name))
        if saved.card["method"] != METHOD or "S2T" not in saved.card["patterns"]:
            raise VoicegraftError(f"{self.name} is not a DrVoice model that was trained with the S2T pattern.")
        parts = DrVoiceParts.from_card(saved.card)
        network = parts.restore(saved.card, saved.weights)
        del network.speech_head, network.grouping
        return parts, network

    def load(self) -> nn.Module:
        parts, network = self._restored
        network.llm.resize_token_embeddings(network.config.text_vocabulary)  # S2T uses no added token
        # As submodules, these move with the LLM and count in its fingerprint.
        ear = [network.adapter, network.encoder or parts.encoder.model, network.speaker_embedding]
        network.llm.add_module("ear", nn.ModuleList(ear))
        return network.llm

    @cached_property
    def chat(self) -> ChatFormat:
        return self._restored[0].llm.chat

    def prompt(self, user: Turn, system: str | None, opens: bool, clips_before: int = 0) -> Passage:
        from voicegraft.methods.drvoice.parts import PATTERNS

        parts, network = self._restored
        return parts.prompt(network.config, PATTERNS["S2T"], user, system, opens)

    def inputs(self, grid: Grid) -> dict[str, Tensor]:
        parts, network = self._restored
        embeddings = self.embed(grid.token_ids)
        if grid.clips:
            heard = network.adapter(parts.hear(network, Passage(clips=grid.clips)))
            embeddings = grid.with_speech(embeddings, heard)
        return {"inputs_embeds": embeddings}

    def speech_mean(self, clip: Clip) -> Tensor:
        parts, network = self._restored
        return parts.hear(network, Passage(clips=(clip,)))[0].float().mean(dim=0)

    @torch.no_grad()
    def reference_reply(self, history: Sequence[Turn], max_tokens: int) -> list[int]:
        return self._generate(self.inputs(Grid.pack([[Passage.join(self.read(history))]])), max_tokens)
