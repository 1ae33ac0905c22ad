"""`voicegraft check`."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

from voicegraft.corpus.checking import Findings
from voicegraft.corpus.dialogue import Dialogue
from voicegraft.corpus.shard_format import CATALOGUE_NAME
from voicegraft.corpus.shard_reader import ShardSet
from voicegraft.pretrained import without_weights
from voicegraft.training.schedule import with_inherited_block_sizes

TAKES_A_RECIPE = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shards", metavar="DIR", help="a folder, pattern, URL or pipe: command")
    parser.epilog = "After DIR, --config RECIPE and any options of `fit` show what that recipe would drop."


def run(options: argparse.Namespace) -> dict[str, Any]:
    has_splits = not Path(options.shards, CATALOGUE_NAME).exists()
    splits = [str(path.parent) for path in sorted(Path(options.shards).glob(f"*/{CATALOGUE_NAME}")) if has_splits]
    shards = ShardSet.open(splits or options.shards, retries=1)
    findings = Findings()
    with without_weights():
        findings.examine(shards, _admission(options.recipe, shards) if options.recipe else None)
    return {
        "dialogues": findings.dialogues,
        "audio_seconds": round(findings.audio_seconds, 3),
        "hours": findings.audio_seconds / 3600,
        "shards": len(shards.shards),
        "codec": str(shards.codec),
        "histograms": findings.histograms(),
        **({"dropped": dict(findings.dropped)} if options.recipe else {}),
        "problems": findings.problems,
    }


def _admission(arguments: list[str], shards: ShardSet) -> Callable[[Dialogue], None]:
    from voicegraft.cli.recipe_parser import parse_job
    from voicegraft.run.planning import build_without_weights

    job = parse_job("check", [*arguments, f"--data.train={shards.shards[0].address}", "--data.val=null"])
    build_without_weights(job.module, shards.codec)
    job.module.plan_training(job.data, job.stages)
    plan = job.data.unweighted_plan({}, list(with_inherited_block_sizes(job.stages).values()))

    def admit(dialogue: Dialogue) -> None:
        for stage in range(len(job.stages)):
            plan.encode(dialogue, stage, pass_number=0)

    return admit
