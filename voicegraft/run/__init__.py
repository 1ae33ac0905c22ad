"""The run folder, and `voicegraft fit`'s assembly of the public parts. No other package but the CLI imports it."""

from voicegraft.run.assembly import Outcome, Run

__all__ = ["Outcome", "Run"]
