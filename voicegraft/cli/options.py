"""Options that several commands share."""

import argparse
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch

from voicegraft.backbones.drvoice_parts import PATTERNS
from voicegraft.corpus.importers import IMPORTERS, ImportOptions, read_records
from voicegraft.corpus.records import BadRow, Record
from voicegraft.generation import ReplyOptions, Sampling, SpeechModel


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


def add_model_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL", help="a run folder, a checkpoint or an export")


def add_reply_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser)
    parser.add_argument("--k", type=positive_integer, help="speech tokens a step (default: the most trained)")
    parser.add_argument("--pattern", type=str.upper, choices=list(PATTERNS), help="for DrVoice (default: S2M or T2M)")
    parser.add_argument("--speaker", help="one of the recipe's voices (default: the first)")
    parser.add_argument("--temperature", type=float, help="for speech; 0 is greedy (default: the recipe's)")
    parser.add_argument("--seed", type=int, default=0, help="for sampling")
    add_device_argument(parser)


def reply_options(options: argparse.Namespace, model: SpeechModel) -> ReplyOptions:
    sampling = Sampling(**model.card["speech_sampling"])
    if options.temperature is not None:
        sampling = replace(sampling, temperature=options.temperature)
    return ReplyOptions(
        k=options.k, pattern=options.pattern, speaker=options.speaker, speech_sampling=sampling, seed=options.seed
    )
