"""From recipes and options to a run's parts. Constructors are the schema, so a misspelt key fails before loading."""

import inspect
import logging
import sys
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import ArgumentError, ArgumentParser, Namespace, set_parsing_settings
from lightning import Callback, Trainer, seed_everything
from lightning.fabric.utilities.warnings import PossibleUserWarning

from voicegraft import configs
from voicegraft.callbacks import CKALayerSelection, CoreCocktail, SpokenSamples, Stage, StageSwitch
from voicegraft.component import resolve_class
from voicegraft.datamodules import DialogueDataModule
from voicegraft.errors import VoicegraftError, require_range
from voicegraft.lightning_modules import SpeechModule
from voicegraft.run import Run, trainer_setup
from voicegraft.training.trainer_settings import refuse_option

CALLBACK_SECTIONS = {"cka": CKALayerSelection, "cocktail": CoreCocktail, "samples": SpokenSamples}
# These reach into mappings, or choose the schema itself, and so are merged into the recipe as an overlay is.
MERGED_OPTIONS = (
    *("stages", "model.optimizer", "model.init_args.optimizer", "data.class_path", "data.init_args"),
    *(f"trainer.{name}" for name in trainer_setup.UNAVAILABLE),
)
LOCATION_OPTIONS = ("data.train", "data.val", "data.test")
LARGEST_SEED = 2**32 - 1


@dataclass(frozen=True, kw_only=True)
class Job:
    """Holds the parts that a recipe describes."""

    run: Run
    module: SpeechModule
    data: DialogueDataModule
    stages: dict[str, Stage]
    callbacks: list[Callback]
    trainer_options: dict[str, Any]


def parse_job(command: str, arguments: Sequence[str], default_recipe: str | None = None) -> Job:
    quieten_lightning()
    recipe, overrides, recipe_file = _merged_recipe(arguments, default_recipe)
    _take_unavailable_options(recipe)
    data_class = _take_data_class(recipe)
    parser = _parser(command, data_class)
    inline = yaml.safe_dump(recipe, sort_keys=False, default_flow_style=True, width=sys.maxsize)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message="(?s).*(deprecated|Deprecation)")
            config = parser.parse_args([f"--config={inline}", *overrides])
            _refuse_values_from_files(config)
            require_range("seed_everything", config.seed_everything, most=LARGEST_SEED)
            seed_everything(config.seed_everything, verbose=False)
            resolved = yaml.safe_load(parser.dump(config, skip_none=False))
            parts = parser.instantiate(config)
    except (ArgumentError, ValueError) as error:
        raise _own_cause(error) or VoicegraftError(str(error).removeprefix("argument --config: ")) from error
    run = Run(**{setting.name: parts[setting.name] for setting in fields(Run)})
    run.recipe = resolved | {"data": resolved["data"] | _named_class(data_class)}
    run.recipe_file = recipe_file
    options = dict(vars(parts.trainer))
    own_callbacks = configs.as_list(options.pop("callbacks"))
    return Job(
        run=run,
        module=parts.model,
        data=parts.data,
        stages=parts.stages,
        callbacks=[StageSwitch(parts.stages), *(parts[section] for section in CALLBACK_SECTIONS), *own_callbacks],
        trainer_options=options,
    )


def quieten_lightning() -> None:
    """Lightning's advice concerns plain DataLoaders and epochs, and its notes repeat ours."""
    warnings.filterwarnings("ignore", category=PossibleUserWarning)
    warnings.filterwarnings("ignore", module="lightning.pytorch.utilities._pytree")
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    logging.getLogger("lightning.pytorch.profilers").setLevel(logging.INFO)  # their report is a log message


def _parser(command: str, data_class: type[DialogueDataModule]) -> ArgumentParser:
    # With `sub_configs` or this setting, which LightningCLI turns on, a data location would be opened, and whatever
    # it held would become the option's value.
    set_parsing_settings(config_read_mode_fsspec_enabled=False)
    parser = ArgumentParser(prog=f"voicegraft {command}", parser_mode="omegaconf+", exit_on_error=False)
    parser.add_argument("-c", "--config", action="config", help="A recipe or overlay: a built-in name, or a YAML file.")
    parser.add_argument("--seed_everything", type=int, default=0, help="Of the first weights, the data and dropout.")
    parser.add_class_arguments(Run, instantiate=False)
    model = parser.add_argument("--model", type=SpeechModule, required=True, help="The method, by its class path.")
    # Few optimizers have type hints. `add_subclass_arguments` takes this setting, but also turns `sub_configs` on.
    model.sub_add_kwargs = {"fail_untyped": False}
    parser.add_class_arguments(data_class, "data", fail_untyped=False)
    parser.add_argument("--stages", type=dict[str, Stage], default={}, help="The stages by name, in order.")
    for section, callback_class in CALLBACK_SECTIONS.items():
        parser.add_class_arguments(callback_class, section)
    parser.add_class_arguments(Trainer, "trainer", instantiate=False, skip={*trainer_setup.UNAVAILABLE})
    parser.set_defaults({f"trainer.{name}": value for name, value in trainer_setup.DEFAULTS.items()})
    return parser


def _take_unavailable_options(recipe: dict[str, Any]) -> None:
    """Refuses each with what to use instead, unless it has its default, as in a whole Trainer's dumped settings."""
    section = recipe.get("trainer")
    signature = inspect.signature(Trainer.__init__).parameters
    for name, instead in trainer_setup.UNAVAILABLE.items() if isinstance(section, dict) else ():
        harmless = (None, signature[name].default, *([True] if name == "enable_checkpointing" else []))
        if section.pop(name, None) not in harmless:  # type: ignore[union-attr]
            refuse_option(name, instead)


def _merged_recipe(arguments: Sequence[str], default: str | None) -> tuple[dict[str, Any], list[str], str | None]:
    """Returns the recipes as one, the options that are left, and the file that names the run folder, if one does."""
    names: list[str] = []
    assignments: list[str] = []
    locations: dict[str, str] = {}
    overrides: list[str] = []
    for option, value in _options(arguments):
        key = option.lstrip("-")
        if option == "-h" or key.rpartition(".")[2] == "help":
            return {}, [option, *filter(None, [value])], None
        if value is None:
            overrides.append(option)
        elif key in ("c", "config"):
            names.append(value)
        elif key == "data" and not value.lstrip().startswith("{"):
            assignments.append(f"data.class_path={value}")
        elif key == "data" or any(f"{key}.".startswith(f"{merged}.") for merged in MERGED_OPTIONS):
            assignments.append(f"{key.replace('model.optimizer', 'model.init_args.optimizer')}={value}")
        elif key in LOCATION_OPTIONS and value != "null" and not configs.is_table_of_sources(value):
            locations[key] = value
            overrides = [earlier for earlier in overrides if not earlier.startswith((f"{option}=", f"{option}."))]
        else:
            overrides.append(f"{option}={value}")

    if not any(map(configs.names_a_method, names)):
        if default is None:
            raise VoicegraftError("Give --config RECIPE_OR_FILE before any overlay. `voicegraft recipes` lists them.")
        names = [default, *names]
    recipe = configs.with_locations(configs.merged(names), locations)
    recipe_file = None
    if not recipe.get("run_dir") and not any(each.startswith("--run_dir=") for each in overrides):
        recipe["run_dir"] = str(Path("runs", Path(names[0]).stem))
        recipe_file = str(Path(names[0]).resolve()) if Path(names[0]).is_file() else names[0]
    return configs.assigned(recipe, assignments), overrides, recipe_file


def _options(arguments: Sequence[str]) -> Iterator[tuple[str, str | None]]:
    """Pairs each option with its value, which follows an equals sign or is the next argument."""
    remaining = list(arguments)
    while remaining:
        option, equals, value = remaining.pop(0).partition("=")
        if equals:
            yield option, value
        else:
            has_value = option.startswith("-") and remaining and not remaining[0].startswith(("--", "-c", "-h"))
            yield option, remaining.pop(0) if has_value else None


def _take_data_class(recipe: dict[str, Any]) -> type[DialogueDataModule]:
    section = recipe.get("data")
    if not isinstance(section, dict):
        return DialogueDataModule
    path = section.pop("class_path", None)
    return resolve_class(path, DialogueDataModule) if path else DialogueDataModule


def _named_class(data_class: type) -> dict[str, str]:
    is_ours = data_class is DialogueDataModule
    return {} if is_ours else {"class_path": f"{data_class.__module__}.{data_class.__qualname__}"}


def _refuse_values_from_files(value: Any, name: str = "") -> None:
    """jsonargparse reads a whole section from a local file if given its name, and notes the file under `__path__`."""
    entries = vars(value) if isinstance(value, Namespace) else value
    if isinstance(entries, list):
        entries = dict(enumerate(entries))
    if not isinstance(entries, dict):
        return
    if name and "__path__" in entries:
        raise VoicegraftError(f"--{name[1:]} takes settings, not a file of them. Give files with --config.")
    for key, item in entries.items():
        _refuse_values_from_files(item, f"{name}.{key}")


def _own_cause(error: BaseException | None) -> VoicegraftError | None:
    while error is not None and not isinstance(error, VoicegraftError):
        error = error.__cause__
    return error
