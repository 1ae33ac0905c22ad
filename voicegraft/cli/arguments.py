"""The commands and their options. Nothing here imports torch, so that `--help` answers at once."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, get_args

from voicegraft import defaults
from voicegraft.cli.argument_types import (
    columns_by_role,
    device_named,
    positive_integer,
    text_encoding,
    valid_text,
    weight_type,
    whole_number,
)


class Command(NamedTuple):
    """A command's `run` is in the module of its name, which is imported only once the options have been read."""

    summary: str
    add_arguments: Callable[[argparse.ArgumentParser], None]
    takes_a_recipe: bool = False  # if so, the recipe's own parser gets all other options


def _prepare(parser: argparse.ArgumentParser) -> None:
    _add_input_arguments(parser)
    parser.add_argument(
        "--instruction", type=valid_text, metavar="TEXT", help='added to each user turn, such as "Read this aloud:"'
    )
    _add_codec_argument(parser, "for the replies (default: mimi)")
    parser.add_argument(
        "--audio_format", choices=["flac", "opus"], default="flac", help="for users' turns; opus is small and lossy"
    )
    parser.add_argument("--shard_size", type=positive_integer, default=defaults.DEFAULT_SHARD_SIZE, help="rows a shard")
    parser.add_argument(
        "--max_skipped", type=float, default=0.05, help="the share of bad rows to put up with, from 0 to 1"
    )
    for split in ("val", "test"):
        parser.add_argument(f"--{split}_fraction", type=float, default=0.0, help=f"to hold out in DIR/{split}")
    _add_device_argument(parser)


def _index(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "inputs", nargs="+", metavar="TARS", help="a tar, a folder of them, a brace pattern, a URL or a pipe: command"
    )
    parser.add_argument(
        "--out", type=Path, required=True, metavar="DIR", help="a new or empty folder, or the one that holds the tars"
    )
    parser.add_argument("--task", choices=["tts", "asr", "echo"], help="what to make of lone utterances")
    _add_codec_argument(parser, "that made the tokens (default, for tars without any: mimi)")
    _add_reading_arguments(parser)
    parser.add_argument(
        "--max_skipped", type=float, default=0.05, help="the share of bad samples to put up with, from 0 to 1"
    )
    parser.add_argument("--retries", type=whole_number, default=3, help="of a failed read (default: %(default)s)")


def _synthesize(parser: argparse.ArgumentParser) -> None:
    _add_input_arguments(parser)
    parser.add_argument("--engine", default="piper", help="piper, or the class path of a TextToSpeech")
    parser.add_argument(
        "--voice",
        nargs="?",
        default="en_US-ljspeech-medium",
        help="speaks the replies; a bare --voice leaves them as text",
    )
    parser.add_argument(
        "--user_voices",
        nargs="*",
        default=["en_US-john-medium", "en_GB-cori-high"],
        metavar="VOICE",
        help="one is drawn for each dialogue's user; a bare --user_voices leaves users' turns as text",
    )
    parser.add_argument(
        "--max_wer", type=float, default=0.25, help="drop a dialogue if the judge mishears a turn more; inf keeps all"
    )
    parser.add_argument("--judge", default=defaults.DEFAULT_JUDGE, help="a Whisper or CTC model (default: %(default)s)")
    parser.add_argument("--language", default="en", help="of the speech (default: %(default)s)")
    parser.add_argument("--backbone", help="writes the missing replies: a hub name, a folder, or CLASS_PATH:ARGUMENTS")
    parser.add_argument(
        "--system", type=valid_text, help="an instruction for --backbone, such as to answer briefly; it is not saved"
    )
    parser.add_argument("--max_reply_tokens", type=positive_integer, default=256, help="longer replies are dropped")
    parser.add_argument(
        "--batch_size", type=positive_integer, default=32, help="rows that are made at once (default: 32)"
    )
    _add_device_argument(parser)


def _check(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shards", metavar="DIR", help="a folder, pattern, URL or pipe: command")
    parser.add_argument("--show", type=int, default=0, metavar="N", help="also show the first N packed rows")
    parser.epilog = "After DIR, --config RECIPE and any options of `fit` show what that recipe would drop."


def _plan(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--ranks", type=positive_integer, help="devices in all (default: the recipe's, or 1)")
    parser.epilog = "Give --config RECIPE, and any other options of `fit`."


def _validate(parser: argparse.ArgumentParser) -> None:
    _add_model_argument(parser)
    parser.add_argument(
        "--data", action="append", metavar="DIR", help="shards; repeat it for more sources (default: data.val)"
    )
    parser.add_argument("--rows_per_batch", type=positive_integer, default=1, help="at once (default: %(default)s)")
    parser.add_argument(
        "--precision", choices=["32-true", "bf16-mixed"], default="32-true", help="(default: %(default)s)"
    )
    _add_device_argument(parser)


def _speak(parser: argparse.ArgumentParser) -> None:
    _add_reply_arguments(parser)
    prompt = parser.add_mutually_exclusive_group(required=True)
    prompt.add_argument("--audio", type=Path, metavar="FILE", help="what the user says")
    prompt.add_argument("--text", type=valid_text, help="what the user types")
    parser.add_argument("--out", type=Path, required=True, metavar="FILE.wav", help="where the reply goes")


def _serve(parser: argparse.ArgumentParser) -> None:
    _add_reply_arguments(parser)
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    parser.add_argument("--port", type=whole_number, default=8000, help="0 picks a free one (default: %(default)s)")
    parser.add_argument("--allowed_host", action="append", default=[], metavar="NAME", help="a name that browsers use")
    for name, default, what in (
        ("max_upload_mb", defaults.UPLOAD_MB, "of one recording"),
        ("max_audio_seconds", defaults.AUDIO_SECONDS, "of one recording"),
        ("max_conversations", defaults.CONVERSATIONS, "one more ends the longest unused"),
        ("max_stalled_seconds", defaults.STALLED_SECONDS, "for which a client may neither send nor read"),
    ):
        parser.add_argument(f"--{name}", type=positive_integer, default=default, help=f"{what} (default: {default})")


def _evaluate(parser: argparse.ArgumentParser) -> None:
    _add_reply_arguments(parser)
    parser.add_argument(
        "--data", action="append", metavar="DIR", help="shards; repeat it for more sources (default: data.test)"
    )
    parser.add_argument("--limit", type=positive_integer, help="score only the first dialogues of each --data")
    parser.add_argument(
        "--match", choices=get_args(defaults.Match), help="what makes an answer correct (default: data.test_match)"
    )
    parser.add_argument("--judge", help="a Whisper or CTC model (default: data.judge)")
    parser.add_argument("--language", help="the code of the replies' language (default: data.language)")
    parser.add_argument("--batch_size", type=positive_integer, default=16, help="dialogues (default: %(default)s)")
    parser.add_argument(
        "--timed", type=whole_number, default=8, help="replies to make again alone, for latency (default: %(default)s)"
    )
    parser.add_argument("--llm_judge", metavar="NAME", help="a chat model that grades open answers")
    parser.add_argument("--llm_judge_url", metavar="URL", help="an OpenAI-compatible endpoint that serves --llm_judge")
    parser.add_argument(
        "--naturalness", nargs="?", const="distillmos", metavar="PREDICTOR", help="distillmos, or a class path"
    )
    parser.add_argument(
        "--replies_for", choices=["voicebench", "ultraeval"], help="also write the replies for that scorer"
    )
    parser.add_argument(
        "--out", type=Path, metavar="FILE.json", help="the report and audio go beside it (default: under evaluations/)"
    )


def _compare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", type=Path, metavar="A.json", help="an evaluation")
    parser.add_argument("b", type=Path, metavar="B.json", help="another, of the same data")
    parser.add_argument("--show", type=whole_number, default=5, help="changed replies (default: %(default)s)")


def _export(parser: argparse.ArgumentParser) -> None:
    _add_model_argument(parser)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new or empty folder")
    parser.add_argument("--alpha", type=float, help="merge a trained LLM with its base, as Core-Cocktail does")
    parser.add_argument("--dtype", type=weight_type, help="bfloat16 halves the size (default: as it was saved)")
    parser.add_argument(
        "--system", type=valid_text, metavar="TEXT", help="the system prompt to carry (default: model.system)"
    )
    parser.add_argument("--public", action="store_true", help="leave out where your data and caches lie")


def _recipes(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", metavar="NAME", help="print this recipe")


def _add_input_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("inputs", nargs="+", type=Path, metavar="INPUT", help="a file, a folder or a brace pattern")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new or empty folder")
    parser.add_argument(
        "--format", help="a layout, such as manifest, table or kaldi, or an importer's class path (default: recognised)"
    )
    parser.add_argument("--task", choices=["tts", "asr", "echo"], help="what to make of lone utterances")
    parser.add_argument("--root", type=Path, metavar="DIR", help="where relative paths start (default: beside INPUT)")
    _add_reading_arguments(parser)


def _add_reading_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--encoding", type=text_encoding, default="utf-8", help="of text files (default: %(default)s)")
    parser.add_argument(
        "--columns",
        type=columns_by_role,
        default={},
        metavar="ROLE=NAME,...",
        help="a table's columns or a tar's members, as in audio=file_name,text=sentence. "
        f"The roles are {', '.join(defaults.COLUMN_ROLES)} (default: recognised by their usual names)",
    )


def _add_codec_argument(parser: argparse.ArgumentParser, purpose: str) -> None:
    names = ", ".join(defaults.BUILT_IN_CODECS)
    parser.add_argument("--codec", help=f"{purpose}: {names} or a class path, with arguments as in mimi:codebooks=8")


def _add_device_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device", type=device_named, default="auto", help="cpu, cuda or cuda:N (default: cuda if there is one)"
    )


def _add_model_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", type=Path, metavar="MODEL", help="a run folder, a checkpoint, an export or its hub name"
    )


def _add_reply_arguments(parser: argparse.ArgumentParser) -> None:
    _add_model_argument(parser)
    parser.add_argument("--k", type=positive_integer, help="speech tokens a step (default: the most trained)")
    parser.add_argument("--pattern", type=str.upper, help="for DrVoice, one that it trained on (default: S2M or T2M)")
    parser.add_argument("--speaker", help="one of the recipe's voices (default: the first)")
    parser.add_argument("--temperature", type=float, help="for speech; 0 is greedy (default: the recipe's)")
    parser.add_argument("--seed", type=int, default=0, help="for sampling")
    parser.add_argument(
        "--system", type=valid_text, metavar="TEXT", help="for dialogues that have none (default: the model's own)"
    )
    parser.add_argument(
        "--max_reply_tokens",
        type=positive_integer,
        default=defaults.REPLY_TOKENS,
        help="a longer text is cut off (default: %(default)s)",
    )
    parser.add_argument("--dtype", type=weight_type, help="float32 or bfloat16 (default: bfloat16 on a GPU)")
    _add_codec_argument(parser, "the model's own codec, if its decoder needs setting up")
    _add_device_argument(parser)


COMMANDS = {
    "fit": Command("Start a run, or continue the one in --run_dir.", lambda parser: None, takes_a_recipe=True),
    "prepare": Command("Turn your files into shards.", _prepare),
    "index": Command("Make WebDataset tars trainable where they lie.", _index),
    "synthesize": Command("Add missing speech with a TTS voice, and write a manifest.", _synthesize),
    "check": Command("Verify shards and describe them.", _check, takes_a_recipe=True),
    "plan": Command(
        "Show a recipe's parameters, memory and data mix, with no weights loaded.", _plan, takes_a_recipe=True
    ),
    "validate": Command("Compute a saved model's losses on held-out data.", _validate),
    "speak": Command("Get one spoken reply.", _speak),
    "serve": Command("Talk to a model in a browser, or through an OpenAI-style API.", _serve),
    "evaluate": Command("Score a model on held-out data.", _evaluate),
    "compare": Command("Show how two evaluations differ, with intervals.", _compare),
    "export": Command("Write a safetensors folder that loads without Lightning.", _export),
    "recipes": Command("List the recipes, or print one to edit.", _recipes),
}
