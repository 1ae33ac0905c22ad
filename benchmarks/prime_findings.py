"""PRIME-Speech's findings at small scale, on frozen SmolLM2-135M-Instruct and sentences that it never trained on.

python benchmarks/prime_findings.py WORK_DIR

The same command continues after an interruption.
"""

import argparse
import json
import random
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from voicegraft.corpus.dialogue import Dialogue, Turn
from voicegraft.corpus.shard_reader import ShardSet
from voicegraft.corpus.shard_writer import write_shards
from voicegraft.evaluation.measures import ratio
from voicegraft.evaluation.report import with_interval
from voicegraft.evaluation.statistics import bootstrap
from voicegraft.generation import SavedModel
from voicegraft.internals.torch_private import cpu_has_bf16
from voicegraft.training.checkpoint_files import newest_checkpoint

RECIPE = Path(__file__).with_suffix(".yaml")
SYSTEM = Turn("system", "Repeat the user's sentence exactly.")
TURNS = 6
SHUFFLES = 4
TAP = 25  # of the runs that are scored by turn and by k
SWEPT_LAYERS = (3, 8, 12, 16, 20, 25, 30)
# A reply then takes more steps, so rows are longer and hold as many replies.
EVERY_K = ("--stages.mtp.block_sizes={1: 1, 2: 1, 4: 1}", "--data.row_audio_steps=2560")
SHORT_STAGES = ("--stages.next_token.steps=50", "--stages.mtp.steps=350", "--trainer.val_check_interval=400")


def replies(split: str) -> list[Turn]:
    return [dialogue.exchanges[0][1] for dialogue in ShardSet.open(f"packaged:{split}")]


def echo(name: str, turns: Sequence[Turn]) -> Dialogue:
    return Dialogue(name, (SYSTEM, *(each for reply in turns for each in (Turn("user", reply.content), reply))))


def dealt(turns: list[Turn], seed: int) -> Iterator[Dialogue]:
    order = random.Random(seed).sample(turns, len(turns))
    for first in range(0, len(order) - TURNS + 1, TURNS):
        yield echo(f"{seed}-{first}", order[first : first + TURNS])


def write_data(folder: Path) -> dict[str, dict[str, str]]:
    """Returns the validation sources: one for each dialogue, so that the loss gets an interval."""
    train = replies("train")
    test = replies("test")
    held_out = {f"val{number:02d}": [each] for number, each in enumerate(dealt(replies("val") + test, 0))}
    sets = held_out | {
        "train": [dialogue for seed in range(SHUFFLES) for dialogue in dealt(train, seed)],
        "train_once": list(dealt(train, 0)),
        # Every sentence comes once at every turn, so no turn gets easier sentences.
        "test": [echo(f"test-{first}", (test * 2)[first : first + TURNS]) for first in range(len(test))],
        "first_turns": [echo(f"test-{number}", [reply]) for number, reply in enumerate(test)],
    }
    for name, dialogues in sets.items():
        if not (folder / name / "dataset.json").exists():
            write_shards(dialogues, folder / name, ShardSet.open("packaged:train").codec)
    return {name: {"shards": str(folder / name)} for name in held_out}


def voicegraft(*arguments: Any) -> None:
    subprocess.run([sys.executable, "-m", "voicegraft", *map(str, arguments)], check=True, stdout=sys.stderr)


def train(work: Path) -> None:
    shared = [f"--config={RECIPE}", f"--data.val={json.dumps(write_data(work / 'data'))}"]
    shared.append(f"--model.tap_cache.folder={work / 'taps'}")

    def fit(run: str, data: str, *options: str) -> None:
        if not (done := work / run / "done").exists():
            voicegraft("fit", *shared, *options, f"--data.train={work / 'data' / data}", f"--run_dir={work / run}")
            done.touch()

    fit("reset", "train", f"--model.tap_layer={TAP}")
    fit("no_reset", "train", f"--model.tap_layer={TAP}", "--model.audio_reset=false")
    fit("every_k", "train", f"--model.tap_layer={TAP}", *EVERY_K)
    fit("cka", "train", "--trainer.max_steps=1")
    for layer in sorted({*SWEPT_LAYERS, chosen_layer(work)}):
        fit(f"layer-{layer}", "train_once", *SHORT_STAGES, f"--model.tap_layer={layer}")


def chosen_layer(work: Path) -> int:
    return SavedModel.read(work / "cka").card.tap_layer


def evaluated(work: Path, run: str, data: str, k: int, timed: int = 0) -> dict[str, Any]:
    out = work / "scores" / f"{run}-{data}-k{k}.json"
    if not out.exists():
        dtype = "bfloat16" if cpu_has_bf16() else "float32"
        options = [f"--k={k}", f"--timed={timed}", f"--dtype={dtype}", f"--out={out}"]
        voicegraft("evaluate", work / run, f"--data={work / 'data' / data}", *options)
    return json.loads(out.read_bytes())


def with_bounds(units: np.ndarray, formula: Callable[[np.ndarray], float]) -> str:
    return "{:.3f} ({:.3f} to {:.3f})".format(formula(units.sum(axis=0)), *bootstrap(units, formula) or ())


def by_turn(details: dict[str, Any]) -> dict[str, str]:
    """The rise from turn 1 to turn 5+ is paired: its unit is a sentence, which comes at every turn."""
    counts: defaultdict[str, np.ndarray] = defaultdict(lambda: np.zeros((2, 2)))
    for sample in details["samples"]:
        if sample["turn"] == 1 or sample["turn"] >= 5:
            counts[sample["reference"]][int(sample["turn"] > 1)] += sample["counts"]["speech_wer"]
    units = np.reshape(list(counts.values()), (-1, 4))
    summary = details["summary"]
    return {turn: with_interval(group, "speech_wer") for turn, group in summary["by_turn"].items()} | {
        "5+ less 1": with_bounds(units, lambda sums: sums[2] / sums[3] - sums[0] / sums[1]),
        **{name: with_interval(summary, name) for name in ("codec_floor_wer", "text_accuracy", "text_preserved")},
    }


def by_layer(work: Path) -> dict[int, dict[str, Any]]:
    """The loss is the cross-entropy of a speech token, as a mean over the validation dialogues."""
    losses = {}
    for layer in sorted({*SWEPT_LAYERS, chosen_layer(work)}):
        events = EventAccumulator(str(work / f"layer-{layer}" / "tensorboard")).Reload()
        tags = sorted(tag for tag in events.Tags()["scalars"] if tag.startswith("val_loss/source_"))
        losses[layer] = np.array([events.Scalars(tag)[-1].value for tag in tags])
    best = min(losses.values(), key=np.sum)
    checkpoint = newest_checkpoint(work / "cka")
    assert checkpoint
    return {
        layer: {
            "cka_score": checkpoint[1]["callbacks"]["CKALayerSelection"]["curves"]["score"][layer - 1],
            "loss": with_bounds(np.stack([loss, np.ones_like(loss)], axis=1), ratio),
            "over_the_best": with_bounds(np.stack([loss, best], axis=1), ratio),
        }
        for layer, loss in losses.items()
    }


def findings(work: Path) -> dict[str, Any]:
    turns = {f"wer_by_turn_{run}": by_turn(evaluated(work, run, "test", k=4)) for run in ("reset", "no_reset")}
    by_k = {k: evaluated(work, "reset", "first_turns", k, timed=16)["summary"] for k in (1, 2, 4)}
    shown = ("speech_wer", "first_audio_seconds", "speech_tokens_per_second", "real_time_factor")
    return turns | {
        "by_k": {k: {name: with_interval(summary, name) for name in shown} for k, summary in by_k.items()},
        "wer_by_k_trained_equally": {
            k: with_interval(evaluated(work, "every_k", "first_turns", k)["summary"], "speech_wer") for k in by_k
        },
        "cka_choice": chosen_layer(work),
        "by_layer": by_layer(work),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, metavar="WORK_DIR")
    folder = parser.parse_args().work.absolute()
    train(folder)
    print(json.dumps(findings(folder), indent=1))
