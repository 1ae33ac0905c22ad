"""`voicegraft fit`."""

import argparse
from typing import Any

from voicegraft.cli.recipe_parser import parse_job

TAKES_A_RECIPE = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The recipe's own parser has them all."""


def run(options: argparse.Namespace) -> dict[str, Any]:
    return parse_job("fit", options.recipe, options.default_recipe).run()


def describe(result: dict[str, Any]) -> str:
    reply = [f"Spoken reply: {result['reply']}"] if result["reply"] else []
    return "\n".join(
        [f"Run:          {result['run']}", *reply, f"TensorBoard:  tensorboard --logdir {result['tensorboard']}"]
    )
