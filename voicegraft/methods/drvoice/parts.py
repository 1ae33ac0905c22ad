"""DrVoice's pretrained parts, its seven patterns, and the prompts that select them."""

import hashlib
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

from voicegraft.backbones.causal_lm import CausalLMBackbone
from voicegraft.backbones.passage import Modality, Passage
from voicegraft.backbones.speech_encoder import WhisperEncoder
from voicegraft.corpus.dialogue import Turn
from voicegraft.errors import UnusableSample, VoicegraftError
from voicegraft.methods.drvoice.network import AddedToken, DrVoiceConfig, DrVoiceNetwork
from voicegraft.models.scoped_lm import LMTraits, PretrainedDecoder, has_plain_logits
from voicegraft.pretrained import require_fingerprint, weights_fingerprint

METHOD = "drvoice"
Part = Literal["transcript", "text", "joint"]


@dataclass(frozen=True)
class Pattern:
    hears: bool
    parts: tuple[Part, ...]
    instruction: str  # trained models depend on this exact wording

    def opening(self, part: Part) -> AddedToken | None:
        """A turn of text alone has none, so that it is laid out as the base LLM's own chats are."""
        return None if self.parts == ("text",) else AddedToken[part.upper()]


PATTERNS = {
    "S2M": Pattern(True, ("joint",), "Listen. Reply aloud."),
    "S2T": Pattern(True, ("text",), "Listen. Reply in writing."),
    "T2M": Pattern(False, ("joint",), "Read. Reply aloud."),
    "T2T": Pattern(False, ("text",), "Read. Reply in writing."),
    "STC": Pattern(True, ("transcript", "text", "joint"), "Listen. Transcribe, draft, then reply aloud."),
    "SAC": Pattern(True, ("text", "joint"), "Listen. Draft, then reply aloud."),
    "SUC": Pattern(True, ("transcript", "joint"), "Listen. Transcribe, then reply aloud."),
}


@dataclass(frozen=True)
class LLMFacts:
    """What is needed of a pretrained LM once its weights have gone into a network."""

    fingerprint: str
    vocabulary: int
    max_positions: int
    end_ids: frozenset[int]
    traits: LMTraits

    @classmethod
    def of(cls, llm: CausalLMBackbone) -> Self:
        vocabulary = llm.model.get_input_embeddings().weight.shape[0]
        traits = LMTraits(llm.isolates_packed_dialogues, has_plain_logits(llm.model))
        return cls(llm.fingerprint, vocabulary, llm.max_positions, llm.configured_end_ids, traits)


@dataclass(frozen=True)
class DrVoiceParts:
    llm: CausalLMBackbone
    encoder: WhisperEncoder
    speech_head_lm: CausalLMBackbone | None
    trains_encoder: bool

    @classmethod
    def from_card(cls, card: dict[str, Any]) -> Self:
        head = card["speech_head_lm"] and CausalLMBackbone.from_spec(card["speech_head_lm"])
        llm, encoder = CausalLMBackbone.from_spec(card["llm"]), WhisperEncoder.from_spec(card["encoder"])
        parts = cls(llm, encoder, head, card["trains_encoder"])
        require_fingerprint("the pretrained parts", parts.fingerprint, card["frozen_fingerprint"])
        return parts

    def card(self) -> dict[str, Any]:
        return {
            "llm": self.llm.spec(),
            "llm_fingerprint": self.facts.fingerprint,
            "encoder": self.encoder.spec(),
            "speech_head_lm": self.speech_head_lm and self.speech_head_lm.spec(),
            "trains_encoder": self.trains_encoder,
        }

    @cached_property
    def facts(self) -> LLMFacts:
        return LLMFacts.of(self.llm)

    @cached_property
    def head_facts(self) -> LLMFacts | None:
        return LLMFacts.of(self.speech_head_lm) if self.speech_head_lm else None

    @cached_property
    def fingerprint(self) -> str:
        parts = (self.facts.fingerprint, self.encoder.fingerprint, self.head_facts and self.head_facts.fingerprint)
        return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]

    def new_network(self, config: DrVoiceConfig) -> DrVoiceNetwork:
        """In fp32, from the pretrained weights."""
        traits, refiner, encoder = self.facts.traits, None, None
        if self.speech_head_lm and self.head_facts:
            refiner = PretrainedDecoder(
                self.speech_head_lm.release().get_decoder(), self.head_facts.traits.takes_scopes
            )
        if self.trains_encoder:
            encoder = self.encoder.load().float().requires_grad_()
            encoder.embed_positions.requires_grad_(False)
            encoder.layerdrop = 0.0  # a skipped layer would leave ranks with unlike gradients
        return DrVoiceNetwork(config, self.llm.release(), traits, refiner, encoder)

    def reread_llm(self) -> nn.Module:
        """The base LLM from its source, on the CPU."""
        base = self.llm.load()
        require_fingerprint(self.llm.name, weights_fingerprint(base), self.facts.fingerprint)
        return base

    def restore(self, card: dict[str, Any], weights: dict[str, Tensor]) -> DrVoiceNetwork:
        network = self.new_network(DrVoiceConfig.from_json(card["network"]))
        wanted = {name for name, _ in network.named_parameters() if name.partition(".")[0] not in card["left_out"]}
        if odd := wanted ^ weights.keys():
            raise VoicegraftError(f"The saved weights do not fit their model card, as at {min(odd)}.")
        network.load_state_dict(weights, strict=False)  # tied weights have a second name
        return network.eval()

    @torch.no_grad()
    def hear(self, network: DrVoiceNetwork, passage: Passage) -> list[Tensor]:
        """The frames of a passage's clips, outside training."""
        if not self.trains_encoder:
            return [self.encoder.frames(clip) for clip in passage.clips]
        device = network.speaker_embedding.weight.device
        features = [(self.encoder.features(clip).to(device), self.encoder.frame_count(clip)) for clip in passage.clips]
        return [network.encode(windows, [count])[0] for windows, count in features]

    def prompt(self, config: DrVoiceConfig, pattern: Pattern, user: Turn, system: str | None, opens: bool) -> Passage:
        chat, system = self.llm.chat, "\n".join(filter(None, [pattern.instruction, system]))
        if pattern.hears and user.clip:
            before, after = chat.around_speech(user.content or "", system, opens)
            positions = math.ceil(self.encoder.frame_count(user.clip) / config.frames_per_position)
            return Passage.around_speech(before, [0] * positions, after, user.clip)
        if user.as_text is None:
            raise UnusableSample("the pattern reads text, and a user turn has neither content nor a transcript")
        return Passage.of(chat.prompt_ids(user.as_text, system, opens), Modality.PROMPT_TEXT)
