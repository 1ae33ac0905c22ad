"""`voicegraft synthesize`."""

import argparse
from dataclasses import asdict
from typing import Any

from voicegraft.cli.options import add_input_arguments, input_records
from voicegraft.corpus.synthesis import Synthesizer
from voicegraft.corpus.tts import TextToSpeech


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_input_arguments(parser)
    parser.add_argument("--voice", default="en_US-ljspeech-medium", help="speaks the replies (default: %(default)s)")
    parser.add_argument(
        "--user_voices",
        nargs="*",
        default=["en_US-john-medium", "en_GB-cori-high"],
        metavar="VOICE",
        help="one is drawn for each dialogue's user; name none to leave users' turns as text",
    )
    parser.add_argument("--engine", default="voicegraft.corpus.tts.PiperTextToSpeech", help="a TextToSpeech class path")


def run(options: argparse.Namespace) -> dict[str, Any]:
    engine = TextToSpeech.from_spec({"class_path": options.engine})
    return asdict(Synthesizer(engine, options.voice, options.user_voices, options.out).run(input_records(options)))
