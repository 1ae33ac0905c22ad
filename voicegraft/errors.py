"""Errors that the command line shows as one short message."""

import math
import os

PASSING_FAULT_STATUS = os.EX_TEMPFAIL  # 75: the exit status that tells a scheduler to try again


class VoicegraftError(Exception):
    """Something the user can fix. The message names the file or option, and the fix."""


class PassingFault(VoicegraftError):
    """A failure that the same command may not meet again, such as a store that is down or a rank that has died."""


class UnusableSample(VoicegraftError):
    """A sound sample that this model or recipe cannot take. Training drops and counts it."""


class ContextFull(UnusableSample):
    def __init__(self, positions: int, opens: bool) -> None:
        super().__init__(
            f"the prompt is longer than the model's {positions} positions"
            if opens
            else f"the conversation has outgrown the model's {positions} positions; start a new one"
        )


def may_pass(error: BaseException | None) -> bool:
    """Returns whether a failure comes from a `PassingFault`."""
    return error is not None and (isinstance(error, PassingFault) or may_pass(error.__cause__))


def portable(error: VoicegraftError) -> VoicegraftError:
    """Returns a copy of a failure that can be sent to another process."""
    return PassingFault(str(error)) if may_pass(error) else VoicegraftError(str(error))


def require_format(found: object, newest: int, what: str) -> None:
    """Refuses a file of a later release. Every earlier format version stays readable."""
    if found not in range(1, newest + 1):
        raise VoicegraftError(
            f"{what} has format version {found}, and this release reads versions up to {newest}. Upgrade voicegraft."
        )


def require_range(name: str, value: float | None, least: float = 0, most: float = math.inf) -> None:
    """Refuses a setting that is not a finite number from `least` to `most`. None stands for one that is not set."""
    if value is not None and not (least <= value <= most and math.isfinite(value)):
        wanted = f"at least {least:g}" if most == math.inf else f"from {least:g} to {most:g}"
        raise VoicegraftError(f"{name} must be a finite number, {wanted}, not {value}.")


def require_positive(name: str, value: float | None) -> None:
    """Refuses a setting that is not a finite number above 0."""
    if value is not None and not 0 < value < math.inf:
        raise VoicegraftError(f"{name} must be a finite number above 0, not {value}.")


def require_probability(name: str, value: float) -> None:
    """Refuses a dropout rate or the like that is not from 0 to just below 1."""
    if not 0 <= value < 1:
        raise VoicegraftError(f"{name} must be at least 0 and below 1, not {value}.")
