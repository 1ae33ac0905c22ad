"""Options that several commands share."""

import argparse
import codecs
import io
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

from voicegraft.corpus.importers import COLUMN_ROLES, FORMATS, ImportOptions, Tally, read_records
from voicegraft.corpus.records import BadRow, Record
from voicegraft.corpus.sharing import MAX_RANKS, Share
from voicegraft.errors import VoicegraftError, require_range
from voicegraft.generation import ReplyOptions, SpeechModel, load_model
from voicegraft.speech_codecs import BUILT_IN_CODECS, Codec, CodecIdentity


class Launcher(NamedTuple):
    """The environment variables by which a launcher tells each process which one it is."""

    rank: str
    world_size: str
    local_rank: str


TORCHRUN = Launcher("RANK", "WORLD_SIZE", "LOCAL_RANK")
SRUN = Launcher("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID")  # a batch script has the first, but no step


class Placement(NamedTuple):
    """This process's part of a job, and the device that it works on."""

    share: Share
    device: torch.device


def launched_placement(device: torch.device) -> Placement:
    launcher = next((each for each in (TORCHRUN, SRUN) if os.environ.keys() >= set(each)), None)
    if launcher is None:
        return Placement(Share(), device)
    rank = _environment_number(launcher.rank)
    world_size = _environment_number(launcher.world_size)
    local_rank = _environment_number(launcher.local_rank)
    if not 0 <= rank < world_size <= MAX_RANKS or local_rank < 0:
        shown = ", ".join(f"{name}={os.environ[name]}" for name in launcher)
        raise VoicegraftError(f"The environment has {shown}, which is no rank of any job. Unset them, or mend them.")
    if device.type == "cuda" and world_size > 1:
        device = torch.device("cuda", local_rank % torch.cuda.device_count())
    return Placement(Share(rank=rank, world_size=world_size), device)


def _environment_number(name: str) -> int:
    return int(os.environ[name]) if os.environ[name].isdecimal() else -1


def valid_text(text: str) -> str:
    try:
        text.encode()
    except UnicodeError as error:  # Python passes on bytes that it cannot decode, and tokenizers crash on them
        raise argparse.ArgumentTypeError(f"{text!r} is not UTF-8 text") from error
    return text


def whole_number(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)


def positive_integer(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def add_input_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("inputs", nargs="+", type=Path, metavar="INPUT", help="a file, a folder or a brace pattern")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new or empty folder")
    parser.add_argument("--format", help=f"{', '.join(FORMATS)} or an importer's class path (default: recognised)")
    parser.add_argument("--task", choices=["tts", "asr", "echo"], help="what to make of lone utterances")
    parser.add_argument("--root", type=Path, metavar="DIR", help="where relative paths start (default: beside INPUT)")
    add_reading_arguments(parser)


def add_reading_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--encoding", type=_encoding, default="utf-8", help="of text files (default: %(default)s)")
    parser.add_argument(
        "--columns",
        type=_columns,
        default={},
        metavar="ROLE=NAME,...",
        help="a table's columns or a tar's members, as in audio=file_name,text=sentence. "
        f"The roles are {', '.join(COLUMN_ROLES)} (default: recognised by their usual names)",
    )


def _columns(text: str) -> dict[str, str]:
    columns: dict[str, str] = {}
    for pair in text.split(","):
        role, equals, name = (part.strip() for part in pair.partition("="))
        if role not in COLUMN_ROLES or not equals:
            raise argparse.ArgumentTypeError(f"{pair!r} is not ROLE=NAME, with a role of {', '.join(COLUMN_ROLES)}")
        if role in columns:
            raise argparse.ArgumentTypeError(f"the role {role} is given twice")
        columns[role] = name
    return columns


def _encoding(name: str) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), encoding=name)  # refuses codecs that are not for text, such as hex
        return "utf-8-sig" if codecs.lookup(name).name == "utf-8" else name
    except LookupError as error:
        raise argparse.ArgumentTypeError(str(error)) from error


def input_records(
    options: argparse.Namespace,
    *,
    instruction: str | None = None,
    needs_replies: bool = True,
    codec: CodecIdentity | None = None,
    codec_is_named: bool = True,
    keeps_splits: bool = False,
    tally: Tally | None = None,
) -> Iterator[Record | BadRow]:
    how = ImportOptions(
        task=options.task,
        root=options.root,
        encoding=options.encoding,
        columns=options.columns,
        instruction=instruction,
        needs_replies=needs_replies,
        codec=codec,
        codec_is_named=codec_is_named,
        keeps_splits=keeps_splits,
        tally=tally or Tally(),
    )
    return read_records(options.inputs, options.format, how)


def add_codec_argument(parser: argparse.ArgumentParser, purpose: str) -> None:
    names = ", ".join(BUILT_IN_CODECS)
    parser.add_argument("--codec", help=f"{purpose}: {names} or a class path, with arguments as in mimi:codebooks=8")


def named_codec(text: str) -> Codec:
    return Codec.from_option(text, "--codec", BUILT_IN_CODECS)


def speaking_model(options: argparse.Namespace) -> SpeechModel:
    require_range("--temperature", options.temperature)
    codec = named_codec(options.codec) if options.codec else None
    return load_model(options.model, options.device, codec=codec, dtype=options.dtype)


def add_device_argument(parser: argparse.ArgumentParser) -> None:
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", type=_device, default=default, help="cpu, cuda or cuda:N (default: %(default)s)")


def _device(name: str) -> torch.device:
    try:
        device = torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise argparse.ArgumentTypeError(f"this machine has no device {name!r}") from error
    if device.type == "meta":
        raise argparse.ArgumentTypeError("the device 'meta' holds no values")
    return device


def weight_type(name: str) -> torch.dtype:
    if name not in ("float32", "bfloat16"):
        raise argparse.ArgumentTypeError(f"{name!r} is neither float32 nor bfloat16")
    return getattr(torch, name)


def add_model_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", type=Path, metavar="MODEL", help="a run folder, a checkpoint, an export or its hub name"
    )


def add_reply_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser)
    parser.add_argument("--k", type=positive_integer, help="speech tokens a step (default: the most trained)")
    parser.add_argument("--pattern", type=str.upper, help="for DrVoice, one that it trained on (default: S2M or T2M)")
    parser.add_argument("--speaker", help="one of the recipe's voices (default: the first)")
    parser.add_argument("--temperature", type=float, help="for speech; 0 is greedy (default: the recipe's)")
    parser.add_argument("--seed", type=int, default=0, help="for sampling")
    parser.add_argument(
        "--system", type=valid_text, metavar="TEXT", help="for dialogues that have none (default: the model's own)"
    )
    parser.add_argument("--dtype", type=weight_type, help="float32 or bfloat16 (default: bfloat16 on a GPU)")
    add_codec_argument(parser, "the model's own codec, if its decoder needs setting up")
    add_device_argument(parser)


def reply_options(options: argparse.Namespace, model: SpeechModel) -> ReplyOptions:
    sampling = model.card.speech_sampling
    if options.temperature is not None:
        sampling = replace(sampling, temperature=options.temperature)
    settings = ReplyOptions(
        k=options.k,
        pattern=options.pattern,
        speaker=options.speaker,
        system=options.system,
        speech_sampling=sampling,
        seed=options.seed,
    )
    model.conversation(settings)  # refuses those that do not suit the model
    return settings
