"""What a recipe would need, worked out from configs and shard catalogues alone."""

from collections import Counter
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from voicegraft.corpus.shard_reader import ShardSet
from voicegraft.corpus.storage import StorageError
from voicegraft.errors import VoicegraftError
from voicegraft.pretrained import weights_fingerprint
from voicegraft.speech_codecs import CodecIdentity
from voicegraft.training.job import Job


def build_without_weights(job: Job, data_codec: CodecIdentity | None) -> None:
    """Call it within `without_weights()`."""
    named = job.module.named_codec
    codec = named.identity if named else data_codec
    if codec is None:
        raise VoicegraftError("The networks' sizes follow from the codec. Give data.train that exists, or model.codec.")
    if named and data_codec:  # without its weights, a codec may not know its revision
        unknown = codec.revision == weights_fingerprint(nn.Module())
        (replace(codec, revision=data_codec.revision) if unknown else codec).require_same(
            data_codec, "model.codec", "The data"
        )
    _ = job.module.frozen_fingerprint  # builds the pretrained parts, each on the device that it chooses
    with torch.device("meta"):
        job.module.build(codec)
    job.check()


def plan(job: Job, ranks: int) -> dict[str, Any]:
    sources = {name: _opened(source.shards) for name, source in job.data.train.items()}
    build_without_weights(job, next((shards.codec for shards in sources.values() if shards), None))
    module = job.module
    by_part: Counter[str] = Counter()
    for name, weight in module.network.named_parameters():
        by_part[name.partition(".")[0]] += weight.numel() * weight.requires_grad
    outside = [weight for model in module.frozen_models() for weight in model.parameters()]
    held = sum(weight.numel() for weight in module.parameters() if not weight.requires_grad)
    outside_bytes = sum(weight.numel() * weight.element_size() for weight in outside)
    uses_bf16 = not str(job.trainer_options["precision"]).startswith("32")
    return {
        "frozen_parameters": held + sum(weight.numel() for weight in outside),
        "trainable_parameters": by_part.total(),
        "trainable_by_part": dict(+by_part),
        "ranks": ranks,
        "gigabytes_per_device_before_activations": _memory(by_part.total(), held, outside_bytes, ranks, uses_bf16),
        **_data_mix(job, sources),
    }


def _opened(location: str | list[str]) -> ShardSet | None:
    try:
        return ShardSet.open(location, retries=0)
    except StorageError:
        return None


def _memory(trained: int, held: int, outside_bytes: int, ranks: int, uses_bf16: bool) -> dict[str, float]:
    """Weights, gradients and Adam's two moments: 16 bytes for each trained parameter, before sharding."""
    working = 2 if uses_bf16 else 4  # ZeRO-2's whole copy; it shards an fp32 master beside the rest
    sizes = {
        "ddp": 20 * trained + 4 * held if ranks > 1 else 16 * trained + 4 * held,  # with DDP's gradient buckets
        "zero2": working * (trained + held) + (working + 16) * trained / ranks,
        "fsdp": (16 * trained + 4 * held) / ranks,
    }
    return {name: round((size + outside_bytes) / 1e9, 2) for name, size in sizes.items()}


def _data_mix(job: Job, sources: dict[str, ShardSet | None]) -> dict[str, Any]:
    data = job.data
    described: dict[str, dict[str, Any]] = {
        name: {"hours": round(shards.audio_seconds / 3600, 3), "dialogues": shards.dialogues}
        if shards
        else {"missing": data.train[name].shards}
        for name, shards in sources.items()
    }
    steps = {name: stage.steps for name, stage in job.stages.items()}
    for name, stage in job.stages.items():
        weights = {source: stage.weights.get(source, data.train[source].weight) for source in sources}
        for source, weight in weights.items():
            described[source][f"share_in_{name}"] = round(weight / (sum(weights.values()) or 1), 4)
    if all(sources.values()):
        data.plan_stream(job.module.layout, job.stages, job.seed)
        steps = dict(zip(job.stages, job.schedule({}).lengths, strict=True))
        for number, length in enumerate(steps.values()):
            draws, drawn = data.plan.draw_weights[number], (length or 0) * data.dialogues_per_step(number)
            for source, facts in described.items():
                passes = drawn * draws[source] / sum(draws.values()) / facts["dialogues"]
                facts["expected_passes"] = round(facts.get("expected_passes", 0) + passes, 2)
    return {"steps": steps, "sources": described}
