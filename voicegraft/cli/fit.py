"""`voicegraft fit`."""

import logging
import warnings
from collections.abc import Sequence

from lightning.fabric.utilities.warnings import PossibleUserWarning

from voicegraft.cli.recipe_parser import parse_job


def run(arguments: Sequence[str], default_recipe: str | None = None) -> None:
    # Lightning's advice concerns plain DataLoaders and epochs, and its notes repeat ours.
    warnings.filterwarnings("ignore", category=PossibleUserWarning)
    warnings.filterwarnings("ignore", module="lightning.pytorch.utilities._pytree")
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    parse_job("fit", arguments, default_recipe).run()
