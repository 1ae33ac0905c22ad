"""`voicegraft export`."""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import Any

from voicegraft.cli.options import add_model_argument, valid_text, weight_type
from voicegraft.generation import SavedModel


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new or empty folder")
    parser.add_argument("--alpha", type=float, help="merge a trained LLM with its base, as Core-Cocktail does")
    parser.add_argument("--dtype", type=weight_type, help="bfloat16 halves the size (default: as it was saved)")
    parser.add_argument(
        "--system", type=valid_text, metavar="TEXT", help="the system prompt to carry (default: model.system)"
    )
    parser.add_argument("--public", action="store_true", help="leave out where your data and caches lie")


def run(options: argparse.Namespace) -> dict[str, Any]:
    saved = SavedModel.read(options.model)
    card = saved.card.without_locations() if options.public else saved.card
    if options.system is not None:
        card = replace(card, system=options.system or None)
    weights = saved.weights if options.alpha is None else card.merged_with_base(saved.weights, options.alpha)
    if options.dtype:
        weights = {name: each.to(options.dtype) if each.is_floating_point() else each for name, each in weights.items()}
    exported = SavedModel(card, weights)
    exported.export(options.out)
    return {"out": str(options.out), "step": card.step, "parameters": exported.parameters}
