"""The stream's memory, time to the first rows after a late resume, and packing fill, at two corpus sizes.

python benchmarks/loader.py [--dialogues 20000]
"""

import argparse
import json
import multiprocessing
import random
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from voicegraft.backbones import TinyBackbone
from voicegraft.corpus.dialogue import Dialogue, Turn
from voicegraft.corpus.shard_writer import write_shards
from voicegraft.datamodules import DialogueDataModule
from voicegraft.datamodules.batch import StepContents
from voicegraft.datamodules.lanes import Lane
from voicegraft.methods.prime_speech.layout import PrimeLayout
from voicegraft.methods.prime_speech.network import PrimeSpeechConfig
from voicegraft.models.transformer import TransformerShape
from voicegraft.speech_codecs import CodecIdentity
from voicegraft.training.schedule import Stage

CODEC = CodecIdentity("synthetic", "0", codebooks=1, codebook_size=6561, frame_rate=25)
STAGES = {"next_token": Stage(steps=1), "mtp": Stage(steps=1, block_sizes={4: 0.8, 2: 0.1, 1: 0.1})}
LANES = 8
STEPS = 40


def libriheavy_like(count: int) -> Iterator[Dialogue]:
    """Utterances of 2 to 30 s around a mean of 15 s, with 3 text tokens a second."""
    rng = random.Random(0)
    for number in range(count):
        seconds = min(30, max(2, rng.gauss(15, 6)))
        text = "x" * round(3 * seconds)
        tokens = torch.randint(CODEC.vocabulary, (round(25 * seconds),))
        yield Dialogue(str(number), (Turn("user", text), Turn("assistant", text, tokens=tokens)))


def resident_megabytes() -> float:
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["RssAnon"].split()[0]) / 1000


def measure(folder: str) -> dict[str, Any]:
    layout = PrimeLayout(TinyBackbone(), PrimeSpeechConfig(32, 32, 1, CODEC.codebook_size, TransformerShape()))
    layout.encode(next(libriheavy_like(1)), Stage(), random.Random(0))  # loads the model and tokenizer
    baseline = resident_megabytes()

    def opened() -> DialogueDataModule:
        data = DialogueDataModule(folder, rows_per_step=LANES)
        data.plan_stream(layout, STAGES)
        return data

    # Lanes start 90% of the way through their third pass, and train on from there to a realistic cursor.
    plan = opened().mix.plan
    late = {"next": {"train": [2, plan.sources["train"].dialogues * 9 // (10 * LANES)]}}
    lanes = [Lane(plan, number, Lane(plan, number).cursor() | late) for number in range(LANES)]
    report = {}
    peak = 0.0
    for stage, name in enumerate(STAGES):
        contents = StepContents()
        for _ in range(STEPS):
            contents = sum((lane.rows(1, stage)[1] for lane in lanes), contents)
            peak = max(peak, resident_megabytes() - baseline)
        report[f"fill_{name}"] = round(contents.fill / contents.rows, 4)

    times = []
    for _ in range(5):
        started = time.process_time()
        # A resumed run has its sources' surveys from the checkpoint.
        plan = replace(opened().unweighted_plan(opened().train_shards, plan.stages), draw_weights=plan.draw_weights)
        for lane in lanes:
            Lane(plan, lane.number, lane.cursor()).rows(1, stage=1)
        times.append(time.process_time() - started)
    return report | {"loader_megabytes": round(peak, 1), "resume_cpu_seconds": round(sorted(times)[2], 3)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dialogues", type=int, default=20_000, help="the usual size; ten times this runs too")
    usual = parser.parse_args().dialogues
    with tempfile.TemporaryDirectory() as scratch:
        for count in (usual, 10 * usual):
            write_shards(libriheavy_like(count), Path(scratch, str(count)), CODEC)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh_process:
                print(json.dumps({"dialogues": count} | fresh_process.submit(measure, f"{scratch}/{count}").result()))
