"""`voicegraft export`."""

import argparse
from pathlib import Path
from typing import Any

from voicegraft.cli.options import add_model_argument
from voicegraft.saved_models import SavedModel


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new or empty folder")


def run(options: argparse.Namespace) -> dict[str, Any]:
    saved = SavedModel.read(options.model)
    saved.export(options.out)
    parameters = sum(weight.numel() for weight in saved.weights.values())
    return {"out": str(options.out), "step": saved.card["step"], "parameters": parameters}
