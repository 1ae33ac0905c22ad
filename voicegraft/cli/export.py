"""`voicegraft export`."""

import argparse
from pathlib import Path
from typing import Any

from voicegraft.cli.options import add_model_argument
from voicegraft.errors import VoicegraftError
from voicegraft.methods.drvoice.merging import base_weights, cocktail, require_alpha
from voicegraft.methods.drvoice.parts import METHOD, DrVoiceParts
from voicegraft.saved_models import SavedModel


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new or empty folder")
    parser.add_argument("--alpha", type=float, help="for DrVoice: merge the LLM with its base, as Core-Cocktail does")


def run(options: argparse.Namespace) -> dict[str, Any]:
    saved = SavedModel.read(options.model)
    if options.alpha is not None:
        saved = merged(saved, options.alpha)
    saved.export(options.out)
    parameters = sum(weight.numel() for weight in saved.weights.values())
    return {"out": str(options.out), "step": saved.card["step"], "parameters": parameters}


def merged(saved: SavedModel, alpha: float) -> SavedModel:
    require_alpha(alpha, "--alpha")
    if saved.card["method"] != METHOD or "llm" in saved.card["left_out"]:
        raise VoicegraftError("--alpha needs a DrVoice model whose LLM was trained.")
    base = base_weights(DrVoiceParts.from_card(saved.card).llm.model)
    return SavedModel(
        saved.card, saved.weights | {key: cocktail(saved.weights[key], value, alpha) for key, value in base}
    )
