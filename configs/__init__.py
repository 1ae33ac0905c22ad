"""The built-in recipes and overlays, and how several are merged."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from voicegraft.component import resolve_class
from voicegraft.errors import VoicegraftError

_FOLDER = Path(__file__).parent
_NAMED_ENTRIES = {("stages",), ("data", "train"), ("data", "val")}


def built_in() -> dict[str, Path]:
    return {path.stem: path for path in sorted(_FOLDER.glob("*.yaml"))}


def locate(name: str) -> Path:
    if Path(name).is_file():
        return Path(name)
    if name not in built_in():
        raise VoicegraftError(f"{name} is neither a file nor one of the recipes: {', '.join(built_in())}.")
    return built_in()[name]


def names_a_method(name: str) -> bool:
    """Returns whether a file is a recipe, which names its method, and not an overlay."""
    model = _read(locate(name)).get("model")
    return isinstance(model, str) or (isinstance(model, dict) and "class_path" in model)


def merged(names: Sequence[str]) -> dict[str, Any]:
    """Merges recipes. Later files win, key by key. Interpolations stay unresolved until the options are in."""
    result: dict[str, Any] = {}
    for name in names:
        result = _merge(result, _read(locate(name)), ())
    return result


def assigned(result: dict[str, Any], assignments: Sequence[str]) -> dict[str, Any]:
    """Returns the recipe with `a.b=value` assignments merged in."""
    for assignment in assignments:
        path, _, text = assignment.partition("=")
        try:
            value: Any = OmegaConf.to_container(OmegaConf.from_dotlist([f"value={text}"]))["value"]  # type: ignore[index,call-overload]
        except (yaml.YAMLError, OmegaConfBaseException) as error:
            raise VoicegraftError(f"--{assignment} is not a YAML value.") from error
        if path.endswith("optimizer") and isinstance(value, str):
            value = {"class_path": value}
        for key in reversed(path.split(".")):
            value = {int(key) if key.isdecimal() else key: value}
        result = _merge(result, value, ())
    return result


def is_table_of_sources(text: str) -> bool:
    """Returns whether an option's value is a mapping of named sources, and not one location."""
    return bool(re.match(r"\s*\{.*\bshards[\"']?\s*:", text, re.DOTALL))


def with_locations(result: dict[str, Any], locations: dict[str, str]) -> dict[str, Any]:
    """Returns the recipe with keys such as `data.train` set to locations, exactly as they were typed."""
    for key, location in locations.items():
        # In a command, `${NAME}` is the shell's.
        typed = location.replace("${", "\\${") if location.startswith("pipe:") else location
        result = _merge(result, {"data": {key.removeprefix("data."): typed}}, ())
    if "data.train" in locations:  # one source replaces the named ones, and so their weights
        result = assigned(result, [f"stages.{name}.weights=null" for name in result.get("stages") or {}])
    return result


def _read(path: Path) -> dict[Any, Any]:
    try:
        settings = OmegaConf.to_container(OmegaConf.load(path))
    except (yaml.YAMLError, UnicodeDecodeError, OmegaConfBaseException, OSError) as error:
        raise VoicegraftError(f"{path} is not a UTF-8 YAML recipe: {error}") from error
    if not isinstance(settings, dict):
        raise VoicegraftError(f"{path} must hold a mapping of settings.")
    return settings


def _merge(base: dict[Any, Any], overlay: dict[Any, Any], place: tuple[str, ...]) -> dict[str, Any]:
    """Merges as OmegaConf does, but for three rules that it lacks: `key+` appends, null removes an entry, and the
    arguments of one class are not handed to another."""
    if place == ("data",):  # a subclass of the DataModule takes its settings too, with or without `init_args`
        overlay = {key: value for key, value in overlay.items() if key != "init_args"} | overlay.get("init_args", {})
    elif _is_other_class(base.get("class_path"), overlay.get("class_path"), place):
        base = {}
    result = dict(base)
    for key, value in overlay.items():
        if isinstance(key, str) and key.endswith("+"):
            result[key[:-1]] = [*as_list(result.get(key[:-1])), *as_list(value)]
        elif value is None and (place in _NAMED_ENTRIES or place[:1] == ("stages",)):
            result.pop(key, None)
        elif isinstance(value, dict):
            earlier = result.get(key)
            result[key] = _merge(earlier if isinstance(earlier, dict) else {}, value, (*place, key))
        else:
            result[key] = value
    return result


def _is_other_class(old: str | None, new: str | None, place: tuple[str, ...]) -> bool:
    if new in (None, old):
        return False
    if place == ("model",) and old and new:  # a subclass of a method keeps the recipe's settings
        return not issubclass(resolve_class(new, object), resolve_class(old, object))
    return True


def as_list(value: Any) -> list[Any]:
    """Returns a list, where a recipe may give one item or none."""
    return [] if value is None else value if isinstance(value, list) else [value]
