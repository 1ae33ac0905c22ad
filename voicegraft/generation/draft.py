"""A reply while it is being made, and the rules that end its text and its speech."""

from collections.abc import Callable, Sequence, Set

import torch
from torch import Tensor

from voicegraft.generation.reply import Reply, StopReason
from voicegraft.models.speech_output import SpeechOutput
from voicegraft.speech_codecs import CodecIdentity

Choose = Callable[[Tensor], int]

# Far slower than anyone reads aloud: speech that outlasts this has lost its text.
SLACK_SECONDS, SECONDS_PER_TEXT_TOKEN = 3.0, 1.0
REPETITION_WINDOW_SECONDS, REPETITION_WINDOW_TOKENS = 4.0, 96
FEWEST_DISTINCT_CODES = 4


def _is_a_loop(recent: list[int]) -> bool:
    """Three or more rounds of the same."""
    return any(recent[period:] == recent[:-period] for period in range(1, len(recent) // 3 + 1))


class TextDraft:
    def __init__(self, part: str, choose: Choose, end_ids: Set[int], limit: int) -> None:
        self.part, self._choose, self._end_ids, self._limit = part, choose, end_ids, limit
        self.tokens: list[int] = []
        self.stop_reason: StopReason | None = None

    def extend(self, logits: Tensor) -> None:
        token, recent = self._choose(logits), self.tokens[-REPETITION_WINDOW_TOKENS:]
        if token in self._end_ids:
            self.stop_reason = "end"
        elif len(self.tokens) == self._limit:
            self.stop_reason = "text_length"
        elif len(recent) == REPETITION_WINDOW_TOKENS and _is_a_loop(recent):
            self.stop_reason = "repetition"
        else:
            self.tokens.append(token)


class SpeechDraft:
    def __init__(self, codec: CodecIdentity, output: SpeechOutput, choose: Choose, max_seconds: float) -> None:
        self._codec, self._output, self._choose, self._max_seconds = codec, output, choose, max_seconds
        self.tokens: list[int] = []
        self.stop_reason: StopReason | None = None

    @property
    def in_whole_frames(self) -> int:
        """How many of the tokens are."""
        return len(self.tokens) - len(self.tokens) % self._codec.codebooks

    def text_ended(self, text_tokens: int) -> None:
        self._max_seconds = min(self._max_seconds, SLACK_SECONDS + SECONDS_PER_TEXT_TOKEN * text_tokens)

    def extend(self, logits: Tensor) -> None:
        """Pick one token from the logits of the codebook that is due. Speech stops only between frames."""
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
        """Whether the first codebook has lately been a loop, or the few codes of silence."""
        frames = round(REPETITION_WINDOW_SECONDS * self._codec.frame_rate)
        recent = self.tokens[-frames * self._codec.codebooks :: self._codec.codebooks]
        return len(recent) == frames and (_is_a_loop(recent) or len(set(recent)) < FEWEST_DISTINCT_CODES)


class Draft:
    def __init__(self, speech: SpeechDraft, spell: Callable[[Sequence[int]], str]) -> None:
        self.speech, self.spell = speech, spell
        self.texts: list[TextDraft] = []

    def reply(self) -> Reply:
        last, parts = self.texts[-1], tuple((text.part, self.spell(text.tokens)) for text in self.texts)
        reasons = [*(text.stop_reason for text in self.texts), self.speech.stop_reason]
        stop_reason: StopReason = next((reason for reason in reasons if reason and reason != "end"), "end")
        tokens = torch.tensor(self.speech.tokens[: self.speech.in_whole_frames], dtype=torch.long)
        return Reply(
            parts[-1][1], last.tokens, tokens, stop_reason, parts, last.part == "joint", last.stop_reason == "end"
        )
