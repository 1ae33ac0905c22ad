"""`voicegraft evaluate`."""

import argparse
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from voicegraft.cli.options import launched_placement, reply_options, speaking_model
from voicegraft.corpus.patterns import expand_braces
from voicegraft.corpus.shard_reader import ShardSet
from voicegraft.defaults import DEFAULT_JUDGE
from voicegraft.errors import VoicegraftError
from voicegraft.evaluation.job import Evaluation, checksum
from voicegraft.evaluation.judge import load_judge
from voicegraft.evaluation.llm_judge import LLMJudge, LocalLLMJudge, RemoteLLMJudge
from voicegraft.evaluation.measures import MEASURES
from voicegraft.evaluation.naturalness import PREDICTORS, NaturalnessPredictor
from voicegraft.evaluation.outputs import require_own_outputs
from voicegraft.evaluation.report import with_interval
from voicegraft.evaluation.scorer_files import short_name
from voicegraft.generation import ModelCard, SavedModel
from voicegraft.generation.card import JudgeChoice
from voicegraft.names import language_code
from voicegraft.training.allocator import keep_freed_memory
from voicegraft.training.checkpoint_files import CHECKPOINT_FOLDER, checkpoint_steps

FOLDER_OR_URL = re.compile(r"/|packaged:|(https?|s3|gs)://")


def run(options: argparse.Namespace) -> dict[str, Any]:
    if options.out:  # before the slow part
        require_own_outputs(options.out)
    if options.language is not None:
        options.language = language_code(options.language, "--language")
    if options.device.type == "cpu":
        keep_freed_memory()
    share, options.device = launched_placement(options.device)
    llm_judge = _llm_judge(options)
    predictor = None
    if options.naturalness:
        predictor = NaturalnessPredictor.from_option(options.naturalness, "--naturalness", PREDICTORS)
        predictor.to(options.device)
    model = speaking_model(options)
    settings = reply_options(options, model)
    # The model's defaults are filled in, so that the results say which block size, for one, they are of.
    used = {name: value for name, value in model.conversation(settings).settled_options.items() if value}
    settings = replace(settings, **used)
    data = [ShardSet.open(location) for location in dict.fromkeys(options.data or [_own_test_data(model.card)])]
    own = model.card.judge or JudgeChoice(name=DEFAULT_JUDGE, language="en")
    judge = load_judge(options.judge or own.name, options.language or own.language, options.device, options.dtype)
    job = Evaluation(
        model=model,
        weights_checksum=checksum(SavedModel.read(options.model).weights.values()),
        options=settings,
        judge=judge,
        data=data,
        match=options.match,
        limit=options.limit,
        batch_size=options.batch_size,
        timed=options.timed,
        codec_setup=options.codec,
        llm_judge=llm_judge,
        predictor=predictor,
        replies_for=options.replies_for,
        share=share,
    )
    summary = job.run(options.out or _default_out(options.model, job, used))
    return summary and summary | {"reply_options": used}


def _llm_judge(options: argparse.Namespace) -> LLMJudge | None:
    if options.llm_judge_url and not options.llm_judge:
        raise VoicegraftError("--llm_judge_url needs --llm_judge, the name of a model that it serves.")
    if options.llm_judge_url:
        return RemoteLLMJudge(options.llm_judge, options.llm_judge_url)
    return LocalLLMJudge(options.llm_judge, options.device) if options.llm_judge else None


def _default_out(model: Path, job: Evaluation, reply_options: dict[str, Any]) -> Path:
    """A run keeps its evaluations. An export is for sharing, so those of one go under the working folder."""
    run = model.parent.parent if model.parent.name == CHECKPOINT_FOLDER else model
    is_run = bool(checkpoint_steps(run))
    words = [] if is_run else [short_name(str(model.absolute()))]
    words += [f"step-{job.model.card.step}", "+".join(short_name(shards.location) for shards in job.data[:3])]
    words += [f"k{value}" if name == "k" else str(value) for name, value in reply_options.items()]
    return (run if is_run else Path()) / "evaluations" / f"{'-'.join(words)}-{job.digest}.json"


def _own_test_data(card: ModelCard) -> str:
    if not card.test_data:
        raise VoicegraftError("The model's recipe names no data.test. Give --data.")
    # A model file may come from anyone, so it never gets to run a command, or to chain fsspec's file systems.
    locations = expand_braces(card.test_data)
    if not all(FOLDER_OR_URL.match(location) and "::" not in location for location in locations):
        raise VoicegraftError(f"The model's test data is no folder or URL. To use it: --data {card.test_data!r}")
    return card.test_data


def describe(result: dict[str, Any]) -> str:
    rows = [(name, with_interval(result, name)) for name in MEASURES if result[name] is not None]
    shown = next(name for name in ("speech_wer", "text_accuracy", "unfinished") if result[name] is not None)
    for kind in ("turn", "source"):
        if len(groups := result[f"by_{kind}"]) > 1:
            rows += [(f"{shown}, {kind} {name}", with_interval(group, shown)) for name, group in groups.items()]
    rows += list(result["reply_options"].items())
    rows += [(name, result[name]) for name in ("samples", "skipped", "details", "report")]
    rows += [("replies", path) for path in result.get("replies", ())]
    width = max(len(name) for name, _ in rows)
    return "\n".join(f"{name:<{width}}  {value}" for name, value in rows)
