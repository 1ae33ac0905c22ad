"""Parts that a recipe names by class path, and that a saved model must be able to rebuild."""

import inspect
import pkgutil
import sys
from dataclasses import fields, is_dataclass
from pathlib import Path, PurePath
from typing import Any, Self, TypeVar, get_args, get_type_hints

from voicegraft.errors import VoicegraftError

T = TypeVar("T")
Spec = dict[str, Any]  # a `class_path`, and `init_args` in plain values
UNSAVED = "unsaved_object"  # the key that stands for an argument with no plain form


def class_path(cls: type) -> str:
    """Returns the name by which another process imports the class."""
    module = cls.__module__
    if module == "__main__" and (script := getattr(sys.modules[module], "__file__", None)):
        module = Path(script).stem
        sys.modules.setdefault(module, sys.modules["__main__"])  # so that this process does not run it again
    # Our own classes go by their public names, so that saved files outlive a move within a package.
    parts = module.split(".")
    packages = (".".join(parts[:depth]) for depth in range(2, len(parts))) if parts[0] == "voicegraft" else ()
    public = (package for package in packages if getattr(sys.modules[package], cls.__qualname__, None) is cls)
    return f"{next(public, module)}.{cls.__qualname__}"


def resolve_class(path: str, base: type[T]) -> type[T]:
    """Imports a class, and refuses any that is not a subclass of `base`."""
    try:
        found = pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise VoicegraftError(
            f"Cannot import {path} ({error}). Run from the folder that holds its file, or install it."
        ) from error
    if not (isinstance(found, type) and issubclass(found, base)):
        raise VoicegraftError(f"{path} is no subclass of {base.__name__}.")
    return found


def require_importable(cls: type) -> None:
    """Refuses a class that another process could not import, or only by running a training script."""
    script = getattr(sys.modules.get(cls.__module__), "__file__", None)
    is_unguarded_script = cls.__module__ == "__main__" and not (script and b"__main__" in Path(script).read_bytes())
    if is_unguarded_script or "<locals>" in cls.__qualname__:
        raise VoicegraftError(
            f"The trained model could not be loaded back, since other programs cannot import {cls.__qualname__}. "
            'Define it at the top level of a module, or of a script that trains under `if __name__ == "__main__":`.'
        )


class Component:
    """A frozen part that remembers its constructor's arguments, which must be plain values."""

    _init_args: dict[str, Any]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        instance = super().__new__(cls)
        bound = inspect.signature(cls.__init__).bind_partial(instance, *args, **kwargs)
        bound.apply_defaults()
        instance._init_args = {}
        for name, value in list(bound.arguments.items())[1:]:
            kind = bound.signature.parameters[name].kind
            if kind is inspect.Parameter.VAR_KEYWORD:
                instance._init_args.update(value)
            elif kind is not inspect.Parameter.VAR_POSITIONAL:
                instance._init_args[name] = value
        return instance

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        # Weight averaging copies the whole LightningModule, and must not copy a frozen model of gigabytes with it.
        return self

    def spec(self) -> Spec:
        """Returns the class path and arguments. A model folder is made absolute, so they work from any directory."""
        init_args = dict(self._init_args)
        if isinstance(name := init_args.get("name"), str) and Path(name).is_dir():
            init_args["name"] = str(Path(name).resolve())
        return {"class_path": class_path(type(self)), "init_args": init_args}

    @classmethod
    def from_option(cls, text: str, option: str, built_in: dict[str, str]) -> Self:
        """Reads a short name or a class path, with any arguments after a colon: `mimi:codebooks=8,name=./weights`."""
        name, _, arguments = text.partition(":")
        if "." not in name and name not in built_in:
            raise VoicegraftError(f"{option} {name}: choose {', '.join(built_in)} or give a class path.")
        path, _, preset = built_in.get(name, name).partition(":")
        pairs = [argument.partition("=") for argument in f"{preset},{arguments}".split(",") if argument]
        init_args = {key: int(value) if value.isdecimal() else value for key, _, value in pairs}
        return cls.from_spec({"class_path": path, "init_args": init_args})

    @classmethod
    def from_spec(cls, spec: Spec) -> Self:
        return _construct(resolve_class(spec["class_path"], cls), spec.get("init_args", {}))

    @classmethod
    def from_saved_spec(cls, spec: Spec) -> Self:
        """As `from_spec`, for a spec out of shards or a model, which may come from anyone.

        A component leaves out of its `spec` the arguments that name programs to run. Here they are ignored too.
        """
        return cls.from_spec(cls.from_spec(spec).spec())


def _construct(cls: type[T], arguments: dict[str, Any]) -> T:
    try:
        inspect.signature(cls.__init__).bind(None, **arguments)
    except TypeError as error:
        raise VoicegraftError(f"{class_path(cls)}: {error}.") from error
    return cls(**arguments)


def to_plain(value: Any) -> Any:
    """Turns settings into values that JSON and a checkpoint can hold. `from_plain` turns them back."""
    if isinstance(value, Component):
        return to_plain(value.spec())
    if is_dataclass(value) and not isinstance(value, type):
        return {field.name: to_plain(getattr(value, field.name)) for field in fields(value)}
    if isinstance(value, dict):
        return {str(key): to_plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_plain(item) for item in value]
    if isinstance(value, PurePath):
        return str(value)
    return value if type(value) in (str, int, float, bool, type(None)) else {UNSAVED: class_path(type(value))}


def from_plain(cls: type[T], plain: dict[str, Any], **overrides: Any) -> T:
    """Constructs `cls` from arguments that `to_plain` wrote, by the annotations of its constructors."""
    parameters = inspect.signature(cls.__init__).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    hints: dict[str, Any] = {}
    for base in reversed(cls.__mro__):
        hints |= get_type_hints(base.__init__)  # type: ignore[misc]
    arguments = {
        name: _typed(name, value, hints.get(name, Any))
        for name, value in plain.items()
        if name not in overrides and (takes_any or name in parameters)
    }
    return _construct(cls, arguments | overrides)


def _typed(name: str, value: Any, hint: Any) -> Any:
    from pydantic import TypeAdapter

    if isinstance(value, dict) and UNSAVED in value:
        raise VoicegraftError(f"The argument {name} was a {value[UNSAVED]}, which cannot be saved. Use plain values.")
    for option in (hint, *get_args(hint)):
        if isinstance(option, type) and issubclass(option, Component):
            return value and option.from_saved_spec(value)
    return TypeAdapter(hint).validate_python(value) if isinstance(value, dict | list) else value
