"""What a recipe would need, worked out from configs and the shards alone."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from voicegraft.corpus.shard_reader import ShardSet
from voicegraft.corpus.storage import StorageError
from voicegraft.datamodules import DialogueDataModule
from voicegraft.datamodules.mixing import require_valid_weights, weights_in
from voicegraft.errors import VoicegraftError
from voicegraft.lightning_modules import SpeechModule
from voicegraft.pretrained import weights_fingerprint
from voicegraft.speech_codecs import CodecIdentity
from voicegraft.training.optimizers import part_of
from voicegraft.training.schedule import Stage


def build_without_weights(module: SpeechModule, data_codec: CodecIdentity | None) -> None:
    """Builds the network on the meta device. Call it within `without_weights()`."""
    named = module.named_codec
    codec = named.identity if named else data_codec
    if codec is None:
        raise VoicegraftError("The networks' sizes follow from the codec. Give data.train that exists, or model.codec.")
    if named and data_codec:
        knows_revision = codec.revision != weights_fingerprint(nn.Module())  # without its weights, a codec may not
        comparable = codec if knows_revision else replace(codec, revision=data_codec.revision)
        comparable.require_same(data_codec, "model.codec", "The data")
    _ = module.frozen_fingerprint  # builds the pretrained parts, each on the device that it chooses
    with torch.device("meta"):
        module.build(codec)


def plan(
    module: SpeechModule, data: DialogueDataModule, stages: Mapping[str, Stage], ranks: int, uses_bf16: bool
) -> dict[str, Any]:
    accumulation = data.accumulation(ranks)
    sources = {name: _opened(source.shards) for name, source in data.train.items()}
    build_without_weights(module, next((shards.codec for shards in sources.values() if shards), None))
    module.plan_training(data, stages)
    by_part: Counter[str] = Counter()
    for name, weight in module.named_parameters():
        by_part[part_of(name)] += weight.numel() * weight.requires_grad
    outside = [weight for model in module.frozen_models() for weight in model.parameters()]
    held = sum(weight.numel() for weight in module.parameters() if not weight.requires_grad)
    outside_bytes = sum(weight.numel() * weight.element_size() for weight in outside)
    return {
        "frozen_parameters": held + sum(weight.numel() for weight in outside),
        "trainable_parameters": by_part.total(),
        "trainable_by_part": dict(+by_part),
        "ranks": ranks,
        "micro_batches_per_step": accumulation,
        "idle_share": round(1 - data.rows_per_step / (ranks * data.most_rows(ranks)), 4),
        "gigabytes_per_device_before_activations": _memory(
            by_part.total(), held, outside_bytes, ranks, uses_bf16, accumulates=accumulation > 1
        ),
        **_data_mix(data, stages, sources),
    }


def _opened(location: str | list[str]) -> ShardSet | None:
    try:
        return ShardSet.open(location, retries=0)
    except StorageError:
        return None


def _memory(
    trained: int, held: int, outside_bytes: int, ranks: int, uses_bf16: bool, accumulates: bool
) -> dict[str, float]:
    """Counts weights, gradients and Adam's two moments: 16 bytes for each trained parameter, before sharding."""
    working = 2 if uses_bf16 else 4  # ZeRO-2's whole copy; it shards an fp32 master beside the rest
    sizes = {
        "ddp": 20 * trained + 4 * held if ranks > 1 else 16 * trained + 4 * held,  # with DDP's gradient buckets
        "zero2": working * (trained + held) + 20 * trained / ranks,
        "fsdp": (16 * trained + 4 * held) / ranks + (4 * trained if accumulates and ranks > 1 else 0),
    }
    return {name: round((size + outside_bytes) / 1e9, 2) for name, size in sizes.items()}


def _data_mix(
    data: DialogueDataModule, stages: Mapping[str, Stage], sources: dict[str, ShardSet | None]
) -> dict[str, Any]:
    described: dict[str, dict[str, Any]] = {
        name: {"hours": round(shards.audio_seconds / 3600, 3), "dialogues": shards.dialogues}
        if shards
        else {"missing": data.train[name].shards}
        for name, shards in sources.items()
    }
    require_valid_weights(data.weights, stages)
    for name, stage in stages.items():
        weights = weights_in(stage, data.weights)
        for source, weight in weights.items():
            described[source][f"share_in_{name}"] = round(weight / sum(weights.values()), 4)
    if not all(sources.values()):
        return {"steps": {name: stage.steps for name, stage in stages.items()}, "sources": described}

    mix = data.mix
    drops = mix.dropped_shares()
    passes: Counter[str] = Counter()
    for number, length in enumerate(mix.schedule.lengths):
        # A source's part of the dialogues that are trained on is its draws times the share of them that is usable.
        kept = {
            name: mix.plan.draw_weights[number][name] * found.usable_dialogues
            for name, found in mix.surveys[number].items()
        }
        trained_on = length * mix.dialogues_per_step(number)
        for name, usable in mix.usable_dialogues(number).items():
            passes[name] += trained_on * kept[name] / sum(kept.values()) / usable  # type: ignore[assignment]
    for name, facts in described.items():
        facts["dropped_share"] = round(1 - drops[name].usable_dialogues, 4) if name in drops else 0.0
        facts["expected_passes"] = round(passes[name], 2)
    return {"steps": dict(zip(stages, mix.schedule.lengths, strict=True)), "sources": described}
