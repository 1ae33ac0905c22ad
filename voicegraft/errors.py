"""Errors that the command line shows as one short message."""


class VoicegraftError(Exception):
    """Something the user can fix. The message names the file or option, and the fix."""


class UnusableSample(VoicegraftError):
    """A sound sample that this model or recipe cannot take. Training drops and counts it."""


class ContextFull(UnusableSample):
    def __init__(self, positions: int, opens: bool) -> None:
        super().__init__(
            f"the prompt is longer than the model's {positions} positions"
            if opens
            else f"the conversation has outgrown the model's {positions} positions; start a new one"
        )


def require_format(found: object, supported: int, what: str) -> None:
    if found != supported:
        raise VoicegraftError(
            f"{what} has format version {found}, and this release reads version {supported}. Upgrade voicegraft."
        )
