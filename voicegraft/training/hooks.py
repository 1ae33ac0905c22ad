"""Lightning's hooks do nothing by default, so subclasses rarely call `super()` in them. Ours do work."""

import inspect
from collections.abc import Iterable
from types import CodeType

from voicegraft.errors import VoicegraftError


def require_super_calls(cls: type, base: type, hooks: Iterable[str]) -> None:
    """Refuses a class whose own version of one of the base's hooks never names that hook, and so cannot call it."""
    for subclass in cls.__mro__[: cls.__mro__.index(base)]:
        for hook in vars(subclass).keys() & set(hooks):
            code = getattr(inspect.unwrap(vars(subclass)[hook]), "__code__", None)
            if code and not _names(code, hook):
                raise VoicegraftError(
                    f"{subclass.__name__}.{hook} must call super().{hook}(...), which does part of the training's work."
                )


def _names(code: CodeType, name: str) -> bool:
    return name in code.co_names or any(_names(inner, name) for inner in code.co_consts if isinstance(inner, CodeType))
