"""Parts that a recipe names by class path and that a saved model must be able to rebuild."""

import inspect
import pkgutil
import sys
from pathlib import Path
from typing import Any, Self

from voicegraft.errors import VoicegraftError


class Component:
    """Remembers its constructor arguments, which must be plain values."""

    _init_args: dict[str, Any]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        instance = super().__new__(cls)
        bound = inspect.signature(cls.__init__).bind_partial(instance, *args, **kwargs)
        bound.apply_defaults()
        instance._init_args = {
            name: value
            for name, value in list(bound.arguments.items())[1:]
            if bound.signature.parameters[name].kind is not inspect.Parameter.VAR_POSITIONAL
        }
        for name, parameter in bound.signature.parameters.items():
            if parameter.kind is inspect.Parameter.VAR_KEYWORD:
                instance._init_args.update(instance._init_args.pop(name))
        return instance

    def spec(self) -> dict[str, Any]:
        """Class path and arguments. A model folder is made absolute, so the spec works from any directory."""
        init_args = dict(self._init_args)
        if isinstance(name := init_args.get("name"), str) and Path(name).is_dir():
            init_args["name"] = str(Path(name).resolve())
        # Our own classes go by their public names, so that saved files outlive a move within the package.
        module, name = type(self).__module__, type(self).__qualname__
        package = ".".join(module.split(".")[:2])
        if module.startswith("voicegraft.") and getattr(sys.modules[package], name, None) is type(self):
            module = package
        return {"class_path": f"{module}.{name}", "init_args": init_args}

    @classmethod
    def from_option(cls, text: str, option: str, built_in: dict[str, str]) -> Self:
        """A short name or a class path, with any arguments after a colon: `mimi:codebooks=8,name=./weights`."""
        name, _, arguments = text.partition(":")
        if "." not in name and name not in built_in:
            raise VoicegraftError(f"{option} {name}: choose {', '.join(built_in)} or give a class path.")
        class_path, _, preset = built_in.get(name, name).partition(":")
        pairs = [argument.partition("=") for argument in f"{preset},{arguments}".split(",") if argument]
        init_args = {key: int(value) if value.isdecimal() else value for key, _, value in pairs}
        return cls.from_spec({"class_path": class_path, "init_args": init_args})

    @classmethod
    def from_spec(cls, spec: dict[str, Any]) -> Self:
        class_path = spec["class_path"]
        try:
            found = pkgutil.resolve_name(class_path)
        except (ImportError, AttributeError, ValueError) as error:
            raise VoicegraftError(
                f"Cannot import {class_path} ({error}). Run from the folder that holds its file, or install it."
            ) from error
        if not (isinstance(found, type) and issubclass(found, cls)):
            raise VoicegraftError(f"{class_path} is not a {cls.__name__}.")
        try:
            inspect.signature(found.__init__).bind(None, **spec.get("init_args", {}))
        except TypeError as error:
            raise VoicegraftError(f"{class_path}: {error}.") from error
        return found(**spec.get("init_args", {}))
