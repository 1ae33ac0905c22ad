"""PRIME-Speech's two central claims: a frozen backbone keeps its text, and larger blocks cost no clarity.

python benchmarks/frozen_or_lora.py SHARDS WORK_DIR [--only frozen lora every_k]

SHARDS holds the assistant's `train` and `test`. Three runs train the post-decoder of spelling.yaml with its pointer:
over the frozen backbone, over one that trains through LoRA, and over the frozen one at k = 1, 2 and 4 equally.
The same command continues after an interruption. With `--only`, runs can go side by side; a last call without it
prints the whole table.
"""

import argparse
import json
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch

from voicegraft.corpus.dialogue import Dialogue
from voicegraft.corpus.shard_reader import ShardSet
from voicegraft.corpus.shard_writer import write_shards
from voicegraft.evaluation.measures import ratio
from voicegraft.evaluation.report import with_interval
from voicegraft.evaluation.statistics import bootstrap
from voicegraft.generation import load_model

HERE = Path(__file__).parent
SYSTEM = "Answer in one short sentence."
QUESTIONS = 80
REPLY_TOKENS = 32  # so small a model often ignores the system prompt, and training has few longer replies
MEASURES = ("speech_wer", "text_preserved")
SHARED = [f"--config={HERE / 'spelling.yaml'}", "--model.pointer_bytes=21", "--model.history_scale=20"]
SHARED += [f"--model.system={SYSTEM}", "--data.turns_per_dialogue=1", "--data.val=null"]
SHARED += ["--model.tap_cache.max_gigabytes=0"]
RUNS = {
    "frozen": [],
    "lora": ["--model.lora={rank: 16, target_modules: [q_proj, v_proj]}", "--stages.mtp.lr_scale={adapters: 0.25}"],
    # A reply takes 2.3 times the steps here, on average, so rows are longer by that much and hold as many replies.
    "every_k": [
        "--stages.mtp.block_sizes={1: 1, 2: 1, 4: 1}",
        "--data.row_audio_steps=2800",
        "--stages.mtp.steps=2400",
    ],
}


def voicegraft(*arguments: Any) -> str:
    command = [sys.executable, "-m", "voicegraft", *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def lone_questions(test: Path, folder: Path) -> Path:
    """Writes each test question as a dialogue of its own, without the reference speech, which no figure here needs."""
    if not folder.exists():
        shards = ShardSet.open(str(test))
        pairs = [pair for dialogue in shards for pair in dialogue.exchanges][:QUESTIONS]
        dialogues = (
            Dialogue(str(number), (user, type(reply)("assistant", reply.content)))
            for number, (user, reply) in enumerate(pairs)
        )
        write_shards(dialogues, folder, shards.codec)
    return folder


@torch.no_grad()
def text_losses(run: Path) -> np.ndarray:
    """Returns the summed loss and the tokens of each paragraph of general English."""
    model = load_model(run)
    backbone = model.backbone
    adapters = model.network.adapters
    rows = []
    with adapters.applied_to(backbone.layers) if adapters else nullcontext():
        for paragraph in (HERE / "held_out.txt").read_text(encoding="utf-8").strip().split("\n\n"):
            ids = torch.tensor([backbone.chat.plain_ids(paragraph)])
            rows.append([float(backbone.model(ids, labels=ids).loss) * (ids.shape[1] - 1), ids.shape[1] - 1])
    return np.array(rows)


def measured(name: str, shards: Path, work: Path) -> dict[str, Any]:
    run = work / name
    voicegraft("fit", *SHARED, *RUNS[name], f"--data.train={shards / 'train'}", f"--run_dir={run}")
    questions = lone_questions(shards / "test", run / "questions")
    losses = text_losses(run)
    figures: dict[str, Any] = {
        "text_loss": [ratio(losses.sum(axis=0)), *bootstrap(losses)],
        "paragraphs": losses.tolist(),
    }
    for k in (1, 2, 4) if name == "every_k" else (4,):
        options = [f"--data={questions}", f"--k={k}", f"--max_reply_tokens={REPLY_TOKENS}", "--timed=0"]
        scores = json.loads(voicegraft("evaluate", run, *options, f"--out={run / f'k{k}.json'}", "--json"))
        figures[f"k{k}"] = {key: with_interval(scores, key) for key in MEASURES}
    return figures


def paired(first: Path, second: Path) -> dict[str, Any]:
    """Returns the second evaluation's figures less the first's, question by question."""
    measures = json.loads(voicegraft("compare", first, second, "--json"))["measures"]
    return {key: [measures[key]["difference"], *measures[key]["interval"]] for key in MEASURES}


def findings(shards: Path, work: Path, names: list[str]) -> dict[str, Any]:
    table: dict[str, Any] = {name: measured(name, shards, work) for name in names}
    losses = {name: np.array(figures.pop("paragraphs")) for name, figures in table.items()}
    if losses.keys() >= {"frozen", "lora"}:
        rises = losses["lora"] - losses["frozen"] * [1, 0]
        table["lora_less_frozen"] = paired(work / "frozen" / "k4.json", work / "lora" / "k4.json")
        table["lora_less_frozen"]["text_loss"] = [ratio(rises.sum(axis=0)), *bootstrap(rises)]
    for k in (1, 2) if "every_k" in table else ():
        table[f"k{k}_less_k4"] = paired(work / "every_k" / "k4.json", work / "every_k" / f"k{k}.json")
    return table


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shards", type=Path, metavar="SHARDS")
    parser.add_argument("work", type=Path, metavar="WORK_DIR")
    parser.add_argument("--only", nargs="+", choices=list(RUNS), default=list(RUNS))
    given = parser.parse_args()
    print(json.dumps(findings(given.shards, given.work, given.only), indent=1))
