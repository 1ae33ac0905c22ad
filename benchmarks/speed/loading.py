"""Our loader, up to whole batches, against a loop that only reads the tars and decodes their audio."""

import io
import tempfile
import time
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import soundfile
import torch
import webdataset

from speed import measuring, workload
from speed.training import Bench
from voicegraft.audio import HEARING_RATE
from voicegraft.corpus.dialogue import Clip, Dialogue, Turn
from voicegraft.corpus.shard_reader import ShardSet
from voicegraft.corpus.shard_writer import write_shards
from voicegraft.datamodules import DialogueDataModule
from voicegraft.generation import Audio
from voicegraft.training.schedule import Stage

DIALOGUES_FOR_EACH_OF_A_STEP = 40
SHARD_SIZE = 120


def _spoken(count: int) -> list[Dialogue]:
    """Each user speaks for as long as the reply lasts: stretches of the demo corpus, as FLAC."""
    speech = torch.cat([each.turns[0].clip.audio.samples for each in islice(ShardSet.open("packaged:test"), 20)])

    def heard(user: Turn, reply: Turn) -> tuple[Turn, Turn]:
        samples = speech[int(reply.tokens[0]) :][: round(len(reply.tokens) / workload.CODEC.token_rate * HEARING_RATE)]
        return Turn("user", transcript=user.content, clip=Clip.from_audio(Audio(samples, HEARING_RATE))), reply

    return [
        replace(dialogue, turns=tuple(turn for pair in dialogue.exchanges for turn in heard(*pair)))
        for dialogue in workload.dialogues(count)
    ]


def ratio(bench: Bench) -> dict[str, Any]:
    layout = workload.drvoice(workload.SIZES["tiny"], torch.device("cpu"), pattern="S2M").layout
    count = DIALOGUES_FOR_EACH_OF_A_STEP * min(bench.sizes.prime_step.dialogues, 12)
    with tempfile.TemporaryDirectory() as folder:
        write_shards(_spoken(count), Path(folder), workload.CODEC, SHARD_SIZE)
        data = DialogueDataModule(folder, rows_per_step=1, row_audio_steps=8192)
        data.plan_stream(layout, {"only": Stage(steps=10**6)})
        batches = iter(data.train_dataloader())

        def ours() -> float:
            started = time.perf_counter()
            samples = 0
            dialogues = 0
            while dialogues < count:
                batch: Any = next(batches)
                samples += sum(len(clip.audio.samples) for clip in batch.clips)
                dialogues += len(batch.lengths)
            return samples / HEARING_RATE / (time.perf_counter() - started)

        def bare() -> float:
            started = time.perf_counter()
            samples = 0
            for sample in webdataset.WebDataset(sorted(map(str, Path(folder).glob("*.tar"))), shardshuffle=False):
                clips = (value for name, value in sample.items() if name.endswith(".flac"))
                samples += sum(len(soundfile.read(io.BytesIO(clip), dtype="float32")[0]) for clip in clips)
            return samples / HEARING_RATE / (time.perf_counter() - started)

        rates = measuring.alternate({"ours": ours, "bare": bare}, bench.rounds)
    return {"loader_ratio": rates["ours"] / rates["bare"], "loader_audio_seconds_per_second": rates}
