"""Picks the command, and turns a user's mistake into a message."""

import argparse
import contextlib
import gc
import importlib
import io
import json
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from voicegraft import signals
from voicegraft.cli.arguments import COMMANDS
from voicegraft.console import say
from voicegraft.errors import PASSING_FAULT_STATUS, VoicegraftError, may_pass


def main(arguments: Sequence[str] | None = None, default_recipe: str | None = None) -> None:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    parser = argparse.ArgumentParser("voicegraft", description="Teach language models to speak.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    parsers = {
        name: commands.add_parser(name, help=summary, description=summary, allow_abbrev=False, add_help=name != "fit")
        for name, (summary, *_) in COMMANDS.items()
    }
    if not arguments or arguments[0] not in COMMANDS:
        parser.parse_args(arguments[:1] or ["--help"])
    name = arguments[0]

    # Class paths in recipes name files in the working folder. It comes last, so it shadows nothing installed.
    sys.path.append(os.getcwd())
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "0" if sys.stderr.isatty() else "1")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    warnings.filterwarnings("ignore", message="`past_key_values` is deprecated")  # its successor is not in 5.17
    if isinstance(sys.stdout, io.TextIOWrapper):  # a reply may hold characters that the terminal's encoding lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        # A scheduler's signal may come while the libraries are still loading.
        with signals.noted() if name == "fit" else contextlib.nullcontext():
            _run(name, parsers[name], arguments[1:], default_recipe)
    except VoicegraftError as error:
        say(f"voicegraft {name}: {error}")
        sys.exit(PASSING_FAULT_STATUS if name == "fit" and may_pass(error) else 1)
    except OSError as error:
        if error.strerror is None:  # no failure of the system's, but some library's own use of the class
            raise
        file = error.filename2 or error.filename
        say(f"voicegraft {name}: {f'{file}: ' if file else ''}{error.strerror}.")
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)


def _run(name: str, parser: argparse.ArgumentParser, arguments: list[str], default_recipe: str | None) -> None:
    COMMANDS[name].add_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print the result as one JSON object")
    with contextlib.nullcontext() if "torch" in sys.modules else _first_imports():
        if COMMANDS[name].takes_a_recipe:
            options, recipe = parser.parse_known_args(arguments)
            options.recipe = recipe
            options.default_recipe = default_recipe
        else:
            options = parser.parse_args(arguments)
        command = importlib.import_module(f"voicegraft.cli.{name}")
    with contextlib.redirect_stdout(sys.stderr if options.json else sys.stdout):
        result = command.run(options)
    if result:
        print(json.dumps(result) if options.json else getattr(command, "describe", describe_plainly)(result))
    if result.get("problems"):
        sys.exit(1)


@contextlib.contextmanager
def _first_imports() -> Iterator[None]:
    """Keeps the garbage collector off what the libraries make as they load, which it would search for seconds."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def describe_plainly(result: dict[str, Any], indent: str = "") -> str:
    width = max((len(str(key)) for key in result), default=0)
    lines = []
    for key, value in result.items():
        if isinstance(value, dict) and value:
            lines += [indent + key, describe_plainly(value, indent + "  ")]
        elif isinstance(value, list) and value:
            lines += [indent + key, *(f"{indent}  {item}" for item in value)]
        else:
            shown = "none" if value in (None, [], {}) else round(value, 4) if isinstance(value, float) else value
            lines.append(f"{indent}{key:<{width}}  {shown}")
    return "\n".join(lines)
