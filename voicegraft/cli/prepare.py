"""`voicegraft prepare`."""

import argparse
from dataclasses import asdict
from typing import Any

from voicegraft.cli.options import (
    add_codec_argument,
    add_device_argument,
    add_input_arguments,
    input_records,
    launched_placement,
    named_codec,
    positive_integer,
    valid_text,
)
from voicegraft.corpus.preparation import Preparation
from voicegraft.corpus.shard_writer import DEFAULT_SHARD_SIZE
from voicegraft.corpus.splitting import HeldOut


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_input_arguments(parser)
    parser.add_argument(
        "--instruction", type=valid_text, metavar="TEXT", help='added to each user turn, such as "Read this aloud:"'
    )
    add_codec_argument(parser, "for the replies (default: mimi)")
    parser.add_argument(
        "--audio_format", choices=["flac", "opus"], default="flac", help="for users' turns; opus is small and lossy"
    )
    parser.add_argument("--shard_size", type=positive_integer, default=DEFAULT_SHARD_SIZE, help="rows a shard")
    parser.add_argument(
        "--max_skipped", type=float, default=0.05, help="the share of bad rows to put up with, from 0 to 1"
    )
    for split in ("val", "test"):
        parser.add_argument(f"--{split}_fraction", type=float, default=0.0, help=f"to hold out in DIR/{split}")
    add_device_argument(parser)


def run(options: argparse.Namespace) -> dict[str, Any]:
    held_out = HeldOut(val=options.val_fraction, test=options.test_fraction)
    share, device = launched_placement(options.device)
    codec = named_codec(options.codec or "mimi")
    if device.type != "cpu":
        codec.to(device)
    job = Preparation(
        records=lambda: input_records(options, instruction=options.instruction, codec_is_named=bool(options.codec)),
        inputs=[str(path.resolve()) for path in options.inputs],
        out=options.out,
        codec=codec,
        instruction=options.instruction,
        audio_format=options.audio_format,
        shard_size=options.shard_size,
        max_skipped=options.max_skipped,
        held_out=held_out,
        share=share,
    )
    return asdict(job.run())
