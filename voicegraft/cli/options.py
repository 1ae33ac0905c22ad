"""From the options that several commands share to the objects that they name."""

import argparse
import os
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch

from voicegraft.corpus.importers import ImportOptions, Tally, read_records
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


def named_codec(text: str) -> Codec:
    return Codec.from_option(text, "--codec", BUILT_IN_CODECS)


def speaking_model(options: argparse.Namespace) -> SpeechModel:
    require_range("--temperature", options.temperature)
    codec = named_codec(options.codec) if options.codec else None
    return load_model(options.model, options.device, codec=codec, dtype=options.dtype)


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
        max_text_tokens=options.max_reply_tokens,
    )
    model.conversation(settings)  # refuses those that do not suit the model
    return settings
