"""`voicegraft index`."""

import argparse
from pathlib import Path
from typing import Any

import torch

from voicegraft.cli.options import (
    add_codec_argument,
    add_reading_arguments,
    launched_placement,
    named_codec,
    whole_number,
)
from voicegraft.corpus.indexing import Indexing
from voicegraft.corpus.tar_samples import SampleReader


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "inputs", nargs="+", metavar="TARS", help="a tar, a folder of them, a brace pattern, a URL or a pipe: command"
    )
    parser.add_argument(
        "--out", type=Path, required=True, metavar="DIR", help="a new or empty folder, or the one that holds the tars"
    )
    parser.add_argument("--task", choices=["tts", "asr", "echo"], help="what to make of lone utterances")
    add_codec_argument(parser, "that made the tokens (default, for tars without any: mimi)")
    add_reading_arguments(parser)
    parser.add_argument(
        "--max_skipped", type=float, default=0.05, help="the share of bad samples to put up with, from 0 to 1"
    )
    parser.add_argument("--retries", type=whole_number, default=3, help="of a failed read (default: %(default)s)")


def run(options: argparse.Namespace) -> dict[str, Any]:
    job = Indexing(
        inputs=options.inputs,
        out=options.out,
        codec=named_codec(options.codec or "mimi").identity,
        codec_is_named=bool(options.codec),
        reader=SampleReader(task=options.task, columns=options.columns, encoding=options.encoding),
        max_skipped=options.max_skipped,
        retries=options.retries,
        share=launched_placement(torch.device("cpu")).share,
    )
    report = job.run()
    return vars(report) | {"passed_over": dict(report.passed_over.most_common())}
