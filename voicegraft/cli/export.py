"""`voicegraft export`."""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import Any

from voicegraft.cli.options import add_model_argument
from voicegraft.generation import SavedModel


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new or empty folder")
    parser.add_argument("--alpha", type=float, help="merge a trained LLM with its base, as Core-Cocktail does")


def run(options: argparse.Namespace) -> dict[str, Any]:
    saved = SavedModel.read(options.model)
    if options.alpha is not None:
        saved = replace(saved, weights=saved.card.merged_with_base(saved.weights, options.alpha))
    saved.export(options.out)
    parameters = sum(weight.numel() for weight in saved.weights.values())
    return {"out": str(options.out), "step": saved.card.step, "parameters": parameters}
