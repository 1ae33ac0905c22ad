"""The speech tokens of one reply, and the rules that end them."""

from typing import Literal

import torch
from torch import Tensor

from voicegraft.generation.sampling import Sampling
from voicegraft.models.speech_output import SpeechOutput
from voicegraft.speech_codecs import CodecIdentity

StopReason = Literal["end", "text_length", "speech_length", "repetition", "context"]

# Far slower than anyone reads aloud: speech that outlasts this has lost its text.
SLACK_SECONDS, SECONDS_PER_TEXT_TOKEN = 3.0, 1.0
REPETITION_WINDOW_SECONDS = 4.0
FEWEST_DISTINCT_CODES = 4


class SpeechStream:
    def __init__(
        self,
        codec: CodecIdentity,
        output: SpeechOutput,
        sampling: Sampling,
        generator: torch.Generator,
        max_seconds: float,
    ) -> None:
        self.tokens: list[int] = []
        self.stop_reason: StopReason | None = None
        self._codec, self._output, self._sampling, self._generator = codec, output, sampling, generator
        self._max_seconds = max_seconds

    def text_ended(self, text_tokens: int) -> None:
        self._max_seconds = min(self._max_seconds, SLACK_SECONDS + SECONDS_PER_TEXT_TOKEN * text_tokens)

    def extend(self, logits: Tensor) -> None:
        """Pick one token from the logits of the codebook that is due. Speech stops only between frames."""
        token = self._output.token_id(self._sampling.choose(logits, self._generator), len(self.tokens))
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
        if len(recent) < frames:
            return False
        loops = any(recent[period:] == recent[:-period] for period in range(1, frames // 3 + 1))
        return loops or len(set(recent)) < FEWEST_DISTINCT_CODES
