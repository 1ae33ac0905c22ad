"""A reply while it is being made, and the rules that end its text and its speech."""

from collections.abc import Callable, Sequence, Set

import torch
from torch import Tensor

from voicegraft.generation.reply import Reply, StopReason
from voicegraft.models.speech_output import SpeechOutput
from voicegraft.speech_codecs import CodecIdentity

Choose = Callable[[Tensor], int]

# Far slower than anyone reads aloud: speech that outlasts this has lost its text.
SLACK_SECONDS = 3.0
SECONDS_PER_TEXT_TOKEN = 1.0
REPETITION_WINDOW_SECONDS = 4.0
REPETITION_WINDOW_TOKENS = 96
FEWEST_DISTINCT_CODES = 4


def _is_a_loop(recent: list[int]) -> bool:
    """Returns whether the tokens are three or more rounds of the same."""
    return any(recent[period:] == recent[:-period] for period in range(1, len(recent) // 3 + 1))


class TextDraft:
    """Grows the text of one part of a reply, until the model ends it, or it grows too long or loops."""

    def __init__(self, part: str, choose: Choose, end_ids: Set[int], limit: int, is_reply: bool = True) -> None:
        self.part = part
        self.is_reply = is_reply
        self._choose = choose
        self._end_ids = end_ids
        self._limit = limit
        self.tokens: list[int] = []
        self.stop_reason: StopReason | None = None

    @classmethod
    def given(cls, tokens: list[int]) -> "TextDraft":
        """Returns the finished text of a spoken reply, for a method that does not write its text."""
        draft = cls("joint", choose=lambda logits: 0, end_ids=frozenset(), limit=len(tokens))
        draft.tokens = tokens
        draft.stop_reason = "end"
        return draft

    def extend(self, logits: Tensor) -> None:
        token = self._choose(logits)
        recent = self.tokens[-REPETITION_WINDOW_TOKENS:]
        if token in self._end_ids:
            self.stop_reason = "end"
        elif len(self.tokens) == self._limit:
            self.stop_reason = "text_length"
        elif len(recent) == REPETITION_WINDOW_TOKENS and _is_a_loop(recent):
            self.stop_reason = "repetition"
        else:
            self.tokens.append(token)


class SpeechDraft:
    """Grows a reply's speech tokens, until the model ends them, or they outlast the text or loop."""

    def __init__(self, codec: CodecIdentity, output: SpeechOutput, choose: Choose, max_seconds: float) -> None:
        self._codec = codec
        self._output = output
        self._choose = choose
        self._max_seconds = max_seconds
        self.tokens: list[int] = []
        self.stop_reason: StopReason | None = None

    @property
    def in_whole_frames(self) -> int:
        """The number of tokens that make up whole codec frames, and so can be played."""
        return len(self.tokens) - len(self.tokens) % self._codec.codebooks

    def limit_to(self, seconds: float) -> None:
        self._max_seconds = min(self._max_seconds, seconds)

    def text_ended(self, text_tokens: int) -> None:
        self.limit_to(SLACK_SECONDS + SECONDS_PER_TEXT_TOKEN * text_tokens)

    def extend(self, logits: Tensor) -> None:
        """Picks one token from the logits of the codebook that is due. Speech stops only between frames."""
        token = self._output.token_id(self._choose(logits), len(self.tokens))
        if token == self._output.end_id:
            self.stop_reason = "end"
            return
        self.tokens.append(token)
        if len(self.tokens) % self._codec.codebooks:
            return
        if len(self.tokens) >= self._max_seconds * self._codec.token_rate:
            self.stop_reason = "speech_length"
        elif self._is_stuck():
            self.stop_reason = "repetition"

    def _is_stuck(self) -> bool:
        """Returns whether the first codebook has lately been a loop, or the few codes of silence."""
        frames = round(REPETITION_WINDOW_SECONDS * self._codec.frame_rate)
        recent = self.tokens[-frames * self._codec.codebooks :: self._codec.codebooks]
        return len(recent) == frames and (_is_a_loop(recent) or len(set(recent)) < FEWEST_DISTINCT_CODES)


class Draft:
    """Holds a reply's texts and speech while they are made. `spell` turns text tokens into a string."""

    def __init__(self, speech: SpeechDraft, spell: Callable[[Sequence[int]], str]) -> None:
        self.speech = speech
        self.spell = spell
        self.texts: list[TextDraft] = []
        self.transcript: str | None = None  # of the user's turn, if a recogniser wrote one before the reply
        self.prompt_tokens = 0
        self.speaker: str | None = None

    def reply(self) -> Reply:
        last = self.texts[-1]
        parts = tuple((text.part, self.spell(text.tokens)) for text in self.texts)
        parts = (("transcript", self.transcript), *parts) if self.transcript else parts
        reasons = [*(text.stop_reason for text in self.texts), self.speech.stop_reason]
        return Reply(
            text=parts[-1][1],
            text_ids=last.tokens,
            speech_tokens=torch.tensor(self.speech.tokens[: self.speech.in_whole_frames], dtype=torch.long),
            stop_reason=next((reason for reason in reasons if reason and reason != "end"), "end"),
            parts=parts,
            spoken=last.part == "joint",
            text_is_whole=last.stop_reason == "end",
            prompt_tokens=self.prompt_tokens,
            transcript=self.transcript,
            speaker=self.speaker,
        )
