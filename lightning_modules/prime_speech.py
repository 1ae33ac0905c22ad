"""PRIME-Speech: a frozen speech-to-text model gets a voice."""

from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from voicegraft.backbones import Backbone, Passage
from voicegraft.datamodules import DialogueDataModule
from voicegraft.datamodules.state_cache import CacheSettings
from voicegraft.errors import VoicegraftError
from voicegraft.generation import Sampling
from voicegraft.lightning_modules.base import AdamWSettings, SpeechModule
from voicegraft.lightning_modules.weight_transfer import load_matching, with_voices_by_name
from voicegraft.methods.prime_speech.decoding import METHOD, PrimeSpeechModel
from voicegraft.methods.prime_speech.layout import PrimeBatch, PrimeLayout
from voicegraft.methods.prime_speech.network import PrimeSpeechConfig, PrimeSpeechNetwork
from voicegraft.models.transformer import TransformerShape
from voicegraft.saved_models import SavedModel
from voicegraft.speech_codecs import Codec
from voicegraft.training.schedule import Stage


class PrimeSpeech(SpeechModule):
    method = METHOD
    network: PrimeSpeechNetwork
    layout: PrimeLayout

    def __init__(
        self,
        backbone: Backbone,
        codec: Codec | None = None,
        tap_layer: int | None = None,
        post_decoder: TransformerShape = TransformerShape(),
        mtp_hidden: int = 2048,
        max_block_size: int = 4,
        slot_decay: float = 0.8,
        codebook_weights: list[float] | None = None,
        speakers: list[str] | None = None,
        audio_reset: bool = True,
        tap_dropout: float = 0.0,
        history_dropout: float = 0.0,
        text_noise: float = 0.0,
        tap_cache: CacheSettings = CacheSettings(),
        activation_checkpointing: bool = False,
        compile_layers: bool | None = None,
        optimizer: AdamWSettings = AdamWSettings(),
        speech_sampling: Sampling = Sampling(temperature=0.8, top_k=25),
    ) -> None:
        """
        Args:
            backbone: The frozen model.
            codec: Defaults to the one that the shards name. If given, shards of any other are refused.
            tap_layer: The layer whose output the post-decoder reads, from 1. Left out, CKA chooses it.
            post_decoder: The transformer that speaks.
            mtp_hidden: The hidden width of each slot's MLP.
            max_block_size: How many slots the MTP head has.
            slot_decay: Slot i counts `slot_decay ** (i - 1)` times in the loss.
            codebook_weights: Of the first codebooks' targets in the loss. The others count once.
            speakers: The voices that get an embedding of their own.
            audio_reset: Whether the audio cache and positions restart at each reply. False is for the ablation.
            tap_dropout: On the tap and the text embedding.
            history_dropout: The share of earlier speech tokens that is hidden from the post-decoder.
            text_noise: The share of steps that read the text of a random position in the batch instead of their own.
            tap_cache: Keeps the taps of contexts that never change, so the backbone runs once for each.
            activation_checkpointing: Recompute the post-decoder's activations to save memory.
            compile_layers: Whether `torch.compile` runs on the layers. By default it does on a GPU.
            optimizer: AdamW's settings.
            speech_sampling: The model's default at inference.
        """
        super().__init__(codec, optimizer, speech_sampling, compile_layers)
        self.backbone, self.tap_layer, self.slot_decay = backbone, tap_layer, slot_decay
        self.codebook_weights, self.tap_cache = codebook_weights or [], tap_cache
        self.activation_checkpointing = activation_checkpointing
        self._config = partial(
            PrimeSpeechConfig,
            post_decoder=post_decoder,
            mtp_hidden=mtp_hidden,
            max_block_size=max_block_size,
            speakers=tuple(speakers or ()),
            audio_reset=audio_reset,
            tap_dropout=tap_dropout,
            history_dropout=history_dropout,
            text_noise=text_noise,
        )
        self._earlier_block_sizes: list[int] = []

    @property
    def terms(self) -> dict[str, float]:
        return {f"slot_{slot + 1}": self.slot_decay**slot for slot in range(self.network.config.max_block_size)}

    @property
    def frozen_fingerprint(self) -> str:
        return self.backbone.fingerprint

    def new_network(self) -> PrimeSpeechNetwork:
        backbone, codec = self.backbone, self.codec
        config = self._config(backbone.width, backbone.embedding_width, codec.codebooks, codec.codebook_size)
        return PrimeSpeechNetwork(config)

    def new_layout(self) -> PrimeLayout:
        return PrimeLayout(self.backbone, self.network.config)

    def check_recipe(self, data: DialogueDataModule, stages: dict[str, Stage]) -> None:
        backbone, slots = self.backbone, self.network.config.max_block_size
        if self.tap_layer is not None and not 1 <= self.tap_layer <= len(backbone.layers):
            raise VoicegraftError(f"model.tap_layer must be from 1 to {len(backbone.layers)}, the backbone's depth.")
        if backbone.has_memory and data.budget.positions > backbone.max_positions:
            raise VoicegraftError(f"data.row_positions must be at most the backbone's {backbone.max_positions}.")
        if len(self.codebook_weights) > self.codec.codebooks:
            raise VoicegraftError(
                f"model.codebook_weights is longer than the codec's {self.codec.codebooks} codebooks."
            )
        for name, stage in stages.items():
            if not all(1 <= size <= slots for size in stage.block_size_weights):
                raise VoicegraftError(f"stages.{name}.block_sizes must be from 1 to model.max_block_size, {slots}.")

    def recall(self, card: dict[str, Any]) -> None:
        self.tap_layer = self.tap_layer or card["tap_layer"]
        self._earlier_block_sizes = card["block_sizes"]

    def adopt(self, saved: SavedModel, name: str) -> None:
        self.require_compatible(saved.card, name)
        self.recall(saved.card)
        load_matching(self.network, with_voices_by_name(saved, self.network.config.speakers))

    def frozen_models(self) -> list[nn.Module]:
        return [self.backbone.model]

    def stacks(self) -> dict[str, Sequence[nn.Module]]:
        return {"the backbone": self.backbone.layers, "the post-decoder": list(self.network.post_decoder.blocks)}

    def on_fit_start(self) -> None:
        self.tap_layer = self.tap_layer or max(1, round(len(self.backbone.layers) * 2 / 3))
        self.layout.cache = self.open_cache(
            self.tap_cache, self.backbone.spec(), self.backbone.fingerprint, self.tap_layer
        )

    def score(self, batch: PrimeBatch) -> tuple[Tensor, Tensor, Tensor]:
        taps, embeddings = self._taps(batch), self.backbone.embed(batch.predicting_ids)
        scores = self.network(taps, embeddings, batch.steps, batch.span_lengths, batch.steps_by_slot, batch.targets)
        loss, correct = scores.loss, scores.correct
        weights = self.codebook_weights + [1.0] * (self.codec.codebooks - len(self.codebook_weights))
        return loss, loss * torch.tensor(weights).to(loss.device, non_blocking=True)[batch.targets.codebook], correct

    def _taps(self, batch: PrimeBatch) -> Tensor:
        """[reply tokens, width]. A cached context runs alone, so its tap is the same whichever batch first met it."""

        def run(rows: list[list[Passage]]) -> Tensor:
            assert self.tap_layer
            return self.backbone.reply_states(rows, [self.tap_layer])[0]

        paths = [[self.layout.cache_path(context) for context in row] for row in batch.contexts]
        contexts = [list(zip(*pair, strict=True)) for pair in zip(batch.contexts, paths, strict=True)]
        live_rows = [live for row in contexts if (live := [context.passage for context, path in row if not path])]
        live_taps = run(live_rows) if live_rows else torch.zeros(0, self.backbone.width, device=self.device)
        if self.layout.cache is None or not contexts:
            return live_taps
        live = iter(live_taps.split([len(passage.predicting_ids) for row in live_rows for passage in row]))
        return torch.cat(
            [
                self.layout.cache.fetch(path, partial(run, [[context.passage]]), self.device) if path else next(live)
                for row in contexts
                for context, path in row
            ]
        )

    def shard_units(self) -> list[nn.Module]:
        return list(self.network.post_decoder.blocks)

    def method_card(self) -> dict[str, Any]:
        schedule = self.data.schedule
        begun = schedule.stages[: schedule.index_at(self.trainer.global_step - 1) + 1]
        sizes = [size for stage in reversed(begun) for size in stage.block_size_weights] + self._earlier_block_sizes
        return {
            "backbone": self.backbone.spec(),
            "network": asdict(self.network.config),
            "tap_layer": self.tap_layer,
            "block_sizes": list(dict.fromkeys(sizes)),  # the default comes first
        }

    def speech_model(self, network: PrimeSpeechNetwork) -> PrimeSpeechModel:
        return PrimeSpeechModel(self.card(), self.backbone, network)
