"""Options that several commands share."""

import argparse
import codecs
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from voicegraft.corpus.importers import IMPORTERS, ImportOptions, read_records
from voicegraft.corpus.records import BadRow, Record
from voicegraft.generation import ReplyOptions, Sampling, SpeechModel, load_model
from voicegraft.methods.drvoice.parts import PATTERNS
from voicegraft.speech_codecs import BUILT_IN_CODECS, Codec

# Of torchrun, and of srun. A batch script itself has SLURM_PROCID too, but no step.
LAUNCHERS = (("RANK", "WORLD_SIZE", "LOCAL_RANK"), ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"))


def launched_rank(device: torch.device) -> tuple[int, int, torch.device]:
    """This process's number, how many there are, and its own one of the GPUs."""
    launched = ([int(os.environ[name]) for name in names] for names in LAUNCHERS if os.environ.keys() >= set(names))
    rank, ranks, local_rank = next(launched, (0, 1, 0))
    if device.type == "cuda" and ranks > 1:
        device = torch.device("cuda", local_rank % torch.cuda.device_count())
    return rank, ranks, device


def whole_number(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)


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


def speaking_model(options: argparse.Namespace) -> SpeechModel:
    return load_model(options.model, options.device, options.codec and named_codec(options.codec), options.dtype)


def add_device_argument(parser: argparse.ArgumentParser) -> None:
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", type=_device, default=default, help="cpu, cuda or cuda:N (default: %(default)s)")


def _device(name: str) -> torch.device:
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise argparse.ArgumentTypeError(f"this machine has no device {name!r}") from error


def _dtype(name: str) -> torch.dtype:
    if name not in ("float32", "bfloat16"):
        raise argparse.ArgumentTypeError(f"{name!r} is neither float32 nor bfloat16")
    return getattr(torch, name)


def add_model_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL", help="a run folder, a checkpoint or an export")


def add_reply_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser)
    parser.add_argument("--k", type=positive_integer, help="speech tokens a step (default: the most trained)")
    parser.add_argument("--pattern", type=str.upper, choices=list(PATTERNS), help="for DrVoice (default: S2M or T2M)")
    parser.add_argument("--speaker", help="one of the recipe's voices (default: the first)")
    parser.add_argument("--temperature", type=float, help="for speech; 0 is greedy (default: the recipe's)")
    parser.add_argument("--seed", type=int, default=0, help="for sampling")
    parser.add_argument("--system", metavar="TEXT", help="an instruction, for dialogues that have none")
    parser.add_argument("--dtype", type=_dtype, help="float32 or bfloat16 (default: bfloat16 on a GPU)")
    add_codec_argument(parser, "the model's own codec, if its decoder needs setting up")
    add_device_argument(parser)


def reply_options(options: argparse.Namespace, model: SpeechModel) -> ReplyOptions:
    sampling = Sampling(**model.card["speech_sampling"])
    if options.temperature is not None:
        sampling = replace(sampling, temperature=options.temperature)
    settings = ReplyOptions(
        options.k, options.pattern, options.speaker, options.system, speech_sampling=sampling, seed=options.seed
    )
    model.conversation(settings)  # refuses those that do not suit the model
    return settings
