"""LightningCLI over merged recipes. Constructors are the schema, so a misspelt key fails before weights load."""

import argparse
import logging
import sys
import warnings
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import ArgumentError
from lightning.fabric.utilities.warnings import PossibleUserWarning
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from voicegraft import configs
from voicegraft.callbacks import CKALayerSelection, CoreCocktail, SpokenSamples
from voicegraft.datamodules import DialogueDataModule
from voicegraft.errors import VoicegraftError
from voicegraft.lightning_modules import SpeechModule
from voicegraft.training import trainer_setup
from voicegraft.training.job import Job, RunSettings
from voicegraft.training.schedule import Stage


class _RecipeCLI(LightningCLI):
    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_class_arguments(RunSettings, instantiate=False)
        parser.add_argument("--stages", type=dict[str, Stage], default={}, help="The stages by name, in order.")
        parser.add_lightning_class_args(CKALayerSelection, "cka")
        parser.add_lightning_class_args(CoreCocktail, "cocktail")
        parser.add_lightning_class_args(SpokenSamples, "samples")

    def instantiate_trainer(self, **kwargs: Any) -> Any:
        """The job does that, once it knows the run folder."""


def parse_job(command: str, arguments: Sequence[str], default_recipe: str | None = None) -> Job:
    # Lightning's advice concerns plain DataLoaders and epochs, and its notes repeat ours.
    warnings.filterwarnings("ignore", category=PossibleUserWarning)
    warnings.filterwarnings("ignore", module="lightning.pytorch.utilities._pytree")
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)

    recipe, overrides = _merged_recipe(command, arguments, default_recipe)
    inline = yaml.safe_dump(recipe, sort_keys=False, default_flow_style=True, width=sys.maxsize)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message="(?s).*(args parameter is intended|deprecated|Deprecation)")
            cli = _RecipeCLI(
                SpeechModule,
                DialogueDataModule,
                subclass_mode_model=True,
                save_config_callback=None,
                trainer_defaults=trainer_setup.DEFAULTS,
                seed_everything_default=0,
                parser_kwargs={"parser_mode": "omegaconf+", "exit_on_error": False, "prog": f"voicegraft {command}"},
                args=[f"--config={inline}", *overrides],
                run=False,
                auto_configure_optimizers=False,
                load_from_checkpoint_support=False,
            )
            resolved = yaml.safe_load(cli.parser.dump(cli.config, skip_none=False))
    except (ArgumentError, ValueError) as error:
        cause = _own_cause(error)
        raise cause or VoicegraftError(str(error).removeprefix("argument --config: ")) from error
    parts = cli.config_init
    if isinstance(parts["seed_everything"], bool):
        raise VoicegraftError("seed_everything must be a number, so that the run can be continued.")
    options = vars(parts["trainer"])
    return Job(
        cli.model,
        cli.datamodule,
        parts["stages"],
        RunSettings(**{setting.name: parts[setting.name] for setting in fields(RunSettings)}),
        options,
        [parts["cka"], parts["cocktail"], parts["samples"], *configs.as_list(options["callbacks"])],
        parts["seed_everything"],
        resolved,
    )


def _merged_recipe(command: str, arguments: Sequence[str], default: str | None) -> tuple[dict[str, Any], list[str]]:
    """The recipe files as one, and the options that are left for LightningCLI."""
    splitter = argparse.ArgumentParser(f"voicegraft {command}", add_help=False, allow_abbrev=False)
    splitter.add_argument("-c", "--config", action="append", default=[])
    splitter.add_argument("--data.train", dest="train")
    # jsonargparse cannot reach the mappings inside a stage, so these options are merged as an overlay is.
    for option in {argument.partition("=")[0] for argument in arguments if argument.startswith("--stages.")}:
        splitter.add_argument(option, dest="stages", action="append", type=f"{option[2:]}={{}}".format)
    given, overrides = splitter.parse_known_args(arguments)
    if any(argument == "-h" or argument.partition("=")[0].endswith("help") for argument in overrides):
        return {}, overrides

    names = given.config
    if not any(map(configs.names_a_method, names)):
        if default is None:
            raise VoicegraftError("Give --config RECIPE_OR_FILE before any overlay. `voicegraft recipes` lists them.")
        names = [default, *names]
    recipe = configs.merged(names)
    recipe["run_dir"] = recipe.get("run_dir") or str(Path("runs", Path(names[0]).stem))
    if given.train is not None:
        overrides.insert(0, f"--data.train={given.train}")
        if "shards:" not in given.train.replace('"', ""):  # one source replaces the named ones, and so their weights
            recipe = configs.assigned(recipe, [f"stages.{name}.weights=null" for name in recipe.get("stages") or {}])
    return configs.assigned(recipe, getattr(given, "stages", ())), overrides


def _own_cause(error: BaseException | None) -> VoicegraftError | None:
    while error is not None and not isinstance(error, VoicegraftError):
        error = error.__cause__
    return error
