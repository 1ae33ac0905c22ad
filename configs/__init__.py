"""The built-in recipes and overlays, and how several are merged."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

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
    """What tells a recipe from an overlay."""
    model = _read(locate(name)).get("model")
    return isinstance(model, str) or (isinstance(model, dict) and "class_path" in model)


def merged(names: Sequence[str]) -> dict[str, Any]:
    """Later files win, key by key. Interpolations stay unresolved, so that they follow the command line too."""
    result: dict[str, Any] = {}
    for name in names:
        result = _merge(result, _read(locate(name)), ())
    return result


def assigned(result: dict[str, Any], assignments: Sequence[str]) -> dict[str, Any]:
    """With `a.b=value` assignments merged in."""
    for assignment in assignments:
        path, _, text = assignment.partition("=")
        try:
            value: Any = OmegaConf.to_container(OmegaConf.from_dotlist([f"value={text}"]))["value"]  # type: ignore[index,call-overload]
        except (yaml.YAMLError, OmegaConfBaseException) as error:
            raise VoicegraftError(f"--{assignment} is not a YAML value.") from error
        for key in reversed(path.split(".")):
            value = {int(key) if key.isdecimal() else key: value}
        result = _merge(result, value, ())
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
    # jsonargparse alone would replace all the stages when an overlay names one of them.
    if overlay.get("class_path", base.get("class_path")) != base.get("class_path"):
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


def as_list(value: Any) -> list[Any]:
    """Recipes may give one item where a list is expected."""
    return [] if value is None else value if isinstance(value, list) else [value]
