"""`voicegraft synthesize`."""

import argparse
import math
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from voicegraft.audio import Audio
from voicegraft.backbones import Backbone, backbone_for
from voicegraft.backbones.writing import ReplyWriter
from voicegraft.cli.options import input_records, launched_placement
from voicegraft.corpus.records import BadField
from voicegraft.corpus.synthesis import Synthesis
from voicegraft.corpus.tts import TextToSpeech
from voicegraft.corpus.voicing import Voicer
from voicegraft.errors import VoicegraftError
from voicegraft.evaluation.judge import load_judge
from voicegraft.evaluation.measures import word_errors
from voicegraft.names import language_code
from voicegraft.training.allocator import keep_freed_memory

ENGINES = {"piper": "voicegraft.corpus.tts.PiperTextToSpeech"}
DECISIVE = ("engine", "voice", "user_voices", "max_wer", "judge", "language", "backbone", "system", "max_reply_tokens")


def run(options: argparse.Namespace) -> dict[str, Any]:
    if not options.max_wer >= 0:
        raise VoicegraftError(f"--max_wer must be at least 0, or inf to keep every dialogue, not {options.max_wer}.")
    options.language = language_code(options.language, "--language")
    keep_freed_memory()
    share, options.device = launched_placement(options.device)
    voicer = Voicer(
        engine=TextToSpeech.from_option(options.engine, "--engine", ENGINES),
        reply_voice=options.voice,
        user_voices=options.user_voices,
        vet=_vetting(options) if math.isfinite(options.max_wer) else None,
        write_replies=_reply_writer(options) if options.backbone else None,
    )
    job = Synthesis(
        records=lambda: input_records(options, needs_replies=not options.backbone),
        voicer=voicer,
        out=options.out,
        settings=repr([getattr(options, name) for name in DECISIVE]),
        share=share,
        batch_size=options.batch_size if voicer.write_replies or voicer.vet or voicer.engine.is_thread_safe else 1,
    )
    return asdict(job.run())


def _vetting(options: argparse.Namespace) -> Callable[[list[str], list[Audio]], list[BadField | None]]:
    judge = load_judge(options.judge, options.language, options.device)

    def problem(text: str, heard: str) -> BadField | None:
        errors, words = word_errors(judge.normalise(heard), judge.normalise(text))
        if words and (rate := errors / words) > options.max_wer:
            return BadField("content", f"{text!r} was heard as {heard!r}, a WER of {rate:.2f}")
        return None

    return lambda texts, audios: list(map(problem, texts, judge.transcribe(audios)))


def _reply_writer(options: argparse.Namespace) -> ReplyWriter:
    name = options.backbone
    backbone = Backbone.from_option(name, "--backbone", {}) if ":" in name else backbone_for(name)
    for model in (backbone.model, *backbone.helper_models()):
        model.to(options.device)
    return ReplyWriter(backbone, system=options.system, max_tokens=options.max_reply_tokens)
