"""`voicegraft prepare`."""

import argparse
from dataclasses import asdict
from typing import Any

from voicegraft.cli.options import add_device_argument, add_input_arguments, input_records, positive_integer
from voicegraft.corpus.preparation import prepare
from voicegraft.corpus.shard_writer import DEFAULT_SHARD_SIZE
from voicegraft.speech_codecs import codec_from_name


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_input_arguments(parser)
    parser.add_argument("--codec", default="mimi", help="mimi (the default), mimi:codebooks=8 or a class path")
    parser.add_argument(
        "--audio_format", choices=["flac", "opus"], default="flac", help="for users' turns; opus is small and lossy"
    )
    parser.add_argument("--shard_size", type=positive_integer, default=DEFAULT_SHARD_SIZE, help="dialogues a shard")
    parser.add_argument("--max_skipped", type=float, default=0.05, help="the share of bad rows to put up with")
    add_device_argument(parser)


def run(options: argparse.Namespace) -> dict[str, Any]:
    codec = codec_from_name(options.codec)
    codec.to(options.device)
    records = input_records(options)
    return asdict(prepare(records, options.out, codec, options.audio_format, options.shard_size, options.max_skipped))
