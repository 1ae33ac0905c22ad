"""The seven patterns of chain-of-modality mixing: what the user gives, and which parts the assistant writes."""

from dataclasses import dataclass
from typing import Literal

from voicegraft.methods.drvoice.network import AddedToken

Part = Literal["transcript", "text", "joint"]  # joint is text and speech in parallel


@dataclass(frozen=True)
class Pattern:
    """One layout of a turn, and the system prompt that selects it."""

    hears: bool
    parts: tuple[Part, ...]
    instruction: str  # trained models depend on this exact wording

    def opening(self, part: Part) -> AddedToken | None:
        """Returns the token that opens a part. Text alone has none, and so is laid out as the base LLM's chats are."""
        return None if self.parts == ("text",) else AddedToken[part.upper()]


PATTERNS = {
    "S2M": Pattern(hears=True, parts=("joint",), instruction="Listen. Reply aloud."),
    "S2T": Pattern(hears=True, parts=("text",), instruction="Listen. Reply in writing."),
    "T2M": Pattern(hears=False, parts=("joint",), instruction="Read. Reply aloud."),
    "T2T": Pattern(hears=False, parts=("text",), instruction="Read. Reply in writing."),
    "STC": Pattern(
        hears=True, parts=("transcript", "text", "joint"), instruction="Listen. Transcribe, draft, then reply aloud."
    ),
    "SAC": Pattern(hears=True, parts=("text", "joint"), instruction="Listen. Draft, then reply aloud."),
    "SUC": Pattern(hears=True, parts=("transcript", "joint"), instruction="Listen. Transcribe, then reply aloud."),
}
