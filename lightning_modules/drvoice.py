"""DrVoice: a text LLM learns to hear and to speak at 5 Hz."""

from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from voicegraft.backbones import CausalLMBackbone, WhisperEncoder
from voicegraft.corpus.dialogue import Clip
from voicegraft.datamodules import DialogueDataModule
from voicegraft.datamodules.state_cache import CacheSettings
from voicegraft.errors import VoicegraftError
from voicegraft.generation import Sampling
from voicegraft.lightning_modules.base import AdamWSettings, SpeechModule
from voicegraft.lightning_modules.weight_transfer import load_matching, speech_head_from_tts, with_voices_by_name
from voicegraft.methods.drvoice.decoding import DrVoiceModel
from voicegraft.methods.drvoice.layout import DrVoiceBatch, DrVoiceLayout
from voicegraft.methods.drvoice.network import DrVoiceConfig, DrVoiceNetwork
from voicegraft.methods.drvoice.parts import METHOD, PATTERNS, DrVoiceParts
from voicegraft.models.transformer import TransformerShape
from voicegraft.pretrained import decoder_layers
from voicegraft.saved_models import SavedModel
from voicegraft.speech_codecs import Codec, CodecIdentity
from voicegraft.training.schedule import Stage


class DrVoice(SpeechModule):
    method = METHOD
    network: DrVoiceNetwork
    layout: DrVoiceLayout

    def __init__(
        self,
        llm: CausalLMBackbone,
        encoder: WhisperEncoder,
        codec: Codec | None = None,
        patterns: dict[str, float] | None = None,
        group_size: int = 5,
        text_lead: int = 2,
        frames_per_position: int = 10,
        speech_embedding_width: int = 512,
        head_kind: Literal["refined", "parallel"] = "refined",
        speech_head: TransformerShape = TransformerShape(layers=4),
        speech_head_lm: CausalLMBackbone | None = None,
        text_conditioning: bool = True,
        speakers: list[str] | None = None,
        frozen: tuple[Literal["encoder", "adapter", "grouping", "llm"], ...] = ("encoder",),
        text_weight: float = 1.0,
        speech_weight: float = 1.0,
        encoder_cache: CacheSettings = CacheSettings(),
        activation_checkpointing: bool = False,
        compile_layers: bool | None = None,
        optimizer: AdamWSettings = AdamWSettings(),
        speech_sampling: Sampling = Sampling(temperature=0.8, top_k=25),
    ) -> None:
        """
        Args:
            llm: The shared LLM, as it is before training.
            encoder: The speech encoder.
            codec: Defaults to the one that the shards name. If given, shards of any other are refused.
            patterns: Weights of S2M, S2T, T2M, T2T, STC, SAC and SUC. Defaults to all seven alike.
            group_size: Speech tokens for each LLM position. For 5 Hz, a fifth of the codec's token rate.
            text_lead: By how many groups the text leads the speech.
            frames_per_position: Of the encoder's 50 a second.
            speech_embedding_width: Of each speech token before grouping.
            head_kind: `parallel` replaces the Speech Refined Head by a plain split, for the ablation.
            speech_head: The head's transformer, when it starts from scratch.
            speech_head_lm: A small pretrained LM whose layers start the head instead.
            text_conditioning: Whether the head also reads the embedding of each step's text token.
            speakers: The voices that get an embedding of their own.
            frozen: The parts that do not train.
            text_weight: Of the text loss.
            speech_weight: Of the speech loss.
            encoder_cache: Keeps the frozen encoder's output, so it runs once for each clip.
            activation_checkpointing: Recompute activations to save memory.
            compile_layers: Whether `torch.compile` runs on the layers. By default it does on a GPU.
            optimizer: AdamW's settings.
            speech_sampling: The model's default at inference.
        """
        super().__init__(codec, optimizer, speech_sampling, compile_layers)
        weights = dict.fromkeys(PATTERNS, 1.0) if patterns is None else patterns
        if weights.keys() - PATTERNS.keys() or not any(weights.values()) or min(weights.values()) < 0:
            raise VoicegraftError(f"model.patterns needs weights of 0 or more, not all 0, for {', '.join(PATTERNS)}.")
        if min(group_size, frames_per_position, speech_embedding_width) < 1 or text_lead < 0:
            raise VoicegraftError(
                "model.group_size and the model's other sizes must be above 0, and text_lead 0 or more."
            )
        if head_kind == "parallel" and speech_head_lm:
            raise VoicegraftError("model.head_kind parallel has no layers to take from model.speech_head_lm.")
        if encoder_cache.max_gigabytes and "encoder" not in frozen:
            raise VoicegraftError(
                "An encoder that trains cannot be cached. Set model.encoder_cache.max_gigabytes to 0."
            )
        self.pattern_weights = {name: weights[name] for name in PATTERNS if weights.get(name)}
        self.parts = DrVoiceParts(llm, encoder, speech_head_lm, trains_encoder="encoder" not in frozen)
        self.frozen, self.encoder_cache, self.activation_checkpointing = frozen, encoder_cache, activation_checkpointing
        self._terms = {"text": text_weight, "speech": speech_weight}
        self._config = partial(
            DrVoiceConfig,
            speech_head=speech_head,
            head_kind=head_kind,
            text_conditioning=text_conditioning,
            group_size=group_size,
            text_lead=text_lead,
            frames_per_position=frames_per_position,
            speech_embedding_width=speech_embedding_width,
            speakers=tuple(speakers or ()),
        )
        self.left_out = ["llm"] if "llm" in frozen else []

    @property
    def terms(self) -> dict[str, float]:
        return self._terms

    @property
    def frozen_fingerprint(self) -> str:
        return self.parts.fingerprint

    def new_network(self) -> DrVoiceNetwork:
        parts, codec = self.parts, self.codec
        config = self._config(
            parts.facts.vocabulary, parts.encoder.model.config.d_model, codec.codebooks, codec.codebook_size
        )
        network = parts.new_network(config).train()
        for name in set(self.frozen) - {"encoder"}:
            network.get_submodule(name).requires_grad_(False).eval()
        return network

    def new_layout(self) -> DrVoiceLayout:
        return DrVoiceLayout(self.parts, self.network.config, self.pattern_weights)

    def check_recipe(self, data: DialogueDataModule, stages: dict[str, Stage]) -> None:
        if data.budget.positions > (most := self.parts.facts.max_positions):
            raise VoicegraftError(f"data.row_positions must be at most the LLM's {most}.")
        if self.parts.head_facts and data.budget.audio_steps > (most := self.parts.head_facts.max_positions):
            raise VoicegraftError(f"data.row_audio_steps must be at most model.speech_head_lm's {most}.")
        for name in (name for name, stage in stages.items() if stage.block_sizes):
            raise VoicegraftError(f"stages.{name}.block_sizes is for PRIME-Speech. DrVoice has model.group_size.")

    def recall(self, card: dict[str, Any]) -> None:
        # A frozen LLM that came from another run differs from its source, so it must be saved all the same.
        self.left_out = [name for name in self.left_out if name in card["left_out"]]

    def adopt(self, saved: SavedModel, name: str) -> None:
        head, source_llm = self.parts.head_facts, saved.card.get("llm_fingerprint")
        if head and source_llm == head.fingerprint and saved.card["frozen_fingerprint"] != self.frozen_fingerprint:
            CodecIdentity(**saved.card["codec"]).require_same(self.codec, name, "The data")
            speech_head_from_tts(self.network.speech_head, saved)
            return
        self.require_compatible(saved.card, name)
        self.recall(saved.card)
        weights = with_voices_by_name(saved, self.network.config.speakers)
        untrained = [*saved.card["left_out"], *([] if saved.card["trains_encoder"] else ["encoder"])]
        own = {key: value for key, value in self.network.named_parameters() if key.partition(".")[0] in untrained}
        load_matching(self.network, weights | own)

    def frozen_models(self) -> list[nn.Module]:
        return [] if self.parts.trains_encoder else [self.parts.encoder.model]

    def on_fit_start(self) -> None:
        self.layout.cache = self.open_cache(
            self.encoder_cache, self.parts.encoder.spec(), self.parts.encoder.fingerprint
        )

    def score(self, batch: DrVoiceBatch) -> tuple[Tensor, Tensor, Tensor]:
        scores = self.network(batch.inputs, batch.lengths, self._heard(batch.clips), batch.targets)
        return scores.loss, scores.loss, scores.correct

    def _heard(self, clips: list[Clip]) -> list[Tensor] | tuple[Tensor, list[int]]:
        encoder, cache = self.parts.encoder, self.layout.cache
        if self.parts.trains_encoder:  # with no clip it hears one empty window, since ranks move in step
            blank = (1, encoder.feature_extractor.feature_size, encoder.feature_extractor.nb_max_frames)
            features = torch.cat([encoder.features(clip) for clip in clips]) if clips else torch.zeros(blank)
            return features.to(self.device, non_blocking=True), [encoder.frame_count(clip) for clip in clips] or [0]
        if cache is None:
            return [encoder.frames(clip) for clip in clips]
        return [cache.fetch(self.layout.cache_path(clip), partial(encoder.frames, clip), self.device) for clip in clips]

    def stacks(self) -> dict[str, Sequence[nn.Module]]:
        network, refiner = self.network, self.network.speech_head.refiner
        return {
            "the LLM": decoder_layers(network.llm.get_decoder()),
            "the speech head": list(refiner.blocks if refiner else ()),
            "the encoder": decoder_layers(network.encoder) if network.encoder else [],
        }

    def shard_units(self) -> list[nn.Module]:
        return [layer for stack in self.stacks().values() for layer in stack]

    def method_card(self) -> dict[str, Any]:
        config = asdict(self.network.config)
        return self.parts.card() | {
            "network": config,
            "patterns": list(self.pattern_weights),
            "left_out": self.left_out,
        }

    def speech_model(self, network: DrVoiceNetwork) -> DrVoiceModel:
        return DrVoiceModel(self.card(), self.parts, network)
