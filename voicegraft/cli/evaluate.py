"""`voicegraft evaluate`."""

import argparse
import hashlib
import json
import re
from collections import Counter
from dataclasses import asdict
from importlib.metadata import version
from itertools import islice
from pathlib import Path
from typing import Any

from voicegraft.cli.options import (
    add_judge_arguments,
    add_reply_arguments,
    positive_integer,
    reply_options,
    speaking_model,
)
from voicegraft.console import progress, say
from voicegraft.corpus.shard_reader import ShardSet
from voicegraft.errors import VoicegraftError
from voicegraft.evaluation.judge import WhisperJudge
from voicegraft.evaluation.scoring import Scorer, Skipped, TurnResult
from voicegraft.files import write_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_reply_arguments(parser)
    parser.add_argument("--data", metavar="DIR", help="shards (default: the recipe's data.test)")
    parser.add_argument("--limit", type=positive_integer, help="score only the first dialogues")
    parser.add_argument(
        "--match", choices=["exact", "last_word"], help="what makes an answer correct (default: data.test_match)"
    )
    add_judge_arguments(parser)
    parser.add_argument(
        "--out", type=Path, metavar="FILE.json", help="for settings and per-sample results (default: MODEL/evaluations)"
    )


def run(options: argparse.Namespace) -> dict[str, Any]:
    model = speaking_model(options)
    reply_settings = reply_options(options, model)
    model.conversation(reply_settings)  # refuses bad options before the slow part
    shards = ShardSet.open(options.data or _own_test_data(model.card))
    model.codec_identity.require_same(shards.codec, "the model", shards.location)
    scorer = Scorer(model, WhisperJudge(options.judge, options.language, options.device), reply_settings)

    total = min(shards.dialogues, options.limit or shards.dialogues)
    outcomes = [
        outcome
        for dialogue in progress(islice(shards, total), "Evaluating", total)
        for outcome in scorer.reply_to(dialogue)
    ]
    results = [outcome for outcome in outcomes if isinstance(outcome, TurnResult)]
    skipped = [outcome for outcome in outcomes if isinstance(outcome, Skipped)]
    for reason, count in Counter(outcome.reason for outcome in skipped).items():
        say(f"Skipped {count} dialogues: {reason}.")
    if not results:
        raise VoicegraftError(f"This model can take none of the dialogues in {shards.location}.")

    match = options.match or model.card["test_match"]
    summary = scorer.summarise(results, match) | {"skipped": len(skipped)}
    settings = {
        "model": model.card,
        "data": {"location": shards.location, "fingerprint": shards.fingerprint, "dialogues": total},
        "reply": asdict(reply_settings),
        "judge": {"name": options.judge, "language": options.language, "device": options.device.type},
        "match": match,
        "versions": {package: version(package) for package in ("voicegraft", "torch", "transformers")},
    }
    folder = options.model if options.model.is_dir() else options.model.parent
    digest = hashlib.sha256(json.dumps(settings).encode()).hexdigest()[:8]
    out = options.out or folder / "evaluations" / f"step-{model.card['step']}-{digest}.json"
    details = {"samples": [asdict(result) for result in results], "skipped": [asdict(each) for each in skipped]}
    write_json(out, {"summary": summary, "settings": settings, **details})
    return summary | {"details": str(out)}


def _own_test_data(card: dict[str, Any]) -> str:
    if not card["test_data"]:
        raise VoicegraftError("The model's recipe names no data.test. Give --data.")
    # A model file may come from anyone, so it never gets to run a command.
    if not re.match(r"/|packaged:|(https?|s3|gs)://", card["test_data"]):
        raise VoicegraftError(f"The model's test data is no folder or URL. To use it: --data {card['test_data']!r}")
    return card["test_data"]
