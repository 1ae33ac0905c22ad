"""Options that several commands share."""

import argparse
from collections.abc import Iterator
from pathlib import Path

import torch

from voicegraft.corpus.importers import IMPORTERS, ImportOptions, read_records
from voicegraft.corpus.records import BadRow, Record


def positive_integer(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def add_input_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("inputs", nargs="+", type=Path, metavar="INPUT", help="a file or folder")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new or empty folder")
    parser.add_argument("--format", help=f"{', '.join(IMPORTERS)} or an importer's class path (default: recognised)")
    parser.add_argument("--task", choices=["tts", "asr", "echo"], help="what to make of lone utterances")
    parser.add_argument("--root", type=Path, metavar="DIR", help="where relative paths start (default: beside INPUT)")


def input_records(options: argparse.Namespace) -> Iterator[Record | BadRow]:
    return read_records(options.inputs, options.format, ImportOptions(options.task, options.root))


def add_device_argument(parser: argparse.ArgumentParser) -> None:
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", type=_device, default=default, help="cpu, cuda or cuda:N (default: %(default)s)")


def _device(name: str) -> torch.device:
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise argparse.ArgumentTypeError(f"this machine has no device {name!r}") from error
