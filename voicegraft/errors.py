"""Errors that the command line shows as one short message."""


class VoicegraftError(Exception):
    """Something the user can fix. The message names the file or option, and the fix."""


class UnusableSample(VoicegraftError):
    """A sound sample that this model or recipe cannot take. Training drops and counts it."""


def require_format(found: object, supported: int, what: str) -> None:
    if found != supported:
        raise VoicegraftError(
            f"{what} has format version {found}, and this release reads version {supported}. Upgrade voicegraft."
        )
