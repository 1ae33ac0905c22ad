"""`voicegraft prepare`."""

import argparse
from dataclasses import asdict
from typing import Any

from voicegraft.cli.options import (
    add_codec_argument,
    add_device_argument,
    add_input_arguments,
    input_records,
    launched_rank,
    named_codec,
    positive_integer,
)
from voicegraft.corpus.preparation import Preparation
from voicegraft.corpus.shard_writer import DEFAULT_SHARD_SIZE


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_input_arguments(parser)
    parser.add_argument("--instruction", metavar="TEXT", help='added to each user turn, such as "Read this aloud:"')
    add_codec_argument(parser, "for the replies (default: mimi)")
    parser.add_argument(
        "--audio_format", choices=["flac", "opus"], default="flac", help="for users' turns; opus is small and lossy"
    )
    parser.add_argument("--shard_size", type=positive_integer, default=DEFAULT_SHARD_SIZE, help="rows a shard")
    parser.add_argument("--max_skipped", type=float, default=0.05, help="the share of bad rows to put up with")
    for split in ("val", "test"):
        parser.add_argument(f"--{split}_fraction", type=float, default=0.0, help=f"to hold out in DIR/{split}")
    add_device_argument(parser)


def run(options: argparse.Namespace) -> dict[str, Any]:
    rank, ranks, device = launched_rank(options.device)
    codec = named_codec(options.codec or "mimi")
    if device.type != "cpu":
        codec.to(device)
    job = Preparation(
        lambda: input_records(options, instruction=options.instruction, codec_is_named=bool(options.codec)),
        [str(path.resolve()) for path in options.inputs],
        options.out,
        codec,
        options.audio_format,
        options.shard_size,
        options.max_skipped,
        options.val_fraction,
        options.test_fraction,
        rank,
        ranks,
    )
    return asdict(job.run())
