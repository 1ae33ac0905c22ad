"""Options that several commands share."""

import argparse
import codecs
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from voicegraft.backbones.drvoice_parts import PATTERNS
from voicegraft.corpus.importers import IMPORTERS, ImportOptions, read_records
from voicegraft.corpus.records import BadRow, Record
from voicegraft.generation import ReplyOptions, Sampling, SpeechModel, load_model
from voicegraft.speech_codecs import BUILT_IN_CODECS, Codec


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
    parser.add_argument("--encoding", type=_encoding, default="utf-8", help="of text files (default: %(default)s)")


def _encoding(name: str) -> str:
    try:
        b"".decode(name)
        return "utf-8-sig" if codecs.lookup(name).name == "utf-8" else name
    except LookupError as error:
        raise argparse.ArgumentTypeError(str(error)) from error


def input_records(options: argparse.Namespace, **settings: Any) -> Iterator[Record | BadRow]:
    how = ImportOptions(options.task, options.root, options.encoding, **settings)
    return read_records(options.inputs, options.format, how)


def add_codec_argument(parser: argparse.ArgumentParser, purpose: str) -> None:
    names = ", ".join(BUILT_IN_CODECS)
    parser.add_argument("--codec", help=f"{purpose}: {names} or a class path, with arguments as in mimi:codebooks=8")


def named_codec(text: str) -> Codec:
    return Codec.from_option(text, "--codec", BUILT_IN_CODECS)


def add_judge_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--judge", default="openai/whisper-base", help="a Whisper model (default: %(default)s)")
    parser.add_argument("--language", default="en", help="of the speech (default: %(default)s)")


def speaking_model(options: argparse.Namespace) -> SpeechModel:
    return load_model(options.model, options.device, options.codec and named_codec(options.codec))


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
    add_codec_argument(parser, "the model's own codec, if its decoder needs setting up")
    add_device_argument(parser)


def reply_options(options: argparse.Namespace, model: SpeechModel) -> ReplyOptions:
    sampling = Sampling(**model.card["speech_sampling"])
    if options.temperature is not None:
        sampling = replace(sampling, temperature=options.temperature)
    return ReplyOptions(
        k=options.k, pattern=options.pattern, speaker=options.speaker, speech_sampling=sampling, seed=options.seed
    )
